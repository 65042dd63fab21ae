//! A kube-apiserver's data moves from real etcd to Quorate by snapshot.

use std::collections::BTreeMap;
use std::fs;

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper_util::rt::TokioIo;
use quorate_host::tls::{ClientTlsSettings, Connector, Trust};
use quorate_state::methods::{LEASE_TIME_TO_LIVE, RANGE};
use quorate_state::proto::etcd::{LeaseTimeToLiveRequest, RangeRequest};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::net::TcpStream;

use crate::support::cluster::{Cluster, Member};
use crate::support::ports::Port;
use crate::support::process::{Process, command};
use crate::support::requests::prefix;
use crate::support::wait::{POLL_INTERVAL, eventually, in_time};
use crate::{peer, real_etcd};

const NAMESPACE: &str = "/api/v1/namespaces/moved";
const WIDGETS: &str = "/apis/quorate.test/v1/namespaces/moved/widgets";

struct ApiServer {
    process: Option<Process>,
    port: Port,
    token: String,
    folder: TempDir,
}

impl ApiServer {
    fn new() -> Self {
        let (folder, token) = (TempDir::new().unwrap(), format!("{:032x}", rand::random::<u128>()));
        let pair = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
        let users = format!("{token},admin,admin,system:masters\n");
        for (name, text) in [("cert", pair.cert.pem()), ("key", pair.signing_key.serialize_pem()), ("users", users)] {
            fs::write(folder.path().join(name), text).unwrap();
        }
        Self { process: None, port: Port::reserve(), token, folder }
    }

    /// Starts kube-apiserver on `members`. Secrets are not cached, so that reads of their past reach the store.
    async fn start(&mut self, members: &[Member]) {
        let servers: Vec<_> = members.iter().map(|member| member.client_port.url().to_string()).collect();
        let flags = format!(
            "--etcd-servers={} --secure-port={} --bind-address=127.0.0.1 --advertise-address=127.0.0.1 \
             --endpoint-reconciler-type=none --cert-dir=. --tls-cert-file=cert --tls-private-key-file=key \
             --service-account-key-file=cert --service-account-signing-key-file=key --service-account-issuer=test \
             --service-cluster-ip-range=10.0.0.0/24 --token-auth-file=users --authorization-mode=RBAC \
             --watch-cache-sizes=secrets#0 --etcd-compaction-interval=0",
            servers.join(","),
            self.port.number,
        );
        let mut command = command(peer("kube-apiserver"));
        self.process = Some(Process::spawn(command.current_dir(self.folder.path()).args(flags.split(' '))));
        self.await_path("/readyz").await;
    }

    async fn await_path(&self, path: &str) {
        eventually(path, async || {
            tokio::time::sleep(10 * POLL_INTERVAL).await;
            self.send("GET", path, &Value::Null).await.filter(|(status, _)| *status == 200)
        })
        .await;
    }

    async fn send(&self, method: &str, path: &str, body: &Value) -> Option<(u16, Value)> {
        let connector =
            Connector::new(ClientTlsSettings { trust: Trust::Anyone, ..ClientTlsSettings::default() }).unwrap();
        let socket = Box::new(TcpStream::connect(self.port.address()).await.ok()?);
        let socket = TokioIo::new(connector.connect_for(&["http/1.1"], "127.0.0.1", socket).await.ok()?);
        let (mut sender, connection) = hyper::client::conn::http1::handshake(socket).await.ok()?;
        tokio::spawn(connection);
        let request = http::Request::builder().method(method).uri(path).header("host", "127.0.0.1");
        let request = request.header("authorization", format!("Bearer {}", self.token));
        let body = Full::<Bytes>::from(if body.is_null() { String::new() } else { body.to_string() });
        let response = sender.send_request(request.header("content-type", "application/json").body(body).unwrap());
        let (head, body) = response.await.ok()?.into_parts();
        Some((head.status.as_u16(), serde_json::from_slice(&body.collect().await.ok()?.to_bytes()).unwrap_or_default()))
    }

    /// Makes a request that must succeed. It retries on 429, which a resource answers while its cache is filling.
    async fn call(&self, method: &str, path: &str, body: &Value) -> Value {
        let attempt = async || Some(self.send(method, path, body).await.unwrap()).filter(|(status, _)| *status != 429);
        let (status, answer) = eventually(path, attempt).await;
        assert!(status < 300, "{method} {path}: {status} {answer}");
        answer
    }

    async fn get(&self, path: &str) -> Value {
        self.call("GET", path, &Value::Null).await
    }

    /// Every stored object of every kind, by its path.
    async fn objects(&self) -> BTreeMap<String, Value> {
        let (groups, mut objects) = (self.get("/apis").await, BTreeMap::new());
        let versions =
            list(&groups["groups"]).map(|group| format!("/apis/{}", text(&group["preferredVersion"]["groupVersion"])));
        for version in versions.chain(["/api/v1".to_owned()]) {
            let kinds = self.get(&version).await;
            for kind in list(&kinds["resources"]).filter(|kind| list(&kind["verbs"]).any(|verb| verb == "watch")) {
                let path = format!("{version}/{}", text(&kind["name"]));
                for object in list(&self.get(&path).await["items"]) {
                    let [namespace, name] = ["namespace", "name"].map(|field| text(&object["metadata"][field]));
                    objects.insert(format!("{path}/{namespace}/{name}"), object.clone());
                }
            }
        }
        objects
    }

    async fn fill(&self) {
        let named = |name: &str| json!({"metadata": {"name": name}});
        self.call("POST", "/api/v1/namespaces", &named("moved")).await;
        for (kind, number) in ["configmaps", "secrets"].into_iter().flat_map(|kind| (0..15).map(move |n| (kind, n))) {
            self.call("POST", &format!("{NAMESPACE}/{kind}"), &named(&format!("item-{number:02}"))).await;
        }
        let large = json!({"metadata": {"name": "item-00"}, "data": {"large": "x".repeat(1_000_000)}});
        self.call("PUT", &format!("{NAMESPACE}/configmaps/item-00"), &large).await;
        let event = json!({"metadata": {"name": "event"}, "involvedObject": {"name": "pod", "namespace": "moved"}});
        self.call("POST", &format!("{NAMESPACE}/events"), &event).await;

        let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
        let definition = json!({"metadata": {"name": "widgets.quorate.test"}, "spec": {
            "group": "quorate.test", "scope": "Namespaced", "names": {"plural": "widgets", "kind": "Widget"},
            "versions": [{"name": "v1", "served": true, "storage": true, "schema": schema}],
        }});
        self.call("POST", "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", &definition).await;
        self.await_widgets().await;
        let widget = json!({"apiVersion": "quorate.test/v1", "kind": "Widget", "metadata": {"name": "w"}, "size": 3});
        self.call("POST", WIDGETS, &widget).await;
    }

    async fn await_widgets(&self) {
        self.await_path(WIDGETS).await;
        self.await_path("/apis/quorate.test/v1").await;
        let listed = async || self.get("/apis").await.to_string().contains("quorate.test").then_some(());
        eventually("the group to be listed", listed).await;
    }
}

fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn version(object: &Value) -> i64 {
    text(&object["metadata"]["resourceVersion"]).parse().unwrap()
}

#[tokio::test]
async fn every_object_and_resource_version_survives_the_move() {
    let (mut etcd, mut api) = ([real_etcd(&[])], ApiServer::new());
    etcd[0].start();
    let theirs = etcd[0].client().await;
    api.start(&etcd).await;
    api.fill().await;
    let secrets = format!("{NAMESPACE}/secrets");
    let past = api.get(&secrets).await;
    api.call("DELETE", &format!("{secrets}/item-14"), &Value::Null).await;
    let before = api.objects().await;
    api.process = None;

    let stored = in_time("etcd's keys", theirs.call(RANGE, prefix("/"))).await.unwrap();
    let file = etcd[0].save(&[]).await;
    etcd[0].kill().await;
    let cluster = Cluster::start_from(&file, 3, &[]).await;
    let ours = cluster[0].client().await;

    // Leases may have ended meanwhile, so the keys are compared at the revision that etcd answered at.
    let revision = stored.header.unwrap().revision;
    let moved = ours.call(RANGE, RangeRequest { revision, ..prefix("/") }).await.unwrap();
    assert!(moved.kvs == stored.kvs && stored.kvs.len() > 200, "{} of {} keys", moved.kvs.len(), stored.kvs.len());
    let event = moved.kvs.iter().find(|kv| kv.key == "/registry/events/moved/event").unwrap();
    let lease = ours.call(LEASE_TIME_TO_LIVE, LeaseTimeToLiveRequest { id: event.lease, keys: true }).await.unwrap();
    assert!(lease.ttl > 0 && lease.keys.contains(&event.key));

    api.start(&cluster).await;
    api.await_widgets().await;
    let after = api.objects().await;
    assert_eq!(before.keys().filter(|path| path.contains("/moved/")).count(), 32, "the event is in two groups");
    // The apiserver renews its own lease, and may have set the status of its own objects since they were listed.
    for (path, old) in before.iter().filter(|(path, _)| !path.contains("/leases/")) {
        let new = after.get(path).unwrap_or_else(|| panic!("{path} is lost"));
        let rewritten = !path.contains("/moved") && version(new) > version(old);
        assert!(new == old || (rewritten && new["metadata"]["uid"] == old["metadata"]["uid"]), "{path} differs");
    }

    let exact = format!("{secrets}?resourceVersion={}&resourceVersionMatch=Exact", version(&past));
    assert_eq!((&api.get(&exact).await["items"], list(&past["items"]).count()), (&past["items"], 15));
    let mut widget = before["/apis/quorate.test/v1/widgets/moved/w"].clone();
    widget["size"] = 4.into();
    assert!(version(&api.call("PUT", &format!("{WIDGETS}/w"), &widget).await) > revision);
    assert_eq!(api.send("PUT", &format!("{WIDGETS}/w"), &widget).await.unwrap().0, 409);
}
