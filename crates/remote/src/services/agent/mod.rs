//! The agent: runs on one host what the scheduler has placed there, and reports how it goes.

mod cluster_facts;
mod health;
mod instance;
mod logs;
pub mod machine;
mod permits;
mod presence;
pub mod readiness;
mod serving;
mod trust_check;

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::pin::pin;
use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::{Either, join4, select};
use parking_lot::Mutex;
use quorate_rt::Runtime;
use quorate_rt::signal::Signal;
use quorate_rt::task::unless;
use quorate_state::keys::requests::with_prefix;
use quorate_state::proto::mvcc::KeyValue;
use quorate_state::services::host_key::HostKey;
use quorate_state::services::keys::{Key, LOCK, Name, PLACEMENTS, PlacementId};
use quorate_state::services::records::{Host, Placement, Record, TargetState};
use quorate_state::services::supervision::launch::InstanceRecord;
use tracing::warn;

pub use self::cluster_facts::ClusterFacts;
use self::instance::Instance;
use self::machine::Machine;
pub use self::permits::PERMIT_TIME;
pub use self::presence::NameInUse;
use self::presence::PublishedKeys;
use self::trust_check::TrustCheck;
use crate::watch::mirror::Update;
use crate::{Client, OwnedTask};

/// The desired state of a placement. It is `None` once the placement has been deleted.
type DesiredState = Arc<Signal<Option<TargetState>>>;

#[derive(Clone)]
pub struct Agent<R> {
    client: Client<R>,
    shared: Arc<Shared>,
    /// `None` if the trust check is off, in which case the agent takes commands from any cluster.
    trust_check: Option<Arc<TrustCheck>>,
}

struct Shared {
    name: Name,
    host: Signal<Host>,
    key: HostKey,
    machine: Arc<dyn Machine>,
    published: Signal<PublishedKeys>,
    /// Whether the service lock was on when the agent last heard from the cluster.
    is_locked: Signal<bool>,
    is_closing: Signal<bool>,
    /// The placements that may have a process, each with its port, or zero. They can differ from what is placed here.
    reservations: Signal<BTreeMap<PlacementId, (Placement, u16)>>,
    desired_states: Mutex<BTreeMap<PlacementId, DesiredState>>,
}

impl<R: Runtime> Agent<R> {
    pub fn new(client: Client<R>, name: Name, host: Host, key: HostKey, machine: Arc<dyn Machine>) -> Self {
        let (published, is_locked, is_closing, reservations, desired_states) = Default::default();
        let host = Signal::new(Host { key: Some(key.public()), ..host });
        let shared =
            Shared { name, host, key, machine, published, is_locked, is_closing, reservations, desired_states };
        Self { client, shared: Arc::new(shared), trust_check: None }
    }

    /// Runs the agent. Returns only if another agent holds this host's name, after stopping the instances here. If the
    /// future is dropped, the instances keep running, and the host counts as alive for its TTL.
    pub async fn run(&self) -> NameInUse {
        let work = join4(
            self.follow_placements().boxed(),
            self.follow_lock().boxed(),
            self.serve_logs().boxed(),
            self.keep_checking_trust().boxed(),
        );
        let presence = async {
            let displaced = self.keep_host_registered().boxed().await;
            self.stop_instances().await;
            displaced
        };
        // `work` is polled first, so that an earlier agent's instances are known before `presence` can stop them.
        match select(pin!(work), pin!(presence)).await {
            Either::Left(_) => unreachable!("an agent's work has no end"),
            Either::Right((displaced, _)) => displaced,
        }
    }

    pub fn address(&self) -> IpAddr {
        self.shared.host.borrow().address
    }

    /// Changes the host's address. Instances are listed at the new one from now on, and restarted a few at a time.
    pub fn set_address(&self, address: IpAddr) {
        self.shared.host.update(|host| host.address = address);
    }

    /// Resolves once the host has been registered, or the first try has failed.
    pub async fn registered(&self) {
        self.shared.published.wait_until(|published| published.has_tried).await;
    }

    /// Resolves once the host has been registered, which shows that no other agent has its name.
    pub async fn holds_name(&self) {
        self.shared.published.wait_until(|published| published.has_registered).await;
    }

    /// Makes [`run`](Self::run) stop all instances, and waits until it has. Their placements stay on this host.
    pub async fn stop_instances(&self) {
        self.shared.is_closing.update(|is_closing| *is_closing = true);
        self.shared.reservations.wait_until(BTreeMap::is_empty).await;
    }

    async fn follow_lock(&self) {
        let mut mirror = self.client.mirror(LOCK.into(), Default::default());
        loop {
            if let Update::Listed(kvs) | Update::Changed(kvs) = mirror.next().await {
                self.shared.is_locked.update(|is_locked| *is_locked = kvs.last().is_some_and(|kv| kv.version > 0));
            }
        }
    }

    /// Follows this host's placements. While the cluster is unreachable, instances keep their last desired state.
    async fn follow_placements(&self) {
        let range = with_prefix(format!("{PLACEMENTS}{}/", self.shared.name));
        let (mut mirror, mut tasks) = (self.client.mirror(range.key, range.range_end), BTreeMap::new());
        for run in self.shared.machine.remembered().into_iter().filter(|run| run.placement_id.host == self.shared.name)
        {
            self.shared.reservations.modify(|reservations| {
                reservations.insert(run.placement_id.clone(), (run.placement.clone(), run.port)).is_none()
            });
            tasks.insert(
                run.placement_id.clone(),
                self.supervise(run.placement_id.clone(), run.placement.clone(), Some(run)),
            );
        }
        let mut was_lost = false;
        loop {
            let update = mirror.next().await;
            tasks.retain(|placement_id, _| self.shared.desired_states.lock().contains_key(placement_id));
            let was_lost = std::mem::replace(&mut was_lost, matches!(update, Update::Lost(_)));
            let kvs = match update {
                Update::Listed(kvs) => {
                    let is_listed = |placement_id: &PlacementId| {
                        kvs.binary_search_by(|kv| kv.key.cmp(&placement_id.key(PLACEMENTS))).is_ok()
                    };
                    let desired_states = self.shared.desired_states.lock();
                    desired_states
                        .iter()
                        .filter(|(placement_id, _)| !is_listed(placement_id))
                        .for_each(|(_, desired_state)| _ = desired_state.update(|desired_state| *desired_state = None));
                    kvs
                }
                Update::Changed(kvs) => kvs,
                Update::Lost(_) if was_lost => continue,
                Update::Lost(error) => {
                    warn!("out of touch with the cluster, so the instances stay as they are: {error}");
                    continue;
                }
            };
            tasks.extend(kvs.iter().filter_map(|kv| self.handle_placement(kv)));
        }
    }

    /// Applies a change to a placement, and returns the task for a new one. An unreadable placement is ignored.
    fn handle_placement(&self, kv: &KeyValue) -> Option<(PlacementId, OwnedTask)> {
        let Key::Placement(placement_id) = Key::read(&kv.key)? else { return None };
        let placement = (kv.version > 0).then(|| Placement::decode(&kv.value)).transpose().ok()?;
        let placement = placement.filter(|placement| placement.is_for(&self.shared.host.borrow()));
        if let Some(desired_state) = self.shared.desired_states.lock().get(&placement_id) {
            desired_state.update(|desired_state| *desired_state = placement.map(|placement| placement.want));
            return None;
        }
        Some((placement_id.clone(), self.supervise(placement_id, placement?, None)))
    }

    fn supervise(&self, placement_id: PlacementId, placement: Placement, run: Option<InstanceRecord>) -> OwnedTask {
        // An instance from an earlier agent stays running or paused until the cluster has been heard from.
        let want = run
            .as_ref()
            .map_or(placement.want, |run| if run.is_paused { TargetState::Pause } else { TargetState::Run });
        let (agent, desired_state) = (self.clone(), Arc::new(Signal::new(Some(want))));
        self.shared.desired_states.lock().insert(placement_id.clone(), desired_state.clone());
        OwnedTask::spawn::<R>(async move {
            Instance::new(agent.clone(), placement_id.clone(), placement, run, desired_state).supervise().await;
            agent.shared.desired_states.lock().remove(&placement_id);
        })
    }

    async fn told_to_stop(&self, desired_state: &DesiredState) {
        let closing = self.shared.is_closing.wait_until(|&is_closing| is_closing);
        unless(
            closing,
            desired_state.wait_until(|desired_state| matches!(desired_state, None | Some(TargetState::Stop))),
        )
        .await;
    }
}
