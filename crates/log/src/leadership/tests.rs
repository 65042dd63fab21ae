use std::time::Duration;

use super::*;
use crate::MemberId;
use crate::proto::peer::RequestVote;
use crate::proto::raft::{LogId, Vote};

const START: Duration = Duration::from_secs(1000);

fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

fn timer(facts: ElectionFacts) -> ElectionTimer {
    ElectionTimer::new(Timing::default(), START, START, facts, &mut || 0)
}

#[test]
fn a_follower_campaigns_one_timeout_after_the_last_contact_or_vote() {
    let heard = ElectionFacts { last_contact: START + ms(100), ..ElectionFacts::default() };
    let mut timer = timer(heard);
    assert_eq!(timer.handle_timeout(timer.due(), heard, &mut || 0), ElectionStep::Wait);
    assert_eq!(timer.due(), START + ms(1100));
    let voted = ElectionFacts { last_vote: Some(START + ms(500)), ..heard };
    assert_eq!(timer.handle_timeout(timer.due(), voted, &mut || 0), ElectionStep::Wait);
    assert_eq!(timer.handle_timeout(timer.due(), voted, &mut || 0), ElectionStep::Campaign { with_pre_vote: true });
    assert_eq!(timer.due(), START + ms(1750));
}

#[test]
fn the_followers_of_a_silent_leader_take_turns_within_a_third_of_the_timeout() {
    let silences = |survivors| {
        Vec::from_iter((0..survivors).map(|position| {
            let turn = Some(Turn { position, survivors });
            let facts = ElectionFacts { last_contact: START + ms(100), turn, ..ElectionFacts::default() };
            let mut timer = timer(facts);
            timer.handle_timeout(timer.due(), facts, &mut || 0);
            (timer.due() - facts.last_contact).as_millis()
        }))
    };
    assert_eq!([1, 2, 4].map(silences), [vec![1111], vec![1111, 1277], vec![1111, 1185, 1259, 1333]]);
}

#[test]
fn a_sole_voter_campaigns_at_once_unless_its_folder_is_new() {
    let new = ElectionFacts { is_sole_voter: true, ..ElectionFacts::default() };
    assert_eq!(timer(new).due(), START + ms(400));
    let old = ElectionFacts { last_vote: Some(Duration::ZERO), ..new };
    assert_eq!(timer(old).due(), START);
    assert_eq!(timer(old).handle_timeout(START, old, &mut || 0), ElectionStep::Campaign { with_pre_vote: false });
}

#[test]
fn a_repairing_member_never_campaigns() {
    let facts = ElectionFacts { is_repairing: true, last_contact: START, ..ElectionFacts::default() };
    let mut timer = timer(facts);
    let steps = [(); 3].map(|()| timer.handle_timeout(timer.due(), facts, &mut || 0));
    assert_eq!(steps, [ElectionStep::Wait, ElectionStep::SendHellos, ElectionStep::SendHellos]);
}

#[test]
fn a_leader_steps_down_only_past_each_limit() {
    let reason = |facts: LeaderFacts| facts.reason_to_step_down(&Timing::default());
    let well = LeaderFacts {
        quorum_silence: ms(1500),
        disk_stall: ms(4000),
        is_sole_voter: false,
        transferring_for: Some(ms(3000)),
    };
    assert_eq!(reason(well), None);
    assert_eq!(reason(LeaderFacts { quorum_silence: ms(1501), ..well }), Some(StepDown::QuorumLost(ms(1501))));
    assert_eq!(reason(LeaderFacts { disk_stall: ms(4001), ..well }), Some(StepDown::DiskStalled(ms(4001))));
    assert_eq!(reason(LeaderFacts { disk_stall: ms(4001), is_sole_voter: true, ..well }), None);
    assert_eq!(reason(LeaderFacts { transferring_for: Some(ms(3001)), ..well }), Some(StepDown::TransferFailed));
}

#[test]
fn a_follower_agrees_to_a_failover_only_if_it_has_lost_the_leader_too_and_is_not_ahead() {
    let (timing, last) = (Timing::default(), |index| Some(LogId { term: 3, index }));
    let leader = Vote { term: 3, member: 1, won: true };
    let link = LeaderLink { leader, last_contact: START, is_cut_off: true, is_refused: false };
    let vote_request =
        RequestVote { vote: Some(Vote { term: 4, member: 2, won: false }), last: last(9), ..RequestVote::default() };
    assert!(link.agrees_to(&vote_request, last(9), START + ms(150), &timing));
    assert!(!link.agrees_to(&vote_request, last(10), START + ms(150), &timing));
    assert!(!link.agrees_to(&vote_request, last(9), START + ms(149), &timing));
    assert!(!link.agrees_to(&vote_request, last(9), START + ms(2000), &timing));
    let refused = LeaderLink { is_refused: true, ..link };
    assert_eq!([49, 50].map(|silence| refused.is_gone(START + ms(silence), &timing)), [false, true]);
    assert!(!LeaderLink { is_cut_off: false, ..link }.agrees_to(&vote_request, last(9), START + ms(900), &timing));
}

#[test]
fn survivors_take_turns_by_id() {
    let plan = |own| Failover::plan(own, MemberId(2), &[1, 2, 3, 4, 5].map(MemberId), &Timing::default());
    assert_eq!(
        plan(MemberId(4)),
        Some(Failover { delay: ms(100), peers_to_ask: [1, 3, 5].map(MemberId).into(), agreements_needed: 2 })
    );
    assert_eq!(plan(MemberId(6)), None);
}
