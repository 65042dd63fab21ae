//! Applies entries and snapshots to the state machine, and answers the proposals and reads that waited for them.

use prost::Message;
use quorate_log::proto::peer::Done;
use quorate_log::proto::peer::refusal::Reason;
use quorate_log::proto::raft::entry::Payload;
use quorate_log::proto::raft::{Batch, Entry, LogId, MemberInfo, SnapshotMeta};
use quorate_log::{LogIndex, MemberId};
use quorate_rt::{Event, Lane, Runtime};

use super::StateMachine;
use super::progress::Progress;
use crate::fault::Fault;
use crate::requests::reply_sender::{answer_all, time_out};
use crate::shared::Shared;
use crate::storage::check_may_start;

/// The most that is applied on the engine's own thread at a time. That takes well under a millisecond.
const QUICK_COMMANDS_MAX: usize = 256;
const QUICK_BYTES_MAX: usize = 256 << 10;

impl<R: Runtime, M: StateMachine> Shared<R, M> {
    /// Whether heartbeats can wait for these entries, which spares waking another thread and being woken by it.
    pub fn are_quick(&self, entries: &[Entry]) -> bool {
        let (mut commands_so_far, mut bytes_so_far) = (0, 0);
        entries.iter().all(|entry| {
            let Some(Payload::Batch(encoded)) = &entry.payload else { return false };
            bytes_so_far += encoded.len();
            if bytes_so_far > QUICK_BYTES_MAX {
                return false;
            }
            let Batch { commands, takes_snapshot, .. } = Batch::decode(encoded.clone()).unwrap_or_default();
            commands_so_far += commands.len();
            let are_all_quick = |machine: &M| commands.into_iter().all(|command| machine.is_quick(command));
            !takes_snapshot && commands_so_far <= QUICK_COMMANDS_MAX && self.machine.peek(are_all_quick) == Some(true)
        })
    }

    /// Applies one entry, and returns whether it has a membership or a member's profile.
    /// Call it on a blocking thread unless `are_quick` holds.
    pub fn apply(&self, entry: &Entry) -> Result<bool, Fault> {
        self.check_entries(std::slice::from_ref(entry))?;
        // A later protocol version may have given any entry a meaning that this release does not know.
        let cluster_version = self.progress.lock().meta.cluster_version;
        if cluster_version > self.config.protocol {
            return Err(Fault::Outdated(cluster_version));
        }
        // A batch that one member cannot decode is undecodable on all, so they all skip the same batches.
        let batch = match &entry.payload {
            Some(Payload::Batch(encoded)) => Batch::decode(encoded.clone()).unwrap_or_default(),
            _ => Batch::default(),
        };
        let concerns_members = batch.profile.is_some() || matches!(entry.payload, Some(Payload::Membership(_)));
        let (own, reply_senders) = self.proposals.lock().as_mut().map_or_else(Default::default, |proposals| {
            (batch.session == proposals.session(), proposals.handle_applied(&batch))
        });
        let (commands, answered) = (batch.commands.len(), !reply_senders.is_empty());
        let mut outcomes = Vec::with_capacity(reply_senders.len());
        self.commit_watermark.raise(entry.index());
        self.storage.wal.note_committed(entry.id());
        let skip = self.progress.lock().meta.skip_is_due().then(|| M::skip_command(entry.term)).flatten();
        self.machine.try_write(|machine| {
            skip.map(|skip| machine.apply(skip, false)).transpose()?;
            if let Some(Payload::Batch(encoded)) = &entry.payload {
                machine.begin_entry(entry.index(), encoded);
            }
            for command in batch.commands {
                outcomes.extend(Some(machine.apply(command, answered)?).filter(|_| answered));
            }
            Ok(machine.finish_applying()?)
        })?;
        let term_before = self.progress.lock().advance(entry, commands, batch.profile);
        R::observe(Event::Applied(entry));
        if batch.takes_snapshot {
            self.snapshot_point.replace(Some(self.freeze()?));
        }
        if own {
            // This entry was proposed after the member started, so it now has all that was committed before.
            self.status.update(|status| status.ready = true);
            self.proposals_due.notify_one();
        }
        if term_before != Some(entry.term()) {
            self.enter_term(entry.id());
        }
        answer_all(reply_senders.into_iter().zip(outcomes.into_iter().map(Ok)));
        self.release_reads(LogIndex(entry.index));
        Ok(concerns_members)
    }

    /// Replaces the state with one loaded from a snapshot, and returns the old state for the caller to drop.
    pub fn restore(&self, meta: SnapshotMeta, loaded: M::Loaded) -> impl Send + 'static + use<R, M> {
        let last = meta.last.unwrap_or_default();
        // This must come before the new term is published, or a batch that the snapshot includes could be sent again.
        let in_doubt = self.proposals.lock().as_mut().map(|proposals| proposals.handle_snapshot(last.term()));
        time_out(in_doubt.unwrap_or_default());
        self.commit_watermark.raise(last.index());
        self.storage.wal.note_committed(last);
        let replaced = (self.snapshot_point.replace(None), self.machine.write(|machine| machine.restore(loaded)));
        *self.progress.lock() = Progress { meta, has_applied_commands: true, ..Progress::default() };
        self.enter_term(last);
        self.release_reads(LogIndex(last.index));
        replaced
    }

    pub fn freeze(&self) -> Result<(M::Frozen, SnapshotMeta), Fault> {
        let frozen = self.machine.try_write(|machine| Ok(machine.freeze()))?;
        let mut progress = self.progress.lock();
        progress.commands_since_snapshot = 0;
        Ok((frozen, progress.meta.clone()))
    }

    /// Copies the applied membership, folder ids and keys to the member record, which survives a damaged log.
    /// So a member knows the folder ids and keys even of peers that it has never met.
    pub async fn remember_members(&self) -> Result<(), Fault> {
        let SnapshotMeta { membership_id, membership, profiles, removed, cluster_version, restored, .. } =
            self.progress.lock().meta.clone();
        let index = membership_id.unwrap_or_default().index();
        let remembered = self.storage.identity.update(|record| {
            for profile in profiles.iter().filter(|profile| profile.id() != self.id) {
                let is_same = *record.peer_folders.entry(profile.id).or_insert(profile.folder_id) == profile.folder_id;
                if let Some(key) = profile.key.filter(|_| is_same && self.supports_peer_keys()) {
                    record.peer_keys.entry(profile.id).or_insert(key);
                }
            }
            record.cluster_version = record.cluster_version.max(cluster_version);
            record.restored = restored.filter(|restored| restored.first_term() > 0).or(record.restored);
            if index >= record.membership_index() {
                (record.membership_index, record.membership, record.removed) = (index.0, membership, removed);
            }
            record.peer_folders.retain(|id, _| !record.removed.contains(id));
            record.peer_keys.retain(|id, _| !record.removed.contains(id));
        });
        remembered.await?;

        let record = self.storage.identity.record().clone();
        self.peers.keyring.learn(&record);
        self.peers.set_first_term(record.first_term());
        for &id in &record.removed {
            // Tell the removed member: the leader stops replicating to it before it can learn that
            // its removal committed.
            self.peers.send(MemberId(id), Lane::Control, 0, Reason::Removed(Done {}).into());
            self.peers.forget(MemberId(id));
        }
        self.status.update(|status| status.plain_learner = record.member().is_some_and(MemberInfo::is_plain_learner));
        check_may_start(&record)
    }

    pub fn release_reads(&self, applied: LogIndex) {
        let released = self.reads.lock().as_mut().map(|reads| reads.handle_applied(applied));
        answer_all(released.into_iter().flatten().map(|reply_sender| (reply_sender, Ok(()))));
    }

    fn enter_term(&self, applied: LogId) {
        let freed = self.proposals.lock().as_mut().map_or(0, |proposals| proposals.handle_term_applied(applied.term()));
        (0..freed).for_each(|_| R::observe(Event::ProposalRetried));
        self.status.update(|status| status.applied_term = applied.term());
        self.proposals_due.notify_one();
    }
}
