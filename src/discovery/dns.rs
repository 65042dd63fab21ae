//! DNS over UDP and TCP.

use std::io::{self, IoSlice, IoSliceMut};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::Duration;

use nix::sys::socket::sockopt::{Ipv4PacketInfo, Ipv6RecvPacketInfo};
use nix::sys::socket::{ControlMessage, ControlMessageOwned, MsgFlags, SockaddrStorage, recvmsg, sendmsg, setsockopt};
use quorate_host::runtime::Tokio;
use quorate_host::workers::Spawner;
use quorate_node::discovery::dns::Dns;
use quorate_state::discovery::dns::Protocol;
use tokio::io::{AsyncReadExt, AsyncWriteExt, Interest};
use tokio::net::{TcpListener, TcpStream, UdpSocket};
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};

/// The most UDP queries in progress. Further ones wait in the system's buffers.
const DATAGRAMS_MAX: usize = 1024;
/// The most TCP connections. They count against the descriptors that a member keeps for its own use.
const CONNECTIONS_MAX: usize = 32;
const QUERY_BYTES_MAX: usize = 4096;
/// The time limit for one query and its answer over TCP.
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(3);
const ERROR_PAUSE: Duration = Duration::from_millis(10);

#[derive(Debug, thiserror::Error)]
#[error("cannot listen for DNS on {address}: {error}; stop the program that has the port, or choose another")]
pub struct DnsPortError {
    address: SocketAddr,
    error: io::Error,
}

/// The bound UDP and TCP sockets for DNS. They stay open while a member restarts in the same process.
pub struct DnsPort {
    datagrams: std::net::UdpSocket,
    connections: std::net::TcpListener,
}

impl DnsPort {
    pub fn bind(address: SocketAddr) -> Result<Self, DnsPortError> {
        let bind = || {
            let (datagrams, connections) = (std::net::UdpSocket::bind(address)?, std::net::TcpListener::bind(address)?);
            if address.is_ipv4() {
                setsockopt(&datagrams, Ipv4PacketInfo, &true)?;
            } else {
                setsockopt(&datagrams, Ipv6RecvPacketInfo, &true)?;
            }
            datagrams.set_nonblocking(true)?;
            connections.set_nonblocking(true).map(|()| Self { datagrams, connections })
        };
        bind().map_err(|error| DnsPortError { address, error })
    }

    /// Starts answering queries on `workers`, until those stop.
    pub fn serve(&self, dns: Dns<Tokio>, workers: &Spawner) -> io::Result<()> {
        let (datagrams, connections, other) = (self.datagrams.try_clone()?, self.connections.try_clone()?, dns.clone());
        let report =
            |outcome: io::Result<()>| outcome.unwrap_or_else(|error| tracing::error!("DNS has stopped: {error}"));
        workers.spawn(async move { report(serve_datagrams(datagrams, dns).await) });
        workers.spawn(async move { report(serve_connections(connections, other).await) });
        Ok(())
    }
}

/// The address that a query was sent to. A client drops a reply from any other, as RFC 2181 allows in section 4.
#[derive(Clone, Copy)]
enum Destination {
    V4(libc::in_pktinfo),
    V6(libc::in6_pktinfo),
}

impl Destination {
    fn ip(self) -> IpAddr {
        match self {
            Self::V4(info) => Ipv4Addr::from(info.ipi_spec_dst.s_addr.to_ne_bytes()).into(),
            Self::V6(info) => IpAddr::from(info.ipi6_addr.s6_addr).to_canonical(),
        }
    }
}

fn receive(socket: &UdpSocket, buffer: &mut [u8]) -> io::Result<(usize, SockaddrStorage, Destination)> {
    let (mut buffers, mut control) = ([IoSliceMut::new(buffer)], nix::cmsg_space!(libc::in6_pktinfo));
    let received = recvmsg(socket.as_raw_fd(), &mut buffers, Some(&mut control), MsgFlags::empty())?;
    // The routing table picks the interface for the reply.
    let destination = received.cmsgs()?.find_map(|message| match message {
        ControlMessageOwned::Ipv4PacketInfo(info) => Some(Destination::V4(libc::in_pktinfo { ipi_ifindex: 0, ..info })),
        ControlMessageOwned::Ipv6PacketInfo(info) => {
            Some(Destination::V6(libc::in6_pktinfo { ipi6_ifindex: 0, ..info }))
        }
        _ => None,
    });
    let (client, destination) = received.address.zip(destination).ok_or(io::ErrorKind::InvalidData)?;
    Ok((received.bytes, client, destination))
}

fn send(socket: &UdpSocket, reply: &[u8], client: &SockaddrStorage, from: Destination) -> io::Result<usize> {
    let source = match &from {
        Destination::V4(info) => ControlMessage::Ipv4PacketInfo(info),
        Destination::V6(info) => ControlMessage::Ipv6PacketInfo(info),
    };
    Ok(sendmsg(socket.as_raw_fd(), &[IoSlice::new(reply)], &[source], MsgFlags::empty(), Some(client))?)
}

async fn serve_datagrams(socket: std::net::UdpSocket, dns: Dns<Tokio>) -> io::Result<()> {
    let (socket, permits) = (Arc::new(UdpSocket::from_std(socket)?), Arc::new(Semaphore::new(DATAGRAMS_MAX)));
    let mut buffer = vec![0; QUERY_BYTES_MAX];
    while let Ok(permit) = permits.clone().acquire_owned().await {
        let Ok((length, client, here)) = socket.async_io(Interest::READABLE, || receive(&socket, &mut buffer)).await
        else {
            sleep(ERROR_PAUSE).await;
            continue;
        };
        let (query, socket, dns) = (buffer[..length].to_vec(), socket.clone(), dns.clone());
        tokio::spawn(async move {
            if let Some(reply) = dns.answer(&query, Protocol::Udp, here.ip()).await {
                socket.async_io(Interest::WRITABLE, || send(&socket, &reply, &client, here)).await.ok();
            }
            drop(permit);
        });
    }
    Ok(())
}

async fn serve_connections(listener: std::net::TcpListener, dns: Dns<Tokio>) -> io::Result<()> {
    let (listener, permits) = (TcpListener::from_std(listener)?, Arc::new(Semaphore::new(CONNECTIONS_MAX)));
    while let Ok(permit) = permits.clone().acquire_owned().await {
        let Ok((mut socket, _)) = listener.accept().await else {
            sleep(ERROR_PAUSE).await;
            continue;
        };
        let (dns, permits) = (dns.clone(), permits.clone());
        tokio::spawn(async move {
            // Close after one answer if all permits are taken, since other clients may be waiting.
            while matches!(timeout(CONNECTION_TIMEOUT, exchange(&mut socket, &dns)).await, Ok(Ok(())))
                && permits.available_permits() > 0
            {}
            drop(permit);
        });
    }
    Ok(())
}

async fn exchange(socket: &mut TcpStream, dns: &Dns<Tokio>) -> io::Result<()> {
    let mut query = vec![0; socket.read_u16().await?.into()];
    socket.read_exact(&mut query).await?;
    let reply = dns
        .answer(&query, Protocol::Tcp, socket.local_addr()?.ip().to_canonical())
        .await
        .ok_or(io::ErrorKind::InvalidData)?;
    socket.write_all(&[&(reply.len() as u16).to_be_bytes()[..], &reply].concat()).await
}
