//! Writes Prometheus's text format. Names, help and labels all come from this program, so nothing needs escaping.
//!
//! The lower layers keep the values, which are only read here, so a metrics crate would add nothing but a second copy.

use std::fmt::{Display, Write};

use quorate_engine::meters::Histogram;

/// A page of metrics that is being written.
#[derive(Default)]
pub struct Page {
    pub text: String,
    /// The metric that samples now belong to.
    name: &'static str,
}

impl Page {
    pub fn gauge(&mut self, name: &'static str, help: &str) -> &mut Self {
        self.begin(name, "gauge", help)
    }

    pub fn counter(&mut self, name: &'static str, help: &str) -> &mut Self {
        self.begin(name, "counter", help)
    }

    pub fn histogram(&mut self, name: &'static str, help: &str) -> &mut Self {
        self.begin(name, "histogram", help)
    }

    pub fn value(&mut self, value: impl Display) {
        self.sample("", "", &value);
    }

    pub fn labelled(&mut self, labels: &str, value: impl Display) {
        self.sample("", labels, &value);
    }

    pub fn times(&mut self, labels: &str, times: &Histogram) {
        let (mut count, comma) = (0, if labels.is_empty() { "" } else { "," });
        for (bound, samples) in times.buckets() {
            count += samples;
            // One division, so that the bound prints as the short decimal that it is.
            let bound = bound.map_or_else(|| "+Inf".to_owned(), |bound| (bound.as_micros() as f64 / 1e6).to_string());
            self.sample("_bucket", &format!("{labels}{comma}le=\"{bound}\""), &count);
        }
        self.sample("_sum", labels, &times.sum().as_secs_f64());
        self.sample("_count", labels, &count);
    }

    fn begin(&mut self, name: &'static str, kind: &str, help: &str) -> &mut Self {
        self.name = name;
        writeln!(self.text, "# HELP {name} {help}\n# TYPE {name} {kind}").ok();
        self
    }

    fn sample(&mut self, suffix: &str, labels: &str, value: &dyn Display) {
        let (open, close) = if labels.is_empty() { ("", "") } else { ("{", "}") };
        writeln!(self.text, "{}{suffix}{open}{labels}{close} {value}", self.name).ok();
    }
}
