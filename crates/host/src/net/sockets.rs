//! The machine's sockets and their owners, from `/proc/net`.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::net::{IpAddr, SocketAddr};
use std::sync::OnceLock;

use quorate_rt::connection::LocalClient;

const TCP_LISTEN: u8 = 0x0a;
const UDP_UNCONNECTED: u8 = 0x07;
/// How many times a socket is looked for, since a `/proc/net` table that changes while it is read can omit a row.
const READS_MAX: usize = 3;

/// One socket, as a table in `/proc/net` lists it.
#[derive(Clone, Copy)]
pub struct Row {
    pub local: SocketAddr,
    remote: SocketAddr,
    state: u8,
    pub uid: u32,
    /// The socket's inode. It is zero if no process holds the socket, and then `uid` means nothing.
    pub inode: u64,
    pub is_tcp: bool,
}

/// Parses an address from `/proc/net`, where it is printed in hex as words of four bytes in native byte order.
fn address(text: &str) -> Option<SocketAddr> {
    let (words, port) = text.split_once(':')?;
    let word = |at: usize| Some(u32::from_str_radix(words.get(at * 8..at * 8 + 8)?, 16).ok()?.to_ne_bytes());
    let ip = match words.len() {
        8 => IpAddr::from(word(0)?),
        _ => IpAddr::from(<[u8; 16]>::try_from([word(0)?, word(1)?, word(2)?, word(3)?].as_flattened()).ok()?),
    };
    Some((ip.to_canonical(), u16::from_str_radix(port, 16).ok()?).into())
}

fn rows(table: &'static str) -> impl Iterator<Item = Row> {
    let lines = File::open(format!("/proc/net/{table}")).into_iter().flat_map(|file| BufReader::new(file).lines());
    lines.map_while(Result::ok).filter_map(|line| {
        let [_, local, remote, state, _, _, _, uid, _, inode, ..] = Vec::from_iter(line.split_whitespace())[..] else {
            return None;
        };
        let (local, remote, state) = (address(local)?, address(remote)?, u8::from_str_radix(state, 16).ok()?);
        Some(Row {
            local,
            remote,
            state,
            uid: uid.parse().ok()?,
            inode: inode.parse().ok()?,
            is_tcp: table.starts_with("tcp"),
        })
    })
}

pub fn tcp() -> impl Iterator<Item = Row> {
    rows("tcp").chain(rows("tcp6")).filter(|row| row.inode != 0)
}

pub fn listening() -> Vec<Row> {
    // The kernel lists listening sockets first, so the connections need not be read.
    let tcp = ["tcp", "tcp6"].into_iter().flat_map(|table| rows(table).take_while(|row| row.state == TCP_LISTEN));
    tcp.chain(["udp", "udp6"].into_iter().flat_map(rows).filter(|row| row.state == UDP_UNCONNECTED)).collect()
}

/// The client's end of a connection within this machine.
#[derive(Debug)]
pub enum LocalEnd {
    /// A TCP client. Its user is looked up on first use, since few connections need that.
    Tcp {
        client: SocketAddr,
        server: SocketAddr,
        uid: OnceLock<u32>,
    },
    Unix {
        uid: u32,
    },
}

impl LocalClient for LocalEnd {
    fn is_own_user(&self) -> bool {
        let (client, server, uid) = match self {
            Self::Unix { uid } => return is_own_user(*uid),
            Self::Tcp { client, server, uid } => (*client, *server, uid),
        };
        let find = || (0..READS_MAX).find_map(|_| tcp().find(|row| (row.local, row.remote) == (client, server)));
        uid.get().or_else(|| find().map(|row| uid.get_or_init(|| row.uid))).is_some_and(|&uid| is_own_user(uid))
    }
}

/// Whether `uid` is root, or this process's effective user.
pub fn is_own_user(uid: u32) -> bool {
    // SAFETY: the call takes nothing.
    uid == 0 || uid == unsafe { libc::geteuid() }
}
