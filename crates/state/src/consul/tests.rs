use bytes::Bytes;
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

use super::waiting::Waiting;
use super::*;
use crate::Store;
use crate::auth::tokens::digest;
use crate::discovery::registry::{self, Instance};
use crate::keys::requests::with_prefix;
use crate::proto::authpb::{Permission, Role, User, permission};
use crate::proto::consul::key_operation::Verb;
use crate::proto::consul::node::Origin;
use crate::proto::consul::*;
use crate::proto::etcd::AuthUserDeleteRequest;
use crate::proto::store::auth_change::Change;
use crate::proto::store::command::Action;
use crate::proto::store::{self, AuthChange};
use crate::testing::{command, delete, put, reloaded};

fn run_as(store: &mut Store, token: &str, kind: Kind) -> Result<Outcome, Refusal> {
    let token_digest = if token.is_empty() { Bytes::new() } else { digest(token).to_vec().into() };
    let action = Action::Consul(Box::new(Command { kind: Some(kind), token_digest }));
    match store.apply(&store::Command { caller: Some(Identity::member()), ..command(action) }, true).unwrap() {
        Response::Consul(outcome) => outcome,
        other => panic!("{other:?}"),
    }
}

fn run(store: &mut Store, kind: Kind) -> Outcome {
    run_as(store, "", kind).unwrap()
}

fn operation(verb: Verb, key: &str, session: &str) -> KeyOperation {
    KeyOperation { verb: verb.into(), key: key.to_owned(), session: session.to_owned(), ..KeyOperation::default() }
}

fn txn(operations: impl Into<Vec<KeyOperation>>) -> Kind {
    Kind::Txn(Txn { operations: operations.into() })
}

fn locks(store: &mut Store, key: &str, session: &str) -> bool {
    matches!(run(store, txn([operation(Verb::Lock, key, session)])), Outcome::Txn(Ok(_)))
}

fn node(name: &str) -> Node {
    Node { datacenter: "dc1".to_owned(), name: name.to_owned(), address: "10.0.0.1".to_owned(), ..Node::default() }
}

fn report(name: &str) -> Kind {
    Kind::Report(NodeReport {
        node: Some(Node { origin: Origin::Agent.into(), ..node(name) }),
        ..NodeReport::default()
    })
}

/// Registers a service with a passing check of the same id, whose TTL is 5 s.
fn register(on: &str, id: &str, name: &str) -> Kind {
    let (id, status) = (id.to_owned(), Status::Passing.into());
    let check =
        Check { id: id.clone(), service_id: id.clone(), status, ttl_ms: 5000, by_agent: true, ..Check::default() };
    let service = Some(Service { id, name: name.to_owned(), port: 80, ..Service::default() });
    Kind::Register(Register {
        node: Some(node(on)),
        service,
        checks: vec![check],
        by_agent: true,
        ..Register::default()
    })
}

fn session(id: &str, on: &str, checks: &[&str]) -> Session {
    let (id, node_checks) = (id.to_owned(), checks.iter().map(|&check| check.to_owned()).collect());
    Session { id, datacenter: "dc1".to_owned(), node: on.to_owned(), node_checks, ..Session::default() }
}

fn pass_ms(store: &mut Store, ms: u64) {
    for elapsed_ms in std::iter::once(0).chain(std::iter::repeat_n(100, ms as usize / 100)) {
        let step = ClockStep { elapsed_ms, ..store.plan_step().0 };
        store.apply(&command(Action::ClockStep(step)), false).unwrap();
    }
}

fn registered(store: &Store) -> Vec<Instance> {
    let kvs = store.view().range(&with_prefix(registry::PREFIX)).unwrap().kvs;
    kvs.iter().map(|kv| registry::read(&kv.key, &kv.value).unwrap()).collect()
}

fn put_instance(instance: &Instance) -> store::Command {
    put(registry::key_of(instance), registry::value_of(instance))
}

#[test]
fn a_session_lasts_twice_its_ttl_and_its_lock_is_then_delayed() {
    let store = &mut Store::default();
    run(store, register("n", "web", "web"));
    run(store, Kind::CreateSession(Session { ttl_ms: 10_000, lock_delay_ns: 3_000_000_000, ..session("a", "n", &[]) }));
    run(store, Kind::CreateSession(session("b", "n", &[])));
    assert!(locks(store, "k", "a"));
    pass_ms(store, 20_000);
    assert_eq!(store.consul.view.key("k").unwrap().session, "a");
    pass_ms(store, 100);
    assert!(store.consul.view.session("a").is_none() && store.consul.view.key("k").unwrap().session.is_empty());
    pass_ms(store, 3000);
    assert!(!locks(store, "k", "b"));
    pass_ms(store, 100);
    assert!(locks(store, "k", "b"));
    assert_eq!(store.consul.view.key("k").unwrap().lock_index, 2);
}

#[test]
fn a_silent_node_ends_its_sessions_and_takes_its_services_out_of_the_registry() {
    let store = &mut Store::default();
    run(store, report("n"));
    run(store, Kind::CreateSession(Session { deletes_keys: true, ..session("a", "N", &[NODE_CHECK]) }));
    let service = Some(Service { id: "a/b".to_owned(), name: "Web".to_owned(), port: 80, ..Service::default() });
    run(store, Kind::Register(Register { node: Some(node("n")), service, ..Register::default() }));
    assert!(locks(store, "k", "a"));
    let instance = Instance::new("web", "10.0.0.1:80").with_id("consul:a%2Fb@n");
    assert_eq!(registered(store), std::slice::from_ref(&instance));
    pass_ms(store, 10_100);
    assert!(store.consul.view.key("k").is_none());
    assert_eq!(registered(store), [Instance { healthy: false, ..instance.clone() }]);
    run(store, report("n"));
    store.apply(&delete("/", "0"), false).unwrap();
    assert_eq!(registered(store), [instance], "the catalog has the original, so a deleted record comes back");
}

#[test]
fn the_catalog_has_the_registrys_instances_from_before_and_after_its_first_command() {
    let store = &mut Store::default();
    let early = Instance::new("web", "10.0.0.7:80").with_id("0@h1").with_tag("blue");
    store.apply(&put_instance(&early), false).unwrap();
    assert_eq!(store.consul.size_bytes(), 0);
    run(store, Kind::Begin(Empty {}));
    store.apply(&put_instance(&Instance { healthy: false, ..Instance::new("web", "[::1]:81") }), false).unwrap();
    let shown = |store: &Store| {
        let instances = store.consul.view.catalog.instances("dc1", "WEB");
        Vec::from_iter(
            instances.map(|(entry, service)| (entry.node().name.clone(), service.port, entry.status_of(&service.id))),
        )
    };
    assert_eq!(shown(store), [("::1".to_owned(), 81, Status::Critical), ("h1".to_owned(), 80, Status::Passing)]);
    assert_eq!(run_as(store, "", register("h1", "web:0@h1", "web")).unwrap_err().status, 400);
    run(store, report("h1"));
    pass_ms(store, 10_100);
    assert_eq!(shown(store)[1].2, Status::Passing, "the host may merely have stopped serving Consul's API");
    run(
        store,
        Kind::Deregister(Deregister { datacenter: "dc1".to_owned(), node: "h1".to_owned(), ..Deregister::default() }),
    );
    assert_eq!(shown(store).len(), 2);
    store.apply(&delete("/", "0"), false).unwrap();
    assert_eq!((shown(store), store.consul.size_bytes()), (Vec::new(), 0));
}

/// Regression: one start with the wrong datacenter left that datacenter in the catalog, and `H1` took over `h1`.
#[test]
fn a_node_leaves_no_empty_record_in_its_former_datacenter_and_cannot_take_a_live_name() {
    let store = &mut Store::default();
    let report_in = |store: &mut Store, datacenter: &str, name: &str| {
        let node = Node {
            datacenter: datacenter.to_owned(),
            id: name.to_owned(),
            origin: Origin::Member.into(),
            ..node(name)
        };
        run_as(store, "", Kind::Report(NodeReport { node: Some(node), ..NodeReport::default() }))?;
        Ok::<_, Refusal>(Vec::from_iter(store.consul.view.catalog.datacenters()).join(" "))
    };
    report_in(store, "dc1", "n").unwrap();
    run(store, Kind::CreateSession(session("a", "n", &[])));
    assert_eq!(report_in(store, "west", "n").unwrap(), "dc1 west");
    assert_eq!(report_in(store, "dc1", "n").unwrap(), "dc1");
    assert!(report_in(store, "dc1", "N").unwrap_err().text.contains("another --name"));
    assert!(store.consul.view.session("a").is_some());
}

#[test]
fn a_token_has_its_users_rights_and_ends_with_that_user() {
    let store = &mut Store::default();
    let grant = |prefix: &str| {
        let (key, range_end) =
            (Bytes::from(prefix.to_owned()), crate::keys::key_range::prefix_end(prefix.as_bytes()).into());
        Permission { key, range_end, perm_type: permission::Type::Readwrite.into() }
    };
    let role = Role {
        name: "app".into(),
        key_permission: vec![grant("/quorate/consul/kv/app/"), grant("/quorate/registry/app/")],
    };
    let user = |name: &'static str| User { name: name.into(), roles: vec!["app".to_owned()], ..User::default() };
    store.import_auth(false, 1, vec![user("ann"), user("bob")], vec![role.clone()]);
    for name in ["ann", "bob"] {
        let token = Token {
            id: name.to_owned(),
            digest: digest(name).to_vec().into(),
            user: name.to_owned(),
            ..Token::default()
        };
        run(store, Kind::AddToken(token));
    }
    run(store, register("n", "db", "db"));
    run_as(store, "bob", Kind::CreateSession(session("bobs", "n", &[]))).unwrap();
    // The session stays bob's, though auth was off when he created it.
    store.import_auth(true, 1, vec![user("ann"), user("bob")], vec![role]);
    let deregister = |id: &str| {
        Kind::Deregister(Deregister {
            datacenter: "dc1".to_owned(),
            node: "n".to_owned(),
            service_id: id.to_owned(),
            ..Deregister::default()
        })
    };
    for (command, is_allowed) in [
        (txn([operation(Verb::Set, "app/k", "")]), true),
        (txn([operation(Verb::Set, "app/k", ""), operation(Verb::Get, "other", "")]), false),
        (txn([operation(Verb::DeleteTree, "app", "")]), false),
        (txn([operation(Verb::Lock, "app/k", "bobs")]), false),
        (Kind::DestroySession("bobs".to_owned()), false),
        (register("n", "app", "App"), true),
        (register("n", "other", "app/x"), false),
        (register("n", "db", "app"), false),
        (deregister("db"), false),
        (deregister(""), false),
        (deregister("app"), true),
        (report("n"), false),
        (Kind::RevokeToken("bob".to_owned()), false),
    ] {
        assert_eq!(run_as(store, "ann", command.clone()).err(), (!is_allowed).then(Refusal::denied), "{command:?}");
    }
    let change = Some(Change::DeleteUser(AuthUserDeleteRequest { name: "ann".to_owned() }));
    store
        .apply(
            &store::Command { caller: Some(Identity::member()), ..command(Action::Auth(AuthChange { change })) },
            false,
        )
        .unwrap();
    assert_eq!(Vec::from_iter(store.consul.view.tokens().map(|token| &token.user)), ["bob"]);
}

fn random_command(random: &mut SmallRng) -> store::Command {
    let mut pick = |choices: &[&'static str]| choices[random.random_range(..choices.len())];
    let (key, id, on) = (pick(&["a", "a/", "a/b", "a/c", "b"]), pick(&["s", "t", "u"]), pick(&["m", "n"]));
    let (service, name) = (pick(&["x", "y"]), pick(&["web", "db"]));
    let verbs = [Verb::Set, Verb::Cas, Verb::Lock, Verb::Lock, Verb::Unlock, Verb::Delete, Verb::DeleteTree, Verb::Get];
    let mut write = |key: &str| KeyOperation {
        flags: random.random_range(0..2),
        ..operation(verbs[random.random_range(..verbs.len())], key, id)
    };
    let (first, second) = (write(key), write("a/b"));
    let (datacenter, node) = ("dc1".to_owned(), on.to_owned());
    let kind = match random.random_range(0..14) {
        0..3 => txn([first]),
        3 => txn([first, second]),
        // Deletions of many different keys make the section forget old ones.
        4 => {
            let key = format!("c/{}", random.random::<u32>());
            txn([operation(Verb::Set, &key, ""), operation(Verb::Delete, &key, "")])
        }
        5 => Kind::CreateSession(Session {
            ttl_ms: 2000,
            lock_delay_ns: 1,
            deletes_keys: id == "s",
            ..session(id, on, &[service])
        }),
        6 => Kind::DestroySession(id.to_owned()),
        7 => register(on, service, name),
        8 => Kind::Deregister(Deregister {
            datacenter,
            node,
            service_id: if id == "s" { "" } else { service }.to_owned(),
            ..Deregister::default()
        }),
        9 => {
            let result = Some(CheckResult {
                check_id: service.to_owned(),
                status: random.random_range(0..3),
                output: id.to_owned(),
                probe: None,
            });
            Kind::UpdateCheck(UpdateCheck { datacenter, node, result })
        }
        10 => report(on),
        11 => {
            return put_instance(&Instance {
                healthy: id != "s",
                ..Instance::new(name, "10.0.0.2:80").with_id(format!("0@{on}"))
            });
        }
        12 => return delete("/quorate/registry/db", "/quorate/registry/dc"),
        _ => {
            return command(Action::ClockStep(ClockStep {
                elapsed_ms: 500,
                consul_renewals_seen: u64::MAX,
                ..ClockStep::default()
            }));
        }
    };
    command(Action::Consul(Box::new(Command { kind: Some(kind), token_digest: Bytes::new() })))
}

/// All that a read of `scope` can show.
fn contents(view: &View, scope: &Scope) -> String {
    let shown = |check: &Check| Check { latest_output: String::new(), ..check.clone() };
    let instance = |(entry, service): (&catalog::NodeEntry, &Service)| {
        let checks = Vec::from_iter(entry.checks_for(&service.id).map(shown));
        format!("{:?}", (entry.node(), service, checks))
    };
    let whole = |entry: &catalog::NodeEntry| {
        format!("{:?}", (entry.node(), Vec::from_iter(entry.services()), Vec::from_iter(entry.checks().map(shown))))
    };
    let nodes = || view.catalog.nodes("dc1");
    match scope.kind() {
        scope::Kind::Key => format!("{:?}", view.key(&scope.name)),
        scope::Kind::Prefix => format!("{:?}", Vec::from_iter(view.keys_under(&scope.name))),
        scope::Kind::Sessions => format!("{:?}", Vec::from_iter(view.sessions())),
        scope::Kind::Service => view.catalog.instances("dc1", &scope.name).map(instance).collect(),
        scope::Kind::Node => view.catalog.node("dc1", &scope.name).map(whole).unwrap_or_default(),
        scope::Kind::Nodes => format!("{:?}", Vec::from_iter(nodes().map(|entry| entry.node()))),
        scope::Kind::Services => {
            nodes().map(|entry| format!("{:?}", (entry.node(), Vec::from_iter(entry.services())))).collect()
        }
        scope::Kind::Checks => nodes().map(whole).collect(),
    }
}

#[test]
fn each_change_raises_its_scopes_index_and_wakes_it_and_a_snapshot_changes_nothing() {
    let keys = [Scope::key("a/b"), Scope::prefix(""), Scope::prefix("a/"), Scope::prefix("c"), Scope::sessions()];
    let catalog = [
        Scope::service("dc1", "db"),
        Scope::node("dc1", "n"),
        Scope::nodes("dc1"),
        Scope::services("dc1"),
        Scope::checks("dc1"),
    ];
    for seed in 0..4 {
        let (random, mut live, mut loaded) = (&mut SmallRng::seed_from_u64(seed), Store::default(), Store::default());
        for step in 0..1200 {
            let (before, command) = (live.consul.view.clone(), random_command(random));
            assert_eq!(live.apply(&command, true), loaded.apply(&command, true));
            for scope in keys.iter().chain(&catalog) {
                let (mut waiting, mut woken, after) = (Waiting::default(), Vec::new(), &live.consul.view);
                waiting.insert(scope.clone(), ());
                live.consul.changed_scopes().iter().for_each(|changed| waiting.take_concerned(changed, &mut woken));
                let (old, new) = (before.index_of(scope), after.index_of(scope));
                let is_told = contents(&before, scope) == contents(after, scope) || (new > old && !woken.is_empty());
                assert!(new >= old && is_told, "seed {seed}, {scope:?}: {old} to {new} by {command:?}");
            }
            if live.consul.view.has_begun {
                let services = live.consul.view.catalog.nodes("dc1").flat_map(|entry| entry.services());
                assert_eq!(services.count(), registered(&live).len(), "seed {seed}: {command:?}");
            }
            if step % 50 == 0 {
                loaded = reloaded(&loaded);
                assert_eq!((loaded.hash(), loaded.size_bytes()), (live.hash(), live.size_bytes()));
            }
        }
        assert!(live.consul.view.indexes.summary().forgotten_index > 0);
        let latest = live.consul.view.indexes.latest();
        live.apply(&store::Command::skip(1_800_000_000_000), false).unwrap();
        assert!(keys.iter().all(|scope| live.consul.view.index_of(scope) > latest + (1 << 30)));
    }
}
