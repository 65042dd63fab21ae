//! After a restore or `--force-new-cluster`, no revision or zxid is used twice, and no empty cluster is founded.

use quorate_sim::backup;
use quorate_sim::backup::check::Numbers;

const SEEDS: std::ops::Range<u64> = 0..20;

#[test]
fn numbers_rise_through_two_restores_of_one_file() {
    SEEDS.for_each(|seed| _ = backup::restore_twice(seed).assert_clean());
}

#[test]
fn numbers_rise_when_a_survivor_that_lags_is_forced() {
    SEEDS.for_each(|seed| _ = backup::force_a_survivor(seed).assert_clean());
}

#[test]
fn wiped_members_of_a_restored_cluster_never_vote() {
    SEEDS.for_each(|seed| _ = backup::wipe_the_restored(seed).assert_clean());
}

#[test]
fn the_checker_sees_a_number_that_repeats_or_falls() {
    let mut numbers = Numbers::default();
    assert!(numbers.handle_given("revision", 4).is_ok() && numbers.handle_shown("revision", 4).is_ok());
    assert!(numbers.handle_given("revision", 4).is_err() && numbers.handle_shown("revision", 3).is_err());
}
