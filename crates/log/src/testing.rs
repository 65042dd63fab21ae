//! Helpers for this crate's tests.

use proptest::test_runner::{Config, RngSeed};

/// A proptest configuration that runs the same cases every time, and leaves no files behind.
pub fn cases(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
