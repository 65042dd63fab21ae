//! Tells systemd how a service of `Type=notify` is doing.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;

use socket2::{Domain, SockAddr, Socket, Type};
use tracing::warn;

/// Sends `state` to systemd's notification socket. It does nothing outside systemd.
pub fn notify(state: &str) {
    if let Some(address) = std::env::var_os("NOTIFY_SOCKET").filter(|address| !address.is_empty())
        && let Err(error) = send(address.as_bytes().to_vec(), state)
    {
        warn!("cannot send {state} to systemd: {error}");
    }
}

fn send(mut address: Vec<u8>, state: &str) -> io::Result<()> {
    // systemd writes a name in the abstract namespace with a leading `@`.
    if let Some(first @ b'@') = address.first_mut() {
        *first = 0;
    }
    let socket = Socket::new(Domain::UNIX, Type::DGRAM, None)?;
    socket.send_to(state.as_bytes(), &SockAddr::unix(OsStr::from_bytes(&address))?).map(drop)
}
