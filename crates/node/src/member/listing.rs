//! The members of the cluster, as far as this one has applied.

use quorate_log::proto::raft::{MemberEntry, Profile};
use quorate_rt::Runtime;
use quorate_state::proto::own;

use super::Member;

impl<R: Runtime> Member<R> {
    /// A member that has never started has an empty profile.
    pub fn member_entries(&self) -> impl Iterator<Item = (MemberEntry, Profile)> {
        let applied = self.engine().applied();
        applied.membership.clone().unwrap_or_default().member_entries.into_iter().map(move |member_entry| {
            let profile =
                applied.profiles.iter().find(|profile| profile.id == member_entry.id).cloned().unwrap_or_default();
            (member_entry, profile)
        })
    }

    pub fn members_with_datacenters(&self) -> Vec<own::Member> {
        let member = |(MemberEntry { id, learner, .. }, Profile { name, datacenter, client_urls, .. })| own::Member {
            id,
            name,
            datacenter,
            client_urls,
            is_learner: learner,
        };
        self.member_entries().map(member).collect()
    }

    pub fn is_learner(&self) -> bool {
        let engine = self.engine();
        engine
            .applied()
            .membership
            .is_some_and(|all| all.member_entry(engine.id()).is_some_and(|member_entry| member_entry.learner))
    }
}
