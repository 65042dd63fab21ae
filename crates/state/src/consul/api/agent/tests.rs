//! What real Consul cannot be compared for: rights, several nodes, limits, and what a node is told to run.

use serde_json::{Value, json};

use crate::Store;
use crate::auth::tokens::digest;
use crate::command::Response;
use crate::consul::api::{Plan, Query, Server, Surroundings, plan};
use crate::consul::{NODE_TTL, Outcome, Refusal};
use crate::keys::key_range::prefix_end;
use crate::proto::authpb::{Permission, Role, User, permission};
use crate::proto::consul::command::Kind;
use crate::proto::consul::node::Origin;
use crate::proto::consul::{Check, Command, HttpRequest, HttpResponse, Node, NodeReport, Scope, Token};
use crate::proto::store::command::Action;
use crate::proto::store::{self, ClockStep, Identity};
use crate::testing::command;

/// A store, and the agent and token with which requests reach it.
struct Client {
    store: Store,
    node: Node,
    token: &'static str,
    response_bytes_max: usize,
}

impl Surroundings for Client {
    fn node(&self) -> &Node {
        &self.node
    }

    fn datacenter(&self) -> &str {
        &self.node.datacenter
    }

    fn datacenters(&self) -> Vec<String> {
        vec!["dc1".to_owned(), "west".to_owned()]
    }

    fn servers(&self) -> Vec<Server> {
        Vec::new()
    }

    fn random(&self) -> u64 {
        0
    }

    fn response_bytes_max(&self) -> usize {
        self.response_bytes_max
    }
}

impl Client {
    fn new() -> Self {
        let mut client =
            Self { store: Store::default(), node: Node::default(), token: "", response_bytes_max: 1 << 20 };
        client.go_to("a");
        client
    }

    fn go_to(&mut self, name: &str) {
        let (datacenter, address) = ("dc1".to_owned(), "10.0.0.1".to_owned());
        self.node =
            Node { datacenter, name: name.to_owned(), address, origin: Origin::Agent.into(), ..Node::default() };
        self.apply(Kind::Report(NodeReport { node: Some(self.node.clone()), ..NodeReport::default() })).unwrap();
    }

    fn token_digest(&self) -> Vec<u8> {
        if self.token.is_empty() { Vec::new() } else { digest(self.token).to_vec() }
    }

    fn apply(&mut self, kind: Kind) -> Result<Outcome, Refusal> {
        let action = Action::Consul(Box::new(Command { kind: Some(kind), token_digest: self.token_digest().into() }));
        match self.store.apply(&store::Command { caller: Some(Identity::member()), ..command(action) }, true).unwrap() {
            Response::Consul(outcome) => outcome,
            other => panic!("{other:?}"),
        }
    }

    fn call(&mut self, method: &str, url: &str, body: Value) -> (u32, String) {
        let (path, query) = url.split_once('?').unwrap_or((url, ""));
        let (method, path, body) = (method.to_owned(), format!("/v1/{path}"), body.to_string().into());
        let planned = plan(&HttpRequest { method, path, body, ..HttpRequest::default() }, &Query::parse(query), self);
        let response = planned.and_then(|plan| match plan {
            Plan::Answer(response) => Ok(response),
            Plan::Write(kind, respond) => respond(self.apply(*kind)?),
            Plan::Read { render, .. } => {
                let view = self.store.consul().view();
                render(view, &view.rights(self.store.auth(), &self.token_digest(), &Identity::member())?)
            }
        });
        let response = response.unwrap_or_else(HttpResponse::from);
        (response.status, String::from_utf8(response.body.to_vec()).unwrap())
    }

    fn get(&mut self, url: &str) -> (u32, String) {
        self.call("GET", url, json!(null))
    }

    fn read(&mut self, url: &str) -> Value {
        serde_json::from_str(&self.get(url).1).unwrap()
    }

    fn register(&mut self, name: &str, check: Value) -> (u32, String) {
        self.call("PUT", "agent/service/register", json!({ "Name": name, "Check": check }))
    }

    fn stored_check(&self, id: &str) -> Check {
        self.store.consul().view().catalog().node("dc1", &self.node.name).unwrap().check(id).unwrap().clone()
    }
}

/// Every read that shows the service `name` of the node `a`, or its check.
fn reads_of(name: &str) -> Vec<String> {
    let lists = "agent/services agent/checks catalog/services catalog/node/a catalog/node-services/a health/node/a \
                 health/state/any";
    let by_name =
        "agent/service agent/health/service/id agent/health/service/name catalog/service health/service health/checks";
    lists.split(' ').map(str::to_owned).chain(by_name.split(' ').map(|route| format!("{route}/{name}"))).collect()
}

#[test]
fn a_token_reads_only_the_services_that_it_has_a_right_to() {
    let mut client = Client::new();
    for name in ["shown", "hidden"] {
        client.register(name, json!({ "TTL": "5s" }));
    }
    let prefix = b"/quorate/registry/shown/";
    let (key, range_end) = (prefix.to_vec().into(), prefix_end(prefix).into());
    let key_permission = vec![Permission { key, range_end, perm_type: permission::Type::Read.into() }];
    let user = User { name: "ann".into(), roles: vec!["reader".to_owned()], ..User::default() };
    client.store.import_auth(true, 1, vec![user], vec![Role { name: "reader".into(), key_permission }]);
    let token =
        Token { id: "1".to_owned(), digest: digest("t").to_vec().into(), user: "ann".to_owned(), ..Token::default() };
    client.apply(Kind::AddToken(token)).unwrap();

    for (token, name, is_readable) in [("", "hidden", true), ("t", "shown", true), ("t", "hidden", false)] {
        client.token = token;
        for url in reads_of(name) {
            assert_eq!(client.get(&url).1.contains(name), is_readable, "{url} with {token:?}");
        }
    }
    for write in [
        "check/pass/service:shown",
        "service/deregister/shown",
        "service/maintenance/shown?enable=1",
        "maintenance?enable=1",
    ] {
        assert_eq!(client.call("PUT", &format!("agent/{write}"), json!(null)).0, 403, "{write}");
    }
}

#[test]
fn a_probe_is_stored_whole_and_no_read_shows_its_secrets() {
    let mut client = Client::new();
    let check = json!({
        "HTTP": "https://me:sesame@db/?sesame", "Header": { "Key": ["sesame", "2"] }, "Method": "POST",
        "Body": "sesame", "Interval": "1ms", "tls_skip_verify": true, "FailuresBeforeCritical": 3,
        "DeregisterCriticalServiceAfter": "1s",
    });
    assert_eq!(client.register("db", check), (200, String::new()));
    let Check { probe: Some(probe), deregister_after_ms, .. } = client.stored_check("service:db") else {
        panic!("no probe")
    };
    assert_eq!((probe.interval_ms, probe.timeout_ms, deregister_after_ms), (1000, 10_000, 60_000));
    assert_eq!((&*probe.method, &*probe.body, probe.headers.len()), ("POST", "sesame", 2));
    assert_eq!((probe.tls_skip_verify, probe.failures_before_critical), (true, 3));
    for url in reads_of("db") {
        let (_, body) = client.get(&url);
        assert!(body.contains("db") && !body.contains("sesame"), "{url}: {body}");
    }
}

#[test]
fn a_check_that_cannot_be_run_is_refused_with_the_cause() {
    let mut client = Client::new();
    for (mut check, cause) in [
        (json!({ "script_args": ["id"] }), "runs no commands"),
        (json!({ "Script": "id", "HTTP": "http://a" }), "runs no commands"),
        (json!({ "DockerContainerID": "c" }), "runs no commands"),
        (json!({ "UDP": "a:1" }), "does not run UDP"),
        (json!({ "HTTP": "file:///etc/hosts" }), "must be a URL"),
        (json!({ "HTTP": "http://a", "Method": "GET /" }), "no HTTP method"),
        (json!({ "HTTP": "http://a", "Header": { "A": ["1\r\nB: 2"] } }), "does not allow"),
        (json!({ "HTTP": "http://a", "Header": { "A": vec![""; 65] } }), "more than 64 headers"),
        (json!({ "HTTP": "http://a", "Header": { "A": ["x".repeat(16 << 10)] } }), "headers take more"),
        (json!({ "HTTP": "http://a", "Body": "x".repeat((16 << 10) + 1) }), "Body is longer"),
        (json!({ "HTTP": format!("http://a/{}", "x".repeat(4 << 10)) }), "URL or address is longer"),
        (json!({ "TCP": "a:1", "Timeout": "11m" }), "Timeout is at most"),
        (json!({ "TCP": "a:65536" }), "host:port"),
        (json!({ "GRPC": "a/service" }), "host:port"),
    ] {
        check["Interval"] = json!("1s");
        let (status, text) = client.register("db", check);
        assert!(status == 400 && text.contains(cause), "{status} {text} lacks {cause:?}");
    }
    assert_eq!(client.read("agent/services"), json!({}));
    assert_eq!(client.register("db", json!({ "GRPC": ":1/a.B", "Interval": "1s", "Args": [], "Script": "" })).0, 200);
}

#[test]
fn an_agent_knows_only_what_was_registered_through_it() {
    let mut client = Client::new();
    client.register("db", json!({ "TTL": "5s" }));
    let mut external = json!({ "Node": "a", "SkipNodeUpdate": true, "Service": { "Service": "other" } });
    assert_eq!(client.call("PUT", "catalog/register", external.clone()).0, 200);
    external["Service"] = json!({ "Service": "db", "Tags": ["overridden"] });
    assert_eq!(client.call("PUT", "catalog/register", external.clone()).0, 200);
    let services = client.read("agent/services");
    assert_eq!((&services["db"]["Tags"], &services["other"]), (&json!(["overridden"]), &json!(null)));
    assert_eq!(client.call("PUT", "agent/service/deregister/other", json!(null)).0, 404);
    external["Datacenter"] = json!("west");
    assert_eq!(client.call("PUT", "catalog/register", external).0, 400);

    client.go_to("b");
    assert_eq!([client.read("agent/services"), client.read("agent/checks")], [json!({}), json!({})]);
    assert_eq!(client.call("PUT", "agent/check/pass/service:db", json!(null)).0, 404);
}

#[test]
fn force_leave_removes_a_node_only_once_it_has_failed() {
    let mut client = Client::new();
    let statuses_after_force_leave = |client: &mut Client, node: &str| {
        assert_eq!(client.call("PUT", &format!("agent/force-leave/{node}"), json!(null)).0, 200);
        Vec::from_iter(client.read("agent/members").as_array().unwrap().iter().map(|member| member["Status"].clone()))
    };
    assert_eq!(statuses_after_force_leave(&mut client, "a"), [1]);
    for _ in 0..NODE_TTL.as_millis() / 100 + 2 {
        let step = ClockStep { elapsed_ms: 100, ..client.store.plan_step().0 };
        client.store.apply(&command(Action::ClockStep(step)), false).unwrap();
    }
    client.go_to("b");
    assert_eq!(statuses_after_force_leave(&mut client, "b"), [4, 1]);
    assert_eq!(statuses_after_force_leave(&mut client, "a"), [1]);
    assert_eq!(client.call("PUT", "agent/force-leave/a", json!(null)).0, 500);
}

#[test]
fn the_content_hash_blocks_until_the_node_changes() {
    let mut client = Client::new();
    client.register("db", json!(null));
    let query = Query::parse(&format!("hash={}", client.read("agent/service/db")["ContentHash"].as_str().unwrap()));
    let index = |client: &Client| client.store.consul().view().index_of(&Scope::node("dc1", "a"));
    let known = query.blocking().unwrap().unwrap().index;
    assert_eq!(index(&client), known);
    client.call("PUT", "agent/service/register", json!({ "Name": "db", "Port": 1 }));
    assert!(index(&client) > known);
}

#[test]
fn a_list_that_is_too_large_is_refused() {
    let mut client = Client::new();
    client.register("db", json!({ "TTL": "5s" }));
    client.response_bytes_max = 5;
    for url in
        reads_of("db").into_iter().filter(|url| !["agent/service/db", "agent/health/service/id/db"].contains(&&**url))
    {
        assert_eq!(client.get(&url).0, 413, "{url}");
    }
}
