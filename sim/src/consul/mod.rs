//! The workload of Consul's API: clients of keys, locks, the catalog and blocking queries, on members that run the
//! nodes' loop, and on an agent that now and then falls silent.

pub mod check;
pub mod client;
mod keys;
pub mod model;
mod nodes;
pub mod record;
mod registrations;
pub mod requests;
pub mod sessions;
mod tokens;

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::join;
use parking_lot::Mutex;
use quorate_remote::OwnedTask;
use quorate_remote::consul::run_node;
use quorate_rt::task::{unless, within};
use quorate_state::proto::consul::Status;
use serde_json::Value;

use self::client::{Client, node_of};
use self::keys::{KnownIndexes, draw_mode};
use self::nodes::{TARGETS, Targets};
use self::requests::{Mode, Subject, word_for};
use self::tokens::Tokens;
use crate::cluster;
use crate::cluster::program_link::{FaultsEnded, ProgramLink, rest};
use crate::env::Host;
use crate::env::runtime::{Sim, dice, pause_for};
use crate::journal::{self, Path};
use crate::probes::{RECOVERY_MAX, should_serve};

const LOOK_INTERVAL: Duration = Duration::from_millis(700);
/// By the slowest clock, every session has expired and every silent node has failed within this time.
const EXPIRY_MAX: Duration = Duration::from_secs(2 * sessions::TTL_SECONDS + 5);

#[derive(Default)]
struct Shared {
    faults_ended: FaultsEnded,
    targets: Targets,
    tokens: Tokens,
    sessions: Mutex<Vec<String>>,
    /// Whether the agent is gone for good once faults have ended.
    loses_agent: bool,
}

/// The running clients and nodes. Dropping this stops them all.
pub struct ConsulWorkload {
    shared: Arc<Shared>,
    _tasks: Vec<OwnedTask>,
}

impl ConsulWorkload {
    pub fn start(has_auth: bool) -> Self {
        let shared = Arc::new(Shared { loses_agent: dice(|dice| dice.percent(30)), ..Shared::default() });
        let mut tasks = Vec::new();
        for host in cluster::hosts() {
            tasks.push(nodes::run_on_member(host, shared.targets.clone()).boxed());
        }
        for has_token in [false, has_auth] {
            tasks.push(use_keys(shared.clone(), has_token).boxed());
            tasks.push(watch(shared.clone(), has_token).boxed());
        }
        for has_token in [false, has_auth, has_auth] {
            tasks.push(contend(shared.clone(), has_token).boxed());
        }
        tasks.extend([use_catalog(shared.clone()).boxed(), run_agent(shared.clone()).boxed()]);
        if has_auth {
            let shared = shared.clone();
            tasks.push(async move { tokens::administer(&shared.faults_ended, &shared.tokens).await }.boxed());
        }
        Self { shared, _tasks: tasks.into_iter().map(OwnedTask::spawn::<Sim>).collect() }
    }

    pub fn end_faults(&self) {
        self.shared.faults_ended.update(|have_ended| *have_ended = true);
    }

    /// Waits until the nodes' statuses are true, and in some runs until the sessions have had the time to expire.
    pub async fn converge(self) {
        // While a member of the older release remains, the API serves nothing.
        if !cluster::releases::has_cluster_version_risen() {
            return;
        }
        let mut complaint = "no member could be read".to_owned();
        let agreement = async {
            while let Err(disagreement) = self.compare_statuses().await {
                complaint = disagreement;
                pause_for(LOOK_INTERVAL).await;
            }
        };
        match within::<Sim, _>(RECOVERY_MAX + EXPIRY_MAX, agreement).await {
            Some(()) => journal::reach(Path::StatusesConverged),
            None => journal::violate(check::PROBES, format!("long after the last fault, {complaint}")),
        }
        let expiry = async {
            while read_list(Subject::Sessions).await.is_none_or(|sessions| !sessions.is_empty()) {
                pause_for(LOOK_INTERVAL).await;
            }
        };
        if dice(|dice| dice.percent(40)) {
            within::<Sim, _>(EXPIRY_MAX, expiry).await;
        }
    }

    async fn compare_statuses(&self) -> Result<(), String> {
        for member in cluster::hosts().filter(|&host| should_serve(host)).map(Some).chain([None]) {
            let (node, is_silent) = (node_of(member), member.is_none() && self.shared.loses_agent);
            // A node that has never reported has no checks, and its datacenter may be unknown.
            let checks = read_list(Subject::NodeChecks(node.clone())).await.unwrap_or_default();
            let is_alive = checks.iter().any(|check| check["CheckID"] == "serfHealth" && check["Status"] == "passing");
            let is_true = |check: &Value| match TARGETS.into_iter().find(|target| check["Name"] == *target) {
                Some(target) => {
                    check["Status"] == word_for(self.shared.targets.answer_of(target).unwrap_or(Status::Critical))
                }
                None => true,
            };
            if is_alive == is_silent || !(is_silent || checks.iter().all(is_true)) {
                return Err(format!("{node:?}, which is silent: {is_silent}, has the checks {}", Value::Array(checks)));
            }
        }
        Ok(())
    }
}

/// Reads a list from a random member that should be serving.
async fn read_list(subject: Subject) -> Option<Vec<Value>> {
    let servers: Vec<Host> = cluster::hosts().filter(|&host| should_serve(host)).collect();
    let client = Client::of(dice(|dice| dice.pick(&servers)));
    client.call(requests::read(subject, Mode::Default, None)).await.success()?.as_array().cloned()
}

impl Shared {
    /// Picks the member and the token for a client's next request.
    fn prepare(&self, client: &mut Client, has_token: bool) {
        client.switch_member();
        client.token = has_token.then(|| self.tokens.draw_secret());
    }
}

async fn use_keys(shared: Arc<Shared>, has_token: bool) {
    let (mut client, mut known) = (Client::of(0), KnownIndexes::default());
    loop {
        rest(&shared.faults_ended, 350).await;
        shared.prepare(&mut client, has_token);
        known.call_at_random(&client).await;
    }
}

async fn contend(shared: Arc<Shared>, has_token: bool) {
    let prepare = |client: &mut Client| shared.prepare(client, has_token);
    sessions::contend(&shared.faults_ended, Client::of(0), &shared.sessions, prepare).await;
}

async fn use_catalog(shared: Arc<Shared>) {
    let mut client = Client::of(0);
    loop {
        shared.prepare(&mut client, false);
        for _ in 0..4 {
            rest(&shared.faults_ended, 300).await;
            client.call(registrations::draw_request(&client)).await;
        }
        registrations::act_from_outside(&client).await;
        if dice(|dice| dice.percent(40)) {
            shared.targets.change_one();
        }
    }
}

/// Follows one subject after another with blocking queries, and takes each index from one member to the next.
async fn watch(shared: Arc<Shared>, has_token: bool) {
    let mut client = Client::of(0);
    loop {
        let (mut index, subject) = (
            0,
            dice(|dice| match dice.below(10) {
                0..5 => keys::draw_subject(dice),
                5..9 => registrations::draw_subject(dice),
                _ => Subject::Sessions,
            }),
        );
        for _ in 0..4 {
            rest(&shared.faults_ended, 100).await;
            shared.prepare(&mut client, has_token);
            let (mode, wait) = dice(|dice| (draw_mode(dice), Duration::from_millis(dice.pick(&[500, 4000, 4000]))));
            let reply = client.call(requests::read(subject.clone(), mode, Some((index, wait)))).await;
            index = reply.answer().map_or(index, |answer| answer.index.max(index));
        }
    }
}

async fn run_agent(shared: Arc<Shared>) {
    let Shared { faults_ended, targets, tokens, loses_agent, .. } = &*shared;
    let mut known = KnownIndexes::default();
    while !(*loses_agent && faults_ended.get()) {
        let link = ProgramLink::open(faults_ended);
        let agent = nodes::agent_on(&link);
        let mut client = Client::through(agent.clone());
        let requests = async {
            loop {
                rest(faults_ended, 500).await;
                client.token = Some(tokens.draw_secret());
                if dice(|dice| dice.percent(30)) {
                    known.call_at_random(&client).await;
                } else {
                    client.call(registrations::draw_request(&client)).await;
                }
            }
        };
        let end = unless(faults_ended.wait_until(|&have_ended| have_ended && *loses_agent), rest(faults_ended, 12_000));
        let _: Option<(_, ())> = unless(end, join(run_node::<Sim>(agent, targets.clone()), requests)).await;
        link.cut_for_good();
        within::<Sim, _>(dice(|dice| dice.millis(100..16_000)), faults_ended.wait_until(|&have_ended| have_ended))
            .await;
    }
}
