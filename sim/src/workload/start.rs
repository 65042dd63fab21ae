//! Starts the clients that a [`Mix`] asks for.

use std::sync::Arc;
use std::time::Duration;

use quorate_rt::Runtime;
use quorate_rt::task::unless;
use quorate_state::proto::etcd::{CompactionRequest, HashKvRequest};

use super::{Call, Client, Mix, Phase, Target, Workload, grammar};
use crate::dice::Dice;
use crate::{auth, keys, leases, watch};

impl<T: Target> Workload<T> {
    pub fn start(target: T, mix: Mix, seed: u64) -> Self {
        let workload = Self { target, mix: Arc::new(mix.clone()), shared: Arc::default() };
        let mut dice = Dice::new(seed);
        (0..mix.register_clients).for_each(|_| workload.spawn(keys::workload::run(workload.client(dice.roll()))));
        (0..mix.lease_clients).for_each(|_| workload.spawn(leases::workload::run(workload.client(dice.roll()))));
        (0..mix.drawing_clients).for_each(|_| workload.spawn(grammar::run(workload.client(dice.roll()))));
        if mix.has_many_keys {
            workload.spawn(keys::bulk::run(workload.client(dice.roll())));
        }
        let proxy = (mix.has_auth || mix.proxied_watch_clients > 0).then(|| workload.target.proxy()).flatten();
        if mix.has_auth {
            workload.spawn(auth::workload::administer(workload.client(dice.roll())));
            for user in auth::workload::USERS {
                workload.spawn(auth::workload::act_as(workload.client(dice.roll()), user));
                workload.spawn(auth::workload::watch_as(workload.client(dice.roll()), user, proxy.clone()));
            }
        }
        if mix.register_clients > 0 {
            workload.spawn(maintain(workload.client(dice.roll())));
        }
        for slot in 0..mix.watch_clients + mix.proxied_watch_clients {
            let proxy = (slot >= mix.watch_clients).then(|| proxy.clone().expect("the target has a proxy"));
            let topic = watch::workload::topic(&mut Dice::new(if proxy.is_some() { seed } else { dice.roll() }));
            workload.shared.watched_through.update(|all| all.push(0));
            let (shared, watching) =
                (workload.shared.clone(), watch::workload::run(workload.client(dice.roll()), slot, topic, proxy));
            T::Runtime::spawn(async move {
                _ = unless(shared.phase.wait_until(|&phase| phase == Phase::Over), watching).await
            });
        }
        workload
    }
}

/// A client that compacts the history, and fetches members' hashes for the checker to compare.
async fn maintain<T: Target>(mut client: Client<T>) {
    while client.is_working() {
        client.rest(Duration::from_secs(2)).await;
        let revision = (client.latest_revision() - client.dice.pick(&[0, 1, 5, 30])).max(1);
        if client.workload.mix.compacts && client.dice.percent(50) {
            client.switch_member();
            client.call(Call::Compact(CompactionRequest { revision, physical: revision % 2 == 0 })).await.ok();
            continue;
        }
        for _ in 0..2 {
            client.switch_member();
            client.call(Call::Hash(HashKvRequest { revision })).await.ok();
        }
    }
}
