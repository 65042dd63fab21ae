//! Checks the order in which each of a resolver's subscribers tries servers, as those come, go and fail.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use quorate_state::discovery::registry::{Change, Instance};
use quorate_state::discovery::resolver::{Directory, SubscriberId};

use crate::check::expect::require;
use crate::dice::Dice;

const SERVICES: [&str; 3] = ["web", "web", "web2"];
const DATACENTERS: [&str; 3] = ["east", "north", "west"];
const ADDRESSES: [&str; 3] = ["a:1", "b:1", "c:1"];

struct Subscriber {
    id: SubscriberId,
    service: &'static str,
    datacenters: Vec<String>,
}

#[derive(Default)]
struct Resolver {
    directory: Directory,
    /// The instances by service, datacenter and id.
    instances: BTreeMap<(&'static str, &'static str, usize), Instance>,
    subscribers: Vec<Subscriber>,
}

pub fn check(dice: &mut Dice) -> Result<(), String> {
    let mut resolver = Resolver::default();
    for _ in 0..120 {
        resolver.subscribe(dice)?;
        resolver.step(dice)?;
        resolver.check_lookups(dice)?;
    }
    check_spread(dice)
}

fn place(instance: &Instance) -> (&str, &str) {
    (&instance.datacenter, &instance.id)
}

impl Resolver {
    fn subscribe(&mut self, dice: &mut Dice) -> Result<(), String> {
        if self.subscribers.len() == 4 && dice.percent(15) {
            let id = self.subscribers.remove(dice.below(4)).id;
            self.directory.unsubscribe(id);
            require!(self.directory.order(id).is_empty(), "a subscriber that has left keeps its servers");
        } else if self.subscribers.len() < 4 {
            let (service, mut datacenters) = (dice.pick(&SERVICES), DATACENTERS.map(String::from).to_vec());
            dice.shuffle(&mut datacenters);
            datacenters.truncate(1 + dice.below(3));
            let id = self.directory.subscribe(service, &datacenters, &mut || dice.roll());
            self.subscribers.push(Subscriber { id, service, datacenters });
        }
        Ok(())
    }

    fn draw_changes(&mut self, dice: &mut Dice) -> Vec<Change> {
        let (service, datacenter) = (dice.pick(&SERVICES), dice.pick(&DATACENTERS));
        let numbers = Vec::from_iter((0..4).filter(|_| dice.percent(45)));
        let change = |number: usize| {
            let mut new = Instance::new(service, dice.pick(&ADDRESSES)).with_id(number.to_string());
            (new.datacenter, new.healthy) = (datacenter.to_owned(), dice.percent(75));
            if dice.percent(35) {
                self.instances.remove(&(service, datacenter, number));
                return Change::Remove { service: new.service, datacenter: new.datacenter, id: new.id };
            }
            self.instances.insert((service, datacenter, number), new.clone());
            Change::Put(new)
        };
        numbers.into_iter().map(change).collect()
    }

    fn step(&mut self, dice: &mut Dice) -> Result<(), String> {
        let mut orders = Vec::from_iter(self.subscribers.iter().map(|each| self.directory.order(each.id).to_vec()));
        let (before, at) = (orders.clone(), dice.below(orders.len()));
        let told = match dice.below(10) {
            0..3 if !orders[at].is_empty() => {
                let position = dice.below(orders[at].len());
                let failed = orders[at].remove(position);
                orders[at].push(failed.clone());
                self.directory.handle_failure(self.subscribers[at].id, &failed)
            }
            3 => {
                let datacenter = dice.percent(70).then(|| dice.pick(&DATACENTERS));
                orders.iter_mut().for_each(|order| order.retain(|it| datacenter.is_some_and(|dc| it.datacenter != dc)));
                self.directory.rebalance(datacenter, &mut || dice.roll())
            }
            _ => {
                let changes = self.draw_changes(dice);
                self.directory.handle_changes(changes, &mut || dice.roll())
            }
        };
        // The servers that are left in `orders` must keep their order.
        for ((subscriber, kept), before) in self.subscribers.iter().zip(orders).zip(before) {
            let order = self.directory.order(subscriber.id);
            require!(told.contains(&subscriber.id) == (order != before), "{before:?} became {order:?}; told {told:?}");
            let position = |old: &Arc<Instance>| order.iter().position(|new| place(new) == place(old));
            let is_stable = kept.iter().filter_map(position).is_sorted() && kept.first().and_then(position) <= Some(0);
            require!(is_stable, "{kept:?} became {order:?}");
            let healthy_in = |datacenter: &String| {
                let of_service = self.instances.values().filter(|each| each.service == subscriber.service);
                Vec::from_iter(of_service.filter(|each| each.healthy && each.datacenter == *datacenter))
            };
            let expected =
                subscriber.datacenters.iter().map(healthy_in).find(|all| !all.is_empty()).unwrap_or_default();
            let has_all = expected.iter().all(|&each| order.iter().any(|server| **server == *each));
            require!(has_all && order.len() == expected.len(), "a subscriber has {order:?}, and not {expected:?}");
        }
        Ok(())
    }

    fn check_lookups(&self, dice: &mut Dice) -> Result<(), String> {
        let (service, datacenter, address) = (dice.pick(&SERVICES), dice.pick(&DATACENTERS), dice.pick(&ADDRESSES));
        let mut all = self.instances.values().filter(|each| each.service == service);
        require!(self.directory.instances(service).map(Arc::as_ref).eq(all.clone()), "{service} is listed wrongly");
        let expected = all.find(|each| each.datacenter == datacenter && each.address == address);
        let found = self.directory.at_address(service, datacenter, address).map(Arc::as_ref);
        require!(found == expected, "{found:?} is found at an address, and not {expected:?}");

        // At most 64 clients a second may move to one server, and the interval has up to 50% of jitter.
        let counts = self.subscribers.iter().map(|each| self.directory.order(each.id).len() as u64);
        let (servers, clients) = (counts.filter(|&count| count > 0).min().unwrap_or(1), dice.within(0..100_000));
        let expected = (clients / 64 / servers).max(120) as f64;
        let [least, most] = [0, u64::MAX].map(|random| {
            self.directory.rebalance_interval(Duration::from_secs(120), clients, &mut || random).as_secs_f64()
                / expected
        });
        require!(least == 1.0 && (1.49..=1.5).contains(&most), "an interval is {least} to {most} times {expected} s");
        Ok(())
    }
}

/// Checks that many subscribers do not all turn to the same server. By chance, this fails once in 10^10 times.
fn check_spread(dice: &mut Dice) -> Result<(), String> {
    let (mut directory, random) = (Directory::default(), &mut || dice.roll());
    let datacenters = ["dc1".to_owned()];
    let early = Vec::from_iter((0..72).map(|_| directory.subscribe("web", &datacenters, random)));
    for address in ADDRESSES {
        directory.handle_changes(vec![Change::Put(Instance::new("web", address))], random);
    }
    let late = Vec::from_iter((0..72).map(|_| directory.subscribe("web", &datacenters, random)));
    let count_at = |directory: &Directory, subscribers: &[SubscriberId], position: usize| {
        let is_chosen =
            |address: &&&str| subscribers.iter().any(|&id| directory.order(id)[position].address == **address);
        ADDRESSES.iter().filter(is_chosen).count()
    };
    require!(count_at(&directory, &early, 1) == 2, "all subscribers would fail over to the same server");
    require!(count_at(&directory, &late, 0) == 3, "new subscribers never prefer one of the servers");
    directory.rebalance(None, random);
    require!(count_at(&directory, &early, 0) == 3, "a rebalance leaves a server unused");
    Ok(())
}
