//! Has peers remember how far this member's data folder has advanced, and repairs a member that was
//! started on an older copy of its folder.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};

use futures_util::future::join_all;
use parking_lot::Mutex;
use quorate_log::proto::peer::frame::Body;
use quorate_log::proto::peer::{Frame, Progress, ReadIndex, TermCheck, reply, request};
use quorate_log::proto::raft::{FolderState, MemberRecord, Repair};
use quorate_log::{LogIndex, MemberId, Term};
use quorate_rt::task::within;
use quorate_rt::{Lane, Runtime};
use tracing::error;

use crate::Engine;
use crate::fault::Fault;
use crate::machine::StateMachine;

/// The state of the check whether this member runs on an older copy of its data folder.
pub struct CopyCheck {
    /// For each peer, the last state of an earlier run of this member that the peer reported and that has been checked.
    checked: Mutex<BTreeMap<MemberId, FolderState>>,
    /// The latest term that this member may have voted in and forgotten.
    forgotten_term: AtomicU64,
}

impl CopyCheck {
    pub fn new(record: &MemberRecord) -> Self {
        let forgotten_term = AtomicU64::new(if record.is_older_copy() { Term::MAX.0 } else { 0 });
        Self { checked: Mutex::default(), forgotten_term }
    }

    pub fn forgotten_term(&self) -> Term {
        Term(self.forgotten_term.load(Ordering::SeqCst))
    }
}

impl<R: Runtime, M: StateMachine> Engine<R, M> {
    fn folder_state(&self, applied: LogIndex) -> Option<FolderState> {
        let wal_end = self.shared.storage.wal.durable_end();
        self.shared.storage.identity.record().current_state(wal_end, applied)
    }

    /// The progress to report to `peer` in a hello message.
    pub(crate) fn progress_for(&self, peer: MemberId) -> Option<Progress> {
        let (storage, applied) = (&self.shared.storage, self.shared.progress.lock().meta.last);
        let state = Some(self.folder_state(LogIndex(applied.unwrap_or_default().index))?);
        let checked = self.shared.copy_check.checked.lock().get(&peer).copied();
        let applied_checksum = applied.and_then(|id| storage.wal.log().checksum_of(id));
        let leads = self.leading_term().is_some();
        let peer_states = if leads { self.shared.peers.known_states.read().clone() } else { BTreeMap::new() };
        Some(Progress { state, checked, applied, applied_checksum, peer_states, end: Some(storage.wal.log().end()) })
    }

    /// Fails if the frame shows this member's folder to be an older copy, and notes the sender's own state.
    /// It runs before the frame is acted on, so an older copy neither votes nor counts a vote.
    pub(crate) fn check_folder_states(&self, frame: &Frame) -> Result<(), Fault> {
        let Some(current) = self.folder_state(LogIndex(0)) else { return Ok(()) };
        let mut owes_hello = false;
        // A wiped member is not an older copy. It is refused for its folder id instead.
        if let Some(known) = frame.known_state.filter(|known| known.folder_id == current.folder_id) {
            let is_same_run = known.run_id == current.run_id;
            let is_older = {
                let record = self.shared.storage.identity.record();
                (record.repair() == Repair::None || record.set_aside.is_some())
                    && record.is_older_than(&known, &current)
            };
            // Once this member has caught up, a repair would have nothing left to do.
            if is_older && (is_same_run || !self.shared.status.borrow().ready) {
                return Err(Fault::OlderCopy(frame.from));
            }
            if !is_same_run && self.shared.copy_check.checked.lock().insert(frame.from(), known) != Some(known) {
                owes_hello = true;
                if is_older {
                    error!(
                        "this member was started on an older copy of its folder, and {:x} was not there to say so; \
                         writes that only those two had may be lost",
                        frame.from()
                    );
                }
            }
        }
        if let Some(Body::Hello(hello)) = &frame.body
            && let Some(Progress { state: Some(state), checked, .. }) = &hello.progress
        {
            let mut known_states = self.shared.peers.known_states.write();
            let is_new_run = known_states.get(&frame.from).is_none_or(|known| known.run_id != state.run_id);
            if state.supersedes(known_states.get(&frame.from), checked.as_ref()) {
                known_states.insert(frame.from, *state);
                if is_new_run {
                    self.shared.new_run_known.notify_one();
                }
            } else {
                // Answer only if the frame names this run or none, so that two members do not
                // exchange hello messages for ever.
                owes_hello |= is_new_run && frame.known_state.is_none_or(|known| known.run_id == current.run_id);
            }
        }
        if owes_hello {
            self.send_hello(frame.from(), false);
        }
        Ok(())
    }

    /// Sends every peer this member's progress periodically. Followers have no other reason to talk to each other, and
    /// any of them may later be the only one that can expose an older copy.
    pub(crate) async fn run_progress_reports(self) -> Result<(), Fault> {
        while self.folder_state(LogIndex(0)).is_some() {
            self.shared.peers.all().into_iter().for_each(|peer| self.send_hello(peer, false));
            R::sleep(self.shared.config.timing.election / 2).await;
        }
        Ok(())
    }

    /// Writes the peers' states to the member record: a new run at once, and other progress once per election timeout.
    pub(crate) async fn run_progress_recorder(self) -> Result<(), Fault> {
        loop {
            within::<R, _>(self.shared.config.timing.election, self.shared.new_run_known.notified()).await;
            self.record_peer_states().await?;
        }
    }

    pub(crate) async fn record_peer_states(&self) -> Result<(), Fault> {
        let known_states = &self.shared.peers.known_states;
        let record_them = |record: &mut MemberRecord| {
            let mut known_states = known_states.write();
            known_states.retain(|peer, _| record.peer_folders.contains_key(peer));
            record.peer_states = known_states.clone();
        };
        self.shared.storage.identity.update(record_them).await
    }

    /// Finds the latest term in which an older copy may have voted. It may have helped to elect a later leader than the
    /// one that contacts it now. So it follows no leader until one has shown, by ReadIndex, that a quorum without this
    /// member has voted in no later term.
    pub(crate) async fn relearn_term(self) -> Result<(), Fault> {
        let shared = &self.shared;
        let confirm = async |peer| {
            let read_index = request::Kind::ReadIndex(ReadIndex { term: Term::MAX.0 });
            let Ok(reply::Kind::ReadIndex(_)) = shared.ask(peer, Lane::Control, read_index).await else { return None };
            match shared.ask(peer, Lane::Control, request::Kind::TermCheck(TermCheck {})).await {
                Ok(reply::Kind::Term(term)) => Some(term),
                _ => None,
            }
        };
        while shared.copy_check.forgotten_term() == Term::MAX {
            R::sleep(shared.config.timing.heartbeat).await;
            let heard = shared.peers.responsive_since(R::now().saturating_sub(shared.config.timing.election));
            if let Some(term) = join_all(heard.into_iter().map(confirm)).await.into_iter().flatten().max() {
                shared.copy_check.forgotten_term.store(term, Ordering::SeqCst);
            }
        }
        Ok(())
    }
}
