//! The applied state, and the answers that applying releases.

use prost::Message;

use super::Unavailable;
use super::env::{Event, Runtime};
use super::fault::Fault;
use super::machine::StateMachine;
use super::shared::{Shared, Waiter};
use crate::core::damage::Damage;
use crate::core::proto::raft::{Batch, Entry, LogId, Profile, SnapshotMeta, entry::Payload};

pub struct Replica<M> {
    pub machine: M,
    /// How far the log is applied, and the members as of that point.
    pub meta: SnapshotMeta,
    pub commands_since_snapshot: u64,
    /// Damage stopped a command halfway, so nothing may be read.
    pub broken: bool,
}

pub struct Applied {
    pub commands: usize,
    pub concerns_members: bool,
}

impl<M: StateMachine> Replica<M> {
    pub fn new(machine: M) -> Self {
        Self { machine, meta: SnapshotMeta::default(), commands_since_snapshot: 0, broken: false }
    }

    /// Returns the outcomes, if they are `answered`.
    fn apply(&mut self, entry: &Entry, batch: Batch, answered: bool) -> Result<Vec<M::Outcome>, Damage> {
        self.broken = true;
        self.meta.last = Some(entry.id());
        if let Some(Payload::Membership(membership)) = &entry.payload {
            (self.meta.membership_id, self.meta.membership) = (Some(entry.id()), Some(membership.clone()));
            self.meta.profiles.retain(|profile| membership.seat(profile.id).is_some());
        }
        if let Some(profile) = batch.profile {
            self.publish(profile);
        }
        self.commands_since_snapshot += batch.commands.len() as u64;
        let mut outcomes = Vec::with_capacity(if answered { batch.commands.len() } else { 0 });
        for command in batch.commands {
            outcomes.extend(Some(self.machine.apply(command, answered)?).filter(|_| answered));
        }
        self.machine.finish_applying()?;
        self.broken = false;
        Ok(outcomes)
    }

    fn publish(&mut self, profile: Profile) {
        if self.meta.membership.as_ref().is_some_and(|membership| membership.seat(profile.id).is_some()) {
            self.meta.profiles.retain(|known| known.id != profile.id);
            self.meta.profiles.push(profile);
        }
    }
}

impl<R: Runtime, M: StateMachine> Shared<R, M> {
    pub fn apply(&self, entry: &Entry) -> Result<Applied, Damage> {
        // No member can decode what one cannot, so all of them skip the same batches.
        let batch = match &entry.payload {
            Some(Payload::Batch(encoded)) => Batch::decode(encoded.clone()).unwrap_or_default(),
            _ => Batch::default(),
        };
        let concerns_members = batch.profile.is_some() || matches!(entry.payload, Some(Payload::Membership(_)));
        let applied = Applied { commands: batch.commands.len(), concerns_members };
        let (own, waiters) = self.proposals.lock().as_mut().map_or_else(Default::default, |proposals| {
            (batch.session == proposals.session(), proposals.handle_applied(&batch))
        });
        let (term_before, outcomes) = {
            let mut replica = self.replica.write();
            (replica.meta.last.map(|last| last.term), replica.apply(entry, batch, !waiters.is_empty())?)
        };
        R::observe(Event::Applied(entry));
        if own {
            // This entry was proposed after the member started, so it now has all that was committed before.
            self.status.update(|status| status.ready = true);
            self.proposals_due.notify_one();
        }
        if term_before != Some(entry.term) {
            self.enter_term(entry.id());
        }
        waiters.into_iter().zip(outcomes).for_each(|(waiter, outcome)| drop(waiter.send(Ok(outcome))));
        self.release_reads(entry.index);
        Ok(applied)
    }

    /// Returns the state that was replaced.
    pub fn restore(&self, meta: SnapshotMeta, loaded: M::Loaded) -> impl Send + 'static + use<R, M> {
        let last = meta.last.unwrap_or_default();
        // Before the new term shows, or a batch that the snapshot holds could be sent again.
        let in_doubt = self.proposals.lock().as_mut().map(|proposals| proposals.handle_snapshot(last.term));
        time_out(in_doubt.unwrap_or_default());
        let replaced = {
            let mut replica = self.replica.write();
            (replica.meta, replica.commands_since_snapshot) = (meta, 0);
            replica.machine.restore(loaded)
        };
        self.enter_term(last);
        self.release_reads(last.index);
        replaced
    }

    pub fn freeze(&self) -> (M::Frozen, SnapshotMeta) {
        let mut replica = self.replica.write();
        replica.commands_since_snapshot = 0;
        (replica.machine.freeze(), replica.meta.clone())
    }

    /// Copies the applied membership and folder ids to the member's record, which outlives a damaged log. Followers
    /// never talk to each other, so this is how they come to know each other's folders.
    pub async fn remember_members(&self) -> Result<(), Fault> {
        let SnapshotMeta { membership_id, membership, profiles, .. } = self.replica.read().meta.clone();
        let index = membership_id.unwrap_or_default().index;
        let remembered = self.storage.identity.update(|record| {
            for profile in profiles.iter().filter(|profile| profile.id != self.id) {
                record.peer_folders.entry(profile.id).or_insert(profile.folder_id);
            }
            if index > record.membership_index {
                (record.membership_index, record.membership) = (index, membership);
            }
        });
        remembered.await
    }

    pub fn release_reads(&self, applied: u64) {
        let released = self.reads.lock().as_mut().map(|reads| reads.handle_applied(applied));
        released.into_iter().flatten().for_each(|waiter| _ = waiter.send(Ok(())));
    }

    fn enter_term(&self, applied: LogId) {
        let freed = self.proposals.lock().as_mut().map_or(0, |proposals| proposals.handle_term_applied(applied.term));
        (0..freed).for_each(|_| R::observe(Event::ProposalRetried));
        self.status.update(|status| status.applied_term = applied.term);
        self.proposals_due.notify_one();
    }
}

pub fn time_out<T>(waiters: Vec<Waiter<T>>) {
    waiters.into_iter().for_each(|waiter| drop(waiter.send(Err(Unavailable::Timeout))));
}
