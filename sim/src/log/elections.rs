//! Checks the times at which members campaign, fail over and step down against the table in docs/how-it-works.md.

use std::time::Duration;

use quorate_log::MemberId;
use quorate_log::leadership::{
    ElectionFacts, ElectionStep, ElectionTimer, Failover, LeaderFacts, LeaderLink, Timing, Turn,
};
use quorate_log::proto::peer::RequestVote;
use quorate_log::proto::raft::{LogId, Vote};

use crate::check::expect::{ensure, same};
use crate::dice::Dice;

const STARTED: Duration = Duration::from_secs(1000);

pub fn check(seed: u64) -> Result<(), String> {
    let dice = &mut Dice::new(seed);
    let heartbeat = Duration::from_millis(2 * dice.within(5..200));
    let timing = Timing { heartbeat, election: heartbeat * dice.within(5..20) as u32, ..Timing::default() };
    let silences = (0..100).map(|_| silence_before_campaign(timing, dice)).collect::<Result<Vec<_>, _>>()?;
    // Equal timeouts would split the vote.
    let spread = silences.iter().max().zip(silences.iter().min()).map(|(most, least)| *most - *least);
    ensure(spread > Some(timing.election / 5), format_args!("the election timeouts differ by only {spread:?}"))?;
    let waits = [timing.request() - Duration::from_secs(5), timing.reply(), timing.leaderless(), timing.invitation()];
    same("the waits that follow from the election timeout", waits, [2, 2, 3, 20].map(|times| timing.election * times))?;
    check_sole_voter(timing, dice)?;
    (1..8).try_for_each(|survivors| check_turns(timing, survivors, dice))?;
    (0..100).try_for_each(|_| check_step_down(timing, dice).and(check_failover(timing, dice)))
}

/// Runs a follower that hears from a leader or votes for a while, and then hears nothing.
fn silence_before_campaign(timing: Timing, dice: &mut Dice) -> Result<Duration, String> {
    let (election, mut facts) = (timing.election, ElectionFacts { last_contact: STARTED, ..ElectionFacts::default() });
    let mut timer = ElectionTimer::new(timing, STARTED, STARTED, facts, &mut || dice.roll());
    let within = |what: &str, taken: Duration, least: Duration| {
        ensure(
            (least..=least + election / 3).contains(&taken),
            format_args!("{what} comes after {taken:?}, with {timing:?}"),
        )
    };
    within("the first campaign", timer.due() - STARTED, election / 8)?;
    let mut last_activity = STARTED;
    for _ in 0..dice.within(1..5) {
        last_activity = timer.due() - election / 10;
        *(if dice.percent(30) { facts.last_vote.insert(STARTED) } else { &mut facts.last_contact }) = last_activity;
        (facts.is_leader, facts.is_repairing) = (dice.percent(20), dice.percent(20));
        let (now, is_silent) = (timer.due(), timer.due() >= facts.last_contact + election);
        let expected = if facts.is_repairing && !facts.is_leader && is_silent {
            ElectionStep::SendHellos
        } else {
            ElectionStep::Wait
        };
        same("a step", timer.handle_timeout(now, facts, &mut || dice.roll()), expected)?;
        ensure(timer.due() > now, "the timer spins")?;
    }
    (facts.is_leader, facts.is_repairing) = (false, false);
    for _ in 0..2 {
        let now = timer.due();
        if timer.handle_timeout(now, facts, &mut || dice.roll()) == (ElectionStep::Campaign { with_pre_vote: true }) {
            within("a campaign", now - last_activity, election)?;
            within("the next campaign", timer.due() - now, election / 4)?;
            return Ok(now - last_activity);
        }
    }
    Err("a follower does not ask for pre-votes".to_owned())
}

/// The followers of a silent leader campaign one after another, evenly and no further apart than they need to be.
fn check_turns(timing: Timing, survivors: u32, dice: &mut Dice) -> Result<(), String> {
    let (election, last_contact) = (timing.election, STARTED + Duration::from_millis(1));
    (0..survivors).try_for_each(|position| {
        let facts =
            ElectionFacts { last_contact, turn: Some(Turn { position, survivors }), ..ElectionFacts::default() };
        let mut timer = ElectionTimer::new(timing, STARTED, STARTED, facts, &mut || dice.roll());
        same(
            "a step before a turn",
            timer.handle_timeout(timer.due(), facts, &mut || dice.roll()),
            ElectionStep::Wait,
        )?;
        let step = if survivors > 2 { 2.0 / 9.0 / f64::from(survivors - 1) } else { 1.0 / 6.0 };
        let (silence, expected) =
            (timer.due() - last_contact, election.mul_f64(10.0 / 9.0 + step * f64::from(position)));
        ensure(
            silence.abs_diff(expected) < Duration::from_micros(1),
            format_args!("turn {position} is after {silence:?}"),
        )
    })
}

/// A sole voter elects itself at once. At its first start it waits, since it may be a wiped founder.
fn check_sole_voter(timing: Timing, dice: &mut Dice) -> Result<(), String> {
    let last_vote = dice.percent(50).then_some(STARTED);
    let facts = ElectionFacts { is_sole_voter: true, last_contact: STARTED, last_vote, ..ElectionFacts::default() };
    let mut timer = ElectionTimer::new(timing, STARTED, STARTED, facts, &mut || dice.roll());
    same("a sole voter's wait", timer.due() - STARTED, timing.heartbeat * if last_vote.is_some() { 0 } else { 4 })?;
    let step = timer.handle_timeout(timer.due(), facts, &mut || dice.roll());
    same("a sole voter's step", step, ElectionStep::Campaign { with_pre_vote: false })
}

/// A time at `limit`, just beside it, or far from it.
fn near(limit: Duration, dice: &mut Dice) -> Duration {
    let tick = Duration::from_nanos(1);
    dice.pick(&[limit / 2, limit - tick, limit, limit + tick, 2 * limit])
}

fn check_step_down(timing: Timing, dice: &mut Dice) -> Result<(), String> {
    let [quorum, transfer, disk] = [3, 6, 8].map(|halves| timing.election * halves / 2);
    let facts = LeaderFacts {
        quorum_silence: near(quorum, dice),
        disk_stall: near(disk, dice),
        is_sole_voter: dice.percent(30),
        transferring_for: dice.percent(50).then(|| near(transfer, dice)),
    };
    let is_due = facts.quorum_silence > quorum
        || facts.transferring_for > Some(transfer)
        || (facts.disk_stall > disk && !facts.is_sole_voter);
    same(format_args!("whether to step down with {facts:?}"), facts.reason_to_step_down(&timing).is_some(), is_due)
}

fn check_failover(timing: Timing, dice: &mut Dice) -> Result<(), String> {
    let is_refused = dice.percent(50);
    let earliest = if is_refused { timing.heartbeat / 2 } else { timing.heartbeat * 3 / 2 };
    let latest = 2 * timing.election;
    let silence = near(dice.pick(&[earliest, latest]), dice);
    let vote = |term| Vote { term, member: 1, won: false };
    let link = LeaderLink { leader: vote(5), last_contact: STARTED, is_cut_off: dice.percent(80), is_refused };
    let [own, theirs] = [(); 2].map(|()| Some(LogId { term: dice.within(4..6), index: dice.within(8..10) }));
    let term = dice.pick(&[5, 6, 6, 7]);
    let request = RequestVote { vote: Some(vote(term)), last: theirs, ..RequestVote::default() };
    let agrees = link.is_cut_off && (earliest..latest).contains(&silence) && term == 6 && theirs >= own;
    same(
        format_args!("agreement after {silence:?}"),
        link.agrees_to(&request, own, STARTED + silence, &timing),
        agrees,
    )?;

    let (heard_for, waited) = (near(timing.heartbeat, dice), near(timing.election, dice));
    let is_in_doubt = link.is_in_doubt(STARTED - heard_for, STARTED - heard_for + waited, &timing);
    same("doubt about a leader", is_in_doubt, heard_for <= timing.heartbeat && waited < timing.election)?;

    let voters = Vec::from_iter((1..dice.within(3..9)).map(MemberId));
    let leader = dice.pick(&voters);
    let survivors = Vec::from_iter(voters.iter().copied().filter(|&voter| voter != leader));
    survivors.iter().zip(0..).try_for_each(|(&own, turn)| {
        let peers_to_ask = survivors.iter().copied().filter(|&peer| peer != own).collect();
        let agreements_needed = (0..).find(|peers| 2 * (peers + 1) > voters.len()).unwrap_or_default();
        let expected = Failover { delay: timing.heartbeat * turn / 2, peers_to_ask, agreements_needed };
        same("a plan to fail over", Failover::plan(own, leader, &voters, &timing), Some(expected))
    })
}
