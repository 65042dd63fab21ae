//! The rules for changing members. Each change adds or removes at most one voter, so old and new quorums overlap.

use std::collections::BTreeSet;

use crate::MemberId;
use crate::proto::peer::ChangeRefusal;
pub use crate::proto::peer::member_change::Change;
use crate::proto::raft::{MemberInfo, Membership};
use crate::url::Url;

const PEER_URLS_MAX: usize = 16;
const URL_BYTES_MAX: usize = 512;

pub const MEMBERS_MAX: usize = 32;

/// The configurable limits on membership changes.
#[derive(Clone, Copy, Debug)]
pub struct Rules {
    /// Refuse to remove a voter if the healthy voters that remain would not make a quorum.
    pub strict: bool,
    /// The most learners allowed. Members that were added as voters, and only await promotion, do not count.
    pub learners_max: usize,
}

impl Default for Rules {
    fn default() -> Self {
        Self { strict: true, learners_max: 1 }
    }
}

/// The health of the members as the leader sees it, the leader included.
#[derive(Default)]
pub struct MemberHealth {
    /// The members that answer and are not in repair, and so could vote.
    pub able: BTreeSet<MemberId>,
    /// The members that lag little enough to be promoted. The engine's `member_health` decides that.
    pub caught_up: BTreeSet<MemberId>,
}

/// Validates a member's peer URLs, and returns them normalized and sorted. Returns `None` if they are invalid.
pub fn checked_urls(texts: &[String]) -> Option<Vec<String>> {
    let parse = |text: &String| {
        let plain = text.len() <= URL_BYTES_MAX && !text.contains(char::is_control);
        text.parse::<Url>().ok().filter(|_| plain).map(|url| url.to_string())
    };
    let urls = texts.iter().map(parse).collect::<Option<BTreeSet<_>>>();
    urls.filter(|urls| (1..=PEER_URLS_MAX).contains(&urls.len())).map(Vec::from_iter)
}

impl MemberInfo {
    /// Whether the member was added as a learner, and so stays one until someone asks for its promotion.
    pub fn is_plain_learner(&self) -> bool {
        self.learner && !self.to_promote
    }
}

impl Change {
    pub fn applied_to(
        &self,
        old: &Membership,
        rules: Rules,
        member_health: &MemberHealth,
    ) -> Result<Membership, ChangeRefusal> {
        let mut new = old.clone();
        let position = |id| old.members.binary_search_by_key(&id, |member| member.id());
        let existing = |id| position(id).or(Err(ChangeRefusal::NoSuchMember));
        match *self {
            Self::Add(ref member) => {
                let at =
                    position(member.id()).err().filter(|_| member.id() != MemberId(0)).ok_or(ChangeRefusal::Busy)?;
                check_urls_are_free(member, old)?;
                // Even a member added as a voter starts as a learner, until it has shown that it can be reached.
                new.members.insert(at, MemberInfo { learner: true, ..member.clone() });
                let learners = new.members.iter().filter(|member| member.is_plain_learner()).count();
                require(member.to_promote || learners <= rules.learners_max, ChangeRefusal::TooManyLearners)?;
                require(new.members.len() <= MEMBERS_MAX, ChangeRefusal::TooManyMembers)?;
            }
            Self::Update(ref member) => {
                new.members[existing(member.id())?].peer_urls.clone_from(&member.peer_urls);
                check_urls_are_free(member, old)?;
            }
            Self::Promote(id) => {
                require(std::mem::take(&mut new.members[existing(MemberId(id))?].learner), ChangeRefusal::NotALearner)?;
                require(
                    member_health.able.contains(&MemberId(id)) && member_health.caught_up.contains(&MemberId(id)),
                    ChangeRefusal::LearnerBehind,
                )?;
            }
            Self::Remove(id) => {
                let gone = new.members.remove(existing(MemberId(id))?);
                let (voters, able) = (new.voters().count(), new.voters().filter(|id| member_health.able.contains(id)));
                require(voters > 0, ChangeRefusal::LastVoter)?;
                require(gone.learner || !rules.strict || able.count() > voters / 2, ChangeRefusal::NoQuorumLeft)?;
            }
        }
        Ok(new)
    }

    pub fn is_applied_in(&self, membership: &Membership) -> bool {
        match self {
            Self::Add(added) => membership.member(added.id()).is_some(),
            Self::Update(moved) => {
                membership.member(moved.id()).is_some_and(|member| member.peer_urls == moved.peer_urls)
            }
            Self::Promote(id) => membership.member(MemberId(*id)).is_some_and(|member| !member.learner),
            Self::Remove(id) => membership.member(MemberId(*id)).is_none(),
        }
    }
}

fn check_urls_are_free(member: &MemberInfo, membership: &Membership) -> Result<(), ChangeRefusal> {
    let mut taken =
        membership.members.iter().filter(|other| other.id() != member.id()).flat_map(|other| &other.peer_urls);
    require(!taken.any(|url| member.peer_urls.contains(url)), ChangeRefusal::UrlTaken)
}

fn require(holds: bool, refusal: ChangeRefusal) -> Result<(), ChangeRefusal> {
    if holds { Ok(()) } else { Err(refusal) }
}

#[cfg(test)]
mod tests {
    use proptest::collection::{btree_set, vec};
    use proptest::prelude::*;

    use super::*;
    use crate::membership::is_well_formed;
    use crate::testing::cases;

    fn member(id: MemberId, host: u64) -> MemberInfo {
        MemberInfo { id: id.0, peer_urls: vec![format!("http://host{host}:2380")], ..MemberInfo::default() }
    }

    fn change() -> impl Strategy<Value = Change> {
        (0..4, 0..7u64, 0..7u64, any::<bool>()).prop_map(|(kind, id, host, to_promote)| match kind {
            0 => Change::Add(MemberInfo { to_promote, ..member(MemberId(id), host) }),
            1 => Change::Update(member(MemberId(id), host)),
            2 => Change::Promote(id),
            _ => Change::Remove(id),
        })
    }

    proptest! {
        #![proptest_config(cases(200))]

        #[test]
        fn no_change_moves_two_voters_or_costs_the_quorum(steps in vec((change(), btree_set(0..7u64, 0..7)), 0..60)) {
            let mut old = Membership { members: (1..4).map(|id| member(MemberId(id), id)).collect() };
            for (change, able) in steps {
                let able: BTreeSet<_> = able.into_iter().map(MemberId).collect();
                let member_health = MemberHealth { caught_up: able.clone(), able };
                let Ok(new) = change.applied_to(&old, Rules::default(), &member_health) else { continue };
                let [before, after] = [&old, &new].map(|membership| membership.voters().collect::<BTreeSet<_>>());
                let has_quorum = |voters: &BTreeSet<_>| voters.intersection(&member_health.able).count() > voters.len() / 2;
                let urls: BTreeSet<_> = new.members.iter().map(|member| &member.peer_urls).collect();
                assert!(is_well_formed(&new) && change.is_applied_in(&new) && urls.len() == new.members.len());
                assert!(before.symmetric_difference(&after).count() <= 1);
                assert!(has_quorum(&after) || !has_quorum(&before), "{change:?}");
                assert!(new.members.iter().filter(|member| member.is_plain_learner()).count() <= 1);
                old = new;
            }
        }
    }

    #[test]
    fn without_the_strict_check_only_the_last_voter_is_safe_from_removal() {
        let (rules, nobody) = (Rules { strict: false, ..Rules::default() }, MemberHealth::default());
        let two = Membership { members: vec![member(MemberId(1), 1), member(MemberId(2), 2)] };
        assert_eq!(Change::Remove(1).applied_to(&two, Rules::default(), &nobody), Err(ChangeRefusal::NoQuorumLeft));
        let one = Change::Remove(1).applied_to(&two, rules, &nobody).unwrap();
        assert_eq!(Change::Remove(2).applied_to(&one, rules, &nobody), Err(ChangeRefusal::LastVoter));
    }
}
