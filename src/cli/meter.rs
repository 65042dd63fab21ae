//! Shows the progress of an import.

use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use parking_lot::Mutex;
use quorate_remote::import::Stage;

/// The time between two lines of progress, when there is no terminal for a progress bar.
const LINE_INTERVAL: Duration = Duration::from_secs(5);

pub struct Meter {
    bar: ProgressBar,
    /// What is counted, such as `keys`.
    unit: &'static str,
    last_line: Mutex<Option<(Stage, Instant)>>,
}

impl Meter {
    pub fn of(unit: &'static str) -> Self {
        let style = ProgressStyle::with_template(&format!("{{msg:9}} {{wide_bar}} {{pos}}/{{len}} {unit}"));
        let bar = ProgressBar::new(0).with_style(style.expect("the template is valid"));
        Self { bar: bar.with_finish(ProgressFinish::AndClear), unit, last_line: Mutex::default() }
    }

    pub fn show(&self, stage: Stage, done: usize, total: usize) {
        let activity = match stage {
            Stage::Reading => "reading",
            Stage::Writing => "writing",
            Stage::Verifying => "checking",
        };
        self.bar.set_message(activity);
        self.bar.set_length(total as u64);
        self.bar.set_position(done as u64);
        let mut last = self.last_line.lock();
        let is_due = last.is_none_or(|(was, at)| was != stage || at.elapsed() > LINE_INTERVAL);
        if self.bar.is_hidden() && total > 0 && is_due {
            eprintln!("{activity} {done}/{total} {}", self.unit);
            *last = Some((stage, Instant::now()));
        }
    }
}
