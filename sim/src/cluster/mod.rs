//! The simulated hosts, and how the member processes on them start, stop, pause and crash.

mod clients;
pub mod copies;
pub mod direct_calls;
mod leftovers;
pub mod link;
pub mod member_hosts;
mod namespace;
mod process;
pub(crate) mod program_link;
mod proxy;
pub mod releases;
pub mod state_sample;
mod transport;

use std::any::Any;
use std::cell::RefCell;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use madsim::runtime::{Handle, NodeHandle};
use quorate_engine::AfterStop;
use quorate_engine::config::{Bootstrap, Config};
use quorate_engine::fault::Fault;
use quorate_log::MemberId;
use quorate_log::membership::InitialCluster;
use quorate_log::versions::{PROTOCOL, PROTOCOL_MIN};
use quorate_node::Node;
use quorate_node::cluster::health::{Check, Unhealthy};

pub use self::clients::Clients;
pub(crate) use self::clients::cross;
use self::member_hosts::peer_url;
pub use self::process::{Launched, Launcher, MemberProcess, launch_member};
use self::transport::SimTransport;
use crate::env::Host;
use crate::env::disk::{SimDisk, StepFault};
use crate::env::network::Network;
use crate::env::runtime::{Sim, dice, elapsed, on_host, pause_for};
use crate::faults::kinds::CrashKind;
use crate::journal::{self, Path, Role, TimelineEvent};
use crate::run::plan::Setup;

const SUPERVISOR_INTERVAL: Duration = Duration::from_millis(50);
/// The supervisor hashes each member's state about once in this many intervals.
const TICKS_PER_STATE_HASH: usize = 160;

struct Process {
    tasks: NodeHandle,
    /// Set once the member has recovered its data.
    member_process: Option<Arc<dyn MemberProcess>>,
}

/// One simulated host, with its disk, its member's settings and its process.
pub struct Machine {
    pub disk: SimDisk,
    pub member_id: MemberId,
    /// Changes to this and to `node_config` take effect at the member's next start.
    pub config: Config,
    pub node_config: quorate_node::Config,
    process: Option<Process>,
    /// Counts the processes started, to tell a dead process from its successor.
    incarnation: u64,
    /// The supervisor starts the member at this time if it is not running.
    pub restart_at: Duration,
    /// If set, the next process crashes after this many disk operations.
    pub crash_in_recovery: Option<(u32, CrashKind)>,
    /// While this is set, peers get no connection reset to tell them that the member is gone.
    powered_off: bool,
    pauses: u32,
    pub wiped: bool,
    copy: Option<SimDisk>,
    /// Whether the host has ever run the newer release.
    has_run_new_release: bool,
    /// Whether the host has no member: it never had one, or its member was removed and has stopped.
    pub vacant: bool,
    /// The URL at which the host listens for peers.
    url: String,
    role: Role,
}

impl Machine {
    pub fn is_powered_off(&self) -> bool {
        self.powered_off
    }
}

pub struct Cluster {
    pub machines: Vec<Machine>,
    pub network: Network,
    setup: Setup,
    launcher: Launcher,
}

thread_local! {
    static CLUSTER: RefCell<Option<Cluster>> = const { RefCell::new(None) };
}

/// Runs `action` on this thread's cluster. `action` must not run member code that could call this function again.
pub fn with<T>(action: impl FnOnce(&mut Cluster) -> T) -> T {
    CLUSTER.with_borrow_mut(|cluster| action(cluster.as_mut().expect("called inside a simulation")))
}

pub fn machine<T>(host: Host, action: impl FnOnce(&mut Machine) -> T) -> T {
    with(|cluster| action(&mut cluster.machines[host]))
}

pub fn hosts() -> std::ops::Range<Host> {
    0..with(|cluster| cluster.machines.len())
}

pub fn datacenter(host: Host) -> &'static str {
    ["east", "west"][host % 2]
}

pub fn disk(host: Host) -> SimDisk {
    machine(host, |machine| machine.disk.clone())
}

pub fn member_process(host: Host) -> Option<Arc<dyn MemberProcess>> {
    machine(host, |machine| machine.process.as_ref()?.member_process.clone())
}

/// Which of the host's processes has ended, or `None` while one runs.
pub fn down_since_incarnation(host: Host) -> Option<u64> {
    machine(host, |machine| machine.process.is_none().then_some(machine.incarnation))
}

/// The host's running member process, if it is of type `T`.
pub fn running<T: Clone + 'static>(host: Host) -> Option<T> {
    (member_process(host)? as Arc<dyn Any + Send + Sync>).downcast_ref().cloned()
}

pub fn node(host: Host) -> Option<Node<Sim>> {
    running(host)
}

/// The host of the running member that leads the highest term.
pub fn leader() -> Option<Host> {
    hosts().filter_map(|host| Some((member_process(host)?.leading_term()?, host))).max().map(|(_, host)| host)
}

/// Whether the host's member has lost data, or has corrupt data that it may still discover.
pub fn is_damaged(host: Host) -> bool {
    let marked = disk(host).stored_record().is_some_and(|record| record.repair != 0);
    let is_older_copy = journal::with(|journal| journal.consensus.older_copies.contains(&host));
    let lacks_a_file = journal::with(|journal| journal.consensus.lacking_files.contains(&host));
    marked
        || is_older_copy
        || lacks_a_file
        || machine(host, |machine| machine.wiped || machine.disk.holds_corrupt_data())
}

pub(crate) fn install(setup: &Setup, launcher: Launcher) {
    let name = |host: Host| format!("member{host}");
    let founders = InitialCluster::new("sim", (0..setup.founders()).map(|host| (name(host), peer_url(host, 0))));
    let founders = founders.expect("hosts have URLs of their own");
    let machines = (0..setup.members).map(|host| {
        let member = founders.member(&name(host)).unwrap_or_default();
        let disk = SimDisk::new(setup.sync_latencies[host]);
        disk.condition(|condition| condition.has_log_volume = setup.log_volumes >> host & 1 == 1);
        Machine {
            disk,
            member_id: member.id(),
            config: Config {
                name: name(host),
                datacenter: datacenter(host).to_owned(),
                peer_urls: vec![peer_url(host, 0)],
                client_urls: vec![link::client_url(host).to_string()],
                bootstrap: Bootstrap::found(&founders, member),
                force_new_cluster: false,
                protocol: if setup.old_releases >> host & 1 == 1 { PROTOCOL_MIN } else { PROTOCOL },
                member_rules: Default::default(),
                timing: setup.timing,
                limits: setup.limits,
            },
            node_config: setup.node.clone(),
            process: None,
            incarnation: 0,
            restart_at: Duration::ZERO,
            crash_in_recovery: None,
            powered_off: false,
            pauses: 0,
            wiped: false,
            copy: None,
            has_run_new_release: false,
            vacant: host >= setup.founders(),
            url: peer_url(host, 0),
            role: Role::Down,
        }
    });
    let cluster =
        Cluster { machines: machines.collect(), network: Network::new(setup.latency), setup: setup.clone(), launcher };
    CLUSTER.set(Some(cluster));
    journal::with(|journal| journal.consensus.members.current = founders.membership());
    madsim::task::spawn(supervise());
}

/// Restarts members that are down, as a service manager would, and checks the queues and alarms of those that are up.
async fn supervise() {
    loop {
        for host in hosts() {
            member_hosts::provision(host);
            releases::upgrade_if_left_behind(host);
            if machine(host, |machine| !machine.vacant && machine.process.is_none() && machine.restart_at <= elapsed())
            {
                start(host);
            }
            note_role(host);
            node(host).iter().for_each(|node| check_queues(host, node));
            if dice(|dice| dice.below(TICKS_PER_STATE_HASH) == 0) {
                state_sample::take(host);
            }
            if let Some(Some(Err(Unhealthy::Alarm(_)))) =
                node(host).map(|node| node.health.check(Check::NoCorruption).now_or_never())
                && journal::with(|journal| journal.consensus.altered.is_none())
            {
                journal::violate("no false alarm", format!("member {host} has CORRUPT raised"));
            }
        }
        pause_for(SUPERVISOR_INTERVAL).await;
    }
}

fn note_role(host: Host) {
    let role = match (machine(host, |machine| (machine.process.is_some(), machine.pauses)), member_process(host)) {
        ((false, _), _) => Role::Down,
        ((true, 1..), _) => Role::Paused,
        (_, member_process) => member_process.map_or(Role::Starting, |member_process| member_process.role()),
    };
    if machine(host, |machine| std::mem::replace(&mut machine.role, role)) != role {
        journal::record(Some(host), TimelineEvent::Role(role));
    }
}

/// Checks that the member's queues are bounded. A queue accepts an item while it is below its limit, so it may exceed
/// the limit by the largest item.
fn check_queues(host: Host, node: &Node<Sim>) {
    let (limits, largest_item) = with(|cluster| (cluster.setup.limits, cluster.setup.largest_item_bytes));
    let watch = node.config().watch;
    let queues = [
        ("proposals", node.engine().backlog_bytes(), limits.proposals.backlog_bytes + largest_item),
        (
            "watch responses",
            node.watches.largest_watch_backlog().now_or_never().unwrap_or(0),
            watch.outbox_bytes + watch.response_bytes + 8 * largest_item,
        ),
    ];
    for (queue, bytes, bound) in queues.into_iter().filter(|(_, bytes, bound)| bytes > bound) {
        journal::violate(
            "bounded queues",
            format!("member {host} holds {bytes} bytes of {queue}, and the bound is {bound}"),
        );
    }
}

/// Spawns `task` inside the host's member process. Returns false if no member is up there.
pub fn spawn_in<F>(host: Host, task: impl FnOnce(Arc<dyn MemberProcess>) -> F) -> bool
where
    F: Future<Output = ()> + Send + 'static,
{
    let up = machine(host, |machine| {
        machine.process.as_ref().and_then(|up| Some((up.tasks.clone(), up.member_process.clone()?)))
    });
    up.map(|(tasks, member_process)| tasks.spawn(on_host(Some(host), task(member_process)))).is_some()
}

/// Spawns `task` inside the host's member process. Returns false unless a Quorate `Node` is up there.
pub fn spawn_on<F>(host: Host, task: impl FnOnce(Node<Sim>) -> F) -> bool
where
    F: Future<Output = ()> + Send + 'static,
{
    node(host).is_some_and(|node| spawn_in(host, |_| task(node)))
}

fn start(host: Host) {
    let tasks = Handle::current().create_node().build();
    let (node_config, launcher) =
        (machine(host, |machine| machine.node_config.clone()), with(|cluster| cluster.launcher));
    let (disk, config, incarnation, crash) = machine(host, |machine| {
        machine.incarnation += 1;
        (machine.process, machine.powered_off) = (Some(Process { tasks: tasks.clone(), member_process: None }), false);
        (machine.disk.clone(), machine.config.clone(), machine.incarnation, machine.crash_in_recovery.take())
    });
    disk.condition(|condition| condition.failed = false);
    if let Some((steps, death)) = crash {
        crash_at_disk_step(host, steps, death, Duration::ZERO);
    }
    journal::with(|journal| journal.consensus.handle_start(host));
    tasks.spawn(on_host(Some(host), async move {
        let transport = Arc::new(SimTransport { host, incarnation });
        let outcome = match launcher(node_config, config, Arc::new(disk), transport).await {
            Ok(member_process) => {
                leftovers::check(host);
                machine(host, |machine| {
                    machine.process.iter_mut().for_each(|process| process.member_process = Some(member_process.clone()))
                });
                member_process.finished().await
            }
            Err(fault) => AfterStop::of(Err(fault), false),
        };
        handle_exit(host, outcome);
    }));
}

/// Handles a member's exit, and reports a violation unless an injected fault explains it.
fn handle_exit(host: Host, after: AfterStop) {
    let (disk_failed, wiped) =
        machine(host, |machine| (machine.disk.condition(|condition| condition.failed), machine.wiped));
    let corrupted = journal::with(|journal| journal.consensus.corrupted.contains(&host));
    let is_older_copy = journal::with(|journal| journal.consensus.older_copies.contains(&host));
    let mut down_for = dice(|dice| dice.millis(0..1000));
    let fault = match after {
        AfterStop::Exit => {
            member_process(host).is_some_and(|member_process| member_process.is_removed()).then_some(Fault::Removed)
        }
        AfterStop::Restart(fault) => {
            down_for = Duration::ZERO;
            Some(fault)
        }
        AfterStop::Fail(fault) => Some(fault),
    };
    if let Some(fault) = fault {
        journal::note(Some(host), format!("stopped: {fault}"));
        match fault {
            Fault::Io { .. } if disk_failed => journal::reach(Path::DiskFailureStop),
            Fault::Damaged(_) if corrupted => journal::reach(Path::DamageWhileRunning),
            Fault::Rebuilt { .. } if corrupted => {
                journal::with(|journal| journal.consensus.rebuilt_older_copies.extend(is_older_copy.then_some(host)));
                journal::reach(Path::FilesRebuilt);
            }
            Fault::OlderCopy(_) if journal::with(|journal| journal.consensus.rebuilt_older_copies.remove(&host)) => {}
            Fault::DamagedAlone(_) if corrupted => down_for *= 10,
            Fault::Diverged(_) if journal::with(|journal| journal.consensus.altered == Some(host)) => {}
            Fault::OlderCopy(_) if is_older_copy => journal::reach(Path::OlderCopyNoticed),
            // The member was rolled back while its last version announcement was still uncommitted. Upgrade it again,
            // as the error message advises.
            Fault::Outdated(_) if releases::is_old(host) && machine(host, |machine| machine.has_run_new_release) => {
                return releases::switch(host, down_for);
            }
            Fault::Removed if member_hosts::handle_removed(host) => journal::reach(Path::RemovedMemberStopped),
            // The joining member's leader is cut off, or a message for the host's previous member was still in flight.
            Fault::NotInvited(_) | Fault::Wiped(_) if !wiped && disk(host).stored_record().is_none() => {}
            Fault::NotInvited(_) if wiped => {}
            Fault::Wiped(_) | Fault::Displaced(_) if wiped => {
                journal::reach(Path::WipedRefused);
                down_for *= 10;
            }
            fault => journal::violate("no stop without cause", format!("member {host} stopped: {fault}")),
        }
    }
    kill(host, CrashKind::Killed, down_for);
}

pub fn kill(host: Host, death: CrashKind, down_for: Duration) {
    let (process, disk) = machine(host, |machine| {
        machine.restart_at = machine.restart_at.max(elapsed().saturating_add(down_for));
        machine.powered_off |= death == CrashKind::PowerCut;
        machine.pauses = 0;
        (machine.process.take(), machine.disk.clone())
    });
    if let Some(process) = process {
        Handle::current().kill(process.tasks.id());
        if death == CrashKind::Killed {
            reset_connections(host);
        }
    }
    if death == CrashKind::PowerCut {
        disk.cut_power();
    }
    note_role(host);
}

pub fn reset_connections(host: Host) {
    hosts().for_each(|peer| transport::report_closed(peer, host));
}

pub fn crash_at_disk_step(host: Host, steps: u32, death: CrashKind, down_for: Duration) {
    let crash = move || {
        if member_process(host).is_none() {
            journal::reach(Path::CrashInRecovery);
        }
        journal::note(Some(host), format!("{death:?} between two disk operations"));
        kill(host, death, down_for);
    };
    disk(host).condition(|condition| condition.arm(steps, StepFault::Crash(Box::new(crash))));
}

/// Stops the member gracefully, as SIGTERM does.
pub fn stop(host: Host, down_for: Duration) {
    machine(host, |machine| machine.restart_at = machine.restart_at.max(elapsed() + down_for));
    spawn_in(host, |member_process| async move { member_process.stop().await });
}

pub fn pause(host: Host) {
    if let Some(tasks) = machine(host, |machine| machine.process.as_ref().map(|process| process.tasks.id())) {
        machine(host, |machine| machine.pauses += 1);
        Handle::current().pause(tasks);
    }
}

pub fn resume(host: Host) {
    let tasks = machine(host, |machine| {
        machine.pauses = machine.pauses.saturating_sub(1);
        machine.process.as_ref().filter(|_| machine.pauses == 0).map(|process| process.tasks.id())
    });
    tasks.into_iter().for_each(|tasks| Handle::current().resume(tasks));
}

/// Ends every fault of this host's process and disk. Damage already done stays.
pub fn heal(host: Host) {
    machine(host, |machine| {
        (machine.restart_at, machine.crash_in_recovery, machine.pauses) = (Duration::ZERO, None, 0);
        machine.disk.condition(|condition| (condition.stalled, condition.full, condition.step_fault) = (0, 0, None));
    });
    resume(host);
}
