//! Loopback ports that stay a test's own while its servers stop and start.

use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::ops::Range;

use quorate_log::url::Url;

/// Below the range from which systems give ports to outgoing connections.
const CANDIDATES: Range<u16> = 24_000..32_000;

/// The UDP port of the same number serves as a lock that other test processes see, and that dies with this one.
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

    /// On another loopback address, since the lock has this one's UDP port.
    pub fn for_dns(&self) -> SocketAddr {
        (Ipv4Addr::new(127, 0, 0, 2), self.number).into()
    }

    pub fn url(&self) -> Url {
        Url::http(Ipv4Addr::LOCALHOST.to_string(), self.number)
    }
}
