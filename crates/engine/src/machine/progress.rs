//! How far the log is applied, and what it has said about the members.

use quorate_log::proto::raft::entry::Payload;
use quorate_log::proto::raft::{Entry, Profile, SnapshotMeta};
use quorate_log::{MemberId, Term};

/// The engine's own account of the entries applied so far.
#[derive(Default)]
pub struct Progress {
    /// How far the log is applied, and the members as of that point.
    pub meta: SnapshotMeta,
    pub commands_since_snapshot: u64,
    /// Whether any command has been applied. Loading a snapshot counts as applying some.
    pub has_applied_commands: bool,
    /// How many profiles have been applied. A member proposes one at each start.
    pub starts: u64,
}

impl Progress {
    /// Accounts for an applied entry, and returns the term of the entry that was applied before it.
    pub fn advance(&mut self, entry: &Entry, commands: usize, profile: Option<Profile>) -> Option<Term> {
        let concerns_members = profile.is_some() || matches!(entry.payload, Some(Payload::Membership(_)));
        if let Some(Payload::Membership(membership)) = &entry.payload {
            let before = self.meta.membership.replace(membership.clone()).unwrap_or_default();
            self.meta.membership_id = Some(entry.id());
            self.meta.removed.extend(before.members.iter().map(|member| member.id));
            self.meta.removed.retain(|&id| membership.member(MemberId(id)).is_none());
            self.meta.profiles.retain(|profile| membership.member(profile.id()).is_some());
        }
        if let Some(profile) = profile {
            self.starts += 1;
            self.publish(profile);
        }
        if concerns_members {
            self.meta.raise_cluster_version();
        }
        if let Some(restored) = self.meta.restored.as_mut().filter(|restored| restored.first_term() == 0) {
            restored.first_term = entry.term;
        }
        self.commands_since_snapshot += commands as u64;
        self.has_applied_commands |= commands > 0;
        self.meta.last.replace(entry.id()).map(|last| last.term())
    }

    fn publish(&mut self, profile: Profile) {
        if self.meta.membership.as_ref().is_some_and(|membership| membership.member(profile.id()).is_some()) {
            self.meta.profiles.retain(|known| known.id() != profile.id());
            self.meta.profiles.push(profile);
        }
    }
}
