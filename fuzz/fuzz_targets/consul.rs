//! Fuzzes Consul's API. Each request is planned, and then its read is rendered or its command is applied. The resulting
//! state must survive a snapshot.
//!
//! The input is text. Each line is a method, a URL and a body, separated by spaces. A first byte from 128 on
//! stands for one of `SAMPLES`.

#![no_main]

use std::cell::Cell;

use quorate_fuzz::snapshots::write_out;
use quorate_state::Store;
use quorate_state::command::Response;
use quorate_state::consul::api::{self, Plan, Server, Surroundings};
use quorate_state::proto::consul::command::Kind;
use quorate_state::proto::consul::node::Origin;
use quorate_state::proto::consul::{self, HttpRequest, Node, NodeReport, Scope};
use quorate_state::proto::etcd::PutRequest;
use quorate_state::proto::store::command::Action;
use quorate_state::proto::store::{ClockStep, Command, Identity};

/// The starts of lines that the fuzzer would take long to guess. `RECORD` writes a key of the registry.
const SAMPLES: &[&str] = &[
    "GET /v1/kv/",
    "PUT /v1/kv/",
    "DELETE /v1/kv/",
    "PUT /v1/kv/a?acquire=00000000-0000-0001-0000-000000000002",
    r#"PUT /v1/txn [{"KV":{"Key":"a","Verb":"#,
    r#"PUT /v1/session/create {"LockDelay":1,"TTL":"10s""#,
    "PUT /v1/session/destroy/00000000-0000-0001-0000-000000000002",
    "GET /v1/session/",
    r#"PUT /v1/agent/service/register {"Name":"a","Check":{"TTL":"1s""#,
    r#"PUT /v1/agent/service/register {"Name":"a","Check":{"Interval":"1s","HTTP":"http://"#,
    r#"PUT /v1/agent/check/register {"TTL":"1s","Name":"#,
    "PUT /v1/agent/check/pass/service:a",
    "PUT /v1/agent/service/deregister/",
    "PUT /v1/agent/service/maintenance/a?enable=",
    "GET /v1/agent/",
    r#"PUT /v1/catalog/register {"Node":"n","Address":"h","Service":{"Service":"a""#,
    r#"PUT /v1/catalog/deregister {"Node":"n""#,
    "GET /v1/catalog/",
    "GET /v1/health/service/a?filter=",
    "GET /v1/health/",
    r#"RECORD /quorate/registry/a/dc1/1@n {"version":1,"address":"h:1""#,
    "RECORD /quorate/registry/a/dc1/consul:a@n ",
];

struct Place {
    node: Node,
    draws: Cell<u64>,
}

impl Surroundings for Place {
    fn node(&self) -> &Node {
        &self.node
    }

    fn datacenter(&self) -> &str {
        &self.node.datacenter
    }

    fn datacenters(&self) -> Vec<String> {
        vec![self.node.datacenter.clone()]
    }

    fn servers(&self) -> Vec<Server> {
        let Node { name, datacenter, address: host, .. } = self.node.clone();
        vec![Server { name, datacenter, host, port: 2380, is_voter: true, is_leader: true }]
    }

    fn random(&self) -> u64 {
        self.draws.update(|draws| draws + 1);
        self.draws.get()
    }

    fn response_bytes_max(&self) -> usize {
        8 << 10
    }
}

fn apply(store: &mut Store, action: Action) -> Option<Response> {
    store.apply(&Command { action: Some(action), quota_bytes: u64::MAX, ..Command::default() }, true).ok()
}

fn for_consul(kind: Kind) -> Action {
    Action::Consul(Box::new(consul::Command { kind: Some(kind), ..consul::Command::default() }))
}

fn serve(store: &mut Store, request: &HttpRequest, place: &Place) -> Option<()> {
    let query = api::query_of(request).ok()?;
    drop((query.allows_stale(), query.blocking()));
    match api::plan(request, &query, place).ok()? {
        Plan::Answer(_) => {}
        Plan::Read { scope, render, .. } => {
            let view = store.consul().view();
            assert!(view.index_of(&scope) > 0);
            render(view, &view.rights(store.auth(), &[], &Identity::default()).unwrap()).ok();
        }
        Plan::Write(kind, respond) => {
            let before = store.hash();
            match apply(store, for_consul(*kind)) {
                Some(Response::Consul(Ok(outcome))) => drop(respond(outcome)),
                _ => assert_eq!(store.hash(), before, "a refused command changed the store"),
            }
        }
    }
    Some(())
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let (datacenter, name, address) = ("dc1".to_owned(), "n".to_owned(), "10.0.0.1".to_owned());
    let node = Node { datacenter, name, address, origin: Origin::Member.into(), ..Node::default() };
    let (mut store, place) = (Store::default(), Place { node: node.clone(), draws: Cell::new(0) });
    apply(&mut store, for_consul(Kind::Report(NodeReport { node: Some(node), peer_port: 2380, results: Vec::new() })));
    let scopes = [Scope::key("a"), Scope::prefix("a"), Scope::sessions(), Scope::service("dc1", "a")];
    let indexes = |store: &Store| scopes.each_ref().map(|scope| store.consul().view().index_of(scope));

    for line in bytes.split(|&byte| byte == b'\n') {
        let sample = line.first().and_then(|&first| SAMPLES.get(usize::from(first).wrapping_sub(128)));
        let line = sample.map_or(line.to_vec(), |sample| [sample.as_bytes(), &line[1..]].concat());
        let mut parts = line.splitn(3, |&byte| byte == b' ');
        let [method, url] = [(); 2].map(|()| String::from_utf8_lossy(parts.next().unwrap_or_default()).into_owned());
        let (body, before) = (parts.next().unwrap_or_default().to_vec().into(), indexes(&store));
        if method == "RECORD" && !url.is_empty() {
            apply(&mut store, Action::Put(PutRequest { key: url.into(), value: body, ..PutRequest::default() }));
        } else {
            let (path, query) = url.split_once('?').unwrap_or((&url, ""));
            let (path, query) = (path.to_owned(), query.to_owned());
            serve(&mut store, &HttpRequest { method, path, query, body, ..HttpRequest::default() }, &place);
        }
        let step = ClockStep { elapsed_ms: 500, ..store.plan_step().0 };
        apply(&mut store, Action::ClockStep(step));
        assert!(before.into_iter().zip(indexes(&store)).all(|(before, after)| before <= after), "an index has fallen");
    }
    let loaded = Store::load(&write_out(&mut store.freeze()).unwrap()).unwrap();
    assert_eq!((loaded.hash(), loaded.size_bytes()), (store.hash(), store.size_bytes()));
});
