//! The rules for changing members. Each change adds or removes at most one voter, so old and new quorums overlap.

use std::collections::BTreeSet;

use crate::core::MemberId;
use crate::core::error::ApiError;
use crate::core::proto::peer::Denial;
pub use crate::core::proto::peer::member_change::Change;
use crate::core::proto::raft::{Membership, Seat};
use crate::core::url::Url;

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
pub struct Standing {
    /// They answer, and could vote.
    pub able: BTreeSet<MemberId>,
    pub caught_up: BTreeSet<MemberId>,
}

pub fn checked_urls(texts: &[String]) -> Result<Vec<String>, ApiError> {
    let parse = |text: &String| {
        let plain = text.len() <= URL_BYTES_MAX && !text.contains(char::is_control);
        text.parse::<Url>().ok().filter(|_| plain).map(|url| url.to_string())
    };
    let urls = texts.iter().map(parse).collect::<Option<BTreeSet<_>>>();
    urls.filter(|urls| (1..=PEER_URLS_MAX).contains(&urls.len())).map(Vec::from_iter).ok_or(ApiError::BadMemberUrls)
}

impl Seat {
    /// It stays a learner until someone asks for its promotion.
    pub fn is_plain_learner(&self) -> bool {
        self.learner && !self.to_promote
    }
}

impl Change {
    pub fn applied_to(&self, old: &Membership, rules: Rules, standing: &Standing) -> Result<Membership, Denial> {
        let mut new = old.clone();
        let position = |id| old.seats.binary_search_by_key(&id, |seat| seat.id);
        let existing = |id| position(id).or(Err(Denial::NoSuchMember));
        match *self {
            Self::Add(ref seat) => {
                let at = position(seat.id).err().filter(|_| seat.id != 0).ok_or(Denial::Busy)?;
                check_urls_are_free(seat, old)?;
                // Whatever it is meant to be, it has no vote until it has shown that it can be reached.
                new.seats.insert(at, Seat { learner: true, ..seat.clone() });
                let learners = new.seats.iter().filter(|seat| seat.is_plain_learner()).count();
                require(seat.to_promote || learners <= rules.learners_max, Denial::TooManyLearners)?;
                require(new.seats.len() <= MEMBERS_MAX, Denial::TooManyMembers)?;
            }
            Self::Update(ref seat) => {
                new.seats[existing(seat.id)?].peer_urls.clone_from(&seat.peer_urls);
                check_urls_are_free(seat, old)?;
            }
            Self::Promote(id) => {
                require(std::mem::take(&mut new.seats[existing(id)?].learner), Denial::NotALearner)?;
                require(standing.able.contains(&id) && standing.caught_up.contains(&id), Denial::LearnerBehind)?;
            }
            Self::Remove(id) => {
                let gone = new.seats.remove(existing(id)?);
                let (voters, able) = (new.voters().count(), new.voters().filter(|id| standing.able.contains(id)));
                require(voters > 0, Denial::LastVoter)?;
                require(gone.learner || !rules.strict || able.count() > voters / 2, Denial::NoQuorumLeft)?;
            }
        }
        Ok(new)
    }

    pub fn is_made_in(&self, membership: &Membership) -> bool {
        match self {
            Self::Add(added) => membership.seat(added.id).is_some(),
            Self::Update(moved) => membership.seat(moved.id).is_some_and(|seat| seat.peer_urls == moved.peer_urls),
            Self::Promote(id) => membership.seat(*id).is_some_and(|seat| !seat.learner),
            Self::Remove(id) => membership.seat(*id).is_none(),
        }
    }
}

fn check_urls_are_free(seat: &Seat, membership: &Membership) -> Result<(), Denial> {
    let mut taken = membership.seats.iter().filter(|other| other.id != seat.id).flat_map(|other| &other.peer_urls);
    require(!taken.any(|url| seat.peer_urls.contains(url)), Denial::UrlTaken)
}

fn require(holds: bool, denial: Denial) -> Result<(), Denial> {
    if holds { Ok(()) } else { Err(denial) }
}

#[cfg(test)]
mod tests {
    use proptest::collection::{btree_set, vec};
    use proptest::prelude::*;

    use super::*;
    use crate::core::membership::is_well_formed;
    use crate::core::testing::cases;

    fn seat(id: MemberId, host: u64) -> Seat {
        Seat { id, peer_urls: vec![format!("http://host{host}:2380")], ..Seat::default() }
    }

    fn change() -> impl Strategy<Value = Change> {
        (0..4, 0..7u64, 0..7u64, any::<bool>()).prop_map(|(kind, id, host, to_promote)| match kind {
            0 => Change::Add(Seat { to_promote, ..seat(id, host) }),
            1 => Change::Update(seat(id, host)),
            2 => Change::Promote(id),
            _ => Change::Remove(id),
        })
    }

    proptest! {
        #![proptest_config(cases(200))]

        #[test]
        fn no_change_moves_two_voters_or_costs_the_quorum(steps in vec((change(), btree_set(0..7u64, 0..7)), 0..60)) {
            let mut old = Membership { seats: (1..4).map(|id| seat(id, id)).collect() };
            for (change, able) in steps {
                let standing = Standing { caught_up: able.clone(), able };
                let Ok(new) = change.applied_to(&old, Rules::default(), &standing) else { continue };
                let [before, after] = [&old, &new].map(|membership| membership.voters().collect::<BTreeSet<_>>());
                let has_quorum = |voters: &BTreeSet<_>| voters.intersection(&standing.able).count() > voters.len() / 2;
                let urls: BTreeSet<_> = new.seats.iter().map(|seat| &seat.peer_urls).collect();
                assert!(is_well_formed(&new) && change.is_made_in(&new) && urls.len() == new.seats.len());
                assert!(before.symmetric_difference(&after).count() <= 1);
                assert!(has_quorum(&after) || !has_quorum(&before), "{change:?}");
                assert!(new.seats.iter().filter(|seat| seat.is_plain_learner()).count() <= 1);
                old = new;
            }
        }
    }

    #[test]
    fn without_the_strict_check_only_the_last_voter_is_safe_from_removal() {
        let (rules, nobody) = (Rules { strict: false, ..Rules::default() }, Standing::default());
        let two = Membership { seats: vec![seat(1, 1), seat(2, 2)] };
        assert_eq!(Change::Remove(1).applied_to(&two, Rules::default(), &nobody), Err(Denial::NoQuorumLeft));
        let one = Change::Remove(1).applied_to(&two, rules, &nobody).unwrap();
        assert_eq!(Change::Remove(2).applied_to(&one, rules, &nobody), Err(Denial::LastVoter));
    }
}
