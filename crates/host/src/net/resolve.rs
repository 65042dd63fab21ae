//! The addresses that a URL stands for.

use std::net::{SocketAddr, ToSocketAddrs};

use quorate_log::url::{Place, Url};

/// Empty if the name is unknown, or names a socket file. It blocks.
pub fn resolve(url: &Url) -> Vec<SocketAddr> {
    match &url.place {
        Place::Tcp { .. } => url.place.to_string().to_socket_addrs().map(Iterator::collect).unwrap_or_default(),
        Place::Unix(_) => Vec::new(),
    }
}
