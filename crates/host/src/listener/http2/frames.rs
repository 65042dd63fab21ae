//! Filters a client's HTTP/2 frames before h2 reads them, and rewrites those that h2 would refuse but etcd accepts.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::{Buf, BufMut, BytesMut};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::authority::Table;
use super::{HEADERS_BYTES_MAX, PREFACE};
use crate::listener::stall::Stall;

const HEAD_BYTES: usize = 9;
/// HTTP/2's default limit on a frame's payload, which the server does not raise.
const PAYLOAD_BYTES_MAX: usize = 16 << 10;
/// The limit on a header block. It is above h2's, so that headers somewhat over that fail only their own call.
const BLOCK_BYTES_MAX: usize = 2 * HEADERS_BYTES_MAX as usize;

const DATA: u8 = 0;
const HEADERS: u8 = 1;
const CONTINUATION: u8 = 9;

const END_STREAM: u8 = 0x1;
const END_HEADERS: u8 = 0x4;
const PADDED: u8 = 0x8;
const PRIORITY: u8 = 0x20;
const PRIORITY_BYTES: usize = 5;

/// A socket whose incoming HTTP/2 frames are filtered for h2.
pub struct Filtered<S> {
    socket: S,
    frames: Frames,
    /// The start of a frame that cannot be filtered until more of it has arrived.
    partial: Vec<u8>,
    /// Filtered bytes that h2 gets before anything more is read from the socket.
    ready: BytesMut,
    stall: Stall,
}

struct Frames {
    /// How many more bytes belong to a frame that passes through unchanged.
    passing_bytes: usize,
    block: Option<Block>,
    table: Table,
}

/// A header block, which may take several frames.
struct Block {
    stream: u32,
    end_stream: u8,
    fields: Vec<u8>,
}

/// What to do with the next bytes of input: keep that many, or replace them.
enum Step {
    Keep(usize),
    Replace(usize, Vec<u8>),
}

impl Frames {
    /// Decides what to do with the start of `input`. Returns `None` if more input is needed.
    fn step(&mut self, input: &[u8]) -> io::Result<Option<Step>> {
        if self.passing_bytes == 0 {
            let Some((&[l0, l1, l2, kind, flags, stream @ ..], rest)) = input.split_first_chunk::<HEAD_BYTES>() else {
                return Ok(None);
            };
            let length = u32::from_be_bytes([0, l0, l1, l2]) as usize;
            let stream = u32::from_be_bytes(stream) & (u32::MAX >> 1);
            if self.block.as_ref().is_some_and(|block| kind != CONTINUATION || stream != block.stream) {
                return Err(malformed("a header block is interrupted"));
            } else if kind == HEADERS || self.block.is_some() {
                if length > PAYLOAD_BYTES_MAX {
                    return Err(malformed("a frame of headers is too long"));
                }
                return rest.get(..length).map(|payload| self.take_headers(stream, flags, payload)).transpose();
            } else if kind == DATA && length == 0 && flags == 0 && stream != 0 {
                // Drop an empty DATA frame: it carries nothing, and h2 closes the connection at the hundredth.
                return Ok(Some(Step::Replace(HEAD_BYTES, Vec::new())));
            }
            self.passing_bytes = HEAD_BYTES + length;
        }
        let length = self.passing_bytes.min(input.len());
        self.passing_bytes -= length;
        Ok((length > 0).then_some(Step::Keep(length)))
    }

    fn take_headers(&mut self, stream: u32, flags: u8, payload: &[u8]) -> io::Result<Step> {
        let (length, is_last) = (HEAD_BYTES + payload.len(), flags & END_HEADERS != 0);
        let mut block = match self.block.take() {
            Some(block) if block.fields.len() > BLOCK_BYTES_MAX => return Err(malformed("the headers are too long")),
            Some(mut block) => {
                block.fields.extend_from_slice(payload);
                block
            }
            None => {
                let fields = fields_in(flags, payload).ok_or_else(|| malformed("a frame of headers is too short"))?;
                let block = |fields| Block { stream, end_stream: flags & END_STREAM, fields };
                if is_last {
                    let mended = self.table.repair(fields).map(block);
                    return Ok(mended.map_or(Step::Keep(length), |block| Step::Replace(length, block.frames())));
                }
                block(fields.to_vec())
            }
        };
        if !is_last {
            self.block = Some(block);
            return Ok(Step::Replace(length, Vec::new()));
        }
        block.fields = self.table.repair(&block.fields).unwrap_or(block.fields);
        Ok(Step::Replace(length, block.frames()))
    }
}

fn fields_in(flags: u8, mut payload: &[u8]) -> Option<&[u8]> {
    let padding = if flags & PADDED == 0 { 0 } else { usize::from(*payload.split_off_first()?) };
    payload.get(if flags & PRIORITY == 0 { 0 } else { PRIORITY_BYTES }..payload.len().checked_sub(padding)?)
}

fn malformed(cause: &str) -> io::Error {
    io::Error::other(cause)
}

impl Block {
    /// Encodes the block in as few frames as possible, since h2 limits their number.
    fn frames(&self) -> Vec<u8> {
        let (mut frames, mut rest) = (Vec::with_capacity(HEAD_BYTES + self.fields.len()), &self.fields[..]);
        let (mut kind, mut flags) = (HEADERS, self.end_stream);
        while kind == HEADERS || !rest.is_empty() {
            let payload;
            (payload, rest) = rest.split_at(rest.len().min(PAYLOAD_BYTES_MAX));
            frames.put_uint(payload.len() as u64, 3);
            frames.put_slice(&[kind, if rest.is_empty() { flags | END_HEADERS } else { flags }]);
            frames.put_u32(self.stream);
            frames.put_slice(payload);
            (kind, flags) = (CONTINUATION, 0);
        }
        frames
    }
}

impl<S> Filtered<S> {
    pub fn new(socket: S, stall_timeout: Duration) -> Self {
        let frames = Frames { passing_bytes: PREFACE.len(), block: None, table: Table::default() };
        Self { socket, frames, partial: Vec::new(), ready: BytesMut::new(), stall: Stall::after(stall_timeout) }
    }

    /// Filters newly read bytes, and returns how many h2 can use in place, which is nearly always all of them.
    fn filter(&mut self, fresh: &[u8]) -> io::Result<usize> {
        let mut joined = std::mem::take(&mut self.partial);
        let mut is_in_place = joined.is_empty();
        if !is_in_place {
            joined.extend_from_slice(fresh);
        }
        let (mut rest, mut kept) = (if is_in_place { fresh } else { &joined }, 0);
        while let Some(step) = self.frames.step(rest)? {
            let (Step::Keep(length) | Step::Replace(length, _)) = step;
            match step {
                Step::Keep(_) if is_in_place => kept += length,
                Step::Keep(_) => self.ready.extend_from_slice(&rest[..length]),
                Step::Replace(_, frames) => {
                    self.ready.extend_from_slice(&frames);
                    is_in_place = false;
                }
            }
            rest = &rest[length..];
        }
        self.partial = rest.to_vec();
        Ok(kept)
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for Filtered<S> {
    fn poll_read(self: Pin<&mut Self>, context: &mut Context<'_>, into: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let (this, start) = (self.get_mut(), into.filled().len());
        while this.ready.is_empty() {
            if Pin::new(&mut this.socket).poll_read(context, into)?.is_pending() {
                let is_amid_headers = this.frames.block.is_some() || this.partial.len() >= HEAD_BYTES;
                if !is_amid_headers {
                    return Poll::Pending;
                }
                ready!(this.stall.poll(context));
                return Poll::Ready(Err(io::ErrorKind::TimedOut.into()));
            }
            this.stall.note_progress();
            let fresh = &into.filled()[start..];
            let (is_closed, kept) = (fresh.is_empty(), this.filter(fresh)?);
            into.set_filled(start + kept);
            if is_closed || kept > 0 {
                return Poll::Ready(Ok(()));
            }
        }
        let length = this.ready.len().min(into.remaining());
        into.put_slice(&this.ready[..length]);
        this.ready.advance(length);
        if this.ready.is_empty() {
            // Free the buffer, so that one long header block does not cost the connection that memory for good.
            this.ready = BytesMut::new();
        }
        Poll::Ready(Ok(()))
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for Filtered<S> {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.socket).poll_write(context, data)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(context)
    }
}
