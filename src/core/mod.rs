//! Values in, values out. Nothing here touches a socket, a file, a clock or a thread.

pub mod backup;
pub mod bootstrap;
pub mod budgets;
pub mod chance;
pub mod comparison;
pub mod damage;
pub mod detector;
pub mod diagnosis;
pub mod dns;
pub mod election;
pub mod error;
pub mod etcd_file;
pub mod frame;
pub mod gateway;
pub mod inspection;
pub mod key_range;
pub mod log;
pub mod member_record;
pub mod membership;
pub mod methods;
pub mod older_copy;
pub mod peer_keys;
pub mod process_tree;
pub mod proposals;
pub mod proto;
pub mod proxy;
pub mod reads;
pub mod registry;
pub mod requests;
pub mod resolver;
pub mod restore;
pub mod retention;
pub mod roster;
pub mod scheduler;
pub mod services;
pub mod snapshot;
pub mod space;
pub mod store;
pub mod timers;
pub mod tokens;
pub mod units;
pub mod url;
pub mod versions;
pub mod wal;
pub mod watch;
pub mod znode;

#[cfg(test)]
mod testing;

/// The newest format of a data folder and a backup. Every earlier one is read too.
pub const FORMAT_VERSION: u32 = 2;

/// Counts the writes that changed keys. An empty store is at revision 1.
pub type Revision = i64;
pub type LeaseId = i64;
pub type MemberId = u64;
pub type Term = u64;
pub type LogIndex = u64;

/// Reads a little-endian field, or nothing if the bytes end before it does.
fn u32_at(bytes: &[u8], offset: usize) -> Option<u32> {
    bytes.get(offset..)?.first_chunk().copied().map(u32::from_le_bytes)
}

fn checksum(parts: &[&[u8]]) -> u32 {
    let mut hasher = crc32fast::Hasher::new();
    parts.iter().for_each(|part| hasher.update(part));
    hasher.finalize()
}
