//! The service discovery checkers must fail on the record of a correct run that has been altered in one place.

use std::sync::LazyLock;
use std::time::Duration;

use quorate_sim::discovery::check::{Record, Views, Written, converged, judge};
use quorate_sim::run::plan::Setup;
use quorate_sim::run::scenario;
use quorate_sim::{Outcome, Plan};

static CLEAN: LazyLock<Outcome> = LazyLock::new(|| {
    let run = |seed| scenario::run(Plan { has_discovery: true, ..Plan::bare(seed, Setup::plain(3)) });
    let is_rich = |outcome: &Outcome| {
        let (_, views) = outcome.assert_clean().discovery.converged.as_ref().unwrap();
        views.subscribers.iter().any(|view| view.service != "quorate" && !view.addresses.is_empty())
    };
    (0..).map(run).find(is_rich).unwrap()
});

#[track_caller]
fn assert_caught(checker: &str, lie: impl FnOnce(&mut Record)) {
    let mut record = CLEAN.discovery.clone();
    lie(&mut record);
    let caught: Vec<_> =
        judge(&record, &CLEAN.applied_changes, &[]).iter().map(|violation| violation.checker).collect();
    assert!(caught.contains(&checker), "caught by {caught:?}");
}

#[test]
fn a_falling_token_and_a_job_out_of_turn_are_caught() {
    assert_caught("rising tokens", |record| record.terms.swap(0, 1));
    assert_caught("rising tokens", |record| record.listeners[0].told.reverse());
    assert_caught("one job at a time", |record| {
        record.terms[0].ends = record.terms[1].began + Duration::from_millis(1)
    });
    assert_caught("one job at a time", |record| record.terms[1].began = record.terms[0].began);
}

#[test]
fn news_that_is_false_or_none_is_caught() {
    assert_caught("true leaders", |record| record.listeners[0].told.push(vec![(i64::MAX, "nobody".into())]));
    assert_caught("true leaders", |record| record.listeners[0].told.extend([vec![], vec![]]));
}

#[test]
fn a_disowned_write_and_a_gap_are_caught() {
    assert_caught("client writes", |record| {
        record.writes.iter_mut().find(|(_, written)| matches!(written, Written::At(_))).unwrap().1 = Written::Not;
    });
    assert_caught("client watch", |record| {
        drop(record.watches.iter_mut().find(|watch| watch.events.len() > 2).unwrap().events.remove(1))
    });
}

#[test]
fn each_view_that_has_not_converged_is_caught() {
    let lies: [fn(&mut Views); 6] = [
        |views| views.desired_instances[0].healthy ^= true,
        |views| {
            views
                .subscribers
                .iter_mut()
                .filter(|view| view.service != "quorate")
                .for_each(|view| view.addresses.clear())
        },
        |views| views.subscribers[0].addresses.push("10.9.9.9:80".to_owned()),
        |views| views.listeners[0].told.push(Vec::new()),
        |views| views.running.clear(),
        |views| views.watch = Default::default(),
    ];
    let (state, views) = CLEAN.discovery.converged.as_ref().unwrap();
    assert_eq!(converged(state, views), Ok(()));
    for (number, lie) in lies.into_iter().enumerate() {
        let mut views = views.clone();
        lie(&mut views);
        assert!(converged(state, &views).is_err(), "lie {number}");
    }
}
