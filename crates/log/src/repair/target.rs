//! Which log is enough for a member that cannot get its own back.
//!
//! A member may vote again with any log that is at least as up to date as the one it held. That fails if the damage
//! hides where its log ended, or if its last entries were never committed and have no other copy.

use std::collections::BTreeMap;

use crate::MemberId;
use crate::proto::peer::Holdings;
use crate::proto::raft::{LogEnd, MemberRecord};

/// The end of a log that has every entry which is committed, or could still be committed with an acknowledgement that
/// this member gave. `own` is where its log ended, if it knows. Returns `None` if the answers do not settle that.
///
/// A committed entry is in a majority's logs, so any log as up to date as the middle one has it. A member that still
/// counts old acknowledgements is a leader, and not in repair. So every member has to answer.
pub fn least_safe_end(
    record: &MemberRecord,
    own: Option<LogEnd>,
    answers: &BTreeMap<MemberId, Holdings>,
) -> Option<LogEnd> {
    let members = &record.membership.as_ref()?.members;
    let (mut voters_ends, mut latest_sound) = (Vec::new(), None);
    for member in members {
        let end = match answers.get(&member.id()) {
            _ if member.id() == record.member_id() => own,
            // A learner that never made contact cannot have been promoted.
            None if member.learner && !record.peer_folders.contains_key(&member.id) => continue,
            // A member that knows of later members may be in a majority that this one cannot count.
            Some(answer) if answer.membership_index() <= record.membership_index() => {
                latest_sound = latest_sound.max(answer.end.filter(|_| !answer.repairing).and_then(|end| end.last));
                answer.end
            }
            _ => return None,
        };
        if !member.learner {
            voters_ends.push(end);
        }
    }
    // An unknown end may be the latest of all. With an even number of voters, half count as a majority, since a removal
    // may have been committed that no member has recorded yet.
    voters_ends.sort_by_key(|end| (end.is_none(), end.and_then(|end| end.last)));
    let middle = (*voters_ends.get(voters_ends.len() / 2)?)?;
    Some(LogEnd { last: middle.last.max(latest_sound) })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::proto::raft::{LogId, MemberInfo, Membership};

    const SOUND: bool = false;
    const REPAIRING: bool = true;

    fn end(index: Option<u64>) -> Option<LogEnd> {
        index.map(|index| LogEnd { last: Some(LogId { term: 1, index }) })
    }

    fn record(voters: u64) -> MemberRecord {
        let members = (1..=voters).map(|id| MemberInfo { id, ..MemberInfo::default() }).collect();
        MemberRecord { member_id: 1, membership: Some(Membership { members }), ..MemberRecord::default() }
    }

    fn answers(peers: &[(Option<u64>, bool)]) -> BTreeMap<MemberId, Holdings> {
        let answer = |&(index, repairing)| Holdings { end: end(index), repairing, ..Holdings::default() };
        (2..).map(MemberId).zip(peers.iter().map(answer)).collect()
    }

    fn settle(own: Option<u64>, peers: &[(Option<u64>, bool)]) -> Option<u64> {
        least_safe_end(&record(peers.len() as u64 + 1), end(own), &answers(peers)).map(|end| end.last.unwrap().index)
    }

    #[test]
    fn only_entries_that_no_majority_can_have_held_are_given_up() {
        assert_eq!(settle(Some(9), &[(Some(7), REPAIRING), (Some(5), SOUND)]), Some(7));
        assert_eq!(settle(Some(9), &[(Some(9), REPAIRING), (Some(5), SOUND)]), Some(9));
        assert_eq!(settle(Some(9), &[(Some(5), SOUND)]), Some(9));
    }

    #[test]
    fn an_unknown_end_counts_as_the_latest() {
        assert_eq!(settle(None, &[(Some(7), REPAIRING), (Some(5), REPAIRING)]), Some(7));
        assert_eq!(settle(None, &[(None, REPAIRING), (Some(5), SOUND)]), None);
    }

    #[test]
    fn what_a_possible_leader_holds_is_kept() {
        let peers = [(Some(9), SOUND), (Some(5), SOUND), (Some(5), SOUND), (Some(5), SOUND)];
        assert_eq!(settle(None, &peers), Some(9));
    }

    #[test]
    fn a_silent_member_or_a_later_membership_leaves_it_open() {
        let mut answers = answers(&[(Some(5), SOUND), (Some(5), SOUND)]);
        assert_eq!(least_safe_end(&record(4), None, &answers), None);
        answers.get_mut(&MemberId(2)).unwrap().membership_index = 3;
        assert_eq!(least_safe_end(&record(3), None, &answers), None);
    }
}
