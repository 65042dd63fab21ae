//! The JSON gateway, as clients without gRPC use it.

use serde_json::{Value, json};

use crate::assert_mentions;
use crate::support::cluster::{Cluster, Member};
use crate::support::http::Exchange;
use crate::support::requests::{get, put};
use crate::support::wait::eventually;

/// Posts JSON to the gateway. Returns the response without its header, whose ids vary.
async fn call(member: &Member, path: &str, body: &str) -> Value {
    let reply = member.post(path, body).await;
    assert_eq!((reply.status, reply.header("content-type")), (200, Some("application/json")), "{reply:?}");
    let mut response = reply.json();
    assert!(response.as_object_mut().unwrap().remove("header").unwrap()["member_id"].is_string());
    response
}

async fn next_line(stream: &mut Exchange) -> Value {
    let chunk = stream.chunk().await.expect("the stream goes on");
    assert_eq!(chunk.find('\n'), Some(chunk.len() - 1), "a chunk is one line");
    serde_json::from_str(&chunk).unwrap()
}

#[tokio::test]
async fn json_is_read_leniently_and_written_as_etcd_writes_it() {
    let member = Member::start_sole(&[]).await;
    let id = "9007199254740993";
    let granted = call(&member, "/v3/lease/grant", &format!(r#"{{"ID": {id}, "TTL": "600"}}"#)).await;
    assert_eq!(granted, json!({"ID": id, "TTL": "600"}));

    let url_safe_and_unpadded = json!({"key": "aw", "value": "-_8", "lease": id, "unknown": [{"}": "\"{\\"}]});
    assert_eq!(call(&member, "/v3beta/kv/put", &url_safe_and_unpadded.to_string()).await, json!({}));
    assert_eq!(get(&member.client().await, "k").await.unwrap(), [0xfb, 0xff].as_slice());
    let kv = json!({"key": "aw==", "create_revision": "2", "mod_revision": "2", "version": "1", "value": "+/8=", "lease": id});
    let range = r#" {"key": "AA==", "rangeEnd": "AA==", "sort_order": "DESCEND", "sort_target": 3, "limit": null} "#;
    assert_eq!(call(&member, "/v3/kv/range", range).await, json!({"kvs": [kv], "count": "1"}));

    let create = json!({
        "compare": [{"key": "bg==", "target": "CREATE", "create_revision": 0}],
        "success": [{"request_put": {"key": "bg=="}}],
    });
    let created = json!({"succeeded": true, "responses": [{"response_put": {"header": {"revision": "3"}}}]});
    assert_eq!(call(&member, "/v3/kv/txn", &create.to_string()).await, created);
    assert_eq!(call(&member, "/v3/kv/txn", &create.to_string()).await, json!({}));

    assert_eq!(
        call(&member, "/v3/cluster/member/list", "").await["members"][0]["clientURLs"][0],
        member.client_port.url().to_string()
    );
    assert!(call(&member, "/v3/maintenance/status", "").await["dbSize"].is_string());
    assert_eq!(call(&member, "/v3/kv/lease/revoke", &json!({"ID": id}).to_string()).await, json!({}));
    assert_eq!(get(&member.client().await, "k").await, None);
}

#[tokio::test]
async fn a_refusal_has_its_status_code_and_cause() {
    let member = Member::start_sole(&["--max-request-bytes=1024"]).await;
    let put_of = |base64_bytes| json!({"key": "aw==", "value": "A".repeat(base64_bytes)}).to_string();
    let deep = r#"{"success":[{"request_txn":"#.repeat(2000) + "{}" + &"}]}".repeat(2000);
    for (path, body, status, code, cause) in [
        ("/v3/kv/range", "", 400, 3, "etcdserver: key is not provided"),
        ("/v3/kv/range", r#"{"key": "aw==", "revision": 9}"#, 400, 11, "required revision is a future revision"),
        ("/v3/lease/revoke", r#"{"ID": 1}"#, 404, 5, "etcdserver: requested lease not found"),
        ("/v3/kv/nothing", "", 404, 5, "Not Found"),
        ("/v3/kv/put", r#"{"key": "aw==""#, 400, 3, "ends in the middle"),
        ("/v3/kv/put", r#"{"key": "aw=="}{"key": "aw=="}"#, 400, 3, "goes on after"),
        ("/v3/kv/put", "}", 400, 3, "must be a JSON object"),
        ("/v3/kv/put", r#"{"key": "not base64!"}"#, 400, 3, "base64"),
        ("/v3/kv/put", r#"{"key": "aw==", "prev_kv": "yes"}"#, 400, 3, "not a valid PutRequest"),
        ("/v3/lease/grant", r#"{"TTL": 99999999999999999999}"#, 400, 3, "not a valid LeaseGrantRequest"),
        ("/v3/kv/txn", &deep, 400, 3, "recursion limit"),
        ("/v3/kv/put", &put_of(2000), 400, 3, "etcdserver: request is too large"),
        ("/v3/kv/put", &put_of(800_000), 429, 8, "larger than max"),
        ("/v3/kv/put", &put_of(1_050_624), 429, 8, "--max-request-bytes"),
    ] {
        let reply = member.post(path, body).await;
        let error = reply.json();
        assert_eq!((reply.status, &error["code"], &error["error"]), (status, &json!(code), &error["message"]));
        assert_mentions(error["message"].as_str().unwrap(), &[cause]);
    }
    assert_eq!(member.get("/v3/kv/put").await.status, 501);
    assert_eq!(get(&member.client().await, "k").await, None);
}

#[tokio::test]
async fn a_watch_outlives_its_request_and_sends_each_response_as_one_chunk() {
    let mut member = Member::start_sole(&[]).await;
    let create = r#"{"create_request": {"key": "aw=="}}"#;
    let mut watch = Exchange::begin(&member.client_port, "POST /v3/watch", &[], Some(create)).await;
    assert_eq!(watch.head().await.status, 200);
    assert_eq!(next_line(&mut watch).await["result"]["created"], true);

    put(&member.client().await, "k", vec![0; 3 << 18]).await;
    assert!(next_line(&mut watch).await["result"]["events"][0]["kv"]["value"] == "A".repeat(1 << 20));
    call(&member, "/v3/kv/deleterange", r#"{"key": "aw=="}"#).await;
    let deletion = json!([{"type": "DELETE", "kv": {"key": "aw==", "mod_revision": "3"}}]);
    assert_eq!(next_line(&mut watch).await["result"]["events"], deletion);

    member.stop().await;
    let error = &next_line(&mut watch).await["error"];
    assert_eq!((&error["grpc_code"], &error["http_code"]), (&json!(14), &json!(503)));
    assert_eq!(watch.chunk().await, None);
}

#[tokio::test]
async fn a_stream_answers_requests_as_they_arrive_until_a_bad_one() {
    let member = Member::start_sole(&[]).await;
    call(&member, "/v3/lease/grant", r#"{"ID": 7, "TTL": 600}"#).await;
    let mut renewals = Exchange::begin(&member.client_port, "POST /v3/lease/keepalive", &[], None).await;
    renewals.send_chunk("{\"ID\": 7}\n{\"I").await;
    assert_eq!(renewals.head().await.status, 200);
    assert_eq!(next_line(&mut renewals).await["result"]["TTL"], "600");
    renewals.send_chunk("D\": 8}").await;
    assert_eq!(next_line(&mut renewals).await["result"]["ID"], "8");
    renewals.send_chunk(r#"{"ID": true}"#).await;
    assert_eq!(next_line(&mut renewals).await["error"]["code"], 3);
    assert_eq!(renewals.chunk().await, None);

    assert_eq!(member.post("/v3/lease/keepalive", r#"{"ID": 7}"#).await.json()["result"]["ID"], "7");
    let refused = member.post("/v3/watch", "{").await;
    assert_eq!((refused.status, &refused.json()["error"]["code"]), (400, &json!(3)));
}

#[tokio::test]
async fn a_client_can_insist_on_a_leader() {
    let mut cluster = Cluster::new(3, &["--heartbeat-interval=10", "--election-timeout=50"]);
    cluster[0].start();
    cluster[0].connect().await;
    let refusal = eventually("the member to give up on a leader", async || {
        let reply = cluster[0].http("POST /v3/maintenance/status", &["Grpc-Metadata-hasleader: true"], "").await;
        (reply.status != 200).then_some(reply)
    })
    .await;
    assert_eq!((refusal.status, &refusal.json()["message"]), (503, &json!("etcdserver: no leader")));
    assert_eq!(cluster[0].post("/v3/maintenance/status", "").await.status, 200);
}
