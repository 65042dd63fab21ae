//! The hosts of several independent clusters. They stand beside the simulation's own cluster, which they do not use.

use std::cell::RefCell;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use madsim::runtime::{Handle, NodeHandle};
use quorate_engine::config::{Bootstrap, Config};
use quorate_log::membership::InitialCluster;
use quorate_log::proto::raft::MemberInfo;
use quorate_log::url::Url;
use quorate_log::versions::PROTOCOL;
use quorate_node::Node;
use quorate_rt::{Lane, Transport};
use tokio::sync::oneshot;

use crate::cluster::member_hosts::{host_of, peer_url};
use crate::env::Host;
use crate::env::disk::SimDisk;
use crate::env::runtime::{self, Sim, dice, on_host, pause_for};
use crate::journal;
use crate::run::plan::Setup;

/// One of the clusters, named by its datacenter.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Site {
    East,
    West,
    North,
}

impl Site {
    pub const ALL: [Self; 3] = [Self::East, Self::West, Self::North];

    pub fn name(self) -> &'static str {
        ["east", "west", "north"][self as usize]
    }

    /// Host 0 belongs to the simulation's own cluster.
    pub fn hosts(self) -> Range<Host> {
        [1..4, 4..7, 7..HOSTS][self as usize].clone()
    }

    pub fn of(host: Host) -> Self {
        Self::ALL.into_iter().find(|site| site.hosts().contains(&host)).expect("every host but 0 has a site")
    }

    pub fn any_host(self) -> Host {
        self.hosts().start + dice(|dice| dice.below(self.hosts().len()))
    }

    pub fn leader(self) -> Option<Host> {
        let leaders = self.hosts().filter_map(|host| Some((node(host)?.engine().leading_term()?, host)));
        leaders.max().map(|(_, host)| host)
    }
}

pub const HOSTS: usize = 8;
const PEER_LATENCY: Duration = Duration::from_millis(1);

struct Machine {
    disk: SimDisk,
    config: Config,
    node_config: quorate_node::Config,
    tasks: Option<NodeHandle>,
    node: Option<Node<Sim>>,
    /// Whether it is cut off from its own cluster. It still reaches the others.
    is_isolated: bool,
}

thread_local! {
    static MACHINES: RefCell<Vec<Machine>> = const { RefCell::new(Vec::new()) };
}

fn machine<T>(host: Host, action: impl FnOnce(&mut Machine) -> T) -> T {
    MACHINES.with_borrow_mut(|machines| action(&mut machines[host - 1]))
}

pub fn client_url(host: Host) -> Url {
    Url { tls: true, ..Url::http(format!("host{host}"), 2379) }
}

/// Sets up and starts all hosts.
pub fn install(setup: &Setup, node_config: impl Fn(Site) -> quorate_node::Config) {
    runtime::set_observer(|host, event| {
        if host == 0 {
            journal::observe(host, event);
        }
    });
    let name = |host: Host| format!("member{host}");
    let machines = (1..HOSTS).map(|host| {
        let site = Site::of(host);
        let founders = InitialCluster::new(site.name(), site.hosts().map(|host| (name(host), peer_url(host, 0))));
        let founders = founders.expect("hosts have URLs of their own");
        let config = Config {
            name: name(host),
            datacenter: site.name().to_owned(),
            peer_urls: vec![peer_url(host, 0)],
            client_urls: vec![client_url(host).to_string()],
            bootstrap: Bootstrap::found(&founders, founders.member(&name(host)).unwrap_or_default()),
            force_new_cluster: false,
            protocol: PROTOCOL,
            member_rules: Default::default(),
            timing: setup.timing,
            limits: setup.limits,
        };
        let disk = SimDisk::new(Duration::from_millis(2));
        Machine { disk, config, node_config: node_config(site), tasks: None, node: None, is_isolated: false }
    });
    MACHINES.set(machines.collect());
    (1..HOSTS).for_each(start);
}

pub fn node(host: Host) -> Option<Node<Sim>> {
    machine(host, |machine| machine.node.clone())
}

/// Starts the host's member, unless it runs.
pub fn start(host: Host) {
    if machine(host, |machine| machine.tasks.is_some()) {
        return;
    }
    let tasks = Handle::current().create_node().build();
    let (node_config, config, disk) = machine(host, |machine| {
        machine.tasks = Some(tasks.clone());
        (machine.node_config.clone(), machine.config.clone(), machine.disk.clone())
    });
    tasks.spawn(on_host(Some(host), async move {
        let stopped = match Node::<Sim>::start(node_config, config, Arc::new(disk), Arc::new(Peers(host))).await {
            Ok(node) => {
                machine(host, |machine| machine.node = Some(node.clone()));
                node.engine().halt().requested().await
            }
            Err(fault) => Err(fault),
        };
        journal::violate("no stop without cause", format!("member {host} stopped: {stopped:?}"));
    }));
}

pub fn cut_power(host: Host) {
    let (tasks, node, disk) =
        machine(host, |machine| (machine.tasks.take(), machine.node.take(), machine.disk.clone()));
    tasks.inspect(|tasks| Handle::current().kill(tasks.id()));
    disk.cut_power();
    drop(node);
}

pub fn set_isolated(host: Host, is_isolated: bool) {
    machine(host, |machine| machine.is_isolated = is_isolated);
}

/// Runs `task` inside the host's member. The receiver fails if the member is down, or dies first.
pub fn run_on<F>(host: Host, task: impl FnOnce(Node<Sim>) -> F) -> oneshot::Receiver<F::Output>
where
    F: Future<Output: Send> + Send + 'static,
{
    let (done, outcome) = oneshot::channel();
    if let Some((tasks, node)) = machine(host, |machine| machine.tasks.clone().zip(machine.node.clone())) {
        let task = task(node);
        tasks.spawn(on_host(Some(host), async move { _ = done.send(task.await) }));
    }
    outcome
}

/// The transport between the members of one cluster.
struct Peers(Host);

impl Transport for Peers {
    fn send(&self, to: &MemberInfo, _: Lane, frame: Bytes) -> bool {
        let Some(to) = host_of(to) else { return false };
        if [self.0, to].into_iter().all(|host| !machine(host, |machine| machine.is_isolated)) {
            drop(run_on(to, |node| async move {
                pause_for(PEER_LATENCY).await;
                node.engine().receive(frame).await.ok();
            }));
        }
        true
    }
}
