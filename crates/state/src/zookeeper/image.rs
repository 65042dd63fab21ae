//! Writes the znodes and the sessions to a snapshot, or hashes them.

use std::collections::VecDeque;

use bytes::Bytes;
use prost::Message;
use prost::encoding::{message, string};
use quorate_log::storage::damage::Damage;
use quorate_log::storage::snapshot::{SnapshotFile, SnapshotWriter, next_rows};

use super::tree::{Archive, Tree, Znode};
use super::{TimerKey, Znodes, path};
use crate::error::StoreError;
use crate::proto::store::{self, IndexBlock};
use crate::proto::znode as proto;
use crate::proto::znode::{ExpiryRow, Link, Rows, SessionRow, Summary};
use crate::section::{Image, hash_of};

/// The znodes and sessions at one point of the log.
pub struct ZnodesImage {
    tree: Tree,
    /// The sort key of the last znode written.
    written: String,
    /// The address of each znode's data that is written, with its offset in the snapshot.
    offsets: Vec<(u64, u64)>,
    sessions: VecDeque<SessionRow>,
    expiries: VecDeque<ExpiryRow>,
    summary: Option<Summary>,
}

/// The bytes that come before the contents of a field of this length. Every field here has a number under 16.
fn field_head_bytes(length: usize) -> usize {
    1 + prost::length_delimiter_len(length)
}

impl Image for ZnodesImage {
    fn save_more(&mut self, out: &mut SnapshotWriter, _: &mut store::Summary) -> Result<bool, Damage> {
        let mut addresses = Vec::new();
        let rows = self.next_rows(|tree, node| {
            addresses.push(node.data.filter(|data| data.length > 0).map(|data| data.address));
            tree.data(node)
        });
        let Some(rows) = rows? else {
            self.offsets.sort_unstable();
            self.offsets.shrink_to_fit();
            return Ok(false);
        };
        self.note_offsets(&rows, addresses, out.next_message_offset());
        out.index_block(&IndexBlock { znodes: Some(rows), ..IndexBlock::default() });
        Ok(true)
    }

    /// Hashes each deadline as the time left. An earlier release ran the clock of a tree that was never used, and left
    /// it out of snapshots, so members' clocks can differ by a constant. Data counts by its checksum, so no file is read.
    fn hash(mut self: Box<Self>) -> Result<u32, StoreError> {
        let clock_ms = self.summary.as_mut().map_or(0, |summary| std::mem::take(&mut summary.clock_ms));
        let sessions = self.sessions.iter_mut().map(|session| &mut session.timer);
        for timer in sessions.chain(self.expiries.iter_mut().map(|expiry| &mut expiry.timer)).flatten() {
            if timer.deadline_ms > 0 {
                timer.deadline_ms = timer.deadline_ms.wrapping_sub(clock_ms);
            }
        }
        let digest = |_: &Tree, node: &Znode| {
            Ok(node.data.map(|data| Bytes::from([data.length, data.checksum].map(u32::to_le_bytes).concat())))
        };
        Ok(hash_of(std::iter::from_fn(|| self.next_rows(digest).ok().flatten())))
    }
}

impl ZnodesImage {
    /// The next block of rows, or `None` at the end. A tree that was never used has no rows.
    pub(super) fn next_rows(
        &mut self,
        mut data_of: impl FnMut(&Tree, &Znode) -> Result<Option<Bytes>, Damage>,
    ) -> Result<Option<Rows>, Damage> {
        let Some(summary) = self.summary.filter(|summary| summary.zxid > 0) else { return Ok(None) };
        let (tree, mut outcome) = (&self.tree, Ok(()));
        let mut rest = tree.after(&self.written).map_while(|(key, node)| {
            let data = data_of(tree, &node).map_err(|damage| outcome = Err(damage)).ok()?;
            Some(proto::Znode { data, ..tree.row_without_data(key.path(), &node) })
        });
        let mut rows = Rows { znodes: next_rows(|| rest.next()), ..Rows::default() };
        drop(rest);
        outcome?;
        if let Some(last) = rows.znodes.last() {
            self.written = path::sort_key(&last.path);
        } else {
            (rows.sessions, rows.expiries) =
                (next_rows(|| self.sessions.pop_front()), next_rows(|| self.expiries.pop_front()));
        }
        if rows.znodes.is_empty() && rows.sessions.is_empty() && rows.expiries.is_empty() {
            (rows.summary, self.summary) = (Some(summary), None);
        }
        Ok(Some(rows))
    }

    /// Notes where each znode's data will be, in an index block whose message begins at `block_offset`.
    fn note_offsets(&mut self, rows: &Rows, addresses: Vec<Option<u64>>, block_offset: u64) {
        if self.offsets.is_empty() {
            self.offsets.reserve_exact(self.tree.count());
        }
        let mut row_start = block_offset + field_head_bytes(rows.encoded_len()) as u64;
        for (row, address) in rows.znodes.iter().zip(addresses) {
            // A row begins with its path and its data.
            let data_head_bytes = field_head_bytes(row.data.as_ref().map_or(0, Bytes::len));
            let before_data = field_head_bytes(row.encoded_len()) + string::encoded_len(1, &row.path) + data_head_bytes;
            self.offsets.extend(address.map(|address| (address, row_start + before_data as u64)));
            row_start += message::encoded_len(1, row) as u64;
        }
    }

    /// Lets go of the files that the data is in. The image can then only be hashed.
    pub(crate) fn without_files(mut self) -> Self {
        self.tree.files = Default::default();
        self
    }

    pub fn of(znodes: &Znodes) -> Self {
        let sessions = znodes.sessions.iter().map(|(&id, session)| SessionRow {
            link: Some(Link { session: id, epoch: session.epoch }),
            password_digest: session.password_digest.clone(),
            next_sequence: session.next_sequence,
            timer: znodes.timers.get(&TimerKey::Session(id)),
        });
        let expiries = znodes.timers.iter().filter_map(|(timed, timer)| match timed {
            TimerKey::Znode(key) => Some(ExpiryRow { path: key.path().to_owned(), timer: Some(timer) }),
            TimerKey::Session(_) => None,
        });
        Self {
            tree: znodes.tree.clone(),
            written: String::new(),
            offsets: Vec::new(),
            sessions: sessions.collect(),
            expiries: expiries.collect(),
            summary: Some(Summary {
                zxid: znodes.zxid,
                skipped_start: znodes.skipped.start,
                skipped_end: znodes.skipped.end,
                clock_ms: znodes.timers.clock_ms(),
                renewals: znodes.timers.renewals(),
            }),
        }
    }
}

impl Znodes {
    /// Switches to serving data from `file`, to which `image` of this same section has been written. Returns what is
    /// no longer needed, which can be slow to drop.
    pub(crate) fn rebase(&mut self, image: ZnodesImage, file: SnapshotFile) -> impl Send + use<> {
        let replaced = self.tree.files.clone();
        let archive = Archive { file, offsets: image.offsets, end: image.tree.files.end() };
        let tree_bytes = self.tree.size_bytes();
        self.tree.files.rebase(archive, tree_bytes);
        (replaced, image.tree)
    }
}
