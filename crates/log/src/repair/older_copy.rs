//! Detects a data folder that has been replaced by an older copy of itself.
//!
//! A copy has the folder's id, but lacks the entries and votes that came after it. So members tell each other how far
//! their folders have advanced, and each frame says what its sender last heard of the receiver's. A false alarm on a
//! quorum would stop the cluster, so a state that cannot be checked counts as no evidence.

use crate::LogIndex;
use crate::proto::raft::{FolderState, MemberRecord, Repair, RepairCause};

/// How many runs the member record keeps. A state that a peer knows from an earlier run cannot be checked.
const RUNS_KEPT: usize = 64;

impl FolderState {
    fn is_same_run(&self, other: &Self) -> bool {
        (self.run, self.run_id) == (other.run, other.run_id)
    }

    fn has_reached(&self, other: &Self) -> bool {
        self.is_same_run(other)
            && (self.segment, self.offset) >= (other.segment, other.offset)
            && self.term() >= other.term()
    }

    /// Whether this state, which a peer reports of its own folder, may replace `known`. A state from another run does
    /// so only once the peer has `checked` the known one, or an older copy would erase the evidence against it.
    pub fn supersedes(&self, known: Option<&Self>, checked: Option<&Self>) -> bool {
        match known {
            None => true,
            Some(known) if self.is_same_run(known) => self.has_reached(known),
            Some(known) => checked == Some(known),
        }
    }
}

impl MemberRecord {
    /// Records that the last run ended where recovery found the end of the WAL, and begins the next run.
    pub fn begin_run(&mut self, run_id: u64, (segment, offset): (u64, u64)) {
        let term = self.vote.unwrap_or_default().term();
        if let Some(last) = self.runs.last_mut() {
            *last = FolderState { segment, offset, term: term.0, ..*last };
        }
        self.runs.push(FolderState {
            run: self.generation,
            run_id,
            folder_id: self.folder_id,
            ..FolderState::default()
        });
        self.runs.drain(..self.runs.len().saturating_sub(RUNS_KEPT));
    }

    /// The folder's state in the current run, given the end of its WAL. `None` if the record has no run.
    pub fn current_state(&self, (segment, offset): (u64, u64), applied: LogIndex) -> Option<FolderState> {
        let (term, applied) = (self.vote.unwrap_or_default().term(), applied.max(LogIndex(self.caught_up_at)));
        Some(FolderState { segment, offset, term: term.0, applied: applied.0, ..*self.runs.last()? })
    }

    /// Whether this folder, now at `current`, is an older copy: it has never been in the state
    /// `known`, and has not caught up since.
    pub fn is_older_than(&self, known: &FolderState, current: &FolderState) -> bool {
        if current.is_same_run(known) {
            // A whole machine was rolled back, including the running process.
            return !current.has_reached(known);
        }
        let is_recent =
            known.applied() >= self.caught_up_at() && self.runs.first().is_some_and(|run| run.run <= known.run);
        is_recent && !self.runs.iter().any(|run| run.has_reached(known))
    }

    pub fn is_older_copy(&self) -> bool {
        self.repair() != Repair::None && self.repair_cause() == RepairCause::OlderCopy
    }

    /// Whether the member's files have been moved aside for a repair, or are about to be.
    /// That excludes an older copy, which keeps a complete but outdated state.
    pub fn has_lost_its_files(&self) -> bool {
        self.repair() != Repair::None && !self.is_older_copy()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::proto::raft::Vote;

    fn start(record: &mut MemberRecord, run_id: u64, wal_end: (u64, u64)) {
        record.generation += 1;
        record.begin_run(run_id, wal_end);
    }

    /// The record of a member in its first run. The tests take its WAL to end at segment 1, offset 512.
    fn first_run() -> MemberRecord {
        let mut record = MemberRecord::default();
        start(&mut record, 71, (0, 0));
        record
    }

    fn is_older(record: &MemberRecord, known: &FolderState) -> bool {
        record.is_older_than(known, &record.current_state((9, 0), LogIndex(0)).unwrap())
    }

    #[test]
    fn a_folder_is_never_older_than_a_state_that_it_has_been_in() {
        let (mut record, mut known) = (first_run(), Vec::new());
        for run in 1..3 * RUNS_KEPT as u64 {
            known.push(record.current_state((run, 512), LogIndex(0)).unwrap());
            start(&mut record, 100 + run, (run, 512));
            assert!(!known.iter().any(|known| is_older(&record, known)));
        }
        assert_eq!(record.runs.len(), RUNS_KEPT);
    }

    #[test]
    fn a_copy_is_older_than_a_later_run_write_or_vote_however_often_it_starts() {
        let mut later_run = first_run();
        start(&mut later_run, 72, (1, 512));
        let voted = MemberRecord { vote: Some(Vote { term: 4, ..Vote::default() }), ..first_run() };
        for (original, wal_end) in [(later_run, (2, 0)), (first_run(), (1, 1024)), (voted, (1, 512))] {
            let (known, mut copy) = (original.current_state(wal_end, LogIndex(0)).unwrap(), first_run());
            for run in 1..9 {
                start(&mut copy, 80 + run, (run, 512));
                assert!(is_older(&copy, &known));
            }
            copy.caught_up_at = 1;
            assert!(!is_older(&copy, &known));
        }
    }

    /// A release that knows only format 1 drops the runs when it writes the record.
    #[test]
    fn a_record_without_runs_is_older_only_than_runs_that_came_after_it() {
        let mut record = MemberRecord { runs: Vec::new(), ..first_run() };
        let mut upgraded = record.clone();
        start(&mut upgraded, 72, (1, 512));
        start(&mut record, 73, (1, 512));
        assert!(!is_older(&record, &first_run().current_state((1, 512), LogIndex(0)).unwrap()));
        assert!(is_older(&record, &upgraded.current_state((2, 0), LogIndex(0)).unwrap()));
    }

    #[test]
    fn what_is_known_of_a_peer_gives_way_only_to_a_later_or_a_checked_state() {
        let state = |run_id, offset| FolderState { run: 1, run_id, offset, ..FolderState::default() };
        let known = state(1, 5);
        assert!(state(1, 6).supersedes(Some(&known), None) && !state(1, 4).supersedes(Some(&known), Some(&known)));
        assert!(state(2, 0).supersedes(Some(&known), Some(&known)));
        assert!(
            !state(2, 9).supersedes(Some(&known), None) && !state(2, 9).supersedes(Some(&known), Some(&state(1, 4)))
        );
    }
}
