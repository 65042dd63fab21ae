//! Reads a connection's first bytes: detects TLS, does the handshake, and detects the version of HTTP.

use std::io;
use std::net::IpAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use quorate_rt::Socket;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf};

use super::http2::PREFACE as HTTP2_PREFACE;
use crate::tls::{Acceptor, ClientCertNames};

const TLS_HANDSHAKE_RECORD: u8 = 22;

/// Whether a port accepts plaintext, TLS, or both.
#[derive(Clone)]
pub struct PortProtocols {
    pub takes_plain: bool,
    pub tls: Option<Arc<Acceptor>>,
}

/// A connection after any TLS handshake, with its first bytes read.
pub struct Opened {
    pub socket: Peeked,
    pub tls: bool,
    pub certified: ClientCertNames,
}

impl Opened {
    pub fn is_http2(&self) -> bool {
        self.socket.seen.starts_with(HTTP2_PREFACE)
    }
}

impl PortProtocols {
    /// Does the TLS handshake, if any, and reads until the version of HTTP is clear.
    /// No other protocol that is served begins like HTTP/2 or TLS.
    pub async fn open(&self, socket: Socket, remote: Option<IpAddr>) -> io::Result<Opened> {
        let mut socket = Peeked { socket, seen: Vec::new() };
        socket.peek_more().await?;
        let mut opened = match &self.tls {
            Some(acceptor) if socket.seen.starts_with(&[TLS_HANDSHAKE_RECORD]) || !self.takes_plain => {
                let (socket, certified) = acceptor.accept(Box::new(socket), remote).await?;
                Opened { socket: Peeked { socket, seen: Vec::new() }, tls: true, certified }
            }
            _ => Opened { socket, tls: false, certified: ClientCertNames::default() },
        };
        while opened.socket.seen.len() < HTTP2_PREFACE.len() && HTTP2_PREFACE.starts_with(&opened.socket.seen) {
            opened.socket.peek_more().await?;
        }
        Ok(opened)
    }
}

/// A socket that gives its reader the bytes that were peeked at, before any others.
pub struct Peeked {
    socket: Socket,
    seen: Vec<u8>,
}

impl Peeked {
    async fn peek_more(&mut self) -> io::Result<()> {
        match self.socket.read_buf(&mut self.seen).await? {
            0 => Err(io::ErrorKind::UnexpectedEof.into()),
            _ => Ok(()),
        }
    }
}

impl AsyncRead for Peeked {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context<'_>, into: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        if self.seen.is_empty() {
            return Pin::new(&mut self.socket).poll_read(context, into);
        }
        let length = self.seen.len().min(into.remaining());
        into.put_slice(self.seen.drain(..length).as_slice());
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Peeked {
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
