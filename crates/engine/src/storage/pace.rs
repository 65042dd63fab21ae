//! Slows background work on the disk down while the member is busy with writes.

use std::time::Duration;

use quorate_log::storage::pace::StepFacts;
use quorate_rt::Runtime;

use super::wal::Wal;

/// How much is written between two pauses. A step should hold a core for well under a millisecond.
pub const STEP_BYTES: usize = 256 << 10;

/// Follows one piece of background work.
pub struct Pace {
    wal: Wal,
    heartbeat: Duration,
    /// When the last step ended, and for how long the WAL had been written until then.
    last_step: (Duration, Duration),
    log_bytes_at_start: u64,
    done_bytes: u64,
}

impl Pace {
    pub(crate) fn begin<R: Runtime>(wal: &Wal, heartbeat: Duration) -> Self {
        let (last_step, log_bytes_at_start) = ((R::now(), wal.write_times.sum()), wal.log().bytes_appended());
        Self { wal: wal.clone(), heartbeat, last_step, log_bytes_at_start, done_bytes: 0 }
    }

    /// Pauses after a step that began at `began`, and has produced `bytes`.
    pub async fn pause_after_step<R: Runtime>(&mut self, began: Duration, bytes: usize) {
        let (now, wal_busy) = (R::now(), self.wal.write_times.sum());
        let (before, wal_busy_before) = std::mem::replace(&mut self.last_step, (now, wal_busy));
        self.done_bytes += bytes as u64;
        if bytes == 0 && self.done_bytes < STEP_BYTES as u64 {
            // The race with the log begins with the output, or the work would make up for its preparation in one burst.
            self.log_bytes_at_start = self.wal.log().bytes_appended();
        }
        let facts = StepFacts {
            step: now - began,
            elapsed: now - before,
            wal_busy: wal_busy - wal_busy_before,
            done_bytes: self.done_bytes,
            log_growth_bytes: self.wal.log().bytes_appended().saturating_sub(self.log_bytes_at_start),
        };
        let pause = facts.pause(self.heartbeat);
        if !pause.is_zero() {
            R::sleep(pause).await;
        }
    }
}
