//! Makes each proposal take effect at most once, while elections stay invisible to clients.
//!
//! A batch is sent to the leader of one term, and only that leader may append it. Within the term it can be sent any
//! number of times, because the leader remembers what it accepted ([`Accepted`]). Once its proposer has applied an
//! entry of a later term without seeing the batch, the batch can never commit, and is sent to the new leader.

#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use bytes::Bytes;
use prost::Message;

use crate::Term;
use crate::peers::frame::transmission_time;
use crate::proto::peer::Proposal;
use crate::proto::raft::{Batch, Profile};

/// The bounds on a member's batches and queues of proposals.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// A batch takes no more commands once it holds this many bytes.
    pub batch_bytes: usize,
    /// While this many batches of one priority are in flight, further commands gather into larger batches.
    pub batches_in_flight: usize,
    /// Commands are refused while their queue holds this many bytes.
    pub backlog_bytes: usize,
}

impl Default for Limits {
    fn default() -> Self {
        Self { batch_bytes: 1 << 20, batches_in_flight: 2, backlog_bytes: 128 << 20 }
    }
}

/// The memory that a waiting command is charged for, beside its own bytes.
const COMMAND_OVERHEAD_BYTES: usize = 1024;

/// The priority of a command. Each priority has its own queue and limits, so that none waits behind another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Priority {
    /// Small commands with a deadline of their own, such as lease renewals.
    Urgent,
    Normal,
    /// Large commands, which would keep small ones waiting.
    Bulk,
}

struct Queue<W> {
    commands: VecDeque<Queued<W>>,
    /// The cost of the queued commands, and of those that were sent and are not yet applied.
    bytes: usize,
}

struct Queued<W> {
    command: Bytes,
    waiter: W,
    deadline: Duration,
}

struct Sent<W> {
    encoded: Bytes,
    waiters: Vec<W>,
    priority: Priority,
    cost: usize,
    deadline: Duration,
    /// The term whose leader may have the batch, and when the batch was last sent to that leader.
    attempt: Option<(Term, Duration)>,
}

/// One member's proposals that are not applied yet. `W` is the handle of a caller that waits for a command.
pub struct Proposals<W> {
    session: u64,
    limits: Limits,
    queues: [Queue<W>; 3],
    profile: Option<Profile>,
    sent: BTreeMap<u64, Sent<W>>,
    next_sequence: u64,
    applied_term: Term,
}

impl<W> Proposals<W> {
    pub fn new(session: u64, limits: Limits) -> Self {
        let queues = [(); 3].map(|()| Queue { commands: VecDeque::new(), bytes: 0 });
        Self { session, limits, queues, profile: None, sent: BTreeMap::new(), next_sequence: 1, applied_term: Term(0) }
    }

    pub fn session(&self) -> u64 {
        self.session
    }

    /// The size of the fullest queue, including its batches in flight.
    pub fn backlog_bytes(&self) -> usize {
        self.queues.iter().map(|queue| queue.bytes).fold(0, usize::max)
    }

    pub fn can_send_batch(&self, priority: Priority) -> bool {
        self.sent.values().filter(|sent| sent.priority == priority).count() < self.limits.batches_in_flight
    }

    /// Queues a command, and returns whether it is the first in its queue. Returns the waiter if the backlog is full.
    pub fn push(&mut self, priority: Priority, command: Bytes, waiter: W, deadline: Duration) -> Result<bool, W> {
        let queue = &mut self.queues[priority as usize];
        if queue.bytes >= self.limits.backlog_bytes {
            return Err(waiter);
        }
        queue.bytes += cost(&command);
        queue.commands.push_back(Queued { command, waiter, deadline });
        Ok(queue.commands.len() == 1)
    }

    /// Adds the member's profile to the next batch.
    pub fn announce(&mut self, profile: Profile) {
        self.profile = Some(profile);
    }

    /// Encodes a batch of one command, with its own sequence number. The caller appends it, and it is never resent.
    pub fn encode_untracked_batch(&mut self, command: Bytes) -> Bytes {
        self.next_sequence += 1;
        let sequence = self.next_sequence - 1;
        Batch { session: self.session, sequence, commands: vec![command], ..Batch::default() }.encode_to_vec().into()
    }

    /// The batches to send to the leader of `term`: new ones, those lost with an earlier term, and
    /// those unanswered for `resend_after`.
    pub fn poll_send(&mut self, term: Term, now: Duration, resend_after: Duration) -> Vec<Proposal> {
        // The caller may have read the term just before a later one was applied.
        // A batch sent in the old term would never be released for resending.
        if term < self.applied_term {
            return Vec::new();
        }
        for priority in [Priority::Urgent, Priority::Normal, Priority::Bulk] {
            while self.can_send_batch(priority)
                && (!self.queues[priority as usize].commands.is_empty() || self.profile.is_some())
            {
                self.close_batch(priority, now + 4 * resend_after);
            }
        }
        let floor = self.sent.keys().next().copied().unwrap_or_default();
        let due = self.sent.iter_mut().filter(|(_, sent)| {
            let allowed = resend_after + transmission_time(sent.encoded.len());
            sent.attempt.is_none_or(|(tried_in, tried_at)| tried_in == term && now >= tried_at + allowed)
        });
        due.map(|(&sequence, sent)| {
            sent.attempt = Some((term, now));
            Proposal { term: term.0, session: self.session, sequence, floor, batch: sent.encoded.clone() }
        })
        .collect()
    }

    /// Returns the waiters for an applied batch, in the order of its commands. Another member's batch has none.
    pub fn handle_applied(&mut self, batch: &Batch) -> Vec<W> {
        if batch.session != self.session {
            return Vec::new();
        }
        self.sent.remove(&batch.sequence).map_or_else(Vec::new, |sent| {
            self.queues[sent.priority as usize].bytes -= sent.cost;
            sent.waiters
        })
    }

    /// Notes that an entry of `term` is applied, so unapplied batches sent in earlier terms can never commit.
    /// Marks them to be sent again, and returns how many there are.
    pub fn handle_term_applied(&mut self, term: Term) -> usize {
        self.applied_term = term;
        self.sent.values_mut().filter_map(|sent| sent.attempt.take_if(|(tried_in, _)| *tried_in < term)).count()
    }

    /// Gives up on the batches sent up to `term`, and returns their waiters.
    /// An installed snapshot that ends in `term` does not show whether it includes them.
    pub fn handle_snapshot(&mut self, term: Term) -> Vec<W> {
        self.abandon(|sent| sent.attempt.is_some_and(|(tried_in, _)| tried_in <= term))
    }

    /// Removes and returns the waiters whose deadline has passed.
    pub fn handle_timeout(&mut self, now: Duration) -> Vec<W> {
        let mut waiters = self.abandon(|sent| sent.deadline <= now);
        for queue in &mut self.queues {
            while let Some(queued) = queue.commands.pop_front_if(|queued| queued.deadline <= now) {
                queue.bytes -= cost(&queued.command);
                waiters.push(queued.waiter);
            }
        }
        waiters
    }

    fn abandon(&mut self, hopeless: impl Fn(&Sent<W>) -> bool) -> Vec<W> {
        let abandoned = self.sent.extract_if(.., |_, sent| hopeless(sent));
        abandoned
            .flat_map(|(_, sent)| {
                self.queues[sent.priority as usize].bytes -= sent.cost;
                sent.waiters
            })
            .collect()
    }

    /// Forms the next batch. A batch expires with its oldest command, so it takes only commands of about the same age.
    fn close_batch(&mut self, priority: Priority, deadline_if_empty: Duration) {
        const AGE_SPREAD_MAX: Duration = Duration::from_millis(250);
        let queue = &mut self.queues[priority as usize].commands;
        let deadline = queue.front().map_or(deadline_if_empty, |oldest| oldest.deadline);
        let (sequence, profile) = (self.next_sequence, self.profile.take());
        let mut batch = Batch { session: self.session, sequence, profile, ..Batch::default() };
        let (mut waiters, mut bytes) = (Vec::new(), 0);
        while bytes < self.limits.batch_bytes
            && let Some(queued) = queue.pop_front_if(|queued| queued.deadline <= deadline + AGE_SPREAD_MAX)
        {
            bytes += queued.command.len();
            batch.commands.push(queued.command);
            waiters.push(queued.waiter);
        }
        let (encoded, cost) = (batch.encode_to_vec().into(), batch.commands.iter().map(cost).sum());
        self.sent.insert(sequence, Sent { encoded, waiters, priority, cost, deadline, attempt: None });
        self.next_sequence += 1;
    }
}

fn cost(command: &Bytes) -> usize {
    command.len() + COMMAND_OVERHEAD_BYTES
}

/// The batches that a leader has appended in its term, for dropping duplicates.
/// They need not be on disk, since a restarted leader never resumes its term.
#[derive(Default)]
pub struct Accepted {
    term: Term,
    sessions: BTreeMap<u64, Window>,
}

#[derive(Default)]
struct Window {
    floor: u64,
    sequences: BTreeSet<u64>,
}

impl Accepted {
    /// Whether to append the proposal, which must be for the term that this member leads.
    pub fn admit(&mut self, proposal: &Proposal) -> bool {
        if proposal.term() > self.term {
            *self = Self { term: proposal.term(), sessions: BTreeMap::new() };
        }
        if proposal.term() < self.term {
            return false;
        }
        let window = self.sessions.entry(proposal.session).or_default();
        window.floor = window.floor.max(proposal.floor);
        window.sequences.retain(|&sequence| sequence >= window.floor);
        proposal.sequence >= window.floor && window.sequences.insert(proposal.sequence)
    }

    /// Forgets an admitted proposal that Raft did not append, so that it is admitted if it comes again.
    pub fn forget(&mut self, term: Term, session: u64, sequence: u64) {
        if let Some(window) = self.sessions.get_mut(&session).filter(|_| term == self.term) {
            window.sequences.remove(&sequence);
        }
    }
}
