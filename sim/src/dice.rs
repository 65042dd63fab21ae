//! A seeded source of random choices.

use std::ops::Range;
use std::time::Duration;

use rand::rngs::Xoshiro256PlusPlus;
use rand::{Rng, SeedableRng};

/// A source of random choices that depend only on its seed.
#[derive(Clone)]
pub struct Dice(Xoshiro256PlusPlus);

impl Dice {
    /// Creates a source from `seed`. The same seed gives the same choices.
    pub fn new(seed: u64) -> Self {
        Self(Xoshiro256PlusPlus::seed_from_u64(seed))
    }

    /// Returns a random `u64`.
    pub fn roll(&mut self) -> u64 {
        self.0.next_u64()
    }

    /// Returns a random number in `range`. Panics if the range is empty.
    pub fn within(&mut self, range: Range<u64>) -> u64 {
        range.start + self.roll() % (range.end - range.start)
    }

    /// Returns a random number in `0..end`. Panics if `end` is zero.
    pub fn below(&mut self, end: usize) -> usize {
        self.within(0..end as u64) as usize
    }

    /// Returns true with a probability of `chance` percent.
    pub fn percent(&mut self, chance: u64) -> bool {
        self.within(0..100) < chance
    }

    /// Returns one of `choices` at random. Panics if there are none.
    pub fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())].clone()
    }

    #[doc(hidden)]
    pub fn millis(&mut self, range: Range<u64>) -> Duration {
        Duration::from_micros(self.within(range.start * 1000..range.end * 1000))
    }

    /// Returns a random duration between 0.5 and 1.5 times `typical`.
    #[doc(hidden)]
    pub fn around(&mut self, typical: Duration) -> Duration {
        typical / 2 + Duration::from_nanos(self.within(0..typical.as_nanos() as u64 + 1))
    }

    /// Shuffles `items`, so that every order is equally likely.
    pub fn shuffle<T>(&mut self, items: &mut [T]) {
        (1..items.len()).rev().for_each(|last| items.swap(last, self.below(last + 1)));
    }
}
