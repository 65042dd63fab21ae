//! The addresses that a URL stands for.

use std::net::{SocketAddr, ToSocketAddrs};

pub use crate::core::url::{BadUrl, Endpoint, Place, Url};

impl Url {
    /// Empty if the name is unknown, or names a socket file.
    pub fn resolve(&self) -> Vec<SocketAddr> {
        match &self.place {
            Place::Tcp { .. } => self.place.to_string().to_socket_addrs().map(Iterator::collect).unwrap_or_default(),
            Place::Unix(_) => Vec::new(),
        }
    }
}
