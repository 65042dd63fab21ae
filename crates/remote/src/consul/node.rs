//! The loop of each node that serves Consul's API: it reports that the node is alive, and runs the node's probes.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join;
use quorate_rt::Runtime;
use quorate_rt::signal::Signal;
use quorate_rt::task::{unless, within};
use quorate_state::proto::consul::{CheckResult, Probe, ProbesResponse, Status};
use quorate_state::random::RandomSource;
use tokio::sync::Semaphore;
use tracing::{info, warn};

use super::findings::{Finding, Findings};
use crate::{OwnedTask, RETRY_INTERVAL};

pub const REPORT_INTERVAL: Duration = Duration::from_secs(2);
/// The least time between two reports, in which changes of status gather.
const REPORT_PAUSE: Duration = Duration::from_millis(100);
/// Calls that fail for less than this are not logged, since each start and each election fails a few.
const QUIET_TIME: Duration = Duration::from_secs(5);
/// The time between two lines of the log about a call that keeps failing.
const LOG_INTERVAL: Duration = Duration::from_secs(60);
/// How many probes of one node run at once. The others wait for their turn, and their timeouts wait too.
pub const PROBES_MAX: usize = 64;
const INTERVAL_MIN: Duration = Duration::from_secs(1);
const TIMEOUT_DEFAULT: Duration = Duration::from_secs(10);

/// The cluster, as one node calls it. Each call has to end in a bounded time. An error is the text for the log.
pub trait Cluster: Send + Sync {
    /// Registers the node, keeps its `serfHealth` passing, and stores `results`.
    fn report(&self, results: Vec<CheckResult>) -> impl Future<Output = Result<(), String>> + Send;
    /// The node's checks that have a probe, once their index exceeds `index` or some time has passed.
    fn probes(&self, index: u64) -> impl Future<Output = Result<ProbesResponse, String>> + Send;
}

/// What runs probes.
pub trait Prober: Send + Sync + 'static {
    /// Runs a probe once. The future is dropped at the probe's timeout.
    fn probe(&self, probe: &Probe) -> impl Future<Output = Finding> + Send;
}

struct Shared<P> {
    prober: P,
    turns: Semaphore,
    findings: Signal<Findings>,
}

/// Runs a node's loop. Dropping the future ends the reports and all probes.
pub async fn run_node<R: Runtime>(cluster: impl Cluster, prober: impl Prober) -> Infallible {
    let shared = Arc::new(Shared { prober, turns: Semaphore::new(PROBES_MAX), findings: Signal::default() });
    join(keep_reporting::<R>(&cluster, &shared.findings), follow_probes::<R>(&cluster, &shared)).await.0
}

/// Changes the findings, and wakes the reports if a result is urgent.
fn change<T>(findings: &Signal<Findings>, change: impl FnOnce(&mut Findings) -> T) -> T {
    let mut output = None;
    findings.modify(|findings| {
        output = Some(change(findings));
        findings.is_urgent
    });
    output.expect("the closure has run")
}

async fn keep_reporting<R: Runtime>(cluster: &impl Cluster, findings: &Signal<Findings>) -> Infallible {
    let mut failures = FailureLog::of("report this node to Consul's catalog");
    loop {
        let began = R::now();
        let results = change(findings, |findings| findings.take_due(began));
        let outcome = cluster.report(results.clone()).await;
        failures.note::<R>(outcome.as_ref().err());
        R::sleep_until(began + REPORT_PAUSE).await;
        if outcome.is_ok() {
            change(findings, |findings| findings.acknowledge(results, R::now()));
            unless(R::sleep_until(began + REPORT_INTERVAL), findings.wait_until(|findings| findings.is_urgent)).await;
        } else {
            R::sleep_until(began + RETRY_INTERVAL / 2).await;
        }
    }
}

async fn follow_probes<R: Runtime>(cluster: &impl Cluster, shared: &Arc<Shared<impl Prober>>) -> Infallible {
    let (mut index, mut tasks, mut failures) = (0, BTreeMap::new(), FailureLog::of("read this node's checks"));
    loop {
        let (began, outcome) = (R::now(), cluster.probes(index).await);
        failures.note::<R>(outcome.as_ref().err());
        let Ok(response) = outcome else {
            R::sleep_until(began + RETRY_INTERVAL / 2).await;
            continue;
        };
        index = response.index;
        for (id, probe) in change(&shared.findings, |findings| findings.follow(response.checks)) {
            tasks.insert(id.clone(), OwnedTask::spawn::<R>(keep_probing::<R>(shared.clone(), id, probe)));
        }
        tasks.retain(|id, _| shared.findings.borrow().has(id));
        R::sleep_until(began + REPORT_PAUSE).await;
    }
}

async fn keep_probing<R: Runtime>(shared: Arc<Shared<impl Prober>>, id: String, probe: Probe) {
    let timeout = if probe.timeout_ms == 0 { TIMEOUT_DEFAULT } else { Duration::from_millis(probe.timeout_ms) };
    // A node that starts would otherwise run all its probes in step.
    R::sleep(R::random.up_to(INTERVAL_MIN)).await;
    loop {
        let turn = shared.turns.acquire().await;
        let finding = within::<R, _>(timeout, shared.prober.probe(&probe)).await;
        drop(turn);
        let silence = || Finding { status: Status::Critical, output: format!("no answer within {timeout:?}") };
        change(&shared.findings, |findings| findings.record(&id, &probe, finding.unwrap_or_else(silence)));
        R::sleep(Duration::from_millis(probe.interval_ms).max(INTERVAL_MIN)).await;
    }
}

/// Logs why a call keeps failing.
struct FailureLog {
    action: &'static str,
    /// While the call fails: when to log that next.
    next_line_at: Option<Duration>,
    has_logged: bool,
}

impl FailureLog {
    fn of(action: &'static str) -> Self {
        Self { action, next_line_at: None, has_logged: false }
    }

    fn note<R: Runtime>(&mut self, failure: Option<&String>) {
        let Some(cause) = failure else {
            if self.has_logged {
                info!("can {} again", self.action);
            }
            *self = Self::of(self.action);
            return;
        };
        if R::now() >= *self.next_line_at.get_or_insert(R::now() + QUIET_TIME) {
            warn!("cannot {}: {cause}", self.action);
            (self.next_line_at, self.has_logged) = (Some(R::now() + LOG_INTERVAL), true);
        }
    }
}
