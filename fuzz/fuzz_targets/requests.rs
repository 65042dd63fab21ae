//! Fuzzes validation, `apply`, reads and watches with any requests. Two replicas must agree, and report no damage.

#![no_main]

use quorate_fuzz::exercise::Exercise;
use quorate_fuzz::input::Input;
use quorate_state::Store;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    Exercise::new(Store::default(), Some(Store::default())).run(&mut Input(bytes)).unwrap();
});
