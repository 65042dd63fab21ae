//! Loads the znodes and the sessions from a snapshot. The znodes' data stays in the file.

use std::sync::Arc;

use bytes::Bytes;
use quorate_log::proto::raft::LogId;
use quorate_log::storage::snapshot::SnapshotFile;

use super::edit::TTL_MS_MAX;
use super::path::Key;
use super::tree::{Lifetime, Source, Tree, Znode};
use super::{Session, SessionId, TimerKey, ZXID_RAISE_MAX, Znodes, path};
use crate::proto::store::{self, IndexBlock};
use crate::proto::znode as proto;
use crate::proto::znode::{ExpiryRow, Link, Rows, SessionRow, Summary, Timer};
use crate::section::Loader;
use crate::timers::Timers;

/// Checksums only show that the rows are as written, so this also checks that using them cannot panic.
pub struct ZnodesLoader<'a> {
    target: &'a mut Znodes,
    tree: Tree,
    ephemerals: Vec<(SessionId, Key)>,
    rest: Rows,
    has_begun: bool,
    is_unsound: bool,
}

fn is_count(count: u64) -> bool {
    count < LogId::COUNT_MAX
}

impl Loader for ZnodesLoader<'_> {
    fn read_block(&mut self, block: &mut IndexBlock, file: &SnapshotFile, _: u64) {
        let Some(rows) = block.znodes.take() else { return };
        self.has_begun = true;
        self.tree.files.current.get_or_insert_with(|| Source::Snapshot(Arc::new(file.clone())));
        self.is_unsound |= rows.znodes.iter().try_for_each(|row| self.take_znode(row)).is_none();
        self.rest.sessions.extend(rows.sessions);
        self.rest.expiries.extend(rows.expiries);
        self.rest.summary = rows.summary;
    }

    fn finish(self: Box<Self>, _: &store::Summary, _: &SnapshotFile) -> Option<()> {
        let Self { target, mut tree, ephemerals, rest, has_begun, is_unsound } = *self;
        tree.files.current = None;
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
            znodes.timers.insert(TimerKey::Znode(key), sound(timer)?);
        }
        for (owner, key) in ephemerals {
            znodes.sessions.get_mut(&owner)?.ephemerals.insert(key);
        }
        *target = Znodes { tree, ..znodes };
        Some(())
    }
}

impl<'a> ZnodesLoader<'a> {
    pub fn new(target: &'a mut Znodes) -> Self {
        let (tree, ephemerals, rest) = Default::default();
        Self { target, tree, ephemerals, rest, has_begun: false, is_unsound: false }
    }

    fn take_znode(&mut self, row: &proto::Znode) -> Option<()> {
        path::check(&row.path).ok()?;
        let (parent_key, parent) = self.tree.entry(path::parent(&row.path)?)?;
        let (key, node, data) = (Key::of(&row.path), Znode::from_row(row), row.data.as_deref());
        match (self.tree.get(&row.path), parent.lifetime, node.lifetime) {
            (Some(Znode { children, .. }), _, Lifetime::Persistent) if path::is_built_in(&row.path) => {
                self.tree.insert(&key, Znode { children, ..node }, data, &row.acl);
            }
            (Some(_), ..) | (_, Lifetime::Ephemeral(_), _) => return None,
            (_, _, Lifetime::Ttl(ttl_ms)) if ttl_ms > TTL_MS_MAX => return None,
            (None, ..) => {
                self.tree.insert(&key, node, data, &row.acl);
                self.tree.update(&parent_key, |parent| parent.children += 1);
            }
        }
        if let Lifetime::Ephemeral(owner) = node.lifetime {
            self.ephemerals.push((owner, key));
        }
        Some(())
    }
}
