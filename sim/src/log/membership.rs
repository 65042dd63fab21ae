//! Makes drawn changes to drawn memberships. A change is refused exactly if its result would break a rule.

use std::collections::{BTreeMap, BTreeSet};

use quorate_log::MemberId;
use quorate_log::membership::changes::{Change, MemberHealth, Rules};
use quorate_log::proto::peer::ChangeRefusal;
use quorate_log::proto::raft::{MemberInfo, Membership, Profile, SnapshotMeta};

use crate::check::expect::{ensure, same};
use crate::dice::Dice;

const MEMBERS_MAX: u64 = 32;

pub fn check(seed: u64) -> Result<(), String> {
    let dice = &mut Dice::new(seed);
    for _ in 0..150 {
        let size = if dice.percent(10) { MEMBERS_MAX - dice.within(0..2) } else { dice.within(1..6) };
        // Ids are even, which leaves room for a new member between any two.
        let draw = |at| MemberInfo { learner: at > 1 && dice.percent(30), ..member(2 * at, 2 * at, dice) };
        let old = Membership { members: (1..=size).map(draw).collect() };
        check_change(&old, dice)?;
        check_cluster_version(old, dice)?;
    }
    Ok(())
}

fn member(id: u64, port: u64, dice: &mut Dice) -> MemberInfo {
    MemberInfo { id, peer_urls: vec![format!("http://host:{port}")], learner: false, to_promote: dice.percent(50) }
}

fn check_change(old: &Membership, dice: &mut Dice) -> Result<(), String> {
    use ChangeRefusal::*;
    let mut some = || old.members.iter().map(MemberInfo::id).filter(|_| dice.percent(70)).collect();
    let health = MemberHealth { able: some(), caught_up: some() };
    let rules = Rules { strict: dice.percent(70), learners_max: dice.pick(&[1, 1, 2, 40]) };
    let id = if dice.percent(60) { dice.pick(&old.members).id } else { dice.within(0..12) };
    let (asked, known) = (member(id, dice.within(0..16), dice), old.member(MemberId(id)));
    let (change, result) = match dice.below(4) {
        0 => (Change::Add(asked.clone()), Some(MemberInfo { learner: true, ..asked })),
        1 => (Change::Update(asked.clone()), known.map(|it| MemberInfo { peer_urls: asked.peer_urls, ..it.clone() })),
        2 => (Change::Promote(id), known.map(|it| MemberInfo { learner: false, ..it.clone() })),
        _ => (Change::Remove(id), None),
    };
    let others = old.members.iter().filter(|other| other.id != id).cloned();
    let by_id = BTreeMap::from_iter(others.chain(result).map(|member| (member.id, member)));
    let new = Membership { members: by_id.into_values().collect() };

    let (adds, promotes) = (matches!(change, Change::Add(_)), matches!(change, Change::Promote(_)));
    let plain_learners = |of: &Membership| of.members.iter().filter(|it| it.learner && !it.to_promote).count();
    let (voters, able) = (new.voters().count(), new.voters().filter(|id| health.able.contains(id)).count());
    let is_ready = [&health.able, &health.caught_up].iter().all(|members| members.contains(&MemberId(id)));
    let urls = BTreeSet::from_iter(new.members.iter().map(|member| &member.peer_urls));
    let refusals = [
        (Busy, adds && (known.is_some() || id == 0)),
        (NoSuchMember, !adds && known.is_none()),
        (UrlTaken, urls.len() < new.members.len()),
        (TooManyLearners, plain_learners(&new) > plain_learners(old).max(rules.learners_max)),
        (TooManyMembers, new.members.len() as u64 > MEMBERS_MAX),
        (NotALearner, promotes && new == *old),
        (LearnerBehind, promotes && !is_ready),
        (LastVoter, voters == 0),
        (NoQuorumLeft, rules.strict && voters < old.voters().count() && 2 * able <= voters),
    ];
    let refusal = refusals.into_iter().find_map(|(refusal, applies)| applies.then_some(refusal));
    same((&change, old, rules), change.applied_to(old, rules, &health), refusal.map_or(Ok(new.clone()), Err))?;
    let is_recognised = change.is_applied_in(&new) && change.is_applied_in(old) == (new == *old);
    ensure(refusal.is_some() || is_recognised, format_args!("it is misjudged whether {change:?} has been made"))
}

/// The version rises to the newest that all members have announced, and never falls.
fn check_cluster_version(membership: Membership, dice: &mut Dice) -> Result<(), String> {
    let announce = |id| Profile { id, protocol: dice.within(1..5) as u32, ..Profile::default() };
    let profiles = Vec::from_iter((1..10).map(announce));
    let is_spoken = |version: &u32| {
        membership.members.iter().all(|member| profiles.iter().any(|it| it.id == member.id && it.protocol >= *version))
    };
    let cluster_version = dice.within(0..3) as u32;
    let expected = (cluster_version..5).rfind(is_spoken).unwrap_or(cluster_version);
    let mut meta = SnapshotMeta { membership: Some(membership), profiles, cluster_version, ..SnapshotMeta::default() };
    meta.raise_cluster_version();
    same("the cluster version", meta.cluster_version, expected)
}
