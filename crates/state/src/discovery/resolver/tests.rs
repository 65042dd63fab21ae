//! Tests of how subscribers order, fail over between and rebalance their servers.

use proptest::prelude::*;
use rand::rngs::Xoshiro256PlusPlus;
use rand::{Rng, SeedableRng};

use super::*;

fn random() -> impl RandomSource {
    let mut generator = Xoshiro256PlusPlus::seed_from_u64(1);
    move || generator.next_u64()
}

fn server(datacenter: &str, number: usize) -> Instance {
    Instance::new("web", format!("10.0.0.{number}:80")).in_datacenter(datacenter).with_id(number.to_string())
}

fn put(datacenter: &str, number: usize) -> Vec<Change> {
    vec![Change::Put(server(datacenter, number))]
}

fn remove(datacenter: &str, number: usize) -> Vec<Change> {
    vec![Change::Remove { service: "web".into(), datacenter: datacenter.into(), id: number.to_string() }]
}

fn subscribe(directory: &mut Directory, datacenters: &str, random: &mut impl RandomSource) -> SubscriberId {
    directory.subscribe("web", &datacenters.split(' ').map(String::from).collect::<Vec<_>>(), random)
}

fn busiest(directory: &Directory, subscribers: &[SubscriberId]) -> usize {
    let mut load = BTreeMap::<_, usize>::new();
    subscribers.iter().for_each(|&id| *load.entry(&directory.order(id)[0].id).or_default() += 1);
    load.into_values().max().unwrap()
}

#[test]
fn the_same_id_and_address_in_two_datacenters_are_two_servers() {
    let (mut directory, random) = (Directory::default(), &mut random());
    let [east, west] = ["east", "west"].map(|name| subscribe(&mut directory, name, random));
    assert_eq!(directory.handle_changes(put("east", 1), random), [east]);
    assert_eq!(directory.handle_changes(put("west", 1), random), [west]);
    assert_eq!(directory.handle_changes(remove("east", 1), random), [east]);
    assert_eq!(directory.at_address("web", "east", "10.0.0.1:80"), None);
    assert_eq!(directory.at_address("web", "west", "10.0.0.1:80").map(Arc::as_ref), Some(&server("west", 1)));
    assert_eq!(directory.at_address("web", "west", "10.0.0.0:80"), None);
}

#[test]
fn a_failed_server_goes_to_the_back_for_one_subscriber_alone() {
    let (mut directory, random) = (Directory::default(), &mut random());
    directory.handle_changes((0..3).flat_map(|number| put("east", number)).collect(), random);
    let [one, other] = [(); 2].map(|()| subscribe(&mut directory, "east", random));
    let (mut expected, untouched) = (directory.order(one).to_vec(), directory.order(other).to_vec());
    assert_eq!(directory.handle_failure(one, &expected[0]), [one]);
    assert_eq!(directory.handle_failure(one, &expected[0]), [0; 0], "calls that fail together move it once");
    expected.rotate_left(1);
    assert_eq!((directory.order(one), directory.order(other)), (&expected[..], &untouched[..]));
}

#[test]
fn subscribers_spread_when_their_server_goes_and_when_their_datacenter_is_rebalanced() {
    let (mut directory, random) = (Directory::default(), &mut random());
    let east: Vec<_> = (0..1000).map(|_| subscribe(&mut directory, "east", random)).collect();
    let west: Vec<_> = (0..1000).map(|_| subscribe(&mut directory, "west", random)).collect();
    for number in 0..11 {
        directory.handle_changes([put("east", number), put("west", number)].concat(), random);
    }
    directory.handle_changes(remove("east", 0), random);
    assert!(busiest(&directory, &east) <= 140);
    assert_eq!(directory.rebalance(Some("east"), random), east);
    assert_eq!(busiest(&directory, &west), 1000);
    directory.rebalance(None, random);
    assert!(busiest(&directory, &west) <= 128);
}

#[test]
fn the_interval_is_jittered_and_grows_with_the_cluster() {
    let (mut directory, random) = (Directory::default(), &mut random());
    directory.handle_changes((0..5).flat_map(|number| put("east", number)).collect(), random);
    subscribe(&mut directory, "east", random);
    for (clients, least) in [(1000, 120), (320_000, 1000)] {
        let draws = (0..200).map(|_| directory.rebalance_interval(Duration::from_secs(120), clients, random).as_secs());
        let draws: BTreeSet<_> = draws.collect();
        assert!(draws.len() > 40 && draws.iter().all(|draw| (least..least * 3 / 2).contains(draw)), "{draws:?}");
    }
}

#[test]
fn a_bad_target_is_named() {
    assert_eq!(target::parse("mine:///web.east", "mine"), Ok(("web", "east")));
    for (text, expected) in [
        ("web.east", "no scheme"),
        ("dns://web.east", r#"its scheme is "dns""#),
        ("mine://web", "no datacenter"),
        ("mine://web.east:80", r#"bad datacenter "east:80""#),
        ("mine://.east", "bad service name"),
    ] {
        assert!(target::parse(text, "mine").unwrap_err().to_string().contains(expected), "{text}");
    }
}

proptest! {
    #![proptest_config(crate::testing::cases(200))]

    #[test]
    fn each_order_is_the_first_datacenter_with_a_healthy_server_and_stays_put(
        batches in prop::collection::vec(prop::collection::vec((0..3usize, 0..3usize, 0..4u8), 1..4), 1..30)
    ) {
        let (mut directory, random) = (Directory::default(), &mut random());
        let wishes = ["a", "b c", "c a b"];
        let subscribers = wishes.map(|datacenters| subscribe(&mut directory, datacenters, random));
        let mut model = BTreeMap::new();
        for batch in batches {
            let before = subscribers.map(|id| directory.order(id).to_vec());
            let mut changes = Vec::new();
            let batch: BTreeMap<_, _> = batch.into_iter().map(|(pool_key, number, kind)| ((pool_key, number), kind)).collect();
            for ((pool_key, number), kind) in batch {
                let datacenter = ["a", "b", "c"][pool_key];
                let instance = Instance { healthy: kind > 1, ..server(datacenter, number).with_tag(kind.to_string()) };
                model.insert((datacenter, number), instance.clone());
                changes.extend(if kind == 0 { remove(datacenter, number) } else { vec![Change::Put(instance)] });
            }
            let told = directory.handle_changes(changes, random);
            for ((id, wish), before) in subscribers.into_iter().zip(wishes).zip(before) {
                let healthy = |name| model.values().filter(|each| each.healthy && each.datacenter == name).collect();
                let expected: Vec<_> = wish.split(' ').map(healthy).find(|all: &Vec<_>| !all.is_empty()).unwrap_or_default();
                let order = directory.order(id);
                let mut sorted: Vec<_> = order.iter().map(Arc::as_ref).collect();
                sorted.sort_by_key(|each| &each.id);
                prop_assert_eq!(sorted, expected);
                prop_assert_eq!(told.contains(&id), order != before);
                let stays = |old: &Arc<Instance>| order.iter().position(|new| (&new.datacenter, &new.id) == (&old.datacenter, &old.id));
                prop_assert!(matches!(before.first().and_then(stays), None | Some(0)));
            }
        }
        subscribers.into_iter().for_each(|id| directory.unsubscribe(id));
        prop_assert!(directory.pools.values().all(|pool| !pool.by_id.is_empty()));
    }
}
