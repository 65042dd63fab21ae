//! Consul's API through elections, snapshots, partitions and upgrades, and proof that its checkers can fail.

use std::sync::LazyLock;
use std::time::Duration;

use futures_util::future::join;
use quorate_sim::cluster::releases;
use quorate_sim::consul::check;
use quorate_sim::consul::client::Client;
use quorate_sim::consul::record::{Answer, Exchange, Record, Reply};
use quorate_sim::consul::requests::{self, Meaning, Mode, Request, Subject};
use quorate_sim::consul::sessions::{create, lock_request, plain_session};
use quorate_sim::env::Host;
use quorate_sim::env::runtime::elapsed;
use quorate_sim::faults::kinds::{CrashKind, Cut, Kind};
use quorate_sim::journal::{self, Path};
use quorate_sim::leases::check::LeaseBounds;
use quorate_sim::run::plan::Setup;
use quorate_sim::run::scenario;
use quorate_sim::{Outcome, Plan, cluster};
use quorate_state::proto::consul::key_operation::Verb;
use quorate_state::proto::consul::{Check, KeyOperation, Service, Session};
use serde_json::json;

use crate::support::{inject, run_scenario, until, wait};

const LONG_WAIT: Duration = Duration::from_secs(120);

fn setup() -> Setup {
    let mut setup = Setup::plain(3);
    setup.node.serves_consul = true;
    setup
}

fn put(key: &str, value: impl ToString) -> Request {
    requests::write(KeyOperation { key: key.to_owned(), value: value.to_string().into(), ..KeyOperation::default() })
}

fn get(key: &str, mode: Mode, blocking: Option<(u64, Duration)>) -> Request {
    requests::read(Subject::Key(key.to_owned()), mode, blocking)
}

async fn ask(host: Host, request: Request) -> Answer {
    match Client::of(host).call(request).await {
        Reply::Answered(answer) => answer,
        other => panic!("member {host} did not answer: {other:?}"),
    }
}

/// Creates a session of 10 s with a lock delay of 3 s.
async fn new_session(host: Host) -> String {
    let client = Client::of(host);
    create(&client, Session { lock_delay_ns: 3_000_000_000, ..plain_session(&client) }).await.unwrap()
}

#[test]
fn a_session_keeps_its_lock_through_an_election_and_its_time_does_not_start_afresh() {
    run_scenario(setup(), async |sim| {
        let (host, created_at) = (sim.followers[0], elapsed());
        let holder = new_session(sim.leader).await;
        assert_eq!(ask(sim.leader, lock_request(Verb::Lock, "lock", &holder)).await.body, true);
        wait(14_000).await;
        let rival = new_session(host).await;
        inject(&[sim.leader], Kind::crash(CrashKind::PowerCut)).await;
        wait(4000).await;
        let held = ask(host, get("lock", Mode::Default, None)).await;
        assert_eq!(held.body[0]["Session"], holder);

        let freed = ask(host, get("lock", Mode::Default, Some((held.index, LONG_WAIT)))).await;
        let freed_at = elapsed();
        assert!(freed.body[0]["Session"].is_null());
        assert!((20_000..24_000).contains(&(freed_at - created_at).as_millis()));
        while ask(host, lock_request(Verb::Lock, "lock", &rival)).await.body == false {
            wait(100).await;
        }
        assert!((2900..4500).contains(&(elapsed() - freed_at).as_millis()));
    });
}

#[test]
fn a_blocked_query_is_woken_by_a_snapshot_that_holds_the_deletion() {
    let mut setup = setup();
    (setup.limits.snapshot_commands, setup.limits.catch_up_entries) = (10, 0);
    run_scenario(setup, async |sim| {
        let (behind, tree) = (sim.followers[0], Subject::Tree("p/".to_owned()));
        ask(sim.leader, put("p/1", "kept")).await;
        ask(sim.leader, put("p/2", "deleted")).await;
        let before = ask(behind, requests::read(tree.clone(), Mode::Default, None)).await;
        let blocked = async {
            let answer = ask(behind, requests::read(tree, Mode::Stale, Some((before.index, LONG_WAIT)))).await;
            (answer, elapsed())
        };
        let change = async {
            wait(100).await;
            inject(&[behind], Kind::Partition(Cut::Both)).await;
            let delete = KeyOperation { verb: Verb::Delete.into(), key: "p/2".to_owned(), ..KeyOperation::default() };
            ask(sim.leader, requests::write(delete)).await;
            for number in 0..200 {
                ask(sim.leader, put("other", format!("{number:>500}"))).await;
            }
            wait(3000).await;
            sim.heal().await;
            elapsed()
        };
        let ((after, answered_at), healed_at) = join(blocked, change).await;
        assert!(journal::reached(Path::SnapshotInstall) > 0 && answered_at <= healed_at);
        assert!(after.index > before.index && after.body == json!([before.body[0]]));
    });
}

#[test]
fn a_member_that_is_cut_off_fails_a_blocked_query_unless_it_is_stale() {
    for (mode, wait_ms) in [(Mode::Default, 500), (Mode::Default, 60_000), (Mode::Stale, 6000)] {
        run_scenario(setup(), |sim| async move {
            ask(sim.leader, put("key", "old")).await;
            let (client, began) = (Client::of(sim.followers[0]), elapsed());
            let old = ask(sim.followers[0], get("key", Mode::Default, None)).await;
            let change = async {
                wait(100).await;
                inject(&sim.followers[..1], Kind::Partition(Cut::Both)).await;
                ask(sim.leader, put("key", "new")).await;
            };
            let blocking = Some((old.index, Duration::from_millis(wait_ms)));
            match (mode, join(client.call(get("key", mode, blocking)), change).await.0) {
                (Mode::Stale, reply) => assert_eq!(reply, Reply::Answered(old)),
                (_, Reply::Unserved(text) | Reply::Unknown(text)) => {
                    assert!(text == "No cluster leader" || text.contains("request timed out"), "{text}");
                    assert!(elapsed() < began + Duration::from_secs(10));
                }
                (_, reply) => panic!("a member without a leader gave {reply:?}"),
            }
        });
    }
}

#[test]
fn the_api_says_what_it_waits_for_until_the_last_member_is_upgraded() {
    run_scenario(Setup { old_releases: 0b100, ..setup() }, async |sim| {
        let client = Client::of(0);
        let list = requests::read(Subject::Sessions, Mode::Stale, None);
        for request in [put("key", "early"), get("key", Mode::Default, None), list] {
            let reply = client.call(request).await;
            let says_why =
                |text: &str| text.contains("needs cluster version 2") && text.contains("upgrade every member");
            assert!(matches!(&reply, Reply::Unserved(text) if says_why(text)), "{reply:?}");
        }
        sim.put(2, "key", "the older member still serves").await.unwrap();

        releases::switch(2, Duration::ZERO);
        sim.heal().await;
        until("the version rises", || cluster::node(0).is_some_and(|node| node.engine().cluster_version() == 2)).await;
        assert_eq!(ask(0, get("key", Mode::Default, None)).await.status, 404);
        assert_eq!(ask(0, put("key", "late")).await.body, true);
        assert_eq!(ask(2, get("key", Mode::Default, None)).await.status, 200);
    });
}

#[test]
fn a_service_that_takes_the_key_of_another_programs_record_replaces_its_copy() {
    run_scenario(setup(), async |sim| {
        let (datacenter, service) = ("east".to_owned(), "api".to_owned());
        let health = requests::read(Subject::Health { datacenter, service, only_passing: false }, Mode::Default, None);
        let ports = async || {
            let instances = ask(0, health.clone()).await.body;
            Vec::from_iter(instances.as_array().unwrap().iter().map(|instance| instance["Service"]["Port"].clone()))
        };
        let record = r#"{"version":1,"address":"10.0.0.1:1","healthy":true}"#;
        sim.put(0, "/quorate/registry/api/east/consul:a@member0", record).await.unwrap();
        assert_eq!(ports().await, [1]);

        let (node, id) = (Client::of(0).node(), || "a".to_owned());
        let service = Service { id: id(), name: "api".to_owned(), port: 2, ..Service::default() };
        let check = Check { id: id(), name: id(), service_id: id(), ttl_ms: 60_000, ..Check::default() };
        ask(0, requests::register_service(node.clone(), service, check)).await;
        assert_eq!(ports().await, [2]);
        ask(0, requests::deregister_service(node, "a")).await;
        assert!(ports().await.is_empty());
    });
}

static CLEAN: LazyLock<Outcome> = LazyLock::new(|| {
    let outcome = scenario::run(Plan { has_consul: true, ..Plan::bare(15, setup()) });
    outcome.assert_clean();
    outcome
});

#[track_caller]
fn assert_caught(checker: &str, lie: impl FnOnce(&mut Record)) {
    let mut record = CLEAN.consul.clone();
    lie(&mut record);
    let violations = check::judge(&record, &CLEAN.replay, &LeaseBounds::default());
    assert!(violations.iter().any(|violation| violation.checker == checker), "caught by {violations:?}");
}

/// The answer to the last successful request whose method, path and query contain `text`.
fn last<'a>(record: &'a mut Record, text: &str) -> &'a mut Answer {
    let is_wanted = |Exchange { request: Request { method, path, query, .. }, reply, .. }: &&mut Exchange| {
        format!("{method} {path}?{query}").contains(text) && reply.success().is_some_and(|body| *body != json!([]))
    };
    match &mut record.exchanges.iter_mut().rfind(is_wanted).unwrap().reply {
        Reply::Answered(answer) => answer,
        _ => unreachable!(),
    }
}

#[test]
fn a_wrong_answer_is_caught() {
    let negate = |answer: &mut Answer| answer.body = (answer.body == false).into();
    assert_caught(check::KEYS, |record| last(record, "GET /v1/kv/a").body[0]["Flags"] = 1.into());
    assert_caught(check::KEYS, |record| negate(last(record, "cas=")));
    assert_caught(check::LOCKS, |record| negate(last(record, "acquire=")));
    assert_caught(check::SESSIONS, |record| last(record, "/renew/").status = 404);
    assert_caught(check::CHECKS, |record| last(record, "/health/node/").body[0]["Status"] = "unknown".into());
    assert_caught(check::RIGHTS, |record| last(record, "PUT /v1/kv/").status = 403);
    assert_caught(check::REGISTRY, |record| record.registry_reads.last_mut().unwrap().kvs.clear());
    assert_caught(check::PROBES, |record| record.findings.clear());
}

#[test]
fn a_wrong_index_or_a_missed_change_is_caught() {
    assert_caught(check::BLOCKING, |record| last(record, "GET /v1/kv/a").index = 1);
    assert_caught(check::BLOCKING, |record| last(record, "GET /v1/kv/a").index = u64::MAX);
    assert_caught(check::BLOCKING, |record| {
        let blocks = |exchange: &&mut Exchange| matches!(&exchange.request.meaning, Meaning::Read(read) if read.blocking.is_some());
        record.exchanges.iter_mut().filter(blocks).for_each(|exchange| exchange.waited_past = Some(Duration::MAX));
    });
}
