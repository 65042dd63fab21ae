//! Loopback ports that stay reserved for a test while its servers stop and start.

use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::ops::Range;

use quorate_log::url::Url;

/// The ports to choose from. They lie below the range that systems use for outgoing connections.
const CANDIDATES: Range<u16> = 24_000..32_000;

/// A reserved TCP port. The UDP port of the same number is its lock, which other test processes see and which is
/// released when this process ends.
pub struct Port {
    pub number: u16,
    _lock: UdpSocket,
}

impl Port {
    pub fn reserve() -> Self {
        Self::reserve_in_a_row(1).remove(0)
    }

    pub fn reserve_in_a_row(count: u16) -> Vec<Self> {
        let firsts = std::iter::repeat_with(|| rand::random_range(CANDIDATES)).take(CANDIDATES.len());
        firsts.filter_map(|first| (first..first + count).map(Self::take).collect()).next().expect("no free port")
    }

    fn take(number: u16) -> Option<Self> {
        let address = SocketAddr::from((Ipv4Addr::LOCALHOST, number));
        let lock = UdpSocket::bind(address).ok()?;
        // The probe never listens: a child forked just now would hold it open, and keep the server out.
        let probe = tokio::net::TcpSocket::new_v4().unwrap();
        probe.set_reuseaddr(true).unwrap();
        probe.bind(address).ok().map(|()| Self { number, _lock: lock })
    }

    pub fn address(&self) -> SocketAddr {
        (Ipv4Addr::LOCALHOST, self.number).into()
    }

    /// An address for a DNS server. It uses another loopback address, since the lock holds the UDP port on 127.0.0.1.
    pub fn for_dns(&self) -> SocketAddr {
        (Ipv4Addr::new(127, 0, 0, 2), self.number).into()
    }

    pub fn url(&self) -> Url {
        Url::http(Ipv4Addr::LOCALHOST.to_string(), self.number)
    }
}
