//! Random choices, from numbers that the caller supplies.

use std::time::Duration;

/// Random choices on top of any closure that returns random numbers.
pub trait RandomSource: FnMut() -> u64 {
    fn below(&mut self, end: usize) -> usize {
        (self() % end as u64) as usize
    }

    fn up_to(&mut self, most: Duration) -> Duration {
        most.mul_f64(self.below(1 << 20) as f64 / f64::from(1 << 20))
    }

    fn shuffle<T>(&mut self, items: &mut [T]) {
        (1..items.len()).rev().for_each(|last| items.swap(last, self.below(last + 1)));
    }
}

impl<F: FnMut() -> u64> RandomSource for F {}
