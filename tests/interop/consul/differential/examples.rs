//! The differences that the random requests avoid. Each has the name that docs/consul-api.md gives it.

use serde_json::json;

use super::generate::Request;
use super::server_pair::ServerPair;

/// A status, and a part of the body.
type Expected = (u16, &'static str);

struct Examples<'a>(&'a mut ServerPair);

impl Examples<'_> {
    /// Makes a write that both servers take.
    async fn given(&mut self, path: &str, body: impl std::fmt::Display) {
        let request = Request::put(path, body);
        assert_eq!(self.0.ask(&request).await.map(|answer| answer.status), [200, 200], "{request:?}");
    }

    /// Asserts that each server gives its own answer, and not the other's.
    async fn differ(&mut self, name: &'static str, request: Request, consul: Expected, quorate: Expected) {
        let answers = self.0.ask(&request).await;
        let gives = |side: usize, (status, part): Expected| {
            answers[side].status == status && answers[side].body.to_string().contains(part)
        };
        let [theirs, ours] = &answers;
        assert!(
            gives(0, consul) && gives(1, quorate) && !(gives(0, quorate) && gives(1, consul)),
            "{name}\nrequest: {request:?}\n consul: {theirs}\nquorate: {ours}"
        );
        self.0.allowed.insert(name);
    }

    async fn keys(&mut self) {
        let txn = |operations: Vec<_>| Request::put("txn", json!(operations));
        let get = |verb| json!({"KV": {"Verb": verb, "Key": "missing"}});
        self.differ("Larger transactions", txn(vec![get("delete"); 128]), (413, "too many"), (200, "")).await;
        self.differ("Larger transactions", txn(vec![get("get-or-empty")]), (409, "unknown KV verb"), (200, "missing"))
            .await;
        let node = json!({"Node": {"Verb": "set", "Node": {"Node": "in-txn", "Address": "10.0.0.9"}}});
        self.differ("Only keys in transactions", txn(vec![node]), (200, "in-txn"), (400, "only KV")).await;
        let keyless = json!({"KV": {"Verb": "set"}});
        self.differ("Statuses of mistakes", txn(vec![keyless]), (409, "Must provide key"), (400, "Must provide key"))
            .await;
        self.differ("Statuses of mistakes", Request::get("session/info/x"), (500, "UUID"), (200, "[]")).await;
        self.differ("Limits", Request::put(format!("kv/{}", "k".repeat(5000)), ""), (200, "true"), (400, "4096")).await;
        self.given("kv/page", "<html>").await;
        let types = self.0.replies(&Request::get("kv/page?raw")).await;
        let [theirs, ours] = types.each_ref().map(|reply| reply.header("content-type").unwrap());
        assert!(theirs.starts_with("text/html") && ours.starts_with("text/plain"), "{types:?}");
        self.0.allowed.insert("Raw values");
    }

    async fn agent(&mut self) {
        let register = |body| Request::put("agent/service/register", body);
        let with_check = |check| register(json!({"Name": "odd", "Check": check}));
        self.differ(
            "Unknown fields",
            register(json!({"Name": "odd", "Locality": {}})),
            (400, "unknown field"),
            (200, ""),
        )
        .await;
        for service in [
            json!({"Name": "odd", "Port": 70000}),
            json!({"Name": "odd", "Check": {"TCP": "portless", "Interval": "8000h"}}),
        ] {
            self.differ("Stricter registrations", register(service), (200, ""), (400, "")).await;
        }
        let reserved = Request::put("agent/check/register", json!({"Name": "serfHealth", "TTL": "1h"}));
        let script = with_check(json!({"Args": ["true"], "Interval": "1h"}));
        self.differ("Kinds of check", script, (500, "Scripts are disabled"), (400, "runs no commands")).await;
        self.differ("Kinds of check", with_check(json!({"AliasService": "web"})), (200, ""), (400, "AliasService"))
            .await;
        let native = register(json!({"Name": "odd", "Connect": {"Native": true}}));
        self.differ("Routes not served", native, (200, ""), (400, "Connect")).await;
        for path in ["operator/raft/configuration", "agent/metrics"] {
            self.differ("Routes not served", Request::get(path), (200, ""), (501, "does not serve")).await;
        }
        self.differ(
            "Version",
            Request::get("agent/self"),
            (200, r#""Version":"1.7.3""#),
            (200, r#""Version":"1.20.0""#),
        )
        .await;
        self.differ("Version", Request::get("agent/members"), (200, r#""build":"1.7.3"#), (200, r#""build":"1.20.0"#))
            .await;

        self.given("agent/service/register", json!({"Name": "kept", "Check": {"TTL": "1h"}})).await;
        self.given("agent/check/pass/service:kept?note=fine", "").await;
        self.given("agent/check/pass/service:kept?note=newer", "").await;
        self.given("agent/service/maintenance/kept?enable=true", "").await;
        self.given("agent/check/register", json!({"Name": "own", "TTL": "1h", "Status": "passing"})).await;
        self.given("session/create", json!({"Checks": ["own"]})).await;
        let (added, replaced) = (r#""Checks":["own"]"#, r#""NodeChecks":["own"]"#);
        self.differ("A session's checks", Request::get("session/list"), (200, added), (200, replaced)).await;
        self.given(
            "agent/service/register?replace-existing-checks",
            json!({"Name": "kept", "Check": {"TTL": "1h", "Status": "passing"}}),
        )
        .await;
        let checks = || Request::get("health/checks/kept");
        self.differ("Registering again", checks(), (200, r#""Output":"newer""#), (200, r#""Output":"fine""#)).await;
        self.differ(
            "Registering again",
            checks(),
            (200, r#"[{"CheckID":"service:kept""#),
            (200, "_service_maintenance"),
        )
        .await;
        self.given("catalog/deregister", json!({"Node": "m0", "ServiceID": "kept"})).await;
        self.differ("One copy of a registration", Request::get("agent/service/kept"), (200, "kept"), (404, "kept"))
            .await;
        self.differ("Stricter registrations", reserved, (200, ""), (400, "serfHealth")).await;
    }

    async fn catalog(&mut self) {
        let on = |node, service| json!({"Node": node, "Address": "10.0.0.9", "Service": service});
        let mut checked = on("x1", json!({"Service": "tagged", "Tags": ["old"]}));
        checked["Check"] = json!({"Name": "c", "ServiceID": "tagged"});
        self.given("catalog/register", checked).await;
        self.given("catalog/register", on("x1", json!({"Service": "tagged", "Tags": ["new"]}))).await;
        self.differ("A check's tags", Request::get("health/checks/tagged"), (200, "old"), (200, "new")).await;
        let filtered = Request::get("catalog/services?filter=ServiceName==none");
        self.differ("Filters on the list of services", filtered, (200, "tagged"), (200, "{}")).await;
        let in_proxy = Request::get("catalog/service/tagged?filter=ServiceProxy.LocalServicePort==1");
        self.differ("Routes not served", in_proxy, (200, "[]"), (500, "no selector")).await;

        self.given("catalog/deregister", json!({"Node": "x1", "ServiceID": "TAGGED"})).await;
        self.differ("Case of ids", Request::get("catalog/service/tagged"), (200, "[]"), (200, "x1")).await;

        let id = "99999999-2222-3333-4444-555555555555";
        for name in ["before", "after"] {
            self.given("catalog/register", json!({"ID": id, "Node": name, "Address": "10.0.0.9"})).await;
        }
        self.differ("Node ids", Request::get("catalog/node/before"), (200, "null"), (200, id)).await;
        self.differ("Node ids", Request::get(format!("catalog/node/{id}")), (200, "after"), (200, "null")).await;

        let odd_status = json!({"Node": "x1", "Address": "10.0.0.9", "Check": {"Name": "c", "Status": "fine"}});
        self.differ(
            "Stricter registrations",
            Request::put("catalog/register", odd_status),
            (200, "true"),
            (400, "status"),
        )
        .await;
    }
}

/// After this, the two servers hold different data.
pub async fn check_all(servers: &mut ServerPair) {
    let mut examples = Examples(servers);
    examples.keys().await;
    examples.catalog().await;
    examples.agent().await;
}
