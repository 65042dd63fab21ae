//! Health, liveness and readiness, over HTTP and gRPC.

use quorate_state::methods::Method;
use serde_json::json;
use tonic::Code;

use crate::assert_mentions;
use crate::support::cluster::{Cluster, Member};
use crate::support::requests::assert_fails;
use crate::support::wait::{eventually, in_time};

const GRPC_CHECK: Method<String, i32> = Method::at("/grpc.health.v1.Health/Check");
const GRPC_WATCH: Method<String, i32> = Method::at("/grpc.health.v1.Health/Watch");
const SERVING: i32 = 1;
const NOT_SERVING: i32 = 2;

async fn statuses<const N: usize>(member: &Member, paths: [&str; N]) -> [u16; N] {
    let mut statuses = [0; N];
    for (status, path) in statuses.iter_mut().zip(paths) {
        *status = member.get(path).await.status;
    }
    statuses
}

#[tokio::test]
async fn alarms_show_where_they_do_in_etcd() {
    let member = Member::start_sole(&["--election-timeout=30000"]).await;
    assert_eq!(member.get("/health").await.text, r#"{"health":"true","reason":""}"#);
    assert_eq!(member.get("/readyz").await.text, "ok\n");
    assert_eq!(member.get("/livez?verbose").await.text, "[+]serializable_read ok\nok\n");
    assert_eq!(member.get("/readyz/non_learner?verbose").await.text, "[+]non_learner ok\nok\n");
    assert_eq!(statuses(&member, ["/readyz/nothing", "/health/x", "/"]).await, [404; 3]);
    assert_eq!(member.post("/health", "").await.status, 405);
    let version = member.get("/version").await.json();
    assert_eq!([&version["etcdserver"], &version["quorate"]], ["3.7.0", env!("CARGO_PKG_VERSION")]);

    let raise = async |alarm| {
        let request = json!({"action": "ACTIVATE", "alarm": alarm, "memberID": 1}).to_string();
        assert_eq!(member.post("/v3/maintenance/alarm", &request).await.status, 200);
    };
    let paths = ["/health", "/health?exclude=NOSPACE", "/livez", "/readyz", "/readyz?exclude=data_corruption"];
    raise("NOSPACE").await;
    assert_eq!(member.get("/health").await.json(), json!({"health": "false", "reason": "ALARM NOSPACE"}));
    assert_eq!(statuses(&member, paths).await, [503, 200, 200, 200, 200]);
    let escaped = ["/health?exclude=NO%53PACE", "/health?%65xclude=NOSPACE", "/health?exclude=NOSPACE%26x"];
    assert_eq!(statuses(&member, escaped).await, [200, 200, 503]);
    raise("CORRUPT").await;
    assert_eq!(statuses(&member, paths).await, [503, 503, 200, 503, 200]);
}

#[tokio::test]
async fn without_a_quorum_a_member_is_live_but_not_ready() {
    let mut cluster = Cluster::start(3, &[]).await;
    let paths = ["/livez", "/health?serializable=true", "/health", "/readyz", "/readyz/serializable_read"];
    cluster[1].kill().await;
    cluster[2].kill().await;
    assert_eq!(statuses(&cluster[0], paths).await, [200, 200, 503, 503, 200]);

    // A liveness probe that failed now would have the member restarted again and again.
    cluster[0].kill().await;
    cluster[0].start();
    let connection = cluster[0].connect().await;
    assert_eq!(statuses(&cluster[0], paths).await, [200, 200, 503, 503, 503]);
    assert_mentions(&cluster[0].get("/readyz").await.text, &["[-]linearizable_read failed", "[+]non_learner ok"]);
    assert_eq!(connection.call(GRPC_CHECK, String::new()).await.unwrap(), SERVING);

    cluster.start_all().await;
    eventually("readiness", async || (statuses(&cluster[0], paths).await == [200; 5]).then_some(())).await;
}

#[tokio::test]
async fn grpc_health_tells_of_a_stop() {
    let mut member = Member::start_sole(&[]).await;
    let client = member.client().await;
    assert_fails(client.call(GRPC_CHECK, "other".to_owned()).await, Code::NotFound, "unknown service");
    let mut changes = client.stream(GRPC_WATCH, futures_util::stream::iter([String::new()])).await.unwrap();
    assert_eq!(in_time("the first status", changes.message()).await.unwrap(), Some(SERVING));
    member.stop().await;
    assert_eq!(in_time("the last status", changes.message()).await.unwrap(), Some(NOT_SERVING));
}
