//! Drives one member's queue of proposals through lost frames and new leaders, and checks each batch and each answer.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use prost::Message;
use quorate_log::Term;
use quorate_log::peers::frame::transmission_time;
use quorate_log::proposals::{Accepted, Limits, Priority, Proposals};
use quorate_log::proto::peer::Proposal;
use quorate_log::proto::raft::{Batch, Profile};

use crate::check::expect::{ensure, same};
use crate::dice::Dice;

const PRIORITIES: [Priority; 3] = [Priority::Urgent, Priority::Normal, Priority::Bulk];
const TIMEOUT: Duration = Duration::from_secs(3);
const RESEND_AFTER: Duration = Duration::from_millis(500);
/// What a command is charged beside its own bytes, and how much older than a command its batch may be.
const OVERHEAD_BYTES: usize = 1024;
const AGE_SPREAD_MAX: Duration = Duration::from_millis(250);

/// A command that has had no answer.
struct Waiting {
    priority: Priority,
    bytes: usize,
    deadline: Duration,
    sequence: Option<u64>,
}

struct Scenario {
    proposals: Proposals<u32>,
    limits: Limits,
    now: Duration,
    term: Term,
    waiting: BTreeMap<u32, Waiting>,
    /// Each batch that waits, with the time at which it is to be sent again.
    resend_at: BTreeMap<u64, Duration>,
    /// Every frame ever sent. Any of them may arrive, at any time and any number of times.
    frames: Vec<Proposal>,
    accepted: Accepted,
    appended: Vec<u64>,
}

pub fn check(seed: u64) -> Result<(), String> {
    let dice = &mut Dice::new(seed);
    let limits = Limits {
        batch_bytes: dice.pick(&[4, 12, 100]),
        batches_in_flight: dice.pick(&[1, 2, 3]),
        backlog_bytes: dice.pick(&[3, 12]) * (OVERHEAD_BYTES + 4),
    };
    let (now, waiting, resend_at, frames, accepted, appended) = Default::default();
    let proposals = Proposals::new(seed, limits);
    let mut scenario =
        Scenario { proposals, limits, now, term: Term(1), waiting, resend_at, frames, accepted, appended };
    for number in 0..600 {
        match dice.below(20) {
            0..8 => scenario.push(number, dice)?,
            8..12 => scenario.send()?,
            12..16 => scenario.deliver(dice)?,
            16..19 => scenario.pass_time(dice)?,
            _ => scenario.change_leader(dice.percent(30))?,
        }
        let fullest = PRIORITIES.map(|priority| scenario.backlog(priority)).into_iter().max();
        same("the backlog", Some(scenario.proposals.backlog_bytes()), fullest)?;
    }
    check_own_batches(seed, dice)
}

/// The member's own batches share the numbers of its clients'. A profile is given up after four times the wait for
/// a resend, and a term that has passed gets nothing.
fn check_own_batches(session: u64, dice: &mut Dice) -> Result<(), String> {
    let (mut proposals, mut accepted) = (Proposals::<u32>::new(session, Limits::default()), Accepted::default());
    let (mut now, mut last_sequence) = (Duration::ZERO, 0);
    for term in (2..12).map(Term) {
        proposals.handle_term_applied(term);
        let (encoded, commands) = if dice.percent(50) {
            let command = Bytes::from(vec![1; dice.below(9)]);
            (proposals.encode_untracked_batch(command.clone()), vec![command])
        } else {
            proposals.announce(Profile::default());
            same("the frames for a past term", proposals.poll_send(term - 1, now, RESEND_AFTER), Vec::new())?;
            let frame = proposals.poll_send(term, now, RESEND_AFTER).pop().ok_or("a profile is not sent")?;
            let late = Proposal { term: frame.term - 1, sequence: frame.sequence + 1, ..frame.clone() };
            same("a frame and a late one are admitted", [&frame, &late].map(|it| accepted.admit(it)), [true, false])?;
            let waited = 4 * RESEND_AFTER - Duration::from_nanos(dice.within(0..2));
            proposals.handle_timeout(now + waited);
            let is_resent = !proposals.poll_send(term, now + waited, RESEND_AFTER).is_empty();
            same(("a profile is sent again", waited), is_resent, waited < 4 * RESEND_AFTER)?;
            proposals.handle_timeout(now + TIMEOUT);
            (frame.batch, Vec::new())
        };
        let batch = Batch::decode(encoded).map_err(|error| error.to_string())?;
        same("a batch's session and commands", (batch.session, batch.commands), (session, commands))?;
        ensure(batch.sequence > last_sequence, format_args!("batch {} follows {last_sequence}", batch.sequence))?;
        (now, last_sequence) = (now + TIMEOUT, batch.sequence);
    }
    Ok(())
}

impl Scenario {
    fn of(&self, priority: Priority) -> impl Iterator<Item = &Waiting> {
        self.waiting.values().filter(move |command| command.priority == priority)
    }

    fn backlog(&self, priority: Priority) -> usize {
        self.of(priority).map(|command| command.bytes + OVERHEAD_BYTES).sum()
    }

    fn push(&mut self, number: u32, dice: &mut Dice) -> Result<(), String> {
        let (priority, deadline) = (dice.pick(&PRIORITIES), self.now + TIMEOUT);
        let command = Bytes::from(number.to_le_bytes().repeat(dice.pick(&[1, 1, 2])));
        let is_first = self.of(priority).all(|command| command.sequence.is_some());
        let expected = if self.backlog(priority) < self.limits.backlog_bytes { Ok(is_first) } else { Err(number) };
        if expected.is_ok() {
            self.waiting.insert(number, Waiting { priority, bytes: command.len(), deadline, sequence: None });
        }
        same("the admission of a command", self.proposals.push(priority, command, number, deadline), expected)
    }

    fn send(&mut self) -> Result<(), String> {
        for frame in self.proposals.poll_send(self.term, self.now, RESEND_AFTER) {
            let resend_at = self.now + RESEND_AFTER + transmission_time(frame.batch.len());
            match self.resend_at.insert(frame.sequence, resend_at) {
                Some(due) => ensure(due <= self.now, format_args!("batch {} is sent again too soon", frame.sequence))?,
                None => self.check_new_batch(&frame)?,
            }
            same("a frame's floor", Some(&frame.floor), self.resend_at.keys().next())?;
            self.frames.push(frame);
        }
        ensure(self.resend_at.values().all(|&due| due > self.now), "a batch is not sent again")?;
        PRIORITIES.into_iter().try_for_each(|priority| {
            let mut in_flight = Vec::from_iter(self.of(priority).filter_map(|command| command.sequence));
            in_flight.dedup();
            let is_queued = self.of(priority).any(|command| command.sequence.is_none());
            let least = if is_queued { self.limits.batches_in_flight } else { 0 };
            let is_right = (least..=self.limits.batches_in_flight).contains(&in_flight.len());
            ensure(is_right, format_args!("{priority:?} batches {in_flight:?} are in flight, with {:?}", self.limits))
        })
    }

    /// A batch takes the oldest commands of one priority, until it is full or the next is too much younger.
    fn check_new_batch(&mut self, frame: &Proposal) -> Result<(), String> {
        let numbers = numbers_in(&decode(frame)?);
        let first =
            numbers.first().and_then(|first| self.waiting.get(first)).ok_or("a batch has no waiting command")?;
        let (priority, deadline, mut bytes, mut expected) = (first.priority, first.deadline, 0, Vec::new());
        for (&number, command) in &mut self.waiting {
            let fits = bytes < self.limits.batch_bytes && command.deadline <= deadline + AGE_SPREAD_MAX;
            if command.priority == priority && command.sequence.is_none() && fits {
                (command.sequence, command.deadline) = (Some(frame.sequence), deadline);
                bytes += command.bytes;
                expected.push(number);
            }
        }
        same("a batch's commands", numbers, expected)
    }

    fn deliver(&mut self, dice: &mut Dice) -> Result<(), String> {
        let recent = self.frames.iter().rev().nth(dice.below(6));
        let Some(frame) = recent.filter(|frame| frame.term() == self.term).cloned() else { return Ok(()) };
        if !self.accepted.admit(&frame) {
            return ensure(!self.resend_at.contains_key(&frame.sequence), "a batch is wrongly dropped");
        } else if dice.percent(10) {
            self.accepted.forget(self.term, frame.session, frame.sequence);
            return Ok(());
        }
        ensure(!self.appended.contains(&frame.sequence), format_args!("batch {} is appended twice", frame.sequence))?;
        self.appended.push(frame.sequence);
        let answered = self.proposals.handle_applied(&decode(&frame)?);
        self.check_answers("an applied batch", answered, |command| command.sequence == Some(frame.sequence))
    }

    fn pass_time(&mut self, dice: &mut Dice) -> Result<(), String> {
        self.now += Duration::from_millis(dice.pick(&[50, 250, 500]));
        let (now, answered) = (self.now, self.proposals.handle_timeout(self.now));
        self.check_answers("a timeout", answered, |command| command.deadline <= now)
    }

    fn change_leader(&mut self, by_snapshot: bool) -> Result<(), String> {
        let is_out = |sequence: u64| self.resend_at[&sequence] > Duration::ZERO;
        let out = Vec::from_iter(self.resend_at.keys().copied().filter(|&sequence| is_out(sequence)));
        if by_snapshot {
            let answered = self.proposals.handle_snapshot(self.term);
            self.check_answers("a snapshot", answered, |command| command.sequence.is_some_and(|it| out.contains(&it)))?;
        }
        self.term += 1;
        self.resend_at.values_mut().for_each(|due| *due = Duration::ZERO);
        let lost = if by_snapshot { 0 } else { out.len() };
        same("the batches lost with a leader", self.proposals.handle_term_applied(self.term), lost)
    }

    fn check_answers(
        &mut self,
        cause: &str,
        mut answered: Vec<u32>,
        is_due: impl Fn(&Waiting) -> bool,
    ) -> Result<(), String> {
        let due = Vec::from_iter(self.waiting.extract_if(.., |_, command| is_due(command)));
        self.resend_at.retain(|&sequence, _| due.iter().all(|(_, command)| command.sequence != Some(sequence)));
        answered.sort_unstable();
        same(
            format_args!("the commands answered by {cause}"),
            answered,
            due.iter().map(|(number, _)| *number).collect(),
        )
    }
}

fn decode(frame: &Proposal) -> Result<Batch, String> {
    Batch::decode(frame.batch.clone()).map_err(|error| error.to_string())
}

fn numbers_in(batch: &Batch) -> Vec<u32> {
    batch.commands.iter().filter_map(|command| quorate_log::u32_at(command, 0)).collect()
}
