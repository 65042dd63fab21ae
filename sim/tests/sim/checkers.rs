//! Each checker must fail on the history of a correct run that has been altered in one place.

use std::sync::LazyLock;
use std::time::Duration;

use quorate_log::Term;
use quorate_log::proto::raft::{Entry, MemberInfo, Membership};
use quorate_rt::Event;
use quorate_sim::check::consensus::Consensus;
use quorate_sim::check::members::Members;
use quorate_sim::check::verdict::judge;
use quorate_sim::keys::linearizability;
use quorate_sim::leases::check::LeaseBounds;
use quorate_sim::run::plan::Setup;
use quorate_sim::run::scenario;
use quorate_sim::workload::{Answer, Call, Failure, History, Intent, Mix, Operation};
use quorate_sim::{Outcome, Plan};
use quorate_state::proto::etcd::WatchResponse;

static CLEAN: LazyLock<Outcome> = LazyLock::new(|| {
    let mix = Mix { register_clients: 4, watch_clients: 4, lease_clients: 2, ..Mix::NONE };
    let outcome = scenario::run(Plan { mix, ..Plan::bare(1, Setup::plain(3)) });
    outcome.assert_clean();
    outcome
});

#[track_caller]
fn assert_caught(checker: &str, lie: impl FnOnce(&mut History)) {
    let mut history = CLEAN.history.clone();
    lie(&mut history);
    let fault_free =
        LeaseBounds { fault_free: Some((Duration::ZERO, Duration::from_secs(30))), ..LeaseBounds::default() };
    let caught: Vec<_> =
        judge(&history, &CLEAN.applied_changes, &fault_free).iter().map(|violation| violation.checker).collect();
    assert!(caught.contains(&checker), "caught by {caught:?}");
}

fn last(history: &mut History, wanted: impl Fn(&Operation) -> bool) -> &mut Operation {
    history.operations.iter_mut().rev().find(|operation| operation.result.is_ok() && wanted(operation)).unwrap()
}

/// Makes a read stale: gives the last operation that matches `wanted` the response of the first one.
fn make_stale(history: &mut History, wanted: impl Fn(&Operation) -> bool) {
    let late = last(history, &wanted).clone();
    let early = history.operations.iter().find(|early| wanted(early) && early.result.is_ok()).unwrap().clone();
    *last(history, &wanted) = Operation { began: late.began, ended: late.ended, ..early };
}

fn is_register_read(operation: &Operation) -> bool {
    matches!(operation.intent, Some((_, Intent::Read)))
}

/// The responses of a watch that has events in more than three of them, and the index of the second with events.
fn responses(history: &mut History) -> (&mut Vec<(Duration, WatchResponse)>, usize) {
    let with_events = |responses: &[(Duration, WatchResponse)]| -> Vec<usize> {
        (0..responses.len()).filter(|&at| !responses[at].1.events.is_empty()).collect()
    };
    let session = history.watches.iter_mut().find(|session| with_events(&session.responses).len() > 3).unwrap();
    let second = with_events(&session.responses)[1];
    (&mut session.responses, second)
}

#[test]
fn a_lost_or_disowned_write_is_caught() {
    let is_put = |operation: &Operation| matches!(operation.call, Call::Put(_));
    assert_caught("durability", |history| {
        let Call::Put(put) = &mut last(history, is_put).call else { unreachable!() };
        put.value = "never stored".into();
    });
    assert_caught("at most once", |history| last(history, is_put).result = Err(Failure::Refused("no".into())));
}

#[test]
fn a_wrong_or_stale_read_is_caught() {
    assert_caught("true reads", |history| {
        let Ok(Answer::Range(range)) = &mut last(history, is_register_read).result else { unreachable!() };
        range.kvs[0].version += 1;
    });
    assert_caught("fresh reads", |history| make_stale(history, is_register_read));
    assert_caught("monotonic member", |history| {
        make_stale(history, |operation| matches!(&operation.call, Call::Range(range) if range.serializable));
    });
}

#[test]
fn a_history_with_no_order_is_caught_from_its_values_alone() {
    let mut history = CLEAN.history.clone();
    make_stale(&mut history, is_register_read);
    assert_eq!(linearizability::check(&history, &CLEAN.applied_changes).unwrap_err().checker, "linearizability");
}

#[test]
fn a_hash_that_differs_is_caught() {
    assert_caught("state hash", |history| {
        let Ok(Answer::Hash(hash)) = &mut last(history, |operation| matches!(operation.call, Call::Hash(_))).result
        else {
            unreachable!()
        };
        hash.hash += 1;
    });
}

#[test]
fn a_gap_a_repeat_a_false_previous_value_and_early_progress_are_caught() {
    assert_caught("watch", |history| {
        let (responses, at) = responses(history);
        responses.remove(at);
    });
    assert_caught("watch", |history| {
        let (responses, at) = responses(history);
        responses.insert(at, responses[at].clone());
    });
    assert_caught("watch", |history| {
        let (responses, at) = responses(history);
        responses[at].1.events[0].prev_kv = responses[at].1.events[0].kv.clone();
    });
    assert_caught("watch", |history| {
        let (responses, at) = responses(history);
        let (time, events) = responses[at].clone();
        responses.insert(at, (time, WatchResponse { events: Vec::new(), ..events }));
    });
    assert_caught("watch", |history| {
        let (responses, at) = responses(history);
        responses[at].1.header = responses.last().unwrap().1.header;
    });
}

#[test]
fn a_lease_that_ends_early_or_late_is_caught() {
    let with_ttl = |ttl| {
        move |history: &mut History| {
            for operation in &mut history.operations {
                match &mut operation.result {
                    Ok(Answer::Grant(granted)) => granted.ttl = ttl,
                    Ok(Answer::Renew(renewed)) if renewed.ttl > 0 => renewed.ttl = ttl,
                    _ => {}
                }
            }
        }
    };
    assert_caught("lease never early", with_ttl(5));
    assert_caught("lease not late", with_ttl(1));
}

#[test]
fn two_leaders_and_two_entries_at_one_index_are_caught() {
    let mut consensus = Consensus::default();
    let mut observe =
        |host, event: Event| consensus.observe(host, event, Duration::ZERO).map_err(|(checker, _)| checker);
    assert_eq!(
        [observe(0, Event::Leading(Term(3))), observe(1, Event::Leading(Term(3)))],
        [Ok(()), Err("one leader per term")]
    );
    let entry = |term| Entry { term, index: 0, payload: None };
    assert_eq!(
        [observe(0, Event::Applied(&entry(1))), observe(1, Event::Applied(&entry(2)))],
        [Ok(()), Err("agreement")]
    );
}

#[test]
fn two_changes_at_once_a_voter_from_nowhere_and_a_return_are_caught() {
    let membership = |voters: &[u64], learners: &[u64]| {
        let member = |learner| move |&id| MemberInfo { id, learner, ..MemberInfo::default() };
        Membership { members: voters.iter().map(member(false)).chain(learners.iter().map(member(true))).collect() }
    };
    let accepts = |steps: &[Membership]| {
        let mut members = Members { current: membership(&[1, 2, 3], &[]), ..Members::default() };
        steps.iter().all(|step| members.handle_applied(step, Duration::ZERO).is_ok())
    };
    assert!(accepts(&[membership(&[1, 2, 3], &[4]), membership(&[1, 2, 3, 4], &[]), membership(&[2, 3, 4], &[])]));
    assert!(!accepts(&[membership(&[1], &[])]));
    assert!(!accepts(&[membership(&[1, 2, 3, 4], &[])]));
    assert!(!accepts(&[membership(&[1, 2], &[]), membership(&[1, 2], &[3])]));
}
