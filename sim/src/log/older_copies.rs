//! Lets a data folder advance, and checks that a copy of it counts as older than just the states that came after it.

use quorate_log::LogIndex;
use quorate_log::proto::raft::{FolderState, MemberRecord};

use crate::check::expect::same;
use crate::dice::Dice;

const FOLDER_ID: u64 = 7;
/// How many of its latest runs a folder remembers.
const RUNS_KEPT: u64 = 64;

#[derive(Clone, Default)]
struct Folder {
    record: MemberRecord,
    wal_end: (u64, u64),
    applied: u64,
}

impl Folder {
    fn start(&mut self, dice: &mut Dice) {
        self.record.generation += 1;
        self.record.begin_run(dice.roll(), self.wal_end);
    }

    fn advance(&mut self, dice: &mut Dice) {
        self.applied += dice.within(0..3);
        match dice.below(4) {
            0 => self.start(dice),
            1 => self.record.vote.get_or_insert_default().term += 1,
            2 => self.wal_end = (self.wal_end.0 + 1, 0),
            _ => self.wal_end.1 += 512,
        }
    }

    fn state(&self) -> Result<FolderState, String> {
        let state = self.record.current_state(self.wal_end, LogIndex(self.applied)).ok_or("a folder has no run")?;
        let expected = (FOLDER_ID, self.applied.max(self.record.caught_up_at));
        same("a state's folder and progress", (state.folder_id, state.applied), expected).map(|()| state)
    }
}

pub fn check(seed: u64) -> Result<(), String> {
    let dice = &mut Dice::new(seed);
    let mut folder = Folder::default();
    folder.record.folder_id = FOLDER_ID;
    folder.start(dice);
    let history = [(); 10].map(|()| {
        folder.advance(dice);
        folder.clone()
    });
    for _ in 0..60 {
        let (copied_at, seen_at) = (dice.below(history.len()), dice.below(history.len()));
        let (mut copy, seen, known) = (history[copied_at].clone(), &history[seen_at], history[seen_at].state()?);
        let checked = dice.pick(&[None, Some(known), Some(FolderState::default())]);
        let is_same_run = copy.record.generation == seen.record.generation;
        let supersedes =
            [Some(&known), None].map(|known| copy.state().map(|it| it.supersedes(known, checked.as_ref())));
        let is_news = if is_same_run { copied_at >= seen_at } else { checked == Some(known) };
        same("a state replaces a known one, and none", supersedes, [Ok(is_news), Ok(true)])?;

        // With no start, the whole machine has been rolled back.
        let starts = dice.pick(&[0, 1, 1, 2, RUNS_KEPT - 1, RUNS_KEPT]);
        for _ in 0..starts {
            copy.start(dice);
            copy.wal_end.1 += 512;
            copy.record.caught_up_at = dice.pick(&[0, seen.applied, seen.applied + 1]);
        }
        let is_forgotten = copy.record.generation >= seen.record.generation + RUNS_KEPT;
        let is_older = copied_at < seen_at && copy.record.caught_up_at <= seen.applied && !is_forgotten;
        let found = copy.record.is_older_than(&known, &copy.state()?);
        same(("a copy is older", copied_at, seen_at, starts), found, is_older)?;
    }
    Ok(())
}
