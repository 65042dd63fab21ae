//! What the system says of this machine.

use std::fs;
use std::io;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs, UdpSocket};

use crate::core::services::spec::Resources;
use crate::core::url::{Place, Url};

pub(super) const MARKER_VARIABLE: &str = "QUORATE_RUN";

pub fn capacity() -> Resources {
    let cores = std::thread::available_parallelism().map_or(1, usize::from) as u64;
    // SAFETY: the calls take numbers only.
    let [pages, page_bytes] =
        [libc::_SC_PHYS_PAGES, libc::_SC_PAGESIZE].map(|name| unsafe { libc::sysconf(name) }.max(0) as u64);
    Resources { millicores: cores * 1000, memory_bytes: pages * page_bytes }
}

/// The one from which `server` would be reached. Nothing is sent.
pub fn address_towards(server: &Url) -> io::Result<IpAddr> {
    let Place::Tcp { port, .. } = server.place else { return Ok([127, 0, 0, 1].into()) };
    let there =
        (server.host_name(), port).to_socket_addrs()?.min_by_key(SocketAddr::is_ipv6).ok_or(io::ErrorKind::NotFound)?;
    let any: IpAddr = if there.is_ipv4() { [0; 4].into() } else { [0_u16; 8].into() };
    let socket = UdpSocket::bind((any, 0))?;
    socket.connect(there)?;
    Ok(socket.local_addr()?.ip())
}

/// Whether the group is still an instance's, and not that of a stranger who has got the same id.
pub(super) fn has_marked_member(group: u32, marker: &str) -> bool {
    let (group, mark) = (group.to_string(), format!("{MARKER_VARIABLE}={marker}"));
    fs::read_dir("/proc").into_iter().flatten().flatten().any(|process| {
        let read = |file| fs::read(process.path().join(file)).unwrap_or_default();
        let stat = read("stat");
        // The fields follow the program's name, which is in brackets and can hold anything.
        let mut fields = stat.rsplit(|&byte| byte == b')').next().unwrap_or_default().split(|&byte| byte == b' ');
        fields.nth(3) == Some(group.as_bytes())
            && read("environ").split(|&byte| byte == 0).any(|pair| pair == mark.as_bytes())
    })
}
