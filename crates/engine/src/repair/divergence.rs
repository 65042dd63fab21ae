//! Detects a log that has diverged from the cluster's. That can happen if a member lost votes or entries while no peer
//! that knew of them was reachable. Raft would go on as if the logs matched.

use quorate_log::MemberId;
use quorate_log::proto::peer::frame::Body;
use quorate_log::proto::peer::{Append, Frame, Hello, Progress};
use quorate_log::proto::raft::{LogId, Vote};
use quorate_rt::Runtime;

use crate::Engine;
use crate::fault::Fault;
use crate::machine::StateMachine;

impl<R: Runtime, M: StateMachine> Engine<R, M> {
    /// Checks what a frame says about its sender's and its receiver's progress against this member's folder and log.
    pub(crate) fn check_histories(&self, frame: &Frame) -> Result<(), Fault> {
        self.check_folder_states(frame)?;
        match &frame.body {
            Some(Body::Hello(Hello { progress: Some(progress), .. })) => {
                // A peer that is in repair may get back a longer log than it has now.
                let end = progress.end.filter(|_| !frame.repairing);
                if let Some((caution, end)) = self.shared.restart_caution.lock().as_mut().zip(end) {
                    caution.note_end(frame.from(), end);
                }
                self.compare_logs(frame.from(), progress)
            }
            _ => Ok(()),
        }
    }

    /// Whether Raft may be given what the leader of `vote` sends. `entries` are the ids and checksums of some of that
    /// leader's entries. If they contradict this member's log, the member halts for repair.
    pub(crate) fn may_accept_from_leader(
        &self,
        vote: Vote,
        entries: impl IntoIterator<Item = (LogId, Option<u32>)>,
    ) -> bool {
        let contradicted = {
            let log = self.shared.storage.wal.log();
            entries.into_iter().any(|(id, checksum)| log.contradicts(id, checksum))
        };
        // The vote is read after the log, so it is no older than the leader that committed the log's entries.
        let own = self.shared.storage.identity.record().vote.unwrap_or_default();
        if vote.term() < self.shared.copy_check.forgotten_term() {
            return false;
        } else if vote.term() < own.term() {
            // Raft will tell this leader that it is deposed. Until then it may hold entries that were never committed.
            return true;
        }
        // Two leaders of one term must not send each other into repair.
        // The side that has lost its quorum ends the term.
        let is_rival = own.won && own.term() == vote.term() && own.member() != vote.member();
        if is_rival && self.shared.status.borrow().leaderless {
            let raft = self.raft.clone();
            R::spawn(async move { raft.step_down(own.term()).await });
        } else if contradicted && !is_rival {
            self.shared.fail(Fault::Diverged("log"));
        }
        !contradicted && !is_rival
    }

    pub(crate) fn may_append(&self, append: &Append) -> bool {
        let last_index = self.shared.storage.wal.log().last().map(|last| last.index());
        let overlapping = append.entries.iter().take_while(|entry| Some(entry.index()) <= last_index);
        let entries = Vec::from_iter(overlapping.map(|entry| (entry.id(), Some(entry.checksum()))));
        let named = [append.previous.map(|id| (id, append.previous_checksum)), append.committed.map(|id| (id, None))];
        append.vote.is_some_and(|vote| self.may_accept_from_leader(vote, named.into_iter().flatten().chain(entries)))
    }

    /// Compares a peer's last applied entry with this log, and fails if a quorum of voters contradicts it.
    /// Otherwise the longer of two diverged logs could win an election, and a quorum would give up theirs.
    fn compare_logs(&self, peer: MemberId, progress: &Progress) -> Result<(), Fault> {
        let voters =
            Vec::from_iter(self.recorded_members().iter().filter(|member| !member.learner).map(|member| member.id()));
        let differs = progress
            .applied
            .is_some_and(|theirs| self.shared.storage.wal.log().contradicts(theirs, progress.applied_checksum));
        let mut differing = self.shared.differing_logs.lock();
        differing.retain(|&other| other != peer && voters.contains(&other));
        differing.extend((differs && voters.contains(&peer)).then_some(peer));
        if differing.len() > voters.len() / 2 { Err(Fault::Diverged("log")) } else { Ok(()) }
    }
}
