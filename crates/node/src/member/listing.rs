//! Lists the cluster's members from the state that this member has applied.

use quorate_log::proto::raft::{MemberInfo, Profile};
use quorate_rt::Runtime;
use quorate_state::proto::own;

use super::Member;

impl<R: Runtime> Member<R> {
    /// Returns each member's membership entry and profile. A member that has never started has an empty profile.
    pub fn members(&self) -> impl Iterator<Item = (MemberInfo, Profile)> {
        let applied = self.engine().applied();
        applied.membership.clone().unwrap_or_default().members.into_iter().map(move |member| {
            let profile =
                applied.profiles.iter().find(|profile| profile.id() == member.id()).cloned().unwrap_or_default();
            (member, profile)
        })
    }

    pub fn members_with_datacenters(&self) -> Vec<own::Member> {
        let member = |(MemberInfo { id, learner, .. }, Profile { name, datacenter, client_urls, .. })| own::Member {
            id,
            name,
            datacenter,
            client_urls,
            is_learner: learner,
        };
        self.members().map(member).collect()
    }

    pub fn is_learner(&self) -> bool {
        let engine = self.engine();
        engine.applied().membership.is_some_and(|all| all.member(engine.id()).is_some_and(|member| member.learner))
    }
}
