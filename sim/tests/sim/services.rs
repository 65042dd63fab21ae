//! The services checkers must fail on the record of a correct run that has been altered in one place.

use std::sync::LazyLock;
use std::time::Duration;

use quorate_sim::check::applied_changes::{AppliedChanges, Change};
use quorate_sim::run::plan::Setup;
use quorate_sim::run::scenario;
use quorate_sim::services::check::waits::Verdict;
use quorate_sim::services::check::{Process, Record, converged, judge};
use quorate_sim::{Outcome, Plan};
use quorate_state::proto::mvcc::KeyValue;

static CLEAN: LazyLock<Outcome> = LazyLock::new(|| run_without_faults(0));

fn run_without_faults(seed: u64) -> Outcome {
    scenario::run(Plan { has_services: true, ..Plan::bare(seed, Setup::plain(3)) })
}

fn caught(record: &Record, applied_changes: &AppliedChanges) -> Vec<&'static str> {
    judge(record, applied_changes, &[]).iter().map(|violation| violation.checker).collect()
}

#[test]
fn a_process_that_should_not_have_started_is_caught() {
    let record = &CLEAN.assert_clean().services;
    let last = record.processes.iter().rfind(|each| each.service == "solo").unwrap();
    let with =
        |extra: Process| Record { processes: [record.processes.clone(), vec![extra]].concat(), ..record.clone() };
    let twin = Process { host: 9, boot: 9, token: last.token + 1, ..last.clone() };
    assert_eq!(caught(&with(twin.clone()), &CLEAN.applied_changes), ["at most one"]);
    assert_eq!(
        caught(&with(Process { began: Duration::from_secs(3600), token: 0, ..twin }), &CLEAN.applied_changes),
        ["at most one"]
    );
    for (port, millicores) in [(last.port, 0), (1, 2000)] {
        assert_eq!(
            caught(&with(Process { id: 99, port, millicores, ..last.clone() }), &CLEAN.applied_changes),
            ["no overcommit"]
        );
    }
    let locked = Record { known_lock: Some(last.began..last.ends), ..record.clone() };
    assert_eq!(caught(&locked, &CLEAN.applied_changes), ["service lock"]);
}

#[test]
fn a_placement_that_should_not_have_been_made_is_caught() {
    let history = |writes: &[(&'static str, &'static str)]| {
        let mut applied_changes = AppliedChanges::default();
        for (mod_revision, &(key, value)) in (2..).zip(writes) {
            let kv = KeyValue { key: key.into(), value: value.into(), version: 1, mod_revision, ..Default::default() };
            applied_changes.push(Change { kvs: vec![kv], known_at: Duration::ZERO });
        }
        applied_changes
    };
    let (lock, placement) =
        (("/quorate/service-lock", ""), ("/quorate/placements/h0/web/0/1", r#"{"resources":{"cpu":2}}"#));
    assert_eq!(caught(&Record::default(), &history(&[placement, lock])), [""; 0]);
    assert_eq!(caught(&Record::default(), &history(&[lock, placement])), ["service lock"]);
    assert_eq!(
        caught(&Record::default(), &history(&[placement, ("/quorate/placements/h0/web/1/1", placement.1)])),
        ["no overcommit"]
    );
    let late = Process { began: Duration::from_secs(5), is_first: true, ..CLEAN.services.processes[0].clone() };
    assert_eq!(caught(&Record { processes: vec![late], ..Record::default() }, &history(&[lock])), ["service lock"]);
}

#[test]
fn a_false_verdict_a_deaf_instance_and_a_process_left_behind_are_caught() {
    let record = &CLEAN.assert_clean().services;
    let with = |change: fn(&mut Process)| {
        let mut record = record.clone();
        record.processes.iter_mut().for_each(change);
        caught(&record, &CLEAN.applied_changes)
    };
    assert_eq!(with(|process| process.left_behind = 1), ["nothing outlives"]);
    assert_eq!(with(|process| process.listens_from = Duration::MAX)[0], "true registry");
    assert_eq!(with(|process| process.command.push('!')), ["true verdicts", "true starts"]);
    let outcome = Err("it has been reverted".to_owned());
    let verdicts = vec![Verdict { service: "solo", asked: Duration::MAX, answered: Duration::MAX, outcome }];
    assert_eq!(caught(&Record { verdicts, ..record.clone() }, &CLEAN.applied_changes), ["true verdicts"]);
}

#[test]
fn a_process_that_starts_or_ends_at_the_wrong_time_is_caught() {
    let record = &CLEAN.assert_clean().services;
    let with = |change: &dyn Fn(&mut Process)| {
        let mut record = record.clone();
        record.processes.iter_mut().for_each(change);
        caught(&record, &CLEAN.applied_changes)
    };
    assert_eq!(with(&|process| process.instance_count += 1), ["true starts"]);
    assert_eq!(with(&|process| process.terminated_at = Some(Duration::ZERO)), ["stop timeout"]);
    assert_eq!(with(&|process| process.frozen_at = record.steady_from), ["shutdown delay"]);
    assert!(with(&|process| process.ends = Duration::ZERO).contains(&"true health"));
    let twice = Record { processes: [&record.processes[..], &record.processes].concat(), ..record.clone() };
    assert!(caught(&twice, &CLEAN.applied_changes).contains(&"restart delay"));
}

#[test]
fn a_decision_that_the_records_do_not_justify_is_caught() {
    let lies = [
        (r#""labels":{}"#, r#""labels":{"disk":"none"}"#, "placement rules"),
        (r#""memory":0"#, r#""memory":2000000000"#, "no overcommit"),
        (r#""desired":"run""#, r#""desired":"stop""#, "desired state"),
        (r#""fitness":"proven""#, r#""fitness":"healthy""#, "rollout pace"),
        (r#""state":"stopped""#, r#""state":"running""#, "no needless stop"),
        (r#""crashes":0"#, r#""crashes":9"#, "true reverts"),
    ];
    for (truth, lie, checker) in lies {
        let is_caught_in = |run: &Outcome| {
            let mut altered = AppliedChanges::default();
            for (_, change) in run.assert_clean().applied_changes.changes() {
                let mut change = change.clone();
                for kv in &mut change.kvs {
                    kv.value = String::from_utf8_lossy(&kv.value).replace(truth, lie).into();
                }
                altered.push(change);
            }
            caught(&run.services, &altered).contains(&checker)
        };
        // Not every run has a version that could be reverted to.
        assert!(is_caught_in(&CLEAN) || (1..10).any(|seed| is_caught_in(&run_without_faults(seed))), "{checker}");
    }
}

#[test]
fn each_way_of_not_converging_is_caught() {
    let lies: [fn(&mut Vec<Process>); 5] = [
        |running| running[0].id += 1,
        |running| running[0].is_frozen = true,
        |running| running[0].command.clear(),
        |running| running[0].port += 1,
        |running| running.push(running[0].clone()),
    ];
    let (state, running, wanted) = CLEAN.assert_clean().services.converged.as_ref().unwrap();
    assert_eq!(converged(state, running, wanted), Ok(()));
    for (number, lie) in lies.into_iter().enumerate() {
        let mut running = running.clone();
        lie(&mut running);
        assert!(converged(state, &running, wanted).is_err(), "lie {number}");
    }
}
