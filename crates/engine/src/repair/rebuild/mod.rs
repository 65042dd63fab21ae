//! Rebuilds a member's log and snapshot from what is left of its own, and from the pieces that any peer has intact.
//!
//! It needs no leader, so a cluster with damage on every member comes back. If some piece is nowhere, the member takes
//! everything from a leader instead, and keeps trying for as long as there is none.

mod fetching;
mod serving;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

use futures_util::future::join_all;
use parking_lot::Mutex;
use quorate_log::proto::peer::{Holdings, ListHoldings, StoredSnapshot, reply, request};
use quorate_log::proto::raft::{LogEnd, LogId};
use quorate_log::repair::least_safe_end;
use quorate_log::{LogIndex, MemberId};
use quorate_rt::task::within;
use quorate_rt::{Lane, Runtime};
use tracing::{info, warn};

use crate::Engine;
use crate::fault::Fault;
use crate::machine::StateMachine;
use crate::storage::{Folder, Storage, rebuilt};

/// How many attempts fail before a leader may send the member everything. The first may come before peers are connected.
const ATTEMPTS_BEFORE_LEADER: u32 = 2;
/// Attempts may copy gigabytes in vain, so the pauses between them keep their writes to this rate. The time that an
/// attempt took is no measure of its work, since the member may have been frozen meanwhile.
const WRITTEN_BYTES_PER_SECOND: u64 = 20 << 20;

/// How a member's rebuilding stands.
pub struct Rebuild {
    holds_off_leader: AtomicBool,
    obstacle: Mutex<Option<String>>,
    attempt: Mutex<Attempt>,
    /// The size of the entries that all attempts have fetched. Each attempt keeps them for the next.
    fetched_bytes: AtomicUsize,
}

/// What has happened in the current attempt.
#[derive(Default)]
struct Attempt {
    silent_peers: BTreeSet<MemberId>,
    written_bytes: u64,
}

impl Rebuild {
    pub fn new(storage: &Storage) -> Self {
        Self {
            holds_off_leader: storage.damaged.lock().is_some().into(),
            obstacle: Mutex::default(),
            attempt: Mutex::default(),
            fetched_bytes: AtomicUsize::new(0),
        }
    }

    /// Whether the member takes no entries or snapshot from a leader yet, since it may need only a few pieces.
    pub fn holds_off_leader(&self) -> bool {
        self.holds_off_leader.load(Relaxed)
    }

    pub(super) fn admit_leader(&self) {
        self.holds_off_leader.store(false, Relaxed);
    }
}

/// Why an attempt to rebuild has failed.
#[derive(Debug, thiserror::Error)]
enum Obstacle {
    #[error("no member that answered has an intact copy of entry {} of term {}", .0.index, .0.term)]
    Entry(LogId),
    #[error(
        "no member that answered has an intact copy of the block at offset {offset} of the snapshot at entry {index}"
    )]
    Block { index: LogIndex, offset: usize },
    #[error("the members' snapshots at entry {0} differ or are of format 1, so their blocks cannot be combined")]
    MixedSnapshots(LogIndex),
    #[error("the damage hides where this member's log ended, and the other members' answers do not settle that")]
    UnknownEnd,
    #[error("the disk has no room for the rebuilt files")]
    NoSpace,
    #[error("too much of the log is missing to fetch it piece by piece")]
    TooMuch,
    /// The member has to stop.
    #[error(transparent)]
    Fault(#[from] Fault),
}

/// A snapshot to rebuild on, and whose copies to take its blocks from.
#[derive(Clone, PartialEq)]
struct Base {
    snapshot: StoredSnapshot,
    /// The members in order of preference. This member is the first, if it is among them.
    sources: Vec<MemberId>,
}

type Answers = BTreeMap<MemberId, Holdings>;

impl<R: Runtime, M: StateMachine> Engine<R, M> {
    /// What keeps this member from ending its repair without a leader, as of its last attempt.
    pub fn repair_obstacle(&self) -> Option<String> {
        self.shared.rebuild.obstacle.lock().clone().filter(|_| self.is_repairing())
    }

    pub(crate) async fn run_rebuild(self) -> Result<(), Fault> {
        if self.shared.storage.damaged.lock().is_none() {
            return Ok(());
        }
        self.keep_trying().await?;
        rebuilt::discard(&self.folder()).await
    }

    /// Forgets the damaged files, so that their disk space can be freed.
    pub(crate) async fn stop_rebuilding(&self) -> Result<(), Fault> {
        self.shared.storage.identity.update(|record| record.set_aside = None).await?;
        self.shared.storage.damaged.lock().take();
        Ok(())
    }

    async fn keep_trying(&self) -> Result<(), Fault> {
        let (shared, election, mut failures) = (&self.shared, self.shared.config.timing.election, 0);
        while let Some(own_end) = self.with_damaged(|damaged| damaged.salvage.end) {
            let mut rest = election / 2;
            if own_end.is_some_and(|end| shared.storage.wal.log().last() >= end.last) {
                return self.finish_repair().await;
            } else if shared.rebuild.holds_off_leader() || R::now() >= *shared.last_contact.lock() + election {
                let answers = self.ask_for_holdings().await;
                match self.attempt(own_end, &answers).await {
                    Ok(()) => return self.finish_repair().await,
                    Err(Obstacle::Fault(fault)) => return Err(fault),
                    Err(obstacle) => {
                        failures += 1;
                        if failures >= ATTEMPTS_BEFORE_LEADER {
                            shared.rebuild.admit_leader();
                            self.report_obstacle(&obstacle, &answers);
                        }
                    }
                }
                rebuilt::discard(&self.folder()).await?;
                let Attempt { written_bytes, .. } = std::mem::take(&mut *shared.rebuild.attempt.lock());
                rest = rest.max(Duration::from_secs(written_bytes / WRITTEN_BYTES_PER_SECOND));
            }
            R::sleep(rest).await;
        }
        Ok(())
    }

    async fn ask_for_holdings(&self) -> Answers {
        let ask = async |peer| {
            let call = self.shared.peers.call(peer, Lane::Control, request::Kind::ListHoldings(ListHoldings {}));
            match within::<R, _>(self.shared.config.timing.election / 2, call).await? {
                Ok(reply::Kind::Holdings(holdings)) => Some((peer, holdings)),
                _ => None,
            }
        };
        join_all(self.shared.peers.all().into_iter().map(ask)).await.into_iter().flatten().collect()
    }

    /// Rebuilds the member's own log, or else one that is enough in its place. Succeeds if the log that a leader has
    /// sent meanwhile is enough. If files have been rebuilt, it fails with [`Fault::Rebuilt`], which restarts the member.
    async fn attempt(&self, own_end: Option<LogEnd>, answers: &Answers) -> Result<(), Obstacle> {
        let record = self.shared.storage.identity.record().clone();
        let other_end = least_safe_end(&record, own_end, answers).filter(|&end| Some(end) != own_end);
        let mut first_obstacle = None;
        for end in own_end.into_iter().chain(other_end) {
            for base in self.bases(answers) {
                match self.rebuild(end, base, answers).await {
                    Ok((_, last)) if self.shared.storage.wal.log().last() >= last => return Ok(()),
                    Ok((snapshot, last)) => {
                        info!("rebuilt the log and the snapshot, and will start again on them");
                        return Err(Fault::Rebuilt { snapshot, last }.into());
                    }
                    Err(fault @ Obstacle::Fault(_)) => return Err(fault),
                    Err(obstacle) => _ = first_obstacle.get_or_insert(obstacle),
                }
            }
        }
        Err(first_obstacle.unwrap_or(Obstacle::UnknownEnd))
    }

    /// The snapshots to try, those that need the least fetching first. `None` is a log from its very first entry.
    fn bases(&self, answers: &Answers) -> Vec<Option<Base>> {
        let own = self.stored_snapshots().into_iter().map(|(snapshot, _)| (self.id(), snapshot)).rev();
        let mut theirs = Vec::from_iter(
            answers
                .iter()
                .flat_map(|(&peer, holdings)| holdings.snapshots.iter().map(move |&snapshot| (peer, snapshot))),
        );
        theirs.sort_by_key(|(_, snapshot)| std::cmp::Reverse(snapshot.index()));
        let copies = Vec::from_iter(own.chain(theirs.iter().copied()));
        let from_all = copies.iter().map(|&(_, snapshot)| {
            // This member's copy serves whatever its length, since it may have been cut short.
            let serves = |&&(member, copy): &&(MemberId, StoredSnapshot)| {
                copy == snapshot || (member == self.id() && copy.index() == snapshot.index())
            };
            let mut sources = Vec::from_iter(copies.iter().filter(serves).map(|&(member, _)| member));
            sources.dedup();
            Some(Base { snapshot, sources })
        });
        let from_one = theirs.iter().map(|&(peer, snapshot)| Some(Base { snapshot, sources: vec![peer] }));
        let had_none = copies.iter().all(|&(member, _)| member != self.id());
        let mut bases = Vec::new();
        for base in had_none.then_some(None).into_iter().chain(from_all).chain(from_one).chain([None]) {
            if !bases.contains(&base) {
                bases.push(base);
            }
        }
        bases
    }

    fn report_obstacle(&self, obstacle: &Obstacle, answers: &Answers) {
        let silent = self.shared.peers.all().into_iter().filter(|peer| !answers.contains_key(peer));
        let text = match Vec::from_iter(silent.map(|peer| format!("{peer:x}"))).join(", ") {
            none if none.is_empty() => obstacle.to_string(),
            silent => format!("{obstacle}, and there is no answer from {silent}"),
        };
        if self.shared.rebuild.obstacle.lock().replace(text.clone()).as_ref() != Some(&text) {
            warn!(
                "cannot rebuild this member's files: {text}; it will take everything from a leader if the others elect \
                 one; otherwise start every member; if all run, force a new cluster from one that is not in repair, \
                 or restore a backup"
            );
        }
    }

    fn folder(&self) -> Folder {
        Folder(self.shared.storage.disk.clone())
    }
}
