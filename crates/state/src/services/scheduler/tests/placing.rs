//! Tests of placement policies, drains, the service lock and rolling updates.

use super::*;
use crate::Revision;

#[test]
fn each_policy_picks_its_hosts() {
    for (policy, expected) in [
        ("balance", "h1 h2 h1 h2 h1"),
        ("pack", "h0 h2 h2 h2 h2"),
        ("prefer-separate", "h1 h2 h0 h1 h2"),
        ("require-separate", "h1 h2 h0 - -"),
    ] {
        let mut world = World::with_hosts(3);
        world.apply("name = 'other'; resources.cpu = 3; placement.labels.name = 'h0'");
        world.apply(&format!("instances = 5; resources.cpu = 1; placement.policy = '{policy}'"));
        assert_eq!(world.layout(), expected, "{policy}");
    }
}

#[test]
fn what_does_not_fit_says_why_and_is_placed_when_it_does() {
    let mut world = World::default();
    for (lines, hosts, cause) in [
        ("", 0, "there is no host; start `quorate agent` on one"),
        ("resources.memory = '5G'", 2, "no host fits: 2 short of memory"),
        ("placement.datacenter = 'west'", 2, "no host fits: 2 in another datacenter"),
        ("resources.cpu = 5; placement.labels.name = 'h1'", 2, "no host fits: 1 short of cpu; 1 without the labels"),
        ("instances = 3; port = 80", 2, "no host fits: 2 with the port taken"),
    ] {
        world = World::with_hosts(hosts);
        world.apply(lines);
        assert_eq!((world.web().state, world.web().notes), ("pending".into(), vec![cause.into()]));
    }
    world.add_host("late", 1);
    world.settle();
    assert_eq!((world.layout(), world.web().notes), ("h0 h1 late".into(), vec![]));
}

#[test]
fn instance_zero_comes_back_and_the_highest_go() {
    let mut world = World::with_hosts(3);
    world.apply("instances = 3");
    world.lose("h0");
    world.control("scale", Some(2));
    world.settle();
    assert_eq!(world.layout(), "h1 h1");
    for (action, state) in [("pause", "paused"), ("start", "running"), ("stop", "stopped")] {
        world.control(action, None);
        world.apply("instances = 2");
        assert_eq!(world.web().state, state);
    }
}

#[test]
fn a_change_of_count_can_restart_all_even_if_some_never_fit() {
    let mut world = World::with_hosts(1);
    world.apply("instances = 2; restart_all_on_instance_change = true; resources.cpu = 1");
    let before = world.tokens();
    world.control("scale", Some(5));
    world.schedule();
    assert_eq!(
        Vec::from_iter(world.web().instances.iter().map(|each| &each.state[..4])),
        ["stop", "stop", "pend", "pend", "pend"]
    );
    world.settle();
    assert!(world.layout() == "h0 h0 h0 h0 -" && world.tokens()[0] > before[1]);
}

#[test]
fn the_lock_holds_back_all_that_needs_a_start_and_nothing_else() {
    let mut world = World::with_hosts(3);
    world.apply("instances = 3");
    let before = world.tokens();
    world.control("scale", Some(4));
    let too_late = world.plan().unwrap();
    world.set(LOCK, Some("".into()));
    assert!(!world.commit(too_late));
    world.set(named(DRAINS, "h0"), Some("".into()));
    world.apply("command = ['v2']; instances = 4");
    assert_eq!((world.layout(), &world.tokens()[..3]), ("h0 h1 h2 -".into(), &before[..]));
    world.apply("command = ['v2']; instances = 2");
    assert_eq!(world.tokens(), before[..2]);
    world.set(LOCK, None);
    world.settle();
    assert!(world.web().state == "running" && !world.layout().contains("h0") && world.tokens()[1] > before[1]);
}

#[test]
fn a_rollout_goes_a_few_at_a_time_and_a_sick_one_is_reverted() {
    let mut world = World::with_hosts(2);
    world.apply("instances = 6");
    world.fewest_healthy = 6;
    world.apply("command = ['v2']; instances = 6; update.parallel = 2");
    let good = world.versions();
    assert_eq!((world.fewest_healthy, &good), (4, &[(world.web().version, 6)].into()));

    world.fewest_healthy = 6;
    world.declare("command = ['v3']; instances = 6");
    world.sick = Some(world.web().version);
    world.settle();
    world.wait(29);
    assert_eq!((&world.web().state[..], world.versions().len()), ("updating", 2));
    world.wait(1);
    assert_eq!((&world.web().state[..], world.versions(), world.fewest_healthy), ("reverted", good.clone(), 5));
    assert!(world.web().notes[0].ends_with("instance 0 did not get healthy within 30s"));

    world.apply("command = ['v4']; instances = 6; resources.cpu = 5");
    world.wait(30);
    assert!(world.versions() == good && world.web().notes[0].ends_with("2 short of cpu"));
}

#[test]
fn a_drain_keeps_the_healthy_count_and_waits_for_room() {
    let mut world = World::with_hosts(1);
    world.apply("instances = 3; resources.cpu = 1");
    world.fewest_healthy = 3;
    world.set(named(DRAINS, "h0"), Some("".into()));
    world.settle();
    assert_eq!((world.layout(), world.web().notes), ("h0 h0 h0".into(), vec!["no host fits: 1 drained".into()]));
    world.add_host("h1", 4);
    world.settle();
    assert_eq!((world.layout(), world.fewest_healthy), ("h1 h1 h1".into(), 3));

    world.set(named(DRAINS, "h0"), None);
    world.add_host("h1", 2);
    world.settle();
    assert_eq!(world.layout(), "h0 h1 h1", "a host that has shrunk sheds what it has to");
}

#[test]
fn an_only_one_is_replaced_after_its_exit_or_its_term_even_across_a_change_of_leader() {
    let mut world = World::with_hosts(3);
    world.apply("at_most_one = true");
    world.set(named(DRAINS, "h0"), Some("".into()));
    world.schedule();
    assert_eq!(world.layout(), "h0");
    world.settle();
    world.lose("h1");
    world.settle();
    world.wait(9);
    assert_eq!((world.layout(), &world.web().instances[0].state[..]), ("h1".into(), "lost"));

    let mut deposed = std::mem::take(&mut world.scheduler);
    world.told = Revision(0);
    world.settle();
    world.wait(9);
    assert_eq!(world.layout(), "h1");
    world.wait(1);
    assert_eq!(world.layout(), "h2");
    assert!(!world.commit(deposed.plan(world.now).unwrap()));
}

#[test]
fn garbage_stops_nothing_and_a_deleted_spec_stops_all() {
    let mut world = World::with_hosts(2);
    world.apply("instances = 2");
    let before = world.tokens();
    let placed = world.store.view().range(&with_prefix(PLACEMENTS)).unwrap().kvs.remove(0).key;
    for key in
        [named(SERVICES, "web"), named(ROLLOUTS, "web"), named(HOSTS, "h1"), placed, named(PLACEMENTS, "h0/x/0/1")]
    {
        world.store.apply(&put(key, "{"), true).unwrap();
    }
    world.settle();
    assert_eq!((&world.web().state[..], world.tokens()), ("invalid", before));
    world.lose("h1");
    world.settle();
    assert_eq!(world.layout(), "h0 h0");

    world.set(named(SERVICES, "web"), None);
    world.settle();
    assert!(
        [PLACEMENTS, ROLLOUTS, LAST_HOSTS].iter().all(|prefix| !status::has_any(world.store.view(), prefix).unwrap())
    );
}

#[test]
fn losing_a_host_costs_as_much_among_many_instances_as_among_few() {
    let visits = [10, 200].map(|hosts| {
        let mut world = World::with_hosts(hosts);
        world.apply(&format!("instances = {}", hosts * 20));
        let before = world.scheduler.visits;
        world.lose("h3");
        world.settle();
        assert_eq!(world.web().healthy as usize, hosts * 20);
        world.scheduler.visits - before
    });
    assert_eq!(visits[0], visits[1]);
}

#[test]
fn a_host_that_is_back_before_the_unlock_keeps_its_instances() {
    let mut world = World::with_hosts(2);
    world.apply("instances = 2");
    let before = world.tokens();
    world.set(LOCK, Some("".into()));
    ["h0", "h1"].into_iter().for_each(|host| world.lose(host));
    world.settle();
    world.add_host("h0", 4);
    world.set(LOCK, None);
    world.settle();
    assert_eq!((world.layout(), world.tokens()[0]), ("h0 h0".into(), before[0]));
}

#[test]
fn a_version_that_has_only_just_got_healthy_is_gone_back_to_and_a_mended_deadline_is_tried() {
    let mut world = World::with_hosts(1);
    world.declare("");
    world.schedule();
    let (placement_id, first) =
        (status::placements(world.store.view(), None).unwrap().pop_first().unwrap().0, world.versions());
    world.set(
        placement_id.key(REPORTS),
        Some(Report { state: State::Running, fitness: InstanceHealth::Healthy, ..world.usual.clone() }.encode()),
    );
    world.declare("command = ['v2']");
    world.sick = Some(world.web().version);
    world.settle();
    world.wait(30);
    assert_eq!(world.versions(), first);
    world.sick = None;
    world.apply("command = ['v2']; update.deadline = 60");
    assert!(world.web().state == "running" && world.versions() != first);
}

#[test]
fn an_instance_that_a_rollout_waits_for_can_be_drained_and_a_new_policy_parts_the_rest() {
    let mut world = World::with_hosts(1);
    world.apply("instances = 2");
    world.declare("command = ['v2']; instances = 2");
    world.sick = Some(world.web().version);
    world.settle();
    world.add_host("h1", 4);
    world.set(named(DRAINS, "h0"), Some("".into()));
    world.settle();
    assert_eq!(world.layout(), "h1 h0");

    world.apply("instances = 2");
    world.set(named(DRAINS, "h0"), None);
    world.settle();
    assert_eq!(world.layout(), "h1 h1");
    world.apply("instances = 2; placement.policy = 'require-separate'");
    assert_eq!(world.layout(), "h1 h0");
}

#[test]
fn a_deleted_service_keeps_its_rollout_until_its_instances_have_gone_and_is_then_forgotten() {
    let mut world = World::with_hosts(1);
    world.apply("instances = 2");
    assert_eq!(world.web().name, "web");
    world.set(named(SERVICES, "web"), None);
    world.schedule();
    assert!(status::has_any(world.store.view(), ROLLOUTS).unwrap());
    assert_eq!((&world.web().name[..], &world.web().state[..]), ("web", "removed"));
    world.settle();
    let reports = world.store.view().range(&with_prefix(REPORTS)).unwrap().kvs;
    reports.into_iter().for_each(|kv| world.set(kv.key, None));
    world.settle();
    assert!(world.scheduler.services.is_empty());
}

#[test]
fn a_rollout_with_impossible_values_is_written_back() {
    let mut world = World::with_hosts(1);
    world.apply("instances = 2");
    let stored =
        |world: &World| world.store.view().range(&one_key(named(ROLLOUTS, "web"))).unwrap().kvs.remove(0).value;
    let sound = Rollout::decode(&stored(&world)).unwrap();
    let mut without_command = sound.clone();
    std::sync::Arc::make_mut(&mut without_command.target.spec).command.clear();
    for broken in [Rollout { instances: u32::MAX, ..sound.clone() }, without_command] {
        assert!(Rollout::decode(&broken.encode()).is_err());
        world.set(named(ROLLOUTS, "web"), Some(broken.encode()));
        world.settle();
        assert_eq!(stored(&world), sound.encode());
    }
}
