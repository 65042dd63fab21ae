//! Behaviour that depends on the gRPC metadata `client-api-version`.

use quorate_state::methods::{MEMBER_ADD, PUT, RANGE, WATCH};
use quorate_state::proto::etcd::{MemberAddRequest, RangeRequest, WatchRequest};
use tonic::Code;

use super::{Client, framed, member_and_proxy};
use crate::support::cluster::Member;
use crate::support::requests::{key, pair};
use crate::support::wait::eventually;

const VERSION: &str = "client-api-version";

/// Regression: etcd's Go client 3.6 retries a write elsewhere only after `FailedPrecondition`, but got `Unavailable`.
#[tokio::test]
async fn a_learner_refuses_with_the_code_that_the_client_retries_on() {
    let voter = Member::start_sole(&[]).await;
    let mut learner = Member::new("new".to_owned(), &["--initial-cluster-state=existing"]);
    learner.founders = format!("{},new={}", voter.founders, learner.peer_port.url());
    let addition = MemberAddRequest { peer_ur_ls: vec![learner.peer_port.url().to_string()], is_learner: true };
    voter.client().await.call(MEMBER_ADD, addition).await.unwrap();
    learner.start();
    let stale = RangeRequest { serializable: true, ..key("key") };
    eventually("a read", async || learner.connect().await.call(RANGE, stale.clone()).await.ok()).await;

    let (client, refusal) = (Client::of(&learner).await, "etcdserver: rpc not supported for learner".to_owned());
    let (old, new) = (Code::Unavailable, Code::FailedPrecondition);
    for (version, code) in [("", old), ("unknown", old), ("3.4", old), ("3.5", old), ("3.6", new), ("3.10.1", new)] {
        let metadata = [(VERSION, version.as_bytes())];
        let put = client.call(PUT.path, &metadata, framed(&pair("key", "value"))).await;
        assert_eq!(put.status().await, (code, refusal.clone()), "{version}");
        // A watch keeps the old code, since after any other every Go client gives it up for good.
        let watch = client.call(WATCH.path, &metadata, framed(&WatchRequest::default())).await;
        assert_eq!(watch.status().await, (old, refusal.clone()), "{version}");
    }
}

#[tokio::test]
async fn versions_are_counted_and_must_be_text() {
    for server in &member_and_proxy(&[]).await {
        let client = Client::of(server).await;
        let status =
            async |version| client.call(RANGE.path, &[(VERSION, version)], framed(&key("any"))).await.status().await;
        assert_eq!(
            status(b"3.\xff").await,
            (Code::InvalidArgument, "etcdserver: invalid client api version".to_owned())
        );
        assert_eq!(status(b"3.7").await.0, Code::Ok);
        assert_eq!(
            server.gauge("etcd_server_client_requests_total{client_api_version=\"3.7\",type=\"unary\"}").await,
            1
        );
    }
}
