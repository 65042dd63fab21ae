//! Facts about this machine: its capacity and its addresses.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs, UdpSocket};

use quorate_log::url::{Location, Url};
use quorate_state::services::spec::Resources;

/// Addresses reserved for documentation, which therefore lie along the default route.
const ANYWHERE: [IpAddr; 2] =
    [IpAddr::V4(Ipv4Addr::new(203, 0, 113, 1)), IpAddr::V6(Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 1))];

pub fn capacity() -> Resources {
    let cores = std::thread::available_parallelism().map_or(1, usize::from) as u64;
    // SAFETY: the calls take numbers only.
    let [pages, page_bytes] =
        [libc::_SC_PHYS_PAGES, libc::_SC_PAGESIZE].map(|name| unsafe { libc::sysconf(name) }.max(0) as u64);
    Resources { millicores: cores * 1000, memory_bytes: pages * page_bytes }
}

/// Returns the first local address that routes to one of `servers` and is not loopback, or else a loopback address.
/// With `has_remote_clients`, a server on loopback has clients on other machines too, so the default route is tried
/// as well. No packet is sent.
pub fn address_towards(servers: &[Url], has_remote_clients: bool) -> IpAddr {
    let resolve = |server: &Url| match server.location {
        Location::Tcp { port, .. } => {
            (server.host_name(), port).to_socket_addrs().ok()?.min_by_key(SocketAddr::is_ipv6)
        }
        Location::Unix(_) => None,
    };
    let source = |there: SocketAddr| {
        let any: IpAddr = if there.is_ipv4() { [0; 4].into() } else { [0_u16; 8].into() };
        let socket = UdpSocket::bind((any, 0)).ok()?;
        socket.connect(there).and_then(|()| socket.local_addr()).ok().map(|here| here.ip())
    };
    let afar = ANYWHERE.into_iter().filter(|_| has_remote_clients).map(|ip| SocketAddr::new(ip, 9));
    let mut loopback = None;
    for here in servers.iter().filter_map(resolve).chain(afar).filter_map(source) {
        if !here.is_loopback() {
            return here;
        }
        loopback.get_or_insert(here);
    }
    loopback.unwrap_or(Ipv4Addr::LOCALHOST.into())
}

pub fn has_address(address: IpAddr) -> bool {
    !UdpSocket::bind((address, 0)).is_err_and(|error| error.kind() == io::ErrorKind::AddrNotAvailable)
}
