//! Tests one proposer against a series of leaders, over a network that loses, repeats and reorders frames.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;

use super::*;
use crate::testing::cases;

const RESEND_AFTER: Duration = Duration::from_millis(500);
const SMALL: Limits = Limits { batch_bytes: 2, batches_in_flight: 3, backlog_bytes: 12 * COMMAND_OVERHEAD_BYTES };

#[derive(Clone, Debug)]
enum Step {
    Propose,
    Send,
    /// Delivers any frame ever sent. If `refused`, Raft does not append it.
    Deliver {
        frame: Index,
        recent: bool,
        refused: bool,
    },
    /// Elects a new leader, which has only `kept` of the uncommitted entries.
    Elect {
        kept: usize,
    },
    Commit,
    Apply,
    InstallSnapshot,
    Tick,
}

fn step(snapshots: bool) -> impl Strategy<Value = Step> {
    prop_oneof![
        10 => Just(Step::Propose),
        10 => Just(Step::Send),
        15 => (any::<Index>(), any::<bool>(), proptest::bool::weighted(0.1))
            .prop_map(|(frame, recent, refused)| Step::Deliver { frame, recent, refused }),
        2 => (0..3usize).prop_map(|kept| Step::Elect { kept }),
        5 => Just(Step::Commit),
        10 => Just(Step::Apply),
        1 => Just(if snapshots { Step::InstallSnapshot } else { Step::Apply }),
        5 => Just(Step::Tick),
    ]
}

/// A proposer and a model of the cluster. Each command is one number, and its waiter is the same number.
struct World {
    proposals: Proposals<u8>,
    time_limit: Duration,
    now: Duration,
    frames: Vec<Proposal>,
    /// The state of each of two members, which lead in alternate terms.
    accepted: [Accepted; 2],
    term: Term,
    log: Vec<(Term, Batch)>,
    committed: usize,
    applied: usize,
    proposed: u8,
    answered: Vec<u8>,
    in_doubt: Vec<u8>,
}

impl World {
    fn new(time_limit: Duration) -> Self {
        let (now, frames, accepted, answered, in_doubt) = Default::default();
        let (proposals, log) = (Proposals::new(7, SMALL), vec![(Term(1), Batch::default())]);
        let (term, committed, applied, proposed) = (1, 1, 1, 0);
        Self {
            proposals,
            time_limit,
            now,
            frames,
            accepted,
            term: Term(term),
            log,
            committed,
            applied,
            proposed,
            answered,
            in_doubt,
        }
    }

    fn applied_term(&self) -> Term {
        self.log[self.applied - 1].0
    }

    fn deliver(&mut self, proposal: Proposal, refused: bool) {
        // A deposed leader may admit it too, though what it appends is lost.
        let accepted = &mut self.accepted[proposal.term as usize % 2];
        if !accepted.admit(&proposal) {
            return;
        }
        if refused || proposal.term() != self.term {
            accepted.forget(proposal.term(), proposal.session, proposal.sequence);
        } else {
            self.log.push((self.term, Batch::decode(proposal.batch).unwrap()));
        }
    }

    fn take(&mut self, step: Step) {
        match step {
            Step::Propose => {
                let pushed = self.proposals.push(
                    Priority::Normal,
                    vec![self.proposed].into(),
                    self.proposed,
                    self.now + self.time_limit,
                );
                self.proposed += u8::from(pushed.is_ok());
            }
            Step::Send => self.frames.extend(self.proposals.poll_send(self.applied_term(), self.now, RESEND_AFTER)),
            Step::Deliver { frame, recent, refused } if !self.frames.is_empty() => {
                let among = &self.frames[if recent { self.frames.len().saturating_sub(3) } else { 0 }..];
                self.deliver(frame.get(among).clone(), refused);
            }
            Step::Elect { kept } => {
                self.term += 1;
                self.log.truncate(self.committed + kept);
                self.log.push((self.term, Batch::default()));
            }
            Step::Commit => self.committed = self.log.len(),
            Step::Apply if self.applied < self.committed => {
                let (term, batch) = &self.log[self.applied];
                let waiters = self.proposals.handle_applied(batch);
                assert!(waiters.is_empty() || waiters == batch.commands.concat(), "an answer went to another waiter");
                self.answered.extend(waiters);
                self.proposals.handle_term_applied(*term);
                self.applied += 1;
            }
            Step::InstallSnapshot => {
                self.applied = self.committed;
                self.in_doubt.extend(self.proposals.handle_snapshot(self.applied_term()));
                self.proposals.handle_term_applied(self.applied_term());
            }
            Step::Tick => {
                self.now += RESEND_AFTER;
                self.in_doubt.extend(self.proposals.handle_timeout(self.now));
            }
            Step::Deliver { .. } | Step::Apply => {}
        }
        assert!(self.proposals.backlog_bytes() <= SMALL.backlog_bytes + COMMAND_OVERHEAD_BYTES);
    }

    /// Runs without faults while every old frame is delivered again, and then checks the whole history.
    fn settle(&mut self) {
        for _ in 0..20 {
            self.take(Step::Tick);
            self.take(Step::Send);
            self.frames.clone().into_iter().for_each(|proposal| self.deliver(proposal, false));
            self.take(Step::Commit);
            (self.applied..self.committed).for_each(|_| self.take(Step::Apply));
        }
        let mut logged: Vec<u8> = self.log.iter().flat_map(|(_, batch)| batch.commands.concat()).collect();
        logged.sort();
        assert!(logged.is_sorted_by(|a, b| a < b), "a command took effect twice: {logged:?}");
        let mut released = [&self.answered[..], &self.in_doubt].concat();
        released.sort();
        assert_eq!(released, Vec::from_iter(0..self.proposed), "each waiter is released once");
        assert_eq!(self.proposals.backlog_bytes(), 0);
    }
}

proptest! {
    #![proptest_config(cases(300))]

    #[test]
    fn no_command_takes_effect_twice(steps in vec(step(true), 0..250), patience_ms in 500..5000u64) {
        let mut world = World::new(Duration::from_millis(patience_ms));
        steps.into_iter().for_each(|step| world.take(step));
        world.settle();
    }

    #[test]
    fn elections_and_lost_frames_are_only_a_pause(steps in vec(step(false), 0..250)) {
        let mut world = World::new(Duration::from_secs(3600));
        steps.into_iter().for_each(|step| world.take(step));
        world.settle();
        assert!(world.in_doubt.is_empty(), "{:?}", world.in_doubt);
    }
}

#[test]
fn another_members_batch_with_the_same_sequence_answers_nobody() {
    let mut proposals = Proposals::new(7, SMALL);
    proposals.push(Priority::Normal, "x".into(), 'x', Duration::MAX / 2).unwrap();
    let ours = Batch::decode(proposals.poll_send(Term(1), Duration::ZERO, RESEND_AFTER).remove(0).batch).unwrap();
    assert_eq!(proposals.handle_applied(&Batch { session: 8, ..ours.clone() }), Vec::<char>::new());
    assert_eq!(proposals.handle_applied(&ours), ['x']);
}

#[test]
fn a_leader_remembers_only_the_batches_that_may_come_again() {
    let mut accepted = Accepted::default();
    for sequence in 1..1000 {
        assert!(accepted.admit(&Proposal { term: 1, session: 7, sequence, floor: sequence - 1, batch: Bytes::new() }));
    }
    assert_eq!(accepted.sessions[&7].sequences, BTreeSet::from([998, 999]));
}

/// If lease renewals waited behind a backlog of puts, the leases of healthy clients would expire.
#[test]
fn an_urgent_command_is_sent_though_the_normal_queue_is_full() {
    let mut proposals = Proposals::new(7, SMALL);
    while proposals.push(Priority::Normal, "put".into(), 'p', Duration::MAX / 2).is_ok() {}
    proposals.poll_send(Term(1), Duration::ZERO, RESEND_AFTER);
    proposals.push(Priority::Urgent, "renewal".into(), 'r', Duration::MAX / 2).unwrap();
    let sent = proposals.poll_send(Term(1), Duration::ZERO, RESEND_AFTER);
    assert_eq!(Batch::decode(sent[0].batch.clone()).unwrap().commands, ["renewal"]);
}

/// A proposer can read the term just before the next is applied.
/// A batch sent in the old term would be stuck there until it timed out.
#[test]
fn a_batch_is_never_sent_in_a_term_that_is_already_past() {
    let mut proposals = Proposals::new(7, SMALL);
    proposals.push(Priority::Normal, "put".into(), 'p', Duration::MAX / 2).unwrap();
    proposals.handle_term_applied(Term(2));
    assert_eq!(proposals.poll_send(Term(1), Duration::ZERO, RESEND_AFTER), []);
    assert_eq!(proposals.poll_send(Term(2), Duration::ZERO, RESEND_AFTER).len(), 1);
}

/// A batch of an earlier term may yet be committed, so sending it to the next leader could apply it twice.
#[test]
fn an_unanswered_batch_is_sent_again_in_its_term_and_in_a_later_one_only_once_that_is_applied() {
    let mut proposals = Proposals::new(7, SMALL);
    proposals.push(Priority::Normal, "put".into(), 'p', Duration::MAX / 2).unwrap();
    let mut sent = |term, turns: f64| proposals.poll_send(Term(term), RESEND_AFTER.mul_f64(turns), RESEND_AFTER).len();
    assert_eq!([sent(1, 0.0), sent(1, 0.9), sent(1, 1.1), sent(2, 3.0)], [1, 0, 1, 0]);
    proposals.handle_term_applied(Term(2));
    assert_eq!(proposals.poll_send(Term(2), 3 * RESEND_AFTER, RESEND_AFTER).len(), 1);
}
