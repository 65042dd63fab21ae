//! HTTP/1.1 on a connection that is kept alive. A request is one write, and its response is read into one small buffer,
//! since a load generator that shares its machine with the servers has to cost less than they do.

use std::io::{self, Write as _};
use std::sync::Arc;
use std::time::Duration;

use bytes::{Buf, Bytes, BytesMut};
use httparse::Status::Complete;
use quorate_host::net::dial;
use quorate_host::tls::Connector;
use quorate_log::url::Url;
use quorate_rt::{Dial, Socket};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::{sleep, timeout};
use tonic::Status;

use crate::consul::source::Source;

pub const ANSWER_TIMEOUT: Duration = Duration::from_secs(60);
/// The pause after a failure to connect, without which a client would fail many thousand times a second.
const RECONNECT_PAUSE: Duration = Duration::from_millis(100);
const HEADERS_MAX: usize = 32;
const READ_BYTES: usize = 1024;
const ANSWER_BYTES_MAX: usize = 64 << 20;
const ERROR_CHARACTERS_MAX: usize = 200;

/// A server of Consul's API, with what is needed to connect to it.
pub struct Server {
    url: Url,
    tls: Arc<Connector>,
    /// The headers that every request has.
    headers: String,
}

impl Server {
    pub fn new(Source { url, token, tls }: Source) -> Result<Arc<Self>, &'static str> {
        let mut headers = format!("Host: {}\r\n", dial::authority(&url));
        if let Some(token) = token {
            http::HeaderValue::from_str(&token).map_err(|_| "the token is not plain text")?;
            headers += &format!("X-Consul-Token: {token}\r\n");
        }
        Ok(Arc::new(Self { url, tls, headers }))
    }
}

pub struct Answer {
    pub status: u16,
    /// `X-Consul-Index`, or zero.
    pub index: u64,
    pub body: Bytes,
}

/// A connection that opens at its first request, and again after a failure.
pub struct Connection {
    server: Arc<Server>,
    socket: Option<Socket>,
    request: Vec<u8>,
    received: BytesMut,
}

impl Connection {
    pub fn new(server: &Arc<Server>) -> Self {
        Self { server: server.clone(), socket: None, request: Vec::new(), received: BytesMut::new() }
    }

    /// Makes a request for `/v1/kv/<target>`. A status other than 200 is an error.
    pub async fn call(&mut self, method: &str, target: &str, body: &[u8]) -> Result<Answer, Status> {
        let answer = timeout(ANSWER_TIMEOUT, self.call_without_timeout(method, target, body)).await;
        answer.unwrap_or_else(|_| Err(Status::deadline_exceeded(format!("{} does not answer", self.server.url))))
    }

    pub async fn call_without_timeout(&mut self, method: &str, target: &str, body: &[u8]) -> Result<Answer, Status> {
        let answer = self.exchange(method, target, body).await;
        let url = &self.server.url;
        let answer = answer.map_err(|error| Status::unavailable(format!("cannot reach {url}: {error}")))?;
        if answer.status != 200 {
            let text = String::from_utf8_lossy(&answer.body);
            let text = text.trim();
            return Err(Status::unknown(format!("{url} answered {}: {text:.ERROR_CHARACTERS_MAX$}", answer.status)));
        }
        Ok(answer)
    }

    /// The socket is put back only after a whole response, so a failed or abandoned request closes it.
    async fn exchange(&mut self, method: &str, target: &str, body: &[u8]) -> io::Result<Answer> {
        let Server { url, tls, headers } = &*self.server;
        let mut socket = match self.socket.take() {
            Some(socket) => socket,
            None => match tls.clone().dial(url.clone()).await {
                Ok(socket) => socket,
                Err(error) => {
                    sleep(RECONNECT_PAUSE).await;
                    return Err(error);
                }
            },
        };
        self.request.clear();
        write!(self.request, "{method} /v1/kv/{target} HTTP/1.1\r\n{headers}Content-Length: {}\r\n\r\n", body.len())?;
        self.request.extend_from_slice(body);
        socket.write_all(&self.request).await?;
        socket.flush().await?;
        self.received.clear();
        loop {
            self.received.reserve(READ_BYTES);
            if socket.read_buf(&mut self.received).await? == 0 {
                return Err(io::Error::other("the server has closed the connection"));
            } else if let Some(answer) = parse(&mut self.received)? {
                self.socket = Some(socket);
                return Ok(answer);
            } else if self.received.len() > ANSWER_BYTES_MAX {
                return Err(io::Error::other("its answer is too long"));
            }
        }
    }
}

/// Takes a response from `received`, if all of it is there.
fn parse(received: &mut BytesMut) -> io::Result<Option<Answer>> {
    let mut headers = [httparse::EMPTY_HEADER; HEADERS_MAX];
    let mut head = httparse::Response::new(&mut headers);
    let Complete(head_bytes) = head.parse(received).map_err(io::Error::other)? else { return Ok(None) };
    let number = |name: &str| {
        let header = head.headers.iter().find(|header| header.name.eq_ignore_ascii_case(name))?;
        str::from_utf8(header.value).ok()?.parse::<u64>().ok()
    };
    let (status, index) = (head.code.unwrap_or_default(), number("x-consul-index").unwrap_or_default());
    let body = match number("content-length") {
        Some(length) if ((received.len() - head_bytes) as u64) < length => None,
        Some(length) => {
            received.advance(head_bytes);
            Some(received.split_to(length as usize).freeze())
        }
        None => join_chunks(&received[head_bytes..])?,
    };
    Ok(body.map(|body| Answer { status, index, body }))
}

/// Consul sends a body of more than 2 KiB in chunks.
fn join_chunks(mut rest: &[u8]) -> io::Result<Option<Bytes>> {
    let mut body = Vec::new();
    loop {
        let size = httparse::parse_chunk_size(rest).map_err(|_| io::Error::other("its answer has no length"))?;
        let Complete((start, length)) = size else { return Ok(None) };
        let Some((chunk, [_, _, later @ ..])) = rest[start..].split_at_checked(length as usize) else {
            return Ok(None);
        };
        if chunk.is_empty() {
            return Ok(Some(body.into()));
        }
        body.extend_from_slice(chunk);
        rest = later;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_response_is_taken_only_when_it_is_whole() {
        for rest in
            ["Content-Length: 4\r\n\r\ntrue", "Transfer-Encoding: chunked\r\n\r\n1\r\nt\r\n3\r\nrue\r\n0\r\n\r\n"]
        {
            let response = format!("HTTP/1.1 200 OK\r\nX-Consul-Index: 7\r\n{rest}");
            for length in 0..response.len() {
                assert!(parse(&mut response[..length].into()).unwrap().is_none(), "{length}");
            }
            let answer = parse(&mut response[..].into()).unwrap().unwrap();
            assert_eq!((answer.status, answer.index, &answer.body[..]), (200, 7, &b"true"[..]));
        }
    }
}
