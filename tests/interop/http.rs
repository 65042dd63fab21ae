//! The same JSON goes to etcd's gateway and to Quorate's, and the answers have to be equal.

use quorate::http::gateway_routes;
use serde_json::Value;

use crate::peer;
use crate::support::cluster::Member;
use crate::support::http::Exchange;

/// The fields that are not compared. The first three differ between any two clusters. `error` repeats `message`, and
/// etcd has dropped it.
const UNCOMPARED: [&str; 4] = ["cluster_id", "member_id", "raft_term", "error"];

/// The requests to send. Each line is a route and a body, and the keys are a, b and c.
const SCRIPT: &str = r#"
    kv/range
    kv/nothing {}
    lease/grant {"ID": 9007199254740993, "TTL": "600"}
    lease/grant {"ID": "9007199254740993", "TTL": 600}
    lease/grant {"ID": -5, "TTL": 6e2}
    lease/grant {"ID": 6, "TTL": 9000000001}
    kv/put {"key": "YQ", "value": "-_8", "lease": "9007199254740993", "unknown": {"x": [1]}}
    kv/put {"key": "YQ==", "value": "", "prevKv": true, "ignore_lease": true}
    kv/put {"key": "Yg==", "value": "eA==", "lease": null}
    kv/put {"key": "Yw==", "lease": 4}
    kv/put {"key": "Yw==", "ignore_value": true}
    kv/range {"key": "AA==", "range_end": "AA=="}
    kv/range {"key": "AA==", "rangeEnd": "AA==", "limit": 1.0, "sort_order": "DESCEND", "sortTarget": 3}
    kv/range {"key": "AA==", "range_end": "AA==", "keys_only": true, "sort_order": "SIDEWAYS"}
    kv/range {"key": "AA==", "range_end": "AA==", "count_only": true}
    kv/range {"key": "YQ==", "revision": "2"}
    kv/range {"key": "YQ==", "revision": 99}
    kv/txn {}
    kv/txn {"compare": [{"key": "Yw==", "target": "CREATE", "create_revision": 0}], "success": [{"requestPut": {"key": "Yw=="}}, {"request_txn": {}}]}
    kv/txn {"compare": [{"key": "Yg==", "target": 3, "result": "NOT_EQUAL", "value": "eA=="}], "failure": [{"request_range": {"key": "Yg=="}}]}
    kv/txn {"success": [{"request_put": {"key": "Yw=="}}, {"request_put": {"key": "Yw=="}}]}
    kv/deleterange {"key": "Yg==", "range_end": "AA==", "prev_kv": true}
    lease/keepalive {"ID": -5}
    lease/keepalive {"ID": 1}
    kv/lease/revoke {"ID": -5}
    lease/revoke {"ID": -5}
    lease/timetolive {"ID": -5}
    kv/lease/leases
    kv/compaction {"revision": 3, "physical": true}
    kv/range {"key": "YQ==", "revision": 2}
    maintenance/alarm {"action": "ACTIVATE", "alarm": "NOSPACE", "memberID": "18446744073709551615"}
    kv/put {"key": "YQ=="}
    maintenance/alarm {}
"#;

async fn start_both() -> [Member; 2] {
    let mut etcd = Member::sole(&["--unsafe-no-fsync", "--log-level=error"]);
    etcd.program = peer("etcd");
    etcd.start();
    etcd.client().await;
    [etcd, Member::start_sole(&[]).await]
}

pub fn comparable(mut value: Value) -> Value {
    if let Some(fields) = value.as_object_mut() {
        fields.retain(|name, _| !UNCOMPARED.contains(&name.as_str()));
        fields.values_mut().for_each(|field| *field = comparable(field.take()));
    }
    value
}

/// Returns the statuses and bodies for `SCRIPT`, for a watch of its writes, and for the health probes under its alarm.
async fn transcript(member: &Member) -> Vec<(&'static str, u16, Value)> {
    let mut transcript = Vec::new();
    for line in SCRIPT.trim().lines().map(str::trim) {
        let (route, body) = line.split_once(' ').unwrap_or((line, ""));
        let reply = member.post(&format!("/v3/{route}"), body).await;
        transcript.push((line, reply.status, comparable(reply.json())));
    }

    let create = r#"{"create_request": {"key": "AA==", "range_end": "AA==", "start_revision": 4, "prev_kv": true}}"#;
    let mut watch = Exchange::begin(&member.client_port, "POST /v3beta/watch", &[], Some(create)).await;
    let status = watch.head().await.status;
    for step in ["the watch's creation", "the watch's events"] {
        transcript.push((step, status, comparable(serde_json::from_str(&watch.chunk().await.unwrap()).unwrap())));
    }

    for path in ["/health", "/health?exclude=NOSPACE", "/livez?verbose", "/readyz", "/readyz/non_learner", "/readyz/x"]
    {
        let reply = member.get(path).await;
        transcript.push((path, reply.status, reply.text.trim_end().into()));
    }
    transcript
}

#[tokio::test]
async fn the_gateway_and_the_probes_answer_as_etcds_do() {
    let [etcd, quorate] = start_both().await;
    for (mut expected, actual) in transcript(&etcd).await.into_iter().zip(transcript(&quorate).await) {
        // etcd names its current revision in this header, and a client that resumed from it would miss the events.
        if expected.0 == "the watch's creation" {
            expected.2["result"]["header"]["revision"] = "3".into();
        }
        assert_eq!(actual, expected);
    }

    // A GET gives 501 only on a route that exists. Any other route is not found.
    for (route, _) in gateway_routes().filter(|(_, method)| !method.starts_with("/quorate.")) {
        for member in [&etcd, &quorate] {
            assert_eq!(member.get(&format!("/v3/{route}")).await.status, 501, "{route} of {:?}", member.program);
        }
    }
}
