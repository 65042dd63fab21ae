//! Binds TCP ports and Unix sockets, and accepts their connections.

use std::net::{Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::os::unix::fs::FileTypeExt;
use std::time::Duration;
use std::{fs, io};

use quorate_log::url::{Location, Url};
use quorate_rt::Socket;
use socket2::{Domain, SockAddr, SockRef, TcpKeepalive, Type};
use tokio::net::{TcpListener, TcpStream, UnixListener, UnixStream};

use crate::net::sockets::LocalEnd;

const BACKLOG: i32 = 4096;
/// The idle time before the first TCP keepalive probe, and between probes.
const TCP_KEEPALIVE: Duration = Duration::from_secs(30);
/// The limit on a socket's unsent bytes. By default Linux queues megabytes, and a slow client would have to read a
/// third of them before it seemed to make progress.
#[cfg(target_os = "linux")]
const QUEUED_BYTES_MAX: u32 = 256 << 10;

#[derive(Debug, thiserror::Error)]
#[error("cannot listen on {url}: {error}; {}", match (.error.kind(), &.url.location) {
    (io::ErrorKind::AddrInUse, Location::Tcp { .. }) => "stop the program that has the port, or choose another",
    (io::ErrorKind::AddrInUse, Location::Unix(_)) => "another program or file has that path, so choose another",
    (_, Location::Tcp { .. }) => "give an address of this machine, and a port that this user may open",
    (_, Location::Unix(_)) => "give a short path, in a folder that this user can write",
})]
pub struct ListenError {
    pub(super) url: Url,
    pub(super) error: io::Error,
}

/// A bound TCP port or Unix socket. It stays bound while a member restarts in the same process, and connections wait.
pub struct Port {
    socket: socket2::Socket,
    pub(super) url: Url,
    pub(super) takes_plain: bool,
    pub(super) takes_tls: bool,
}

impl Port {
    /// Binds the URLs. Those that differ only in their use of TLS share a port.
    pub fn bind_all(urls: &[Url], reuse_port: bool) -> Result<Vec<Self>, ListenError> {
        let mut ports = Vec::<Self>::new();
        for url in urls {
            if ports.iter().any(|port| port.url.location == url.location) {
                continue;
            }
            let socket = match &url.location {
                Location::Tcp { .. } => bind_tcp(&url.location.to_string(), reuse_port),
                Location::Unix(path) => bind_unix(path),
            };
            let takes = |tls| urls.iter().any(|other| other.location == url.location && other.tls == tls);
            let socket = socket.map_err(|error| ListenError { url: url.clone(), error })?;
            ports.push(Self { socket, url: url.clone(), takes_plain: takes(false), takes_tls: takes(true) });
        }
        Ok(ports)
    }

    /// The TCP port number, or zero for a Unix socket.
    pub fn number(&self) -> u16 {
        self.socket.local_addr().ok().and_then(|address| address.as_socket()).map_or(0, |address| address.port())
    }

    pub(super) fn register(&self) -> io::Result<RegisteredListener> {
        let socket = self.socket.try_clone()?;
        socket.set_nonblocking(true)?;
        match self.url.location {
            Location::Tcp { .. } => TcpListener::from_std(socket.into()).map(RegisteredListener::Tcp),
            Location::Unix(_) => {
                UnixListener::from_std(std::os::fd::OwnedFd::from(socket).into()).map(RegisteredListener::Unix)
            }
        }
    }
}

impl Drop for Port {
    fn drop(&mut self) {
        // Closing is not enough, since a child that an embedding program has just forked holds the socket too.
        self.socket.shutdown(std::net::Shutdown::Both).ok();
        if let Location::Unix(path) = &self.url.location {
            fs::remove_file(path).ok();
        }
    }
}

/// Binds a TCP port. A host name's IPv4 address is preferred, since clients of `localhost` try that first.
fn bind_tcp(authority: &str, reuse_port: bool) -> io::Result<socket2::Socket> {
    let address = authority.to_socket_addrs()?.min_by_key(SocketAddr::is_ipv6);
    let address = address.ok_or(io::ErrorKind::AddrNotAvailable)?;
    if !address.ip().is_unspecified() {
        return listen_at(address, reuse_port);
    }
    // As in etcd, `0.0.0.0` and `[::]` each listen on both IPv4 and IPv6, where the system has both.
    match listen_at((Ipv6Addr::UNSPECIFIED, address.port()).into(), reuse_port) {
        Err(error) if error.kind() != io::ErrorKind::AddrInUse => listen_at(address, reuse_port),
        both => both,
    }
}

fn listen_at(address: SocketAddr, reuse_port: bool) -> io::Result<socket2::Socket> {
    let socket = socket2::Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.set_reuse_address(true)?;
    socket.set_reuse_port(reuse_port)?;
    socket.bind(&address.into())?;
    socket.listen(BACKLOG).map(|()| socket)
}

/// Binds a Unix socket. It replaces the file that a killed process left, but not a live socket or another kind of file.
fn bind_unix(path: &str) -> io::Result<socket2::Socket> {
    let is_socket = fs::symlink_metadata(path).is_ok_and(|file| file.file_type().is_socket());
    let refused = |error: io::Error| error.kind() == io::ErrorKind::ConnectionRefused;
    if is_socket && std::os::unix::net::UnixStream::connect(path).is_err_and(refused) {
        fs::remove_file(path)?;
    }
    let socket = socket2::Socket::new(Domain::UNIX, Type::STREAM, None)?;
    socket.bind(&SockAddr::unix(path)?)?;
    socket.listen(BACKLOG).map(|()| socket)
}

/// A port that is registered with one tokio runtime.
pub(super) enum RegisteredListener {
    Tcp(TcpListener),
    Unix(UnixListener),
}

/// An accepted connection that is not yet registered with a tokio runtime.
pub(super) enum UnregisteredSocket {
    Tcp(std::net::TcpStream),
    Unix(std::os::unix::net::UnixStream),
}

impl UnregisteredSocket {
    pub fn register(self) -> io::Result<Socket> {
        Ok(match self {
            Self::Tcp(socket) => Box::new(TcpStream::from_std(socket)?),
            Self::Unix(socket) => Box::new(UnixStream::from_std(socket)?),
        })
    }
}

pub(super) struct Accepted {
    pub socket: UnregisteredSocket,
    pub origin: Origin,
}

pub(super) struct Origin {
    /// The client's address, or `None` on a Unix socket.
    pub address: Option<SocketAddr>,
    /// The connection came to a loopback address or a Unix socket.
    pub loopback: bool,
    pub local_end: Option<LocalEnd>,
}

impl RegisteredListener {
    pub async fn accept(&self) -> io::Result<Accepted> {
        match self {
            Self::Tcp(listener) => {
                let (socket, remote) = listener.accept().await?;
                let keepalive = TcpKeepalive::new().with_time(TCP_KEEPALIVE).with_interval(TCP_KEEPALIVE);
                socket.set_nodelay(true).and_then(|()| SockRef::from(&socket).set_tcp_keepalive(&keepalive)).ok();
                #[cfg(target_os = "linux")]
                SockRef::from(&socket).set_tcp_notsent_lowat(QUEUED_BYTES_MAX).ok();
                let [client, server] =
                    [remote, socket.local_addr()?].map(|end| SocketAddr::new(end.ip().to_canonical(), end.port()));
                let loopback = server.ip().is_loopback();
                let is_local = loopback || client.ip().is_loopback() || client.ip() == server.ip();
                let local_end = is_local.then(|| LocalEnd::Tcp { client, server, uid: Default::default() });
                let origin = Origin { address: Some(client), loopback, local_end };
                Ok(Accepted { socket: UnregisteredSocket::Tcp(socket.into_std()?), origin })
            }
            Self::Unix(listener) => {
                let (socket, _) = listener.accept().await?;
                let local_end = Some(LocalEnd::Unix { uid: socket.peer_cred()?.uid() });
                let origin = Origin { address: None, loopback: true, local_end };
                Ok(Accepted { socket: UnregisteredSocket::Unix(socket.into_std()?), origin })
            }
        }
    }
}
