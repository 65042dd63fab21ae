//! DNS over UDP and TCP.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream, UdpSocket};
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};

use super::runtime::Tokio;
use super::workers::Spawner;
use crate::core::dns::Carrier;
use crate::node::dns::Dns;

/// Beyond these, queries wait in the system's buffers.
const DATAGRAMS_MAX: usize = 1024;
/// They come out of the descriptors that a member keeps for its own use.
const CONNECTIONS_MAX: usize = 32;
const QUERY_BYTES_MAX: usize = 4096;
/// For one query and its answer.
const CONNECTION_PATIENCE: Duration = Duration::from_secs(3);
const ERROR_PAUSE: Duration = Duration::from_millis(10);

#[derive(Debug, thiserror::Error)]
#[error("cannot listen for DNS on {address}: {error}; stop the program that has the port, or choose another")]
pub struct DnsPortError {
    address: SocketAddr,
    error: io::Error,
}

/// It outlives a member's restart.
pub struct DnsPort {
    datagrams: std::net::UdpSocket,
    connections: std::net::TcpListener,
}

impl DnsPort {
    pub fn bind(address: SocketAddr) -> Result<Self, DnsPortError> {
        let bind = || {
            let (datagrams, connections) = (std::net::UdpSocket::bind(address)?, std::net::TcpListener::bind(address)?);
            datagrams.set_nonblocking(true)?;
            connections.set_nonblocking(true).map(|()| Self { datagrams, connections })
        };
        bind().map_err(|error| DnsPortError { address, error })
    }

    /// It serves until the workers stop.
    pub fn serve(&self, dns: Dns<Tokio>, workers: &Spawner) -> io::Result<()> {
        let (datagrams, connections, other) = (self.datagrams.try_clone()?, self.connections.try_clone()?, dns.clone());
        let report =
            |outcome: io::Result<()>| outcome.unwrap_or_else(|error| tracing::error!("DNS has stopped: {error}"));
        workers.spawn(async move { report(serve_datagrams(datagrams, dns).await) });
        workers.spawn(async move { report(serve_connections(connections, other).await) });
        Ok(())
    }
}

async fn serve_datagrams(socket: std::net::UdpSocket, dns: Dns<Tokio>) -> io::Result<()> {
    let (socket, seats) = (Arc::new(UdpSocket::from_std(socket)?), Arc::new(Semaphore::new(DATAGRAMS_MAX)));
    let mut buffer = vec![0; QUERY_BYTES_MAX];
    while let Ok(seat) = seats.clone().acquire_owned().await {
        let Ok((length, client)) = socket.recv_from(&mut buffer).await else {
            sleep(ERROR_PAUSE).await;
            continue;
        };
        let (query, socket, dns) = (buffer[..length].to_vec(), socket.clone(), dns.clone());
        tokio::spawn(async move {
            if let Some(reply) = dns.answer(&query, Carrier::Udp).await {
                socket.send_to(&reply, client).await.ok();
            }
            drop(seat);
        });
    }
    Ok(())
}

async fn serve_connections(listener: std::net::TcpListener, dns: Dns<Tokio>) -> io::Result<()> {
    let (listener, seats) = (TcpListener::from_std(listener)?, Arc::new(Semaphore::new(CONNECTIONS_MAX)));
    while let Ok(seat) = seats.clone().acquire_owned().await {
        let Ok((mut socket, _)) = listener.accept().await else {
            sleep(ERROR_PAUSE).await;
            continue;
        };
        let (dns, seats) = (dns.clone(), seats.clone());
        tokio::spawn(async move {
            // While others may be waiting, a connection gets one answer.
            while matches!(timeout(CONNECTION_PATIENCE, exchange(&mut socket, &dns)).await, Ok(Ok(())))
                && seats.available_permits() > 0
            {}
            drop(seat);
        });
    }
    Ok(())
}

async fn exchange(socket: &mut TcpStream, dns: &Dns<Tokio>) -> io::Result<()> {
    let mut query = vec![0; socket.read_u16().await?.into()];
    socket.read_exact(&mut query).await?;
    let reply = dns.answer(&query, Carrier::Tcp).await.ok_or(io::ErrorKind::InvalidData)?;
    socket.write_all(&[&(reply.len() as u16).to_be_bytes()[..], &reply].concat()).await
}
