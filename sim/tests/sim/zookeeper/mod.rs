//! The ZooKeeper checkers must fail on the record of a correct run that has been altered in one place.
//! One scenario tests sessions.

pub(crate) use std::sync::{Arc, LazyLock};
use std::time::Duration;

use quorate_remote::zookeeper::{Answer, Connection, Incoming};
use quorate_rt::Dial;
use quorate_sim::cluster::link::client_url;
use quorate_sim::env::runtime::Sim;
use quorate_sim::leases::check::LeaseBounds;
use quorate_sim::run::plan::Setup;
use quorate_sim::run::scenario;
use quorate_sim::zookeeper::SimDial;
use quorate_sim::zookeeper::check::{Record, judge};
use quorate_sim::{Outcome, Plan};
use quorate_state::proto::znode::SetData;
use quorate_state::proto::znode::step::Kind;
use quorate_state::zookeeper::Code;
use quorate_state::zookeeper::wire::{Hello, Malformed, Read, Reply, Request};

use crate::support::{run_scenario, wait};

static CLEAN: LazyLock<Outcome> = LazyLock::new(|| {
    let outcome = scenario::run(Plan { has_znodes: true, ..Plan::bare(1, Setup::plain(3)) });
    outcome.assert_clean();
    outcome
});

#[track_caller]
fn assert_caught(checker: &str, lie: impl FnOnce(&mut Record)) {
    let (mut record, timeline) = (CLEAN.znodes.0.clone(), &CLEAN.znodes.1);
    lie(&mut record);
    let fault_free =
        LeaseBounds { fault_free: Some((Duration::ZERO, Duration::from_secs(30))), ..LeaseBounds::default() };
    let caught: Vec<_> = judge(&record, timeline, &fault_free).iter().map(|violation| violation.checker).collect();
    assert!(caught.contains(&checker), "caught by {caught:?}");
}

/// The last reply that matches `wanted`, with the time when its request was sent.
fn last_answer(record: &mut Record, wanted: impl Fn(&Request, &Answer) -> bool) -> (&mut Duration, &mut Answer) {
    let pairs = record.connections.iter_mut().flat_map(|connection| {
        let answers = connection
            .heard
            .iter_mut()
            .filter_map(|(_, it)| if let Incoming::Answer(it) = it { Some(it) } else { None });
        connection.sent.iter_mut().zip(answers)
    });
    let ((sent, _), answer) = pairs.filter(|((_, request), answer)| wanted(request, answer)).last().unwrap();
    (sent, answer)
}

#[test]
fn wrong_answers_are_caught() {
    assert_caught("znode reads", |record| {
        last_answer(record, |request, _| matches!(request, Request::Read(Read::Data(..)))).1.outcome = Ok(Reply::Empty);
    });
    assert_caught("linearizable znodes", |record| {
        *last_answer(record, |request, _| matches!(request, Request::Step(_))).0 += Duration::from_secs(1);
    });
    assert_caught("linearizable znodes", |record| {
        let is_early = |request: &Request, answer: &Answer| matches!(request, Request::Sync(_)) && answer.zxid < 50;
        *last_answer(record, is_early).0 += Duration::from_secs(20);
    });
    assert_caught("session order", |record| {
        last_answer(record, |request, _| matches!(request, Request::Step(_))).1.zxid = 1
    });
}

#[test]
fn wrong_permissions_are_caught() {
    assert_caught("znode reads", |record| {
        let is_granted = |_: &Request, answer: &Answer| matches!(answer.outcome, Ok(Reply::Acl(..)));
        last_answer(record, is_granted).1.outcome = Err(Code::NO_AUTH);
    });
    assert_caught("sound replies", |record| {
        last_answer(record, |request, _| matches!(request, Request::Auth { .. })).1.outcome = Err(Code::NO_AUTH);
    });
    assert_caught("session password", |record| {
        record.resumed_without_password.push((record.connections[0].session, Duration::ZERO))
    });
}

#[test]
fn an_unreadable_reply_is_caught() {
    assert_caught("sound replies", |record| {
        record.connections[0].unreadable_frame = Some((Duration::ZERO, Malformed::Short))
    });
}

#[test]
fn a_missed_event_is_caught() {
    assert_caught("no missed watch", |record| {
        record
            .connections
            .iter_mut()
            .for_each(|connection| connection.heard.retain(|(_, it)| matches!(it, Incoming::Answer(_))));
    });
}

#[test]
fn sessions_that_end_early_or_late_are_caught() {
    assert_caught("session never early", |record| {
        record.connections.iter_mut().for_each(|connection| connection.timeout *= 3)
    });
    assert_caught("session not late", |record| {
        record.connections.iter_mut().for_each(|connection| connection.ended = Some(Duration::ZERO))
    });
    assert_caught("session never early", |record| {
        record.told_expired.push((record.connections[0].session, Duration::ZERO))
    });
}

#[test]
fn an_answer_with_no_recent_renewal_is_caught() {
    assert_caught("served while renewed", |record| {
        record.connections.iter_mut().for_each(|connection| connection.timeout /= 4)
    });
}

#[test]
fn a_session_that_is_last_served_as_the_run_begins_can_be_judged() {
    assert_caught("session never early", |record| {
        record.connections.iter_mut().for_each(|connection| connection.timeout *= 1000)
    });
}

#[test]
fn a_master_that_never_stood_is_caught() {
    assert_caught("masters detected", |record| {
        record.observations.push((Duration::ZERO, Some(vec!["stranger".into()])))
    });
    assert_caught("masters detected", |record| record.observations.clear());
}

/// Regression: a member stops reading from a client with many requests waiting, so it missed the client's pings and let
/// the session expire.
#[test]
fn a_session_lasts_while_its_client_takes_replies() {
    run_scenario(Setup::plain(1), |test| async move {
        let socket = Arc::new(SimDial).dial(client_url(test.leader)).await.unwrap();
        let mut connection = Connection::<Sim>::open(socket, &Hello::default()).await.unwrap();
        let set = SetData { path: "/".to_owned(), data: Some(vec![0; 200].into()), version: -1 };
        connection.call(&Request::Step(Kind::SetData(set))).await.unwrap();
        (0..10_000).for_each(|_| connection.send(&Read::Data("/".to_owned(), false).into()));
        for answered in 0..10_000 {
            assert!(connection.next_answer().await.is_ok(), "after {answered} answers");
            if answered % 10 == 0 {
                wait(3).await;
            }
        }
    });
}
