//! The rules for changing members. Each change adds or removes at most one voter, so old and new quorums overlap.

use std::collections::BTreeSet;

use crate::MemberId;
use crate::proto::peer::Denial;
pub use crate::proto::peer::member_change::Change;
use crate::proto::raft::{MemberEntry, Membership};
use crate::url::Url;

const PEER_URLS_MAX: usize = 16;
const URL_BYTES_MAX: usize = 512;

pub const MEMBERS_MAX: usize = 32;

#[derive(Clone, Copy, Debug)]
pub struct Rules {
    /// Refuse to remove a voter if those that are left and able would be no quorum.
    pub strict: bool,
    /// Members that are only waiting for their promotion do not count.
    pub learners_max: usize,
}

impl Default for Rules {
    fn default() -> Self {
        Self { strict: true, learners_max: 1 }
    }
}

/// What the leader sees of the members, itself included.
#[derive(Default)]
pub struct MemberHealth {
    /// They answer, and could vote.
    pub able: BTreeSet<MemberId>,
    pub caught_up: BTreeSet<MemberId>,
}

/// The peer URLs of a member, sorted and in one spelling, unless any is invalid.
pub fn checked_urls(texts: &[String]) -> Option<Vec<String>> {
    let parse = |text: &String| {
        let plain = text.len() <= URL_BYTES_MAX && !text.contains(char::is_control);
        text.parse::<Url>().ok().filter(|_| plain).map(|url| url.to_string())
    };
    let urls = texts.iter().map(parse).collect::<Option<BTreeSet<_>>>();
    urls.filter(|urls| (1..=PEER_URLS_MAX).contains(&urls.len())).map(Vec::from_iter)
}

impl MemberEntry {
    /// It stays a learner until someone asks for its promotion.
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
    ) -> Result<Membership, Denial> {
        let mut new = old.clone();
        let position = |id| old.member_entries.binary_search_by_key(&id, |member_entry| member_entry.id);
        let existing = |id| position(id).or(Err(Denial::NoSuchMember));
        match *self {
            Self::Add(ref member_entry) => {
                let at = position(member_entry.id).err().filter(|_| member_entry.id != 0).ok_or(Denial::Busy)?;
                check_urls_are_free(member_entry, old)?;
                // Whatever it is meant to be, it has no vote until it has shown that it can be reached.
                new.member_entries.insert(at, MemberEntry { learner: true, ..member_entry.clone() });
                let learners = new.member_entries.iter().filter(|member_entry| member_entry.is_plain_learner()).count();
                require(member_entry.to_promote || learners <= rules.learners_max, Denial::TooManyLearners)?;
                require(new.member_entries.len() <= MEMBERS_MAX, Denial::TooManyMembers)?;
            }
            Self::Update(ref member_entry) => {
                new.member_entries[existing(member_entry.id)?].peer_urls.clone_from(&member_entry.peer_urls);
                check_urls_are_free(member_entry, old)?;
            }
            Self::Promote(id) => {
                require(std::mem::take(&mut new.member_entries[existing(id)?].learner), Denial::NotALearner)?;
                require(
                    member_health.able.contains(&id) && member_health.caught_up.contains(&id),
                    Denial::LearnerBehind,
                )?;
            }
            Self::Remove(id) => {
                let gone = new.member_entries.remove(existing(id)?);
                let (voters, able) = (new.voters().count(), new.voters().filter(|id| member_health.able.contains(id)));
                require(voters > 0, Denial::LastVoter)?;
                require(gone.learner || !rules.strict || able.count() > voters / 2, Denial::NoQuorumLeft)?;
            }
        }
        Ok(new)
    }

    pub fn is_made_in(&self, membership: &Membership) -> bool {
        match self {
            Self::Add(added) => membership.member_entry(added.id).is_some(),
            Self::Update(moved) => {
                membership.member_entry(moved.id).is_some_and(|member_entry| member_entry.peer_urls == moved.peer_urls)
            }
            Self::Promote(id) => membership.member_entry(*id).is_some_and(|member_entry| !member_entry.learner),
            Self::Remove(id) => membership.member_entry(*id).is_none(),
        }
    }
}

fn check_urls_are_free(member_entry: &MemberEntry, membership: &Membership) -> Result<(), Denial> {
    let mut taken =
        membership.member_entries.iter().filter(|other| other.id != member_entry.id).flat_map(|other| &other.peer_urls);
    require(!taken.any(|url| member_entry.peer_urls.contains(url)), Denial::UrlTaken)
}

fn require(holds: bool, denial: Denial) -> Result<(), Denial> {
    if holds { Ok(()) } else { Err(denial) }
}

#[cfg(test)]
mod tests {
    use proptest::collection::{btree_set, vec};
    use proptest::prelude::*;

    use super::*;
    use crate::membership::is_well_formed;
    use crate::testing::cases;

    fn member_entry(id: MemberId, host: u64) -> MemberEntry {
        MemberEntry { id, peer_urls: vec![format!("http://host{host}:2380")], ..MemberEntry::default() }
    }

    fn change() -> impl Strategy<Value = Change> {
        (0..4, 0..7u64, 0..7u64, any::<bool>()).prop_map(|(kind, id, host, to_promote)| match kind {
            0 => Change::Add(MemberEntry { to_promote, ..member_entry(id, host) }),
            1 => Change::Update(member_entry(id, host)),
            2 => Change::Promote(id),
            _ => Change::Remove(id),
        })
    }

    proptest! {
        #![proptest_config(cases(200))]

        #[test]
        fn no_change_moves_two_voters_or_costs_the_quorum(steps in vec((change(), btree_set(0..7u64, 0..7)), 0..60)) {
            let mut old = Membership { member_entries: (1..4).map(|id| member_entry(id, id)).collect() };
            for (change, able) in steps {
                let member_health = MemberHealth { caught_up: able.clone(), able };
                let Ok(new) = change.applied_to(&old, Rules::default(), &member_health) else { continue };
                let [before, after] = [&old, &new].map(|membership| membership.voters().collect::<BTreeSet<_>>());
                let has_quorum = |voters: &BTreeSet<_>| voters.intersection(&member_health.able).count() > voters.len() / 2;
                let urls: BTreeSet<_> = new.member_entries.iter().map(|member_entry| &member_entry.peer_urls).collect();
                assert!(is_well_formed(&new) && change.is_made_in(&new) && urls.len() == new.member_entries.len());
                assert!(before.symmetric_difference(&after).count() <= 1);
                assert!(has_quorum(&after) || !has_quorum(&before), "{change:?}");
                assert!(new.member_entries.iter().filter(|member_entry| member_entry.is_plain_learner()).count() <= 1);
                old = new;
            }
        }
    }

    #[test]
    fn without_the_strict_check_only_the_last_voter_is_safe_from_removal() {
        let (rules, nobody) = (Rules { strict: false, ..Rules::default() }, MemberHealth::default());
        let two = Membership { member_entries: vec![member_entry(1, 1), member_entry(2, 2)] };
        assert_eq!(Change::Remove(1).applied_to(&two, Rules::default(), &nobody), Err(Denial::NoQuorumLeft));
        let one = Change::Remove(1).applied_to(&two, rules, &nobody).unwrap();
        assert_eq!(Change::Remove(2).applied_to(&one, rules, &nobody), Err(Denial::LastVoter));
    }
}
