//! Scheduler scenarios on a real store, with simulated agents that obey at once.

mod placing;
mod replacing;

use std::collections::BTreeMap;

use super::*;
use crate::command::Response;
use crate::keys::requests::{one_key, with_prefix, write};
use crate::proto::own::{ControlRequest, ServiceStatus, SpecFile};
use crate::proto::store::command::Action;
use crate::services::edits::{Edit, read_specs};
use crate::services::host_key::HostKey;
use crate::services::keys::{DRAINS, HOSTS, LAST_HOSTS, LOCK, PLACEMENTS, REPORTS, ROLLOUTS, SERVICES, named};
use crate::services::records::{InstanceHealth, State, TargetState};
use crate::services::spec::Resources;
use crate::services::status;
use crate::testing::{command, put};
use crate::{LeaseId, Store};

#[derive(Default)]
struct World {
    store: Store,
    scheduler: Scheduler,
    told: Revision,
    now: Duration,
    /// Instances of this version never become healthy.
    sick: Option<String>,
    /// Instances on this host never become healthy.
    sick_host: Option<&'static str>,
    /// The other fields of every instance's report, besides its state and health.
    usual: Report,
    fewest_healthy: u32,
}

impl World {
    /// A world with `count` hosts, each with 4 processors and 4 GiB.
    fn with_hosts(count: usize) -> Self {
        let mut world = Self { usual: Report { start_ms: Some(500), ..Report::default() }, ..Self::default() };
        (0..count).for_each(|number| world.add_host(&format!("h{number}"), 4));
        world
    }

    fn add_host(&mut self, name: &str, cores: u64) {
        self.add_host_in("dc1", name, cores);
    }

    fn add_host_in(&mut self, datacenter: &str, name: &str, cores: u64) {
        let host = Host {
            agent: name.into(),
            key: Some(HostKey::derive(name, "").public()),
            datacenter: datacenter.into(),
            address: [10, 0, 0, 1].into(),
            capacity: Resources { millicores: cores * 1000, memory_bytes: 4 << 30 },
            labels: [("name".to_owned(), name.to_owned())].into(),
            ttl_seconds: 8,
            unenforced: None,
            refusal: None,
        };
        self.set(named(HOSTS, name), Some(host.encode()));
    }

    fn set(&mut self, key: impl Into<Bytes>, value: Option<Bytes>) {
        self.commit(TxnRequest { success: vec![write(key.into(), value, LeaseId(0))], ..Default::default() });
    }

    fn commit(&mut self, txn: TxnRequest) -> bool {
        matches!(self.store.apply(&command(Action::Txn(txn)), true), Ok(Response::Txn(txn)) if txn.succeeded)
    }

    fn lose(&mut self, host: &str) {
        self.set(named(HOSTS, host), None);
        let reports = self.store.view().range(&with_prefix(format!("{REPORTS}{host}/"))).unwrap().kvs;
        reports.into_iter().for_each(|kv| self.set(kv.key, None));
    }

    /// Stores a spec whose lines are separated by semicolons. The name defaults to `web`, and the command to `v1`.
    fn declare(&mut self, lines: &str) {
        let mut text = lines.replace("; ", "\n");
        for (key, default) in [("name =", "name = 'web'\n"), ("command =", "command = ['v1']\n")] {
            text.insert_str(0, if lines.starts_with(key) { "" } else { default });
        }
        let specs = read_specs(&[SpecFile { file: String::new(), text }], 2).unwrap();
        self.commit(Edit::apply(self.store.view(), &specs, false).unwrap().txn);
    }

    fn apply(&mut self, lines: &str) {
        self.declare(lines);
        self.settle();
    }

    fn control(&mut self, action: &str, instances: Option<u32>) {
        let request = ControlRequest { name: "web".into(), action: action.into(), instances };
        self.commit(Edit::control(self.store.view(), &request).unwrap().txn);
    }

    fn plan(&mut self) -> Option<TxnRequest> {
        let view = self.store.view();
        let kvs: Vec<_> =
            view.history().since(self.told + 1).unwrap().map(|number| view.history().kv(number).unwrap()).collect();
        self.told = view.revision();
        self.scheduler.handle_changes(&kvs, self.now);
        self.scheduler.cluster_version = 2;
        self.scheduler.plan(self.now)
    }

    fn schedule(&mut self) {
        while let Some(txn) = self.plan() {
            assert!(self.commit(txn));
            self.fewest_healthy = self.fewest_healthy.min(self.web().healthy);
        }
    }

    fn settle(&mut self) {
        loop {
            self.schedule();
            let (before, view) = (self.store.view().revision(), self.store.view().clone());
            for (placement_id, placement) in status::placements(&view, None).unwrap() {
                let (state, fitness) = match placement.want {
                    TargetState::Run
                        if self.sick.as_deref() == Some(&placement.edition)
                            || self.sick_host == Some(&placement_id.host) =>
                    {
                        (State::Running, InstanceHealth::Unhealthy)
                    }
                    TargetState::Run => (State::Running, InstanceHealth::Proven),
                    TargetState::Pause => (State::Paused, InstanceHealth::Unhealthy),
                    TargetState::Stop => (State::Stopped, InstanceHealth::Unhealthy),
                };
                let signature = placement.key.map(|_| HostKey::derive(&placement_id.host, "").sign_exit(&placement_id));
                let get = |key| view.range(&one_key(key)).unwrap().kvs.pop().map(|kv| kv.value);
                let report = Some(Report { state, fitness, signature, ..self.usual.clone() }.encode());
                if get(named(HOSTS, &placement_id.host)).is_some() && get(placement_id.key(REPORTS)) != report {
                    self.set(placement_id.key(REPORTS), report);
                }
            }
            if self.store.view().revision() == before {
                return;
            }
        }
    }

    fn wait(&mut self, seconds: u64) {
        self.now += Duration::from_secs(seconds);
        self.settle();
    }

    fn web(&self) -> ServiceStatus {
        status::services(self.store.view(), Some("web")).unwrap().pop().unwrap_or_default()
    }

    /// Each instance's host, or a dash if it is pending.
    fn layout(&self) -> String {
        Vec::from_iter(self.web().instances.iter().map(|each| if each.host.is_empty() { "-" } else { &each.host }))
            .join(" ")
    }

    fn tokens(&self) -> Vec<Revision> {
        self.web().instances.iter().map(|each| Revision(each.token)).collect()
    }

    fn versions(&self) -> BTreeMap<String, usize> {
        let mut counts = BTreeMap::new();
        self.web().instances.into_iter().for_each(|each| *counts.entry(each.version).or_default() += 1);
        counts
    }
}
