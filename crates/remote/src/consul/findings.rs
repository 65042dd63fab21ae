//! What a node's probes have found, and which of that the cluster has yet to learn.
//!
//! A result is due for as long as the cluster is seen to have another status, so one that was lost is sent again. If
//! the status changes by other means, as by a restore or a late report, the next run of the probe corrects it.

use std::collections::BTreeMap;
use std::time::Duration;

use prost::Message;
use quorate_state::proto::consul::{Check, CheckResult, Probe, Status};

/// The least time between two results of a check that differ only in their output. Many outputs hold a timestamp.
const OUTPUT_INTERVAL: Duration = Duration::from_secs(60);
/// A report takes no further result once it has this size.
const REPORT_BYTES: usize = 64 << 10;

/// The outcome of one run of a probe.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Finding {
    pub status: Status,
    pub output: String,
}

struct Tracked {
    probe: Probe,
    create_index: u64,
    /// What the cluster has, as far as this node knows.
    stored: Finding,
    /// The latest finding that has reached its threshold.
    found: Option<Finding>,
    successes_in_a_row: u32,
    failures_in_a_row: u32,
    next_output_at: Duration,
}

/// The checks that a node probes, by their ids.
#[derive(Default)]
pub(super) struct Findings {
    checks: BTreeMap<String, Tracked>,
    /// Whether a result is waiting that should not wait for the next regular report.
    pub is_urgent: bool,
}

impl Findings {
    /// Takes the cluster's list of checks. Returns those whose probes have to be started afresh.
    pub fn follow(&mut self, checks: Vec<Check>) -> Vec<(String, Probe)> {
        let (mut before, mut fresh) = (std::mem::take(&mut self.checks), Vec::new());
        for check in checks {
            let stored = Finding { status: check.status(), output: check.latest_output };
            let (Some(probe), create_index) = (check.probe, check.create_index) else { continue };
            let tracked = match before.remove(&check.id) {
                Some(old) if old.probe == probe && old.create_index == create_index => {
                    // A member and an agent of one name both probe, and an older finding must not undo a newer one.
                    let is_current = |found: &Finding| [old.stored.status, found.status].contains(&stored.status);
                    let found = old.found.filter(is_current);
                    Tracked { stored, found, ..old }
                }
                _ => {
                    fresh.push((check.id.clone(), probe.clone()));
                    let (found, successes_in_a_row, failures_in_a_row, next_output_at) = Default::default();
                    Tracked {
                        probe,
                        create_index,
                        stored,
                        found,
                        successes_in_a_row,
                        failures_in_a_row,
                        next_output_at,
                    }
                }
            };
            self.checks.insert(check.id, tracked);
        }
        fresh
    }

    pub fn has(&self, id: &str) -> bool {
        self.checks.contains_key(id)
    }

    /// Counts a finding toward its check's threshold. As in Consul, a warning counts as a success.
    pub fn record(&mut self, id: &str, probe: &Probe, finding: Finding) {
        let Some(check) = self.checks.get_mut(id).filter(|check| check.probe == *probe) else { return };
        let (count, other_count, threshold) = match finding.status {
            Status::Critical => {
                (&mut check.failures_in_a_row, &mut check.successes_in_a_row, probe.failures_before_critical)
            }
            _ => (&mut check.successes_in_a_row, &mut check.failures_in_a_row, probe.successes_before_passing),
        };
        (*count, *other_count) = (count.saturating_add(1), 0);
        if *count >= threshold {
            self.is_urgent |= check.found.as_ref().is_none_or(|last| last.status != finding.status);
            check.found = Some(finding);
        }
    }

    /// The results for the next report. Changes of status come first.
    pub fn take_due(&mut self, now: Duration) -> Vec<CheckResult> {
        let found = || self.checks.iter().filter_map(|(id, check)| Some((id, check, check.found.as_ref()?)));
        let statuses = found().filter(|(_, check, found)| found.status != check.stored.status);
        let outputs = found().filter(|(_, check, found)| {
            found.status == check.stored.status && found.output != check.stored.output && now >= check.next_output_at
        });
        let (mut due, mut results, mut bytes) = (statuses.chain(outputs), Vec::new(), 0);
        while bytes < REPORT_BYTES
            && let Some((id, check, found)) = due.next()
        {
            let (check_id, output, probe) = (id.clone(), found.output.clone(), Some(check.probe.clone()));
            let result = CheckResult { check_id, status: found.status.into(), output, probe };
            bytes += result.encoded_len();
            results.push(result);
        }
        self.is_urgent = due.next().is_some();
        results
    }

    /// Notes that the cluster has acknowledged `results`.
    pub fn acknowledge(&mut self, results: Vec<CheckResult>, now: Duration) {
        for result in results {
            let check = self.checks.get_mut(&result.check_id);
            if let Some(check) = check.filter(|check| Some(&check.probe) == result.probe.as_ref()) {
                check.stored = Finding { status: result.status(), output: result.output };
                check.next_output_at = now + OUTPUT_INTERVAL;
            }
        }
    }
}
