//! A ZooKeeper client connection and its session. It does I/O, pings included, only while it is being awaited.

use std::collections::VecDeque;
use std::io;
use std::marker::PhantomData;
use std::pin::{Pin, pin};
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use quorate_rt::task::unless;
use quorate_rt::{Runtime, Socket};
use quorate_state::zookeeper::wire::{
    ConnectResponse, Event, Header, Hello, Malformed, Read, Reply, Request, op, take_frame, xid,
};
use quorate_state::zookeeper::{Code, Zxid};
use tokio::io::{AsyncReadExt, AsyncWrite};

const FRAME_BYTES_MAX: usize = 256 << 20;
const READ_BYTES: usize = 16 << 10;

/// Why a connection is of no more use.
#[derive(Debug, thiserror::Error)]
pub enum ConnectionError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("the server has closed the connection")]
    Closed,
    #[error("the server has been silent for {0:.1?}")]
    Silent(Duration),
    #[error("it does not speak ZooKeeper's protocol: {0}")]
    Malformed(#[from] Malformed),
    #[error(transparent)]
    Refused(Code),
}

/// A server's reply to one request, with the zxid from its header.
#[derive(Clone, Debug, PartialEq)]
pub struct Answer {
    pub zxid: Zxid,
    pub outcome: Result<Reply, Code>,
}

/// A message from the server: a reply or a watch event.
#[derive(Clone, Debug, PartialEq)]
pub enum Incoming {
    /// The reply to the oldest unanswered request.
    Answer(Answer),
    Event(Event),
}

pub struct Connection<R> {
    socket: Socket,
    input: BytesMut,
    output: Vec<u8>,
    welcome: ConnectResponse,
    next_xid: i32,
    /// The xid and opcode of each unanswered request, and whether the caller sent it, as opposed to an automatic ping.
    unanswered: VecDeque<(i32, i32, bool)>,
    /// The watch events that arrived during a [`call`](Self::call).
    pub events: VecDeque<Event>,
    last_sent: Duration,
    /// When the server last sent anything, or was last sent a request while none was outstanding.
    silent_since: Duration,
    runtime: PhantomData<R>,
}

impl<R: Runtime> Connection<R> {
    /// Performs the handshake. It has no timeout, so the caller must set one.
    pub async fn open(socket: Socket, hello: &Hello) -> Result<Self, ConnectionError> {
        let (input, output, welcome, unanswered, events, runtime) = Default::default();
        let (last_sent, silent_since) = (R::now(), R::now());
        let mut connection =
            Self { socket, input, output, welcome, next_xid: 1, unanswered, events, last_sent, silent_since, runtime };
        hello.encode(&mut connection.output);
        connection.welcome =
            ConnectResponse::decode(std::future::poll_fn(|context| connection.poll_frame(context)).await?)?;
        if connection.welcome.timeout_ms > 0 {
            Ok(connection)
        } else {
            Err(ConnectionError::Refused(Code::SESSION_EXPIRED))
        }
    }

    pub fn welcome(&self) -> &ConnectResponse {
        &self.welcome
    }

    /// Queues a request. It is sent the next time that the connection is awaited.
    pub fn send(&mut self, request: &Request) {
        self.push(request, true);
    }

    /// Sends a request, and waits for its reply. Call it only when all earlier requests have been answered.
    pub async fn call(&mut self, request: &Request) -> Result<Answer, ConnectionError> {
        self.send(request);
        self.next_answer().await
    }

    /// Waits for the next reply. Events that arrive meanwhile are queued in `events`.
    pub async fn next_answer(&mut self) -> Result<Answer, ConnectionError> {
        loop {
            match self.next().await? {
                Incoming::Answer(answer) => return Ok(answer),
                Incoming::Event(event) => self.events.push_back(event),
            }
        }
    }

    /// Waits for the next reply or event. It is cancel safe: nothing is lost if the future is dropped.
    pub async fn next(&mut self) -> Result<Incoming, ConnectionError> {
        let third = Duration::from_millis(self.welcome.timeout_ms as u64) / 3;
        loop {
            let frame = match take_frame(&mut self.input, FRAME_BYTES_MAX)? {
                Some(frame) => Some(frame),
                None => {
                    let is_owed = !self.unanswered.is_empty();
                    let limit = if is_owed { self.silent_since } else { self.last_sent } + third;
                    let frame = std::future::poll_fn(|context| self.poll_frame(context));
                    unless(R::sleep_until(limit), frame).await.transpose()?
                }
            };
            match frame.map(|frame| self.handle_frame(frame)).transpose()? {
                Some(Some(incoming)) => return Ok(incoming),
                Some(None) => {}
                None if self.unanswered.is_empty() => self.push(&Read::Ping.into(), false),
                None => return Err(ConnectionError::Silent(third)),
            }
        }
    }

    fn push(&mut self, request: &Request, is_wanted: bool) {
        let xid = match request.op() {
            op::PING => xid::PING,
            op::AUTH => xid::AUTH,
            op::SET_WATCHES | op::SET_ALL_WATCHES => xid::SET_WATCHES,
            _ => self.next_xid,
        };
        (self.next_xid, self.last_sent) = (self.next_xid.checked_add(1).unwrap_or(1), R::now());
        if self.unanswered.is_empty() {
            self.silent_since = self.last_sent;
        }
        request.encode(xid, &mut self.output);
        self.unanswered.push_back((xid, request.op(), is_wanted));
    }

    fn handle_frame(&mut self, mut frame: Bytes) -> Result<Option<Incoming>, Malformed> {
        let Header { xid, zxid, code } = Header::take(&mut frame)?;
        if xid == xid::EVENT {
            return Ok(Some(Incoming::Event(Event::decode(frame)?)));
        }
        let asked = self.unanswered.pop_front().filter(|&(asked, ..)| asked == xid);
        let (_, op, is_wanted) = asked.ok_or(Malformed::Invalid("an xid that is out of order"))?;
        let outcome = if code == 0 { Ok(Reply::decode(op, frame)?) } else { Err(Code(code)) };
        Ok(is_wanted.then_some(Incoming::Answer(Answer { zxid, outcome })))
    }

    /// Polls for a frame, and writes pending output. A write error is left for the read side to meet, after the frames
    /// that have already arrived.
    fn poll_frame(&mut self, context: &mut Context<'_>) -> Poll<Result<Bytes, ConnectionError>> {
        while !self.output.is_empty()
            && let Poll::Ready(Ok(sent @ 1..)) = Pin::new(&mut self.socket).poll_write(context, &self.output)
        {
            self.output.drain(..sent);
        }
        _ = Pin::new(&mut self.socket).poll_flush(context);
        loop {
            if let Some(frame) = take_frame(&mut self.input, FRAME_BYTES_MAX)? {
                return Poll::Ready(Ok(frame));
            }
            self.input.reserve(READ_BYTES);
            if std::task::ready!(pin!(self.socket.read_buf(&mut self.input)).poll(context))? == 0 {
                return Poll::Ready(Err(ConnectionError::Closed));
            }
            self.silent_since = R::now();
        }
    }
}
