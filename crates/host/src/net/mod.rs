//! Outgoing connections, and what the system knows about addresses and sockets.

pub mod dial;
pub mod resolve;
pub mod sockets;
pub mod write_buffer;
