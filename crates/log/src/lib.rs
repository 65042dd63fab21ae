//! The replicated log without I/O: its file formats, its recovery, and the rules for members, elections, proposals and
//! reads. Nothing here touches a socket, a file, a clock or a thread.
//!
//! This crate is an internal part of `quorate`. Its API can change in any release.

pub mod bootstrap;
mod ids;
pub mod leadership;
pub mod membership;
pub mod memory;
pub mod peers;
pub mod proposals;
pub mod proto;
pub mod reads;
pub mod repair;
pub mod storage;
#[cfg(test)]
mod testing;
pub mod url;
pub mod versions;

pub use self::ids::{LogIndex, MemberId, Term};

/// The newest format version of data folders and backups. Every earlier version can be read too.
/// It rises with the protocol, so that an earlier release refuses a file with state that it would silently drop.
pub const FORMAT_VERSION: u32 = versions::PROTOCOL;

/// Why a proposal or a read got no answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unavailable {
    /// Too many requests are waiting. This one was refused, and had no effect.
    Overloaded,
    /// No quorum answered in time. A proposal may or may not take effect.
    Timeout,
    /// The member has stopped. A proposal may or may not take effect.
    Stopped,
}

/// Reads a little-endian `u32` at `offset`, or returns `None` if the bytes end too early.
pub fn u32_at(bytes: &[u8], offset: usize) -> Option<u32> {
    bytes.get(offset..)?.first_chunk().copied().map(u32::from_le_bytes)
}

pub fn checksum(parts: &[&[u8]]) -> u32 {
    let mut hasher = crc32fast::Hasher::new();
    parts.iter().for_each(|part| hasher.update(part));
    hasher.finalize()
}
