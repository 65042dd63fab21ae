//! Writes the znodes and the sessions to a snapshot, and loads them from one.

use std::collections::VecDeque;

use bytes::Bytes;
use prost::Message;
use quorate_log::proto::raft::LogId;
use quorate_log::storage::damage::Damage;
use quorate_log::storage::snapshot::{SnapshotFile, SnapshotWriter, next_rows};

use super::edit::TTL_MS_MAX;
use super::path::Key;
use super::tree::{Lifetime, Tree, Znode};
use super::{Session, TimerKey, ZXID_RAISE_MAX, Znodes, path};
use crate::error::StoreError;
use crate::proto::store::{self, IndexBlock};
use crate::proto::znode as proto;
use crate::proto::znode::{ExpiryRow, Link, Rows, SessionRow, Summary, Timer};
use crate::section::{Image, Loader, hash_of};
use crate::timers::Timers;

/// The znodes and sessions at one point of the log.
pub struct ZnodesImage {
    tree: Tree,
    /// The sort key of the last znode written.
    written: String,
    sessions: VecDeque<SessionRow>,
    expiries: VecDeque<ExpiryRow>,
    summary: Option<Summary>,
}

impl Image for ZnodesImage {
    fn save_more(&mut self, out: &mut SnapshotWriter, _: &mut store::Summary) -> Result<bool, Damage> {
        let Some(rows) = self.next_rows() else { return Ok(false) };
        out.index_block(&IndexBlock { znodes: Some(rows), ..IndexBlock::default() });
        Ok(true)
    }

    /// Hashes each deadline as the time left. An earlier release ran the clock of a tree that was never used, and left
    /// it out of snapshots, so members' clocks can differ by a constant.
    fn hash(mut self: Box<Self>) -> Result<u32, StoreError> {
        let clock_ms = self.summary.as_mut().map_or(0, |summary| std::mem::take(&mut summary.clock_ms));
        let sessions = self.sessions.iter_mut().map(|session| &mut session.timer);
        for timer in sessions.chain(self.expiries.iter_mut().map(|expiry| &mut expiry.timer)).flatten() {
            if timer.deadline_ms > 0 {
                timer.deadline_ms = timer.deadline_ms.wrapping_sub(clock_ms);
            }
        }
        Ok(hash_of(std::iter::from_fn(|| self.next_rows())))
    }
}

impl ZnodesImage {
    /// The next block of rows, or `None` at the end. A tree that was never used has no rows.
    pub(super) fn next_rows(&mut self) -> Option<Rows> {
        let summary = self.summary.filter(|summary| summary.zxid > 0)?;
        let mut rest = self.tree.after(&self.written).map(|(key, node)| node.row(key.path()));
        let znodes = next_rows(|| rest.next());
        let mut rows = Rows { znodes, ..Rows::default() };
        if let Some(last) = rows.znodes.last() {
            self.written = path::sort_key(&last.path);
        } else {
            (rows.sessions, rows.expiries) =
                (next_rows(|| self.sessions.pop_front()), next_rows(|| self.expiries.pop_front()));
        }
        if rows.encoded_len() == 0 {
            (rows.summary, self.summary) = (Some(summary), None);
        }
        Some(rows)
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

/// Loads znodes and sessions from a snapshot. Checksums only show that the rows are as written, so this also checks
/// that using them cannot panic.
pub struct ZnodesLoader<'a> {
    target: &'a mut Znodes,
    tree: Tree,
    rest: Rows,
    has_begun: bool,
    is_unsound: bool,
}

fn is_count(count: u64) -> bool {
    count < LogId::COUNT_MAX
}

impl Loader for ZnodesLoader<'_> {
    fn read_block(&mut self, block: &mut IndexBlock, _: u64) {
        let Some(rows) = block.znodes.take() else { return };
        self.has_begun = true;
        self.is_unsound |= rows.znodes.iter().try_for_each(|row| self.take_znode(row)).is_none();
        self.rest.sessions.extend(rows.sessions);
        self.rest.expiries.extend(rows.expiries);
        self.rest.summary = rows.summary;
    }

    fn finish(self: Box<Self>, _: &store::Summary, _: &SnapshotFile) -> Option<()> {
        let Self { target, tree, rest, has_begun, is_unsound } = *self;
        let Summary { zxid, skipped_start, skipped_end, clock_ms, renewals } =
            rest.summary.or((!has_begun).then(Summary::default))?;
        let leaves_room = (0..ZXID_RAISE_MAX + ZXID_RAISE_MAX / 2).contains(&zxid);
        (!is_unsound && leaves_room && is_count(clock_ms) && is_count(renewals)).then_some(())?;

        let mut znodes = Znodes {
            zxid,
            skipped: skipped_start..skipped_end,
            timers: Timers::at(clock_ms, renewals),
            ..Znodes::default()
        };
        let sound = |timer: Option<Timer>| timer.filter(|timer| timer.duration_ms <= TTL_MS_MAX);
        for SessionRow { link, password_digest, next_sequence, timer } in rest.sessions {
            let Link { session: id, epoch } = link.filter(|link| is_count(link.epoch) && is_count(next_sequence))?;
            let password_digest = Bytes::copy_from_slice(&password_digest);
            znodes.sessions.insert(id, Session { password_digest, epoch, next_sequence, ephemerals: [].into() });
            znodes.timers.insert(TimerKey::Session(id), sound(timer)?);
        }
        for ExpiryRow { path, timer } in rest.expiries {
            let (key, _) = tree
                .entry(&path)
                .filter(|(_, node)| matches!(node.lifetime, Lifetime::Container | Lifetime::Ttl(_)))?;
            znodes.timers.insert(TimerKey::Znode(key.clone()), sound(timer)?);
        }
        for (key, node) in tree.after("") {
            if let Lifetime::Ephemeral(owner) = node.lifetime {
                znodes.sessions.get_mut(&owner)?.ephemerals.insert(key.clone());
            }
        }
        *target = Znodes { tree, ..znodes };
        Some(())
    }
}

impl<'a> ZnodesLoader<'a> {
    pub fn new(target: &'a mut Znodes) -> Self {
        Self { target, tree: Tree::default(), rest: Rows::default(), has_begun: false, is_unsound: false }
    }

    fn take_znode(&mut self, row: &proto::Znode) -> Option<()> {
        path::check(&row.path).ok()?;
        let (parent_key, parent) = self.tree.entry(path::parent(&row.path)?)?;
        let (key, parent_key) = (Key::of(&row.path), parent_key.clone());
        let node = Znode::from_row(row, parent.share_acl(&row.acl));
        match (self.tree.get(&row.path), parent.lifetime, node.lifetime) {
            (Some(&Znode { children, .. }), _, Lifetime::Persistent) if path::is_built_in(&row.path) => {
                self.tree.update(&key, |built_in| *built_in = Znode { children, ..node });
            }
            (Some(_), ..) | (_, Lifetime::Ephemeral(_), _) => return None,
            (_, _, Lifetime::Ttl(ttl_ms)) if ttl_ms > TTL_MS_MAX => return None,
            (None, ..) => {
                self.tree.insert(key, node);
                self.tree.update(&parent_key, |parent| parent.children += 1);
            }
        }
        Some(())
    }
}
