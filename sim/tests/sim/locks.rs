//! Proof that the checker of the Lock and Election services can fail.

use quorate_sim::Plan;
use quorate_sim::locks::check::{Record, Sighting, judge};
use quorate_sim::run::plan::Setup;
use quorate_sim::run::scenario;

#[test]
fn the_checker_sees_a_grant_out_of_turn_two_holders_a_false_leader_and_a_missed_proclamation() {
    let outcome = scenario::run(Plan { has_locks: true, ..Plan::bare(0, Setup::plain(3)) });
    outcome.assert_clean();
    let complaint = |alter: fn(&mut Record)| {
        let mut record = outcome.locks.clone();
        record.holds.retain(|hold| hold.held.is_some());
        alter(&mut record);
        judge(&record, &outcome.applied_changes).unwrap_err()
    };
    assert!(complaint(|record| record.holds[1].granted_at = record.holds[0].granted_at).starts_with("out of turn"));
    assert!(complaint(|record| record.holds[1].held = record.holds[0].held).starts_with("two holders"));
    assert!(complaint(|record| record.sightings[0].revision = 1).contains("led, not"));
    // A stream that reports each leader, and none of its proclamations.
    let without_proclamations = |record: &mut Record| {
        for at in 1..record.sightings.len() {
            let Sighting { leader, since, .. } = record.sightings[at - 1].clone();
            if leader.is_some_and(|kv| kv.value.starts_with(b"proclaimed")) {
                record.sightings[at].since = record.sightings[at].since.and(since);
            }
        }
    };
    assert!(complaint(without_proclamations).starts_with("an observer missed"));
}
