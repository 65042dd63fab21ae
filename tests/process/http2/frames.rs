//! A hand-written HTTP/2 client, for frames that no library will send.

use std::collections::VecDeque;

use quorate_rt::Socket;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::support::cluster::Member;
use crate::support::wait::in_time;

pub const DATA: u8 = 0;
pub const HEADERS: u8 = 1;
pub const RST_STREAM: u8 = 3;
const SETTINGS: u8 = 4;
const GOAWAY: u8 = 7;
const WINDOW_UPDATE: u8 = 8;
pub const CONTINUATION: u8 = 9;

pub const END_STREAM: u8 = 1;
pub const END_HEADERS: u8 = 4;

pub fn frame(kind: u8, flags: u8, stream: u32, payload: &[u8]) -> Vec<u8> {
    [&(payload.len() as u32).to_be_bytes()[1..], &[kind, flags], &stream.to_be_bytes(), payload].concat()
}

/// Encodes an HPACK integer, which begins in the low `bits` of the byte `first`.
fn integer(first: u8, bits: u32, value: usize) -> Vec<u8> {
    let full = (1 << bits) - 1;
    let mut bytes = vec![first | value.min(full) as u8];
    let mut rest = value.checked_sub(full);
    while let Some(more) = rest {
        rest = (more >= 128).then_some(more / 128);
        bytes.push((more % 128) as u8 | if rest.is_some() { 128 } else { 0 });
    }
    bytes
}

pub fn text(bytes: &[u8]) -> Vec<u8> {
    [&integer(0, 7, bytes.len()), bytes].concat()
}

/// Encodes an HPACK field that is not added to the dynamic table.
pub fn field(name: &str, value: impl AsRef<[u8]>) -> Vec<u8> {
    [vec![0], text(name.as_bytes()), text(value.as_ref())].concat()
}

/// Encodes the headers of a gRPC call. `authority` is a field that is already encoded.
pub fn call_head(path: &str, authority: &[u8]) -> Vec<u8> {
    let first = [field(":method", "POST"), field(":scheme", "http"), authority.to_vec()];
    [first.concat(), field(":path", path), field("content-type", "application/grpc")].concat()
}

/// An HPACK encoder that adds every field to its dynamic table, and refers to fields by index wherever it can.
#[derive(Default)]
pub struct Table(VecDeque<(String, String)>);

impl Table {
    pub fn field(&mut self, name: &str, value: &str) -> Vec<u8> {
        if let Some(age) = self.0.iter().position(|(known, its)| known == name && its == value) {
            return integer(0x80, 7, 62 + age);
        }
        let named = match self.0.iter().rposition(|(known, _)| known == name) {
            Some(age) => integer(0x40, 6, 62 + age),
            None => [vec![0x40], text(name.as_bytes())].concat(),
        };
        self.0.push_front((name.to_owned(), value.to_owned()));
        while self.0.iter().map(|(name, value)| 32 + name.len() + value.len()).sum::<usize>() > 4096 {
            self.0.pop_back();
        }
        [named, text(value.as_bytes())].concat()
    }
}

pub struct RawConnection {
    pub socket: Socket,
    streams: u32,
}

impl RawConnection {
    pub async fn to(server: &Member) -> Self {
        let socket = TcpStream::connect(server.client_port.address()).await.unwrap();
        socket.set_nodelay(true).unwrap();
        Self::over(Box::new(socket)).await
    }

    /// Starts HTTP/2 on `socket`, with the largest possible flow-control windows.
    pub async fn over(socket: Socket) -> Self {
        let mut wire = Self { socket, streams: 0 };
        wire.write(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n").await;
        wire.write(&frame(SETTINGS, 0, 0, &[0, 4, 0x7f, 0xff, 0xff, 0xff])).await;
        wire.write(&frame(WINDOW_UPDATE, 0, 0, &[0x7f, 0xff, 0, 0])).await;
        assert_eq!(wire.read().await.0, SETTINGS);
        wire.write(&frame(SETTINGS, 1, 0, &[])).await;
        wire
    }

    pub fn new_stream(&mut self) -> u32 {
        self.streams += 1;
        2 * self.streams - 1
    }

    pub async fn write(&mut self, bytes: &[u8]) {
        in_time("frames to be taken", self.socket.write_all(bytes)).await.unwrap();
        self.socket.flush().await.unwrap();
    }

    /// Reads one frame, and returns its kind, flags, stream and payload.
    async fn read(&mut self) -> (u8, u8, u32, Vec<u8>) {
        let mut head = [0; 9];
        in_time("a frame", self.socket.read_exact(&mut head)).await.unwrap();
        let [l0, l1, l2, kind, flags, stream @ ..] = head;
        let mut payload = vec![0; u32::from_be_bytes([0, l0, l1, l2]) as usize];
        in_time("a payload", self.socket.read_exact(&mut payload)).await.unwrap();
        assert_ne!(kind, GOAWAY, "the server hangs up with {}", payload.escape_ascii());
        (kind, flags, u32::from_be_bytes(stream), payload)
    }

    /// Reads the response body of stream `wanted`.
    pub async fn response(&mut self, wanted: u32) -> Vec<u8> {
        let mut body = Vec::new();
        loop {
            let (kind, flags, stream, payload) = self.read().await;
            if stream == wanted {
                assert_ne!(kind, RST_STREAM, "the stream is reset with {payload:?}");
                body.extend(if kind == DATA { payload } else { Vec::new() });
                if kind <= HEADERS && flags & END_STREAM != 0 {
                    return body;
                }
            }
        }
    }

    /// Waits until the server resets stream `wanted`, and returns the error code.
    pub async fn reset_of(&mut self, wanted: u32) -> u32 {
        loop {
            if let (RST_STREAM, _, stream, reason) = self.read().await
                && stream == wanted
            {
                return u32::from_be_bytes(reason.try_into().unwrap());
            }
        }
    }

    /// Sends a request on a new stream, with its headers split into frames of `piece_bytes`. Returns the stream's id.
    pub async fn begin(&mut self, head: &[u8], piece_bytes: usize, body: &[u8]) -> u32 {
        let (stream, last) = (self.new_stream(), (head.len() - 1) / piece_bytes);
        let pieces = head.chunks(piece_bytes).enumerate().flat_map(|(number, piece)| {
            let kind = if number == 0 { HEADERS } else { CONTINUATION };
            frame(kind, if number == last { END_HEADERS } else { 0 }, stream, piece)
        });
        self.write(&pieces.chain(frame(DATA, END_STREAM, stream, body)).collect::<Vec<_>>()).await;
        stream
    }

    pub async fn call(&mut self, head: &[u8], piece_bytes: usize, body: &[u8]) -> Vec<u8> {
        let stream = self.begin(head, piece_bytes, body).await;
        self.response(stream).await
    }
}
