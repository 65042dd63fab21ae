//! Instances that come, fail and go, and resolvers whose subscribers come and go.

use std::sync::Arc;
use std::time::Duration;

use quorate::core::registry::Instance;
use quorate::engine::task::unless;
use quorate::remote::resolver::{Policy, Resolver, Subscription};
use quorate::remote::{Owned, RETRY_INTERVAL};

use super::Shared;
use crate::check::discovery::{SubscriberView, Wish};
use crate::env::runtime::{Sim, dice, pause_for};
use crate::journal::{self, Path};
use crate::line::{Line, rest};

pub const REGISTRANTS: usize = 3;
const SERVICES: [&str; 3] = ["web", "web", "web2"];
const DATACENTERS: [&str; 2] = ["east", "west"];

pub async fn register(shared: Arc<Shared>, slot: usize) {
    for life in 1.. {
        let (service, datacenter, ttl) =
            dice(|dice| (dice.pick(&SERVICES), dice.pick(&DATACENTERS), dice.within(2..4)));
        let (line, address) = (Line::open(&shared.is_calm), format!("10.0.{slot}.{life}:80"));
        let wish = |healthy| Some(Wish { service, datacenter, address: address.clone(), healthy });
        shared.wishes.lock()[slot] = wish(true);
        let instance = Instance::new(service, &address).in_datacenter(datacenter);
        let registration = loop {
            match line.client.register(instance.clone(), Duration::from_secs(ttl)).await {
                Ok(registration) => break registration,
                Err(_) => pause_for(RETRY_INTERVAL).await,
            }
        };
        for _ in 0..dice(|dice| dice.below(5)) {
            rest(&shared.is_calm, 2000).await;
            let healthy = dice(|dice| dice.percent(60));
            registration.set_healthy(healthy);
            shared.wishes.lock()[slot] = wish(healthy);
        }
        rest(&shared.is_calm, 2000).await;
        shared.wishes.lock()[slot] = None;
        if dice(|dice| dice.percent(50)) {
            registration.presence.withdraw().await.ok();
        }
        line.cut_for_good();
        rest(&shared.is_calm, 500).await;
    }
}

/// It knows only what it read when it was last told of a change.
pub struct Subscriber {
    view: Arc<parking_lot::Mutex<SubscriberView>>,
    _listening: Owned,
}

impl Subscriber {
    pub fn view(&self) -> SubscriberView {
        self.view.lock().clone()
    }
}

pub async fn resolve(shared: Arc<Shared>) {
    let (line, fallback) = (Line::open(&shared.is_calm), dice(|dice| dice.pick(&[None, Some("west")])));
    let policy = Policy {
        fallback: fallback.map(str::to_owned).into_iter().collect(),
        rebalance_interval: Some(Duration::from_secs(3)),
        cluster_size: 0,
    };
    let resolver = Resolver::new(Some(line.client.clone()), policy).expect("the policy is sound");
    for round in 0.. {
        let (service, datacenter) =
            dice(|dice| (dice.pick(&["web", "web", "web2", "quorate"]), dice.pick(&DATACENTERS)));
        let datacenters = [datacenter].into_iter().chain(fallback).collect();
        let view = Arc::new(parking_lot::Mutex::new(SubscriberView { service, datacenters, addresses: Vec::new() }));
        let listening = listen(resolver.subscribe(service, datacenter).expect("the names are sound"), view.clone());
        let subscriber = Subscriber { view, _listening: Owned::spawn::<Sim>(listening) };
        if round < 2 {
            shared.subscribers.lock().push(subscriber);
        } else {
            rest(&shared.is_calm, 8000).await;
            let mut all = shared.subscribers.lock();
            let replaced = dice(|dice| dice.below(all.len()));
            all[replaced] = subscriber;
        }
    }
}

async fn listen(mut subscription: Subscription<Sim>, view: Arc<parking_lot::Mutex<SubscriberView>>) {
    loop {
        let servers = subscription.servers();
        view.lock().addresses = servers.iter().map(|server| server.address.clone()).collect();
        if servers.first().is_some_and(|preferred| preferred.datacenter != view.lock().datacenters[0]) {
            journal::reach(Path::FellBack);
        }
        while unless(pause_for(Duration::from_secs(4)), subscription.changed()).await.is_none() {
            servers.first().inspect(|preferred| subscription.report_failure(preferred));
        }
    }
}
