//! Works out which program answers at an instance's address, from the sockets that listen on its port.

use core::net::IpAddr;

/// A socket that listens on an instance's port.
#[derive(Clone, Copy, Debug)]
pub struct Socket {
    pub address: IpAddr,
    pub is_tcp: bool,
    /// Whether one of the instance's processes holds the socket.
    pub is_own: bool,
}

/// Who listens at an instance's address: the instance itself, another program, or nobody.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Listener {
    Own,
    Foreign,
    /// The instance listens on the port, but at this other address of the machine.
    OwnElsewhere(IpAddr),
    ForeignElsewhere,
    Nobody,
}

pub fn listener_at(address: IpAddr, sockets: &[Socket]) -> Listener {
    // The kernel gives a connection to the socket that matches it most closely.
    let closeness = |socket: &Socket| match socket.address {
        bound if bound == address => Some(2),
        bound if bound.is_unspecified() && bound.is_ipv4() == address.is_ipv4() => Some(1),
        bound => (bound.is_unspecified() && bound.is_ipv6()).then_some(0),
    };
    // Ignore other programs' UDP sockets: they may just be clients, and do not keep a TCP server from the port.
    let servers = || sockets.iter().filter(|socket| socket.is_tcp || socket.is_own);
    let closest = servers().filter_map(|socket| Some((socket.is_tcp, closeness(socket)?, !socket.is_own))).max();
    match (closest, servers().max_by_key(|socket| socket.is_own)) {
        (Some((.., false)), _) => Listener::Own,
        (Some((.., true)), _) => Listener::Foreign,
        (None, Some(socket)) if socket.is_own => Listener::OwnElsewhere(socket.address),
        (None, Some(_)) => Listener::ForeignElsewhere,
        (None, None) => Listener::Nobody,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_socket_that_a_client_would_reach_decides() {
        let tcp = |address: &str, is_own| Socket { address: address.parse().unwrap(), is_tcp: true, is_own };
        let udp = |address, is_own| Socket { is_tcp: false, ..tcp(address, is_own) };
        for (sockets, expected) in [
            (vec![], Listener::Nobody),
            (vec![tcp("::", true)], Listener::Own),
            (vec![tcp("::", false), tcp("0.0.0.0", true)], Listener::Own),
            (vec![tcp("0.0.0.0", true), tcp("10.0.0.1", false)], Listener::Foreign),
            (vec![tcp("10.0.0.1", true), tcp("10.0.0.1", false)], Listener::Foreign),
            (vec![tcp("127.0.0.1", true)], Listener::OwnElsewhere([127, 0, 0, 1].into())),
            (vec![tcp("127.0.0.1", false)], Listener::ForeignElsewhere),
            (vec![udp("0.0.0.0", true)], Listener::Own),
            (vec![udp("0.0.0.0", false)], Listener::Nobody),
            (vec![udp("10.0.0.1", true), tcp("0.0.0.0", false)], Listener::Foreign),
        ] {
            assert_eq!(listener_at([10, 0, 0, 1].into(), &sockets), expected, "{sockets:?}");
        }
    }
}
