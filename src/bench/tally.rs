//! Counts operations and their latencies, from the end of the warm-up to the end of the run.

use std::time::{Duration, Instant};

use hdrhistogram::Histogram;
use parking_lot::Mutex;
use tonic::Status;

const LATENCY_MICROS_MAX: u64 = 3_600_000_000;

/// Collects the results of a run's operations.
pub struct Tally {
    from: Instant,
    until: Option<Instant>,
    figures: Mutex<BenchResults>,
}

/// The results of a benchmark run.
#[derive(Clone)]
pub struct BenchResults {
    pub took: Duration,
    pub latencies_micros: Histogram<u64>,
    /// The longest time in which no operation succeeded.
    pub longest_gap: Duration,
    pub failures: u64,
    pub first_failure: Option<Status>,
    last_success: Instant,
}

impl Tally {
    /// Starts counting after `warm_up`. With no `length`, the run lasts until its work is done.
    pub fn start(warm_up: Duration, length: Option<Duration>) -> Self {
        let from = Instant::now() + warm_up;
        let latencies_micros = Histogram::new_with_max(LATENCY_MICROS_MAX, 3).expect("the bounds are sound");
        let (took, longest_gap, failures, first_failure) = Default::default();
        let figures = BenchResults { took, latencies_micros, longest_gap, failures, first_failure, last_success: from };
        Self { from, until: length.map(|length| from + length), figures: Mutex::new(figures) }
    }

    /// Returns the start time for an operation, or `None` if the run is over.
    pub fn begin(&self) -> Option<Instant> {
        Some(Instant::now()).filter(|&now| self.until.is_none_or(|until| now < until))
    }

    pub fn end<T>(&self, began: Instant, outcome: Result<T, Status>) -> Option<T> {
        self.end_at(began, Instant::now(), outcome)
    }

    pub fn end_at<T>(&self, began: Instant, now: Instant, outcome: Result<T, Status>) -> Option<T> {
        let mut figures = self.figures.lock();
        let counts = now >= self.from && self.until.is_none_or(|until| now < until);
        match outcome {
            Ok(answer) if counts => {
                figures.latencies_micros.saturating_record((now - began).as_micros() as u64);
                figures.longest_gap = figures.longest_gap.max(now.saturating_duration_since(figures.last_success));
                figures.last_success = figures.last_success.max(now);
                Some(answer)
            }
            Ok(answer) => Some(answer),
            Err(status) => {
                figures.failures += 1;
                figures.first_failure.get_or_insert(status);
                None
            }
        }
    }

    pub fn figures(&self) -> BenchResults {
        self.figures_at(self.until.unwrap_or_else(Instant::now))
    }

    pub fn figures_at(&self, end: Instant) -> BenchResults {
        let figures = self.figures.lock().clone();
        let longest_gap = figures.longest_gap.max(end.saturating_duration_since(figures.last_success));
        BenchResults { took: end.saturating_duration_since(self.from), longest_gap, ..figures }
    }
}
