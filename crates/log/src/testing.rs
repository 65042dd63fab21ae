//! What this crate's tests share.

use proptest::test_runner::{Config, RngSeed};

/// The same cases on every run, and no files left behind.
pub fn cases(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
