//! Judges the hashes that members give of their data.

use quorate_log::MemberId;

#[derive(Debug, PartialEq, Eq)]
pub enum Verdict {
    /// All that answered have the same.
    Agreed,
    /// These have other data than most of the voters that answered.
    Differing(Vec<MemberId>),
    /// They differ, and no two voters make a majority.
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
