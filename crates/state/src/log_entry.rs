//! The log entry that a command came in. Sections keep only where their values lie in it, and read them from the WAL.

use bytes::Bytes;
use quorate_log::LogIndex;
use quorate_log::storage::damage::{Damage, Problem};
use quorate_log::storage::wal;

/// The commands of one log entry, as they are encoded there.
pub type LogEntry = (LogIndex, Bytes);

/// Where `part` begins in `whole`, if it is a view of it.
pub(crate) fn offset_in(whole: &[u8], part: &[u8]) -> Option<usize> {
    let offset = part.as_ptr().addr().checked_sub(whole.as_ptr().addr())?;
    (offset + part.len() <= whole.len()).then_some(offset)
}

/// Switches `commands` to their view in entry `index` of `entries`, which are in order, if that is among them.
pub(crate) fn relocate(commands: &mut Bytes, index: LogIndex, entries: &[LogEntry]) {
    if let Ok(at) = entries.binary_search_by_key(&index, |&(index, _)| index) {
        let entry = &entries[at].1;
        *commands = entry.slice(entry.len().saturating_sub(commands.len())..);
    }
}

/// The error for a value in the log that fails its checksum.
pub(crate) fn damage() -> Damage {
    Damage::new(wal::FOLDER, 0, Problem::RecentValue)
}
