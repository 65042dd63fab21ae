//! Resolves a URL to socket addresses.

use std::net::{SocketAddr, ToSocketAddrs};

use quorate_log::url::{Location, Url};

/// The addresses of the URL's host, or none if the name is unknown or the URL is a Unix socket. This call blocks.
pub fn resolve(url: &Url) -> Vec<SocketAddr> {
    match &url.location {
        Location::Tcp { .. } => url.location.to_string().to_socket_addrs().map(Iterator::collect).unwrap_or_default(),
        Location::Unix(_) => Vec::new(),
    }
}
