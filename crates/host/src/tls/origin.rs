//! Whether a peer connects from a host that its certificate names.

use std::ffi::CStr;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};

use super::x509::Certificate;

const HOST_NAME_BYTES_MAX: usize = 1025;

/// Whether the certificate names the address `remote`, directly or through DNS, which blocks.
/// As in etcd, a certificate that names no host passes.
pub fn is_named(certificate: &Certificate, remote: IpAddr) -> bool {
    let Certificate { addresses, dns_names, .. } = certificate;
    if (addresses.is_empty() && dns_names.is_empty()) || addresses.contains(&remote) {
        return true;
    }
    let resolves_to_remote = |name: &String| {
        let found = (name.as_str(), 0).to_socket_addrs();
        found.is_ok_and(|mut found| found.any(|address| address.ip().to_canonical() == remote))
    };
    if dns_names.iter().filter(|name| !name.starts_with("*.")).any(resolves_to_remote) {
        return true;
    }
    let covers =
        |name: &String, host: &str| name.strip_prefix('*').map_or(name == host, |domain| host.ends_with(domain));
    !dns_names.is_empty() && reverse_lookup(remote).is_some_and(|host| dns_names.iter().any(|name| covers(name, &host)))
}

fn reverse_lookup(address: IpAddr) -> Option<String> {
    let (address, mut name) = (socket2::SockAddr::from(SocketAddr::new(address, 0)), [0_u8; HOST_NAME_BYTES_MAX]);
    // SAFETY: each pointer comes with its value's true length, and a null service of length 0 is allowed.
    let failure = unsafe {
        let (host, host_capacity) = (name.as_mut_ptr().cast(), name.len() as libc::socklen_t);
        libc::getnameinfo(
            address.as_ptr().cast(),
            address.len(),
            host,
            host_capacity,
            std::ptr::null_mut(),
            0,
            libc::NI_NAMEREQD,
        )
    };
    let name = CStr::from_bytes_until_nul(&name).ok().filter(|_| failure == 0)?;
    Some(name.to_str().ok()?.trim_end_matches('.').to_ascii_lowercase())
}
