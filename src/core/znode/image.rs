//! The znodes and the sessions in a snapshot.

use std::collections::VecDeque;

use bytes::Bytes;
use prost::Message;

use super::edit::TTL_MS_MAX;
use super::path::{self, Key};
use super::tree::{Life, Tree, Znode};
use super::{Session, Timed, ZXID_RAISE_MAX, Znodes};
use crate::core::proto::raft::LogId;
use crate::core::proto::znode::{self as proto, DoomRow, Link, Rows, SessionRow, Summary, Timer};
use crate::core::snapshot::next_rows;
use crate::core::timers::Timers;

/// The state at one point.
pub struct Image {
    tree: Tree,
    /// The sort key of the last znode written.
    written: String,
    sessions: VecDeque<SessionRow>,
    dooms: VecDeque<DoomRow>,
    summary: Option<Summary>,
}

impl Image {
    /// A checksum of all that is replicated. Deadlines count by the time left: a snapshot leaves out the clock of a
    /// tree that was never used, so members' clocks can differ by a constant.
    pub fn hash(mut self) -> u32 {
        let clock_ms = self.summary.as_mut().map_or(0, |summary| std::mem::take(&mut summary.clock_ms));
        let sessions = self.sessions.iter_mut().map(|session| &mut session.timer);
        for timer in sessions.chain(self.dooms.iter_mut().map(|doom| &mut doom.timer)).flatten() {
            if timer.deadline_ms > 0 {
                timer.deadline_ms = timer.deadline_ms.wrapping_sub(clock_ms);
            }
        }
        let mut hasher = crc32fast::Hasher::new();
        std::iter::from_fn(|| self.next_rows()).for_each(|rows| hasher.update(&rows.encode_to_vec()));
        hasher.finalize()
    }

    /// A tree that was never used gives none.
    pub fn next_rows(&mut self) -> Option<Rows> {
        let summary = self.summary.filter(|summary| summary.zxid > 0)?;
        let mut rest = self.tree.after(&self.written).map(|(key, node)| node.row(key.path()));
        let znodes = next_rows(|| rest.next());
        let mut rows = Rows { znodes, ..Rows::default() };
        if let Some(last) = rows.znodes.last() {
            self.written = path::sort_key(&last.path);
        } else {
            (rows.sessions, rows.dooms) =
                (next_rows(|| self.sessions.pop_front()), next_rows(|| self.dooms.pop_front()));
        }
        if rows.encoded_len() == 0 {
            (rows.summary, self.summary) = (Some(summary), None);
        }
        Some(rows)
    }
}

impl Znodes {
    pub fn freeze(&self) -> Image {
        let sessions = self.sessions.iter().map(|(&id, session)| SessionRow {
            link: Some(Link { session: id, epoch: session.epoch }),
            password_digest: session.password_digest.clone(),
            next_sequence: session.next_sequence,
            timer: self.timers.get(&Timed::Session(id)),
        });
        let dooms = self.timers.iter().filter_map(|(timed, timer)| match timed {
            Timed::Znode(key) => Some(DoomRow { path: key.path().to_owned(), timer: Some(timer) }),
            Timed::Session(_) => None,
        });
        Image {
            tree: self.tree.clone(),
            written: String::new(),
            sessions: sessions.collect(),
            dooms: dooms.collect(),
            summary: Some(Summary {
                zxid: self.zxid,
                skipped_start: self.skipped.start,
                skipped_end: self.skipped.end,
                clock_ms: self.timers.clock_ms(),
                renewals: self.timers.renewals(),
            }),
        }
    }
}

/// Checksums show that the rows are those written. This shows that using them cannot panic.
#[derive(Default)]
pub struct Loader {
    tree: Tree,
    rest: Rows,
    has_begun: bool,
    is_unsound: bool,
}

fn is_count(count: u64) -> bool {
    count < LogId::COUNT_MAX
}

impl Loader {
    pub fn take(&mut self, rows: Rows) {
        self.has_begun = true;
        self.is_unsound |= rows.znodes.iter().try_for_each(|row| self.take_znode(row)).is_none();
        self.rest.sessions.extend(rows.sessions);
        self.rest.dooms.extend(rows.dooms);
        self.rest.summary = rows.summary;
    }

    fn take_znode(&mut self, row: &proto::Znode) -> Option<()> {
        path::check(&row.path).ok()?;
        let (parent_key, parent) = self.tree.entry(path::parent(&row.path)?)?;
        let (key, parent_key) = (Key::of(&row.path), parent_key.clone());
        let node = Znode::from_row(row, parent.share_acl(&row.acl));
        match (self.tree.get(&row.path), parent.life, node.life) {
            (Some(&Znode { children, .. }), _, Life::Persistent) if path::is_built_in(&row.path) => {
                self.tree.update(&key, |built_in| *built_in = Znode { children, ..node });
            }
            (Some(_), ..) | (_, Life::Ephemeral(_), _) => return None,
            (_, _, Life::Ttl(ttl_ms)) if ttl_ms > TTL_MS_MAX => return None,
            (None, ..) => {
                self.tree.insert(key, node);
                self.tree.update(&parent_key, |parent| parent.children += 1);
            }
        }
        Some(())
    }

    pub fn finish(self) -> Option<Znodes> {
        let Self { tree, rest, has_begun, is_unsound } = self;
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
            znodes.timers.insert(Timed::Session(id), sound(timer)?);
        }
        for DoomRow { path, timer } in rest.dooms {
            let (key, _) = tree.entry(&path).filter(|(_, node)| matches!(node.life, Life::Container | Life::Ttl(_)))?;
            znodes.timers.insert(Timed::Znode(key.clone()), sound(timer)?);
        }
        for (key, node) in tree.after("") {
            if let Life::Ephemeral(owner) = node.life {
                znodes.sessions.get_mut(&owner)?.ephemerals.insert(key.clone());
            }
        }
        Some(Znodes { tree, ..znodes })
    }
}
