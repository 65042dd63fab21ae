//! Gives drawn reports of members to the logic that judges a cluster, and compares its verdicts with the documented ones.

mod findings;

use std::collections::BTreeSet;

use quorate_log::MemberId;
use quorate_state::cluster::comparison::{Verdict, judge};
use quorate_state::cluster::diagnosis::{cannot_rebuild, combine};
use quorate_state::proto::etcd::ResponseHeader;
use quorate_state::proto::own::finding::Severity;
use quorate_state::proto::own::{Finding, MemberOverview, OverviewResponse, Vitals};

use crate::check::expect::require;
use crate::dice::Dice;

pub(crate) fn check(seed: u64) -> Result<(), String> {
    let dice = &mut Dice::new(seed);
    (0..40).try_for_each(|_| findings::check(dice).and(check_endpoints(dice)).and(check_comparison(dice)))
}

/// Checks which endpoint's overview is shown, and that endpoints in different clusters are noticed.
fn check_endpoints(dice: &mut Dice) -> Result<(), String> {
    let (mut all, mut places, mut clusters, mut restores) = (Vec::new(), Vec::new(), BTreeSet::new(), BTreeSet::new());
    for number in 0..dice.within(1..5) {
        let (cluster_id, first_term) = (dice.pick(&[0, 0xa, 0xa, 0xa, 0xb]), dice.pick(&[0, 0, 3, 3, 4]));
        let (has_quorum, keys) = (dice.percent(30), dice.percent(60).then_some(number));
        let member = |keys| MemberOverview { vitals: Some(Vitals { keys, ..Vitals::default() }), ..Default::default() };
        let overview = OverviewResponse {
            header: Some(ResponseHeader { cluster_id, member_id: number, ..ResponseHeader::default() }),
            members: keys.map(member).into_iter().collect(),
            findings: [Finding::default()].into_iter().chain(dice.percent(20).then(|| cannot_rebuild("why"))).collect(),
            has_quorum,
            first_term,
            ..OverviewResponse::default()
        };
        all.push((format!("e{number}"), overview));
        if cluster_id != 0 {
            let restore = if first_term > 0 { format!(", restored in term {first_term}") } else { String::new() };
            let keys = keys.map(|keys| format!(", with {keys} keys")).unwrap_or_default();
            places.push(format!("e{number} is in {cluster_id:x}{restore}{keys}"));
            clusters.insert(cluster_id);
            restores.extend((first_term > 0).then_some(first_term));
        }
    }
    let (answers, failed) = all.split_at(dice.below(all.len() + 1));
    let preferences = [(true, true), (true, false), (false, true), (false, false)];
    let expected = preferences.into_iter().find_map(|wanted| {
        answers.iter().map(|(_, each)| each).find(|each| (each.has_quorum, !each.members.is_empty()) == wanted)
    });
    let shown = combine(answers, failed);
    let is_right = match (&shown, expected) {
        (Some(shown), Some(expected)) if clusters.len() > 1 || restores.len() > 1 => {
            let problem = format!("different clusters: {}.", places.join("; "));
            matches!(&shown.findings[..], [only] if only.severity() == Severity::Critical && only.problem.ends_with(&problem))
                && shown.header == expected.header
        }
        _ => {
            let named = answers.iter().filter_map(|(endpoint, overview)| {
                let problem = format!("The member at {endpoint} cannot rebuild its damaged files: why.");
                Some(Finding { problem, ..overview.findings.get(1)?.clone() })
            });
            let findings = named.chain([Finding::default()]).collect();
            shown == expected.map(|expected| OverviewResponse { findings, ..expected.clone() })
        }
    };
    require!(is_right, "{answers:?} and the failed {failed:?} are shown as {shown:?}");
    Ok(())
}

/// Checks that only a majority of the voters that answered, and never one voter of several, can blame a member.
fn check_comparison(dice: &mut Dice) -> Result<(), String> {
    let voters = Vec::from_iter((0..dice.within(1..6)).map(MemberId));
    let mut hashes = Vec::from_iter((0..6).map(|id| (MemberId(id), dice.pick(b"aaabbc"))));
    hashes.retain(|_| dice.percent(65));
    let votes = Vec::from_iter(hashes.iter().filter(|(id, _)| voters.contains(id)).map(|&(_, hash)| hash));
    let wins = |hash: &&u8| {
        let count = votes.iter().filter(|vote| vote == hash).count();
        2 * count > votes.len() && (count > 1 || voters.len() == 1)
    };
    let expected = match votes.iter().find(wins) {
        _ if hashes.windows(2).all(|pair| pair[0].1 == pair[1].1) => Verdict::Agreed,
        Some(usual) => Verdict::Differing(hashes.iter().filter(|(_, hash)| hash != usual).map(|&(id, _)| id).collect()),
        None => Verdict::Undecided,
    };
    require!(judge(&hashes, &voters) == expected, "{hashes:?} with the voters {voters:?} is not judged {expected:?}");
    Ok(())
}
