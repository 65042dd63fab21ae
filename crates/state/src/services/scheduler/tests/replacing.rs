//! Tests of the outcome of `service wait`, of reverts, and of where replacements are placed.

use super::*;
use crate::services::hosts;
use crate::services::waiting::Goal;

impl World {
    fn verdict(&self) -> Result<bool, String> {
        Goal::Running.is_reached(&self.web(), &self.web().applied_version)
    }

    /// Writes a report for the newest placement of instance `id`, and runs the scheduler.
    fn report(&mut self, id: u32, report: Report) {
        let placement_ids = status::placements(self.store.view(), Some("web")).unwrap().into_keys();
        self.set(
            placement_ids.filter(|placement_id| placement_id.id == id).max().unwrap().key(REPORTS),
            Some(report.encode()),
        );
        self.schedule();
    }

    fn crash(&mut self, crashes: u32) {
        self.report(0, Report { state: State::Crashed, crashes, ..self.usual.clone() });
        self.settle();
    }
}

#[test]
fn a_verdict_is_about_the_spec_that_was_applied_even_before_the_scheduler_has_seen_it() {
    let mut world = World::with_hosts(2);
    world.apply("instances = 4");
    let first = world.web().version;
    assert_eq!(world.verdict(), Ok(true));
    for lines in ["instances = 4; placement.labels.name = 'h1'", "command = ['v2']; instances = 4"] {
        world.declare(lines);
        assert_eq!(world.verdict(), Ok(false));
        world.schedule();
        assert_eq!(world.verdict(), Ok(false));
        world.settle();
        assert_eq!(world.verdict(), Ok(true));
    }
    assert!(Goal::Running.is_reached(&world.web(), &first).unwrap_err().contains("not the one that was last applied"));

    world.declare("command = ['v3']; instances = 4");
    world.sick = Some(world.web().version);
    world.settle();
    world.wait(30);
    world.apply("command = ['v3']; instances = 4");
    assert!(world.verdict().unwrap_err().contains("update.deadline has passed"));
    world.declare("command = ['v3']; instances = 4; update.deadline = 90");
    assert_eq!(world.verdict(), Ok(false));
}

#[test]
fn a_version_that_keeps_crashing_is_reverted_only_while_on_probation() {
    let mut world = World::with_hosts(1);
    let versions = ["v1", "v2", "v3"].map(|command| {
        world.apply(&format!("command = ['{command}']"));
        world.web().version
    });
    world.wait(299);
    world.crash(2);
    assert_eq!(world.verdict(), Ok(true));
    for back_at in [&versions[1], &versions[0], &versions[0]] {
        world.crash(3);
        assert_eq!(&world.web().instances[0].version, back_at);
        assert!(world.verdict().unwrap_err().contains("within update.probation, instance 0 keeps crashing"));
    }

    world.apply("command = ['v4']");
    world.wait(300);
    world.crash(9);
    assert_eq!(world.verdict(), Ok(true));
}

#[test]
fn the_default_deadline_follows_the_last_start_even_through_a_stop() {
    let mut world = World::with_hosts(1);
    world.usual.start_ms = Some(60_000);
    world.apply("");
    world.control("stop", None);
    world.declare("command = ['v2']");
    (world.sick, world.usual.start_ms) = (Some(world.web().version), None);
    world.settle();
    world.control("start", None);
    world.settle();
    world.wait(183);
    assert_eq!(world.verdict(), Ok(false));
    world.wait(1);
    assert!(
        world
            .verdict()
            .unwrap_err()
            .ends_with("update.deadline has passed: instance 0 did not get healthy within 184s")
    );
}

#[test]
fn an_update_takes_no_more_down_while_a_new_instance_is_ill() {
    let mut world = World::with_hosts(1);
    world.apply("instances = 3");
    world.declare("command = ['v2']; instances = 3");
    world.schedule();
    let (stopped, well) = (
        Report { state: State::Stopped, ..Report::default() },
        Report { state: State::Running, fitness: InstanceHealth::Proven, ..Report::default() },
    );
    for (id, report) in [(0, &stopped), (0, &well), (1, &stopped), (0, &Report::default()), (1, &well)] {
        world.report(id, report.clone());
    }
    assert_eq!(world.web().instances[2].state, "running");
    world.report(0, well);
    assert_eq!(world.web().instances[2].state, "stopping");
}

#[test]
fn an_instance_is_not_stopped_for_a_replacement_that_fits_nowhere() {
    let mut world = World::with_hosts(1);
    world.apply("resources.cpu = 3");
    let before = world.tokens();
    world.apply("resources.cpu = 5");
    world.wait(30);
    assert!(world.verdict().unwrap_err().ends_with("no host fits: 1 short of cpu"));
    world.apply("resources.cpu = 3; placement.labels.name = 'typo'");
    assert_eq!(world.verdict(), Ok(false));
    world.control("restart", None);
    world.settle();
    world.wait(30);
    assert_eq!(world.tokens(), before);
    world.apply("resources.cpu = 4");
    assert_eq!(world.verdict(), Ok(true));
}

#[test]
fn a_version_whose_health_comes_and_goes_is_reverted() {
    let mut world = World::with_hosts(1);
    world.apply("");
    world.apply("command = ['v2']");
    world.report(0, Report { state: State::Running, lapses: 3, ..Report::default() });
    assert!(world.verdict().unwrap_err().contains("instance 0 keeps falling ill"));
}

#[test]
fn a_replacement_stays_on_its_host_and_in_its_datacenter_unless_the_spec_names_others() {
    let mut world = World::with_hosts(1);
    world.apply("name = 'other'; resources.cpu = 2");
    world.apply("resources.cpu = 1");
    world.add_host("h1", 4);
    world.add_host_in("west", "w", 64);
    for action in ["restart", "stop", "start"] {
        world.control(action, None);
        world.settle();
        (world.scheduler, world.told) = Default::default();
    }
    assert_eq!(world.layout(), "h0");
    world.set(named(DRAINS, "h0"), Some("".into()));
    world.settle();
    assert_eq!(world.layout(), "h1");
    world.lose("h1");
    world.settle();
    assert_eq!(
        world.web().notes,
        ["no host fits: 1 drained; 1 in another datacenter, which placement.fallback does not name"]
    );
    world.apply("resources.cpu = 1; placement.fallback = ['north', 'west']");
    assert_eq!(world.layout(), "w");
}

#[test]
fn a_moved_instance_proves_itself_before_the_old_one_goes_or_else_tries_another_host() {
    let mut world = World::with_hosts(3);
    world.apply("");
    (world.fewest_healthy, world.sick_host) = (1, Some("h1"));
    world.set(named(DRAINS, "h0"), Some("".into()));
    world.schedule();
    world.report(0, Report { state: State::Running, fitness: InstanceHealth::Healthy, ..Report::default() });
    assert!(world.web().instances.iter().all(|each| each.state == "running") && world.layout() == "h0 h1");
    world.settle();
    world.wait(30);
    assert_eq!((world.layout(), world.fewest_healthy), ("h2".into(), 1));

    world.add_host("h3", 4);
    world.lose("h2");
    world.settle();
    assert_eq!(world.layout(), "h1");
    world.crash(2);
    assert_eq!(world.layout(), "h3");
    world.crash(9);
    assert_eq!(world.layout(), "h3", "once it has proven itself, its files are there");
}

#[test]
fn an_instance_that_is_only_slow_is_left_alone_after_a_few_hosts() {
    let mut world = World::with_hosts(9);
    world.apply("");
    world.sick = Some(world.web().version);
    world.lose("h0");
    world.settle();
    (0..40).for_each(|_| world.wait(30));
    assert_eq!(world.layout(), "h4");
}

#[test]
fn only_its_own_host_confirms_an_only_ones_exit_and_a_copy_of_that_host_waits_out_the_term() {
    let mut world = World::with_hosts(2);
    world.apply("at_most_one = true");
    let (placement_id, _) = status::placements(world.store.view(), None).unwrap().pop_first().unwrap();
    world.control("restart", None);
    world.schedule();
    let signature = Some(HostKey::derive("h1", "").sign_exit(&placement_id));
    world.report(0, Report { state: State::Stopped, signature, ..Report::default() });
    assert_eq!(world.tokens(), [placement_id.token]);

    world.now += Duration::from_secs(60);
    let stored = world.store.view().range(&one_key(named(HOSTS, "h0"))).unwrap().kvs.remove(0).value;
    let clone = Host { key: Some(HostKey::derive("h0", "a copy").public()), ..Host::decode(&stored).unwrap() };
    world.set(named(HOSTS, "h0"), Some(clone.encode()));
    for (seconds, is_replaced) in [(0, false), (9, false), (1, true)] {
        world.now += Duration::from_secs(seconds);
        world.schedule();
        assert_eq!(world.tokens() != [placement_id.token], is_replaced);
    }
}

#[test]
fn a_host_is_lost_until_it_is_forgotten() {
    let mut world = World::with_hosts(1);
    world.settle();
    assert!(hosts::forget_txn(world.store.view(), "h0").is_err());
    world.lose("h0");
    world.settle();
    let lost = hosts::named(world.store.view(), "h0").unwrap();
    assert_eq!((&lost.state[..], &lost.address[..], lost.has_agent), ("lost", "10.0.0.1", false));
    world.commit(hosts::forget_txn(world.store.view(), "h0").unwrap());
    world.settle();
    assert_eq!(hosts::all(world.store.view()).unwrap(), []);
}

#[test]
fn instances_that_have_no_host_cost_no_visits() {
    let mut world = World::default();
    world.apply("instances = 1000000");
    assert_eq!((world.scheduler.visits, world.web().pending), (0, 1_000_000));
    assert_eq!(world.web().instances.len(), 1000);
}

#[test]
fn a_host_takes_no_more_instances_than_it_has_ports_for() {
    let mut world = World::with_hosts(1);
    world.declare("instances = 10001");
    while let Some(txn) = world.plan() {
        assert!(world.commit(txn));
    }
    let status = world.web();
    assert_eq!(
        (status.pending, &status.notes[0][..]),
        (1, "no host fits: 1 with as many instances as a host can have")
    );
}

#[test]
fn a_restart_keeps_an_instance_on_a_host_whose_port_was_taken_only_for_a_while() {
    let mut world = World::with_hosts(1);
    world.apply("port = 8080");
    world.report(0, Report { state: State::Crashed, is_blocked: true, ..Report::default() });
    world.report(0, Report { state: State::Running, fitness: InstanceHealth::Proven, ..Report::default() });
    world.add_host("h1", 4);
    world.control("restart", None);
    world.settle();
    assert_eq!(world.layout(), "h0");
}
