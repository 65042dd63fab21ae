//! A node's loop, between a scripted cluster and scripted probes.

use std::sync::Arc;

use parking_lot::Mutex;
use quorate_host::runtime::Tokio;
use quorate_remote::consul::{Cluster, Finding, PROBES_MAX, Prober, run_node};
use quorate_rt::task::unless;
use quorate_state::proto::consul::{Check, CheckResult, Probe, ProbesResponse, Status};

use crate::support::wait::{POLL_INTERVAL, until};

#[derive(Default)]
struct Script {
    checks: Vec<Check>,
    index: u64,
    /// What the probes find, in turn. After the last, they never answer.
    findings: Vec<Status>,
    probes_begun: usize,
    /// How many more reports with results fail.
    reports_to_lose: usize,
    reports: usize,
    /// Each result that was stored. Its output is the number of the probe's run.
    stored: Vec<(Status, String)>,
}

#[derive(Clone)]
struct Scripted(Arc<Mutex<Script>>);

impl Cluster for Scripted {
    async fn report(&self, results: Vec<CheckResult>) -> Result<(), String> {
        let mut script = self.0.lock();
        if !results.is_empty() && script.reports_to_lose > 0 {
            script.reports_to_lose -= 1;
            return Err("it was lost".to_owned());
        }
        script.reports += 1;
        script.stored.extend(results.into_iter().map(|result| (result.status(), result.output)));
        Ok(())
    }

    async fn probes(&self, index: u64) -> Result<ProbesResponse, String> {
        while self.0.lock().index < index {
            tokio::time::sleep(POLL_INTERVAL).await;
        }
        let script = self.0.lock();
        Ok(ProbesResponse { index: script.index + 1, checks: script.checks.clone() })
    }
}

impl Prober for Scripted {
    async fn probe(&self, _: &Probe) -> Finding {
        let finding = {
            let mut script = self.0.lock();
            script.probes_begun += 1;
            script
                .findings
                .get(script.probes_begun - 1)
                .map(|&status| Finding { status, output: script.probes_begun.to_string() })
        };
        match finding {
            Some(finding) => finding,
            None => std::future::pending().await,
        }
    }
}

impl Scripted {
    fn new(checks: usize, probe: Probe, script: Script) -> Self {
        let probe = Some(Probe { timeout_ms: 600_000, ..probe });
        let checks = (0..checks).map(|id| Check { id: id.to_string(), probe: probe.clone(), ..Check::default() });
        Self(Arc::new(Mutex::new(Script { checks: checks.collect(), ..script })))
    }

    /// Runs the loop until `is_done`, which may also change the script.
    async fn run(&self, mut is_done: impl FnMut(&mut Script) -> bool) {
        unless(
            run_node::<Tokio>(self.clone(), self.clone()),
            until("the script's end", || is_done(&mut self.0.lock())),
        )
        .await;
    }

    fn assert_stored(&self, results: &[(Status, &str)]) {
        let script = self.0.lock();
        assert_eq!(Vec::from_iter(script.stored.iter().map(|(status, output)| (*status, output.as_str()))), results);
    }
}

#[tokio::test]
async fn a_status_changes_at_its_threshold_and_a_new_output_alone_is_held_back() {
    use Status::{Critical, Passing};
    let script = Script { findings: vec![Passing, Critical, Passing, Critical, Critical], ..Script::default() };
    let scripted = Scripted::new(1, Probe { failures_before_critical: 2, ..Probe::default() }, script);
    scripted.run(|script| script.stored.len() == 2).await;
    scripted.assert_stored(&[(Passing, "1"), (Critical, "5")]);
}

#[tokio::test]
async fn a_lost_result_is_sent_again_without_another_probe() {
    let script = Script { findings: vec![Status::Warning], reports_to_lose: 2, ..Script::default() };
    let scripted = Scripted::new(1, Probe::default(), script);
    scripted.run(|script| !script.stored.is_empty()).await;
    scripted.assert_stored(&[(Status::Warning, "1")]);
}

#[tokio::test]
async fn an_older_finding_does_not_undo_a_status_that_another_has_set() {
    let scripted = Scripted::new(1, Probe::default(), Script { findings: vec![Status::Passing], ..Script::default() });
    let mut reports_at_change = None;
    let change_and_wait = |script: &mut Script| {
        if script.stored.len() == 1 && reports_at_change.is_none() {
            (script.checks[0].status, script.index) = (Status::Warning.into(), 1);
            reports_at_change = Some(script.reports);
        }
        reports_at_change.is_some_and(|reports| script.reports >= reports + 2)
    };
    scripted.run(change_and_wait).await;
    scripted.assert_stored(&[(Status::Passing, "1")]);
}

#[tokio::test]
async fn probes_that_hang_are_bounded_and_hold_up_no_report() {
    let scripted = Scripted::new(2 * PROBES_MAX, Probe::default(), Script::default());
    scripted.run(|script| script.probes_begun >= PROBES_MAX && script.reports >= 2).await;
    assert_eq!(scripted.0.lock().probes_begun, PROBES_MAX);
}
