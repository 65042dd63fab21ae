//! Compares the hashes of members' data, and decides which members differ.

use quorate_log::MemberId;

/// The outcome of a comparison of members.
#[derive(Debug, PartialEq, Eq)]
pub enum Verdict {
    /// All members that answered have the same hash.
    Agreed,
    /// These members' data differs from that of most of the voters that answered.
    Differing(Vec<MemberId>),
    /// The hashes differ, and none is shared by at least two voters that make a majority of the voters that answered.
    Undecided,
}

pub fn judge<H: Copy + Eq>(hashes: &[(MemberId, H)], voters: &[MemberId]) -> Verdict {
    let others = |usual: H| Vec::from_iter(hashes.iter().filter(|&&(_, hash)| hash != usual).map(|&(id, _)| id));
    let votes = |wanted: H| hashes.iter().filter(|&&(id, hash)| hash == wanted && voters.contains(&id)).count();
    if hashes.first().is_none_or(|&(_, first)| others(first).is_empty()) {
        return Verdict::Agreed;
    }
    let answered = hashes.iter().filter(|(id, _)| voters.contains(id)).count();
    let needed = (answered / 2 + 1).max(voters.len().min(2));
    let usual = hashes.iter().find(|&&(_, hash)| votes(hash) >= needed);
    usual.map_or(Verdict::Undecided, |&(_, usual)| Verdict::Differing(others(usual)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_majority_of_voters_can_blame_a_member() {
        assert_eq!(judge(&[(MemberId(1), 7), (MemberId(2), 7)], &[1, 2, 3, 4, 5].map(MemberId)), Verdict::Agreed);
        assert_eq!(
            judge(&[(MemberId(1), 8), (MemberId(2), 7), (MemberId(3), 7)], &[1, 2, 3].map(MemberId)),
            Verdict::Differing(vec![MemberId(1)])
        );
        assert_eq!(
            judge(&[(MemberId(1), 8), (MemberId(2), 7), (MemberId(3), 7)], &[MemberId(1)]),
            Verdict::Differing([2, 3].map(MemberId).into())
        );
        assert_eq!(judge(&[(MemberId(1), 8), (MemberId(2), 7)], &[1, 2, 3].map(MemberId)), Verdict::Undecided);
        assert_eq!(
            judge(&[(MemberId(1), 8), (MemberId(2), 7), (MemberId(3), 7)], &[1, 2, 3, 4, 5].map(MemberId)),
            Verdict::Differing(vec![MemberId(1)])
        );
        assert_eq!(
            judge(&[(MemberId(1), 8), (MemberId(2), 7), (MemberId(3), 7)], &[1, 2].map(MemberId)),
            Verdict::Undecided
        );
    }
}
