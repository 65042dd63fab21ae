//! A progress bar on standard error. It is drawn only on a terminal, and leaves no trace.

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use quorate::backup::restore::Progress;

const TEMPLATE: &str = "{msg:9} {wide_bar} {bytes}/{total_bytes} {eta:>4}";

pub struct Bar(ProgressBar);

impl Bar {
    pub fn new(activity: &'static str) -> Self {
        let style = ProgressStyle::with_template(TEMPLATE).expect("the template is valid");
        Self(ProgressBar::new(0).with_style(style).with_message(activity).with_finish(ProgressFinish::AndClear))
    }
}

impl Progress for Bar {
    fn report(&mut self, done: u64, total: u64) {
        let total = total.max(done);
        if self.0.length() != Some(total) {
            self.0.set_length(total);
        }
        self.0.set_position(done);
    }
}
