//! Programs that register instances, change their health and leave, and resolvers with changing subscribers.

use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use quorate_remote::discovery::resolver::{Policy, Resolver, Subscription};
use quorate_remote::link::Failure;
use quorate_remote::{OwnedTask, RETRY_INTERVAL};
use quorate_rt::task::unless;
use quorate_state::discovery::registry::Instance;
use quorate_state::discovery::resolver::blame::CallOutcome;

use super::Shared;
use super::check::{DesiredInstance, SubscriberView};
use super::dns::lookup::TAGS;
use crate::cluster::program_link::{ProgramLink, rest};
use crate::env::runtime::{Sim, dice, pause_for};
use crate::journal::{self, Path};

pub const REGISTRANTS: usize = 3;
/// gRPC status codes. `NOT_FOUND` is an error about the request, and `UNAVAILABLE` one about the instance.
const NOT_FOUND: i32 = 5;
const UNAVAILABLE: i32 = 14;
const SERVICES: [&str; 3] = ["web", "web", "web2"];
const DATACENTERS: [&str; 2] = ["east", "west"];

pub async fn register(shared: Arc<Shared>, slot: usize) {
    for life in 1.. {
        let (service, datacenter, ttl) =
            dice(|dice| (dice.pick(&SERVICES), dice.pick(&DATACENTERS), dice.within(2..4)));
        let (program_link, address) = (ProgramLink::open(&shared.faults_ended), format!("10.0.{slot}.{life}:80"));
        let desired = |healthy| Some(DesiredInstance { service, datacenter, address: address.clone(), healthy });
        shared.desired_instances.lock()[slot] = desired(true);
        let instance =
            Instance::new(service, &address).in_datacenter(datacenter).with_tag(dice(|dice| dice.pick(&TAGS)));
        let registration = loop {
            match program_link.client.register(instance.clone(), Duration::from_secs(ttl)).await {
                Ok(registration) => break registration,
                Err(_) => pause_for(RETRY_INTERVAL).await,
            }
        };
        for _ in 0..dice(|dice| dice.below(5)) {
            rest(&shared.faults_ended, 2000).await;
            let healthy = dice(|dice| dice.percent(60));
            registration.set_healthy(healthy);
            shared.desired_instances.lock()[slot] = desired(healthy);
        }
        rest(&shared.faults_ended, 2000).await;
        shared.desired_instances.lock()[slot] = None;
        if dice(|dice| dice.percent(50)) {
            registration.presence.withdraw().await.ok();
        }
        program_link.cut_for_good();
        rest(&shared.faults_ended, 500).await;
    }
}

/// A resolver's subscriber. Its view holds only what it read when it was last notified of a change.
pub struct Subscriber {
    view: Arc<parking_lot::Mutex<SubscriberView>>,
    _listening: OwnedTask,
}

impl Subscriber {
    pub fn view(&self) -> SubscriberView {
        self.view.lock().clone()
    }
}

pub async fn resolve(shared: Arc<Shared>) {
    let (program_link, fallback) =
        (ProgramLink::open(&shared.faults_ended), dice(|dice| dice.pick(&[None, Some("west")])));
    let policy = Policy {
        fallback: fallback.map(str::to_owned).into_iter().collect(),
        rebalance_interval: Some(Duration::from_secs(3)),
        cluster_size: 0,
    };
    let resolver = Resolver::new(Some(program_link.client.clone()), policy).expect("the policy is sound");
    for round in 0.. {
        let (service, datacenter) =
            dice(|dice| (dice.pick(&["web", "web", "web2", "quorate"]), dice.pick(&DATACENTERS)));
        let datacenters = [datacenter].into_iter().chain(fallback).collect();
        let view = Arc::new(parking_lot::Mutex::new(SubscriberView { service, datacenters, addresses: Vec::new() }));
        let listening = listen(resolver.subscribe(service, datacenter).expect("the names are sound"), view.clone());
        let subscriber = Subscriber { view, _listening: OwnedTask::spawn::<Sim>(listening) };
        if round < 2 {
            shared.subscribers.lock().push(subscriber);
        } else {
            rest(&shared.faults_ended, 8000).await;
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
            if !servers.is_empty() {
                call(&subscription).await;
            }
        }
    }
}

/// Makes one call through the subscription, as a gRPC channel does, and checks how it fails over. The instances give
/// random results at once, so the registry cannot change during the call.
async fn call(subscription: &Subscription<Sim>) {
    let (before, mut seen_by, mut tries) = (subscription.servers(), 0, 0);
    let attempt = |_| {
        let outcome = dice(|dice| match dice.below(6) {
            0 | 1 => Some(Err(Failure::NotSent("refused".to_owned()))),
            2 => Some(Err(Failure::Broken("reset".to_owned()))),
            3 => None,
            _ => Some(Ok(dice.pick(&[NOT_FOUND, UNAVAILABLE]))),
        });
        (seen_by, tries) = (seen_by + usize::from(!matches!(outcome, Some(Err(Failure::NotSent(_))))), tries + 1);
        Ok(std::future::poll_fn(move |_| outcome.clone().map_or(Poll::Pending, Poll::Ready)))
    };
    let answer = subscription.call(Duration::ZERO, attempt).await.ok();
    answer.iter().for_each(|(server, code)| subscription.report(server, CallOutcome::Answered(*code)));
    if seen_by > 1 {
        journal::violate("calls at most once", format!("{seen_by} instances may have seen one call"));
    }
    let (is_blameless, has_moved) =
        (matches!(answer, Some((_, NOT_FOUND))), subscription.preferred().as_ref() != before.first());
    match tries {
        1 if before.len() > 1 && has_moved == is_blameless => {
            journal::violate(
                "blame",
                format!("after the answer {answer:?}, the preferred instance has moved: {has_moved}"),
            );
        }
        2.. => journal::reach(Path::CallMovedOn),
        _ => {}
    }
}
