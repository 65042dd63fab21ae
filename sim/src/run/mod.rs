//! Runs one simulation on a fresh thread, and then runs the checkers on its records.

pub(crate) mod coverage;
mod direct;
pub mod extra_scenarios;
pub mod plan;
pub mod recovery;
pub mod report;
pub mod scenario;
pub mod sweep;
pub mod usage;

use std::cell::{Cell, RefCell};
use std::panic::AssertUnwindSafe;
use std::sync::Once;
use std::time::Duration;

use quorate_state::keys::retention::Retention;

use self::coverage::{count_client_paths, count_member_paths, count_znode_paths};
use self::plan::Plan;
use crate::backup::saved::Saved;
use crate::check::applied_changes::AppliedChanges;
use crate::check::consensus::RepairTimes;
use crate::check::model::Replay;
use crate::check::responses::Responses;
use crate::check::{Violation, model, state_hash};
use crate::cluster::{Clients, Launcher};
use crate::discovery::dns;
use crate::env::runtime::{self, elapsed, on_host, pause_for};
use crate::faults::kinds::{CrashKind, Kind};
use crate::journal::{self, Coverage, Journal, Moment, Path, TimelineEvent, Usage};
use crate::leases::check::LeaseBounds;
use crate::workload::{History, Workload};
use crate::{auth, check, cluster, consul, locks, status};

const STACK_BYTES: usize = 16 << 20;
/// The limit on a run's simulated time. No scenario lasts this long unless it is stuck.
const TIME_LIMIT: Duration = Duration::from_secs(600);

/// The result of one simulation: its violations, and the records that the checkers used.
pub struct Outcome {
    pub plan: Plan,
    /// What the checkers found, in order of time.
    pub violations: Vec<Violation>,
    pub trace_hash: u64,
    pub simulated: Duration,
    pub coverage: Coverage,
    pub usage: Usage,
    pub timeline: Vec<Moment>,
    pub history: History,
    pub applied_changes: AppliedChanges,
    pub replay: Replay,
    pub backups: Vec<Saved>,
    pub consul: consul::record::Record,
    pub dns: Vec<dns::lookup::Lookup>,
    pub locks: locks::check::Record,
    pub discovery: crate::discovery::check::Record,
    pub services: crate::services::check::Record,
    pub znodes: (crate::zookeeper::check::Record, crate::zookeeper::check::model::Timeline),
}

impl Outcome {
    /// Panics if a checker found a violation. It is meant for tests.
    #[track_caller]
    pub fn assert_clean(&self) -> &Self {
        let violations: Vec<_> = self.violations.iter().map(Violation::to_string).collect();
        assert!(violations.is_empty(), "seed {}: {violations:#?}", self.plan.seed);
        self
    }
}

thread_local! {
    static SIMULATING: Cell<bool> = const { Cell::new(false) };
    static PANIC: RefCell<Option<String>> = const { RefCell::new(None) };
    static FAULT_FREE_PERIOD: Cell<Option<(Duration, Duration)>> = const { Cell::new(None) };
}

/// Tells the lease checker that no fault was in force from `since` until now. Injected damage can be found later than
/// that. It then stops its member, and has not ended until the repair and any election that it causes are over.
pub fn declare_faults_ended(since: Duration) {
    let RepairTimes { began, finished, next_election } = journal::with(|journal| journal.consensus.last_repair);
    let since = if began > since { began.max(finished).max(next_election.unwrap_or_default()) } else { since };
    FAULT_FREE_PERIOD.set(Some((since, elapsed())));
}

/// Starts the plan's cluster and clients, runs `script`, and then runs all checkers. The plan's faults are not injected
/// here: that is up to the script.
pub fn simulate<F: Future<Output = ()>>(
    plan: Plan,
    script: impl FnOnce(Plan, Workload<Clients>) -> F + Send,
) -> Outcome {
    on_fresh_thread(|| {
        let mut clients = None;
        let journal = run_script(&plan, cluster::launch_member, async {
            journal::with(|journal| journal.consensus.snapshots = Some(Default::default()));
            let workload = Workload::start(Clients, plan.mix.clone(), plan.seed);
            clients = Some(workload.clone());
            script(plan.clone(), workload).await;
        });
        judge(plan, clients.map(|clients| clients.history()).unwrap_or_default(), journal)
    })
}

/// Calls `run` on a new thread, which has fresh thread-locals and so fresh seeds for the standard library's hash maps.
pub(crate) fn on_fresh_thread<T: Send>(run: impl FnOnce() -> T + Send) -> T {
    capture_panics();
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, run);
        thread.expect("a thread can be started").join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

/// Starts the plan's hosts, and runs `script` until it ends, a checker fails or something panics.
pub(crate) fn run_script(plan: &Plan, launcher: Launcher, script: impl Future<Output = ()>) -> Journal {
    let mut world = madsim::runtime::Runtime::with_seed_and_config(plan.seed, madsim::Config::default());
    world.set_time_limit(TIME_LIMIT);
    let whole_run = async {
        runtime::install(plan.seed, plan.setup.clocks.clone(), journal::observe);
        cluster::install(&plan.setup, launcher);
        quorate_rt::task::unless(first_violation(), script).await;
        // Killing the members frees their memory, which a sweep would otherwise run out of.
        cluster::hosts().for_each(|host| cluster::kill(host, CrashKind::Killed, TIME_LIMIT));
        pause_for(Duration::from_micros(1)).await;
    };
    if let Err(panic) = catch_panic(|| world.block_on(on_host(None, whole_run))) {
        journal::violate("no panic", panic);
    }
    journal::with(std::mem::take)
}

/// Calls `run`, and returns the message if it panics.
fn catch_panic<T>(run: impl FnOnce() -> T) -> Result<T, String> {
    SIMULATING.set(true);
    let outcome = std::panic::catch_unwind(AssertUnwindSafe(run));
    SIMULATING.set(false);
    outcome.map_err(|_| PANIC.take().unwrap_or_default())
}

fn judge(plan: Plan, mut history: History, mut journal: Journal) -> Outcome {
    let (applied_changes, znode_timeline, replay) = model::truth_of(&journal.consensus.applied);
    let bounds = LeaseBounds {
        drift: plan.setup.drift(),
        clock_jumps: clock_jumps(&journal),
        fault_free: FAULT_FREE_PERIOD.get(),
    };
    let has_own_churn = plan.has_services || plan.has_consul;
    let with_hosts = plan.setup.node.retention_with_hosts.filter(|_| has_own_churn).map(Retention::Time);
    if let Some(Retention::Time(kept)) = plan.setup.node.retention.or(with_hosts) {
        for (revision, change) in applied_changes.changes() {
            let jumps = bounds.clock_jumps.iter().copied().filter(|&jump| jump >= change.known_at);
            history.allow_compaction(
                jumps.fold(change.known_at + kept.div_f64(1.0 + bounds.drift), Duration::min),
                revision,
            );
        }
    }
    journal.violations.extend(check::verdict::judge(&history, &applied_changes, &bounds));
    journal.violations.extend(journal.consensus.members.judge(&history).err());
    let responses =
        Responses { history: &history, applied_changes: &applied_changes, replay: &replay, setup: &plan.setup };
    journal.violations.extend(responses.check().err());
    journal.violations.extend(auth::check::check_watches(&history, &replay).err());
    let is_clock_back = journal
        .timeline
        .iter()
        .any(|moment| matches!(moment.event, TimelineEvent::Fault { kind: Kind::WallClockBack(_), .. }));
    journal
        .violations
        .extend(auth::check::check_forbidden_calls(&journal.forbidden_calls, &replay, is_clock_back).err());
    journal.violations.extend(state_hash::judge(&journal.samples, &journal.consensus.applied).err());
    journal.violations.extend(status::check::judge(&journal.status_reports, &applied_changes, &replay).err());
    let violation = |checker, at, message| Violation { checker, message, at, operations: Vec::new() };
    let wrong_lookup = journal.dns.iter().find_map(|lookup| {
        dns::judge(lookup, &applied_changes, &replay, bounds.drift)
            .err()
            .map(|problem| violation(dns::CHECKER, lookup.ended, problem))
    });
    let wrong_lock = locks::check::judge(&journal.locks, &applied_changes).err();
    journal.violations.extend(
        wrong_lookup.into_iter().chain(wrong_lock.map(|problem| violation(locks::check::CHECKER, elapsed(), problem))),
    );
    journal.violations.extend(crate::discovery::check::judge(
        &journal.discovery,
        &applied_changes,
        &bounds.clock_jumps,
    ));
    journal.violations.extend(crate::services::check::judge(&journal.services, &applied_changes, &bounds.clock_jumps));
    journal.violations.extend(crate::zookeeper::check::judge(&journal.znodes, &znode_timeline, &bounds));
    journal.violations.extend(consul::check::judge(&journal.consul, &replay, &bounds));
    consul::check::count_paths(&journal.consul, &replay, &mut journal.coverage);
    count_znode_paths(&journal.znodes, &znode_timeline, &mut journal.coverage);
    let is_cut_off =
        |each: &&crate::services::check::Process| each.ends < each.finishes.min(elapsed()) && each.service == "solo";
    journal
        .coverage
        .insert(Path::InstanceKilledAtDeadline, journal.services.processes.iter().filter(is_cut_off).count() as u64);
    journal.coverage.retain(|_, count| *count > 0);
    count_member_paths(&history, &journal.consensus.members, &mut journal.coverage);
    journal.violations.sort_by_key(|violation| violation.at);
    count_client_paths(&history, &applied_changes, &mut journal.coverage);
    usage::count_requests(&history, &mut journal.usage);
    crate::zookeeper::usage::count_requests(&journal.znodes, &mut journal.usage);
    let trace_hash = journal.trace_hash();
    let Journal {
        violations, coverage, usage, backups, consul, dns, locks, timeline, discovery, services, znodes, ..
    } = journal;
    Outcome {
        plan,
        violations,
        trace_hash,
        simulated: elapsed(),
        coverage,
        timeline,
        history,
        applied_changes,
        usage,
        replay,
        backups,
        consul,
        dns,
        locks,
        discovery,
        services,
        znodes: (znodes, znode_timeline),
    }
}

/// Resolves once a checker has failed. The run stops there, since later events would only obscure the cause.
async fn first_violation() {
    while journal::with(|journal| journal.violations.is_empty()) {
        pause_for(Duration::from_millis(500)).await;
    }
}

/// Installs a panic hook that keeps the message of a panic inside a simulation for its violation, and prints nothing.
fn capture_panics() {
    static INSTALLED: Once = Once::new();
    INSTALLED.call_once(|| {
        let report = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| match SIMULATING.get() {
            true => PANIC.with_borrow_mut(|first| _ = first.get_or_insert_with(|| panic.to_string())),
            false => report(panic),
        }));
    });
}

fn clock_jumps(journal: &Journal) -> Vec<Duration> {
    let is_jump = |moment: &&Moment| matches!(moment.event, TimelineEvent::Fault { kind: Kind::ClockJump(_), .. });
    journal.timeline.iter().filter(is_jump).map(|moment| moment.at).collect()
}
