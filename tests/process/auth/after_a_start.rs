//! Auth on a member that has restarted, and has no leader to catch up with.

use quorate_state::methods::{AUTH_DISABLE, DEFRAGMENT, OVERVIEW, STATUS};
use quorate_state::proto::etcd::{AuthDisableRequest, DefragmentRequest, StatusRequest};
use quorate_state::proto::own::OverviewRequest;
use tonic::Code;

use crate::support::cluster::Cluster;
use crate::support::logins::{CHEAP_HASHES, enable_auth, log_in};
use crate::support::requests::assert_fails;

/// Regression: the member went by its snapshot, in which auth was still off, and answered anyone.
#[tokio::test]
async fn it_goes_by_the_last_switch_of_auth_in_its_log() {
    let mut cluster = Cluster::start(2, &[CHEAP_HASHES]).await;
    enable_auth(&cluster[0].client().await).await;
    cluster.kill_all().await;
    cluster[0].start();
    let (stranger, no_login) = (cluster[0].connect().await, "etcdserver: user name is empty");
    let (status, overview, defragment) = tokio::join!(
        stranger.call(STATUS, StatusRequest {}),
        stranger.call(OVERVIEW, OverviewRequest::default()),
        stranger.call(DEFRAGMENT, DefragmentRequest {}),
    );
    assert_fails(status, Code::InvalidArgument, no_login);
    assert_fails(overview, Code::InvalidArgument, no_login);
    assert_fails(defragment, Code::Unavailable, "etcdserver: request timed out");

    cluster[1].start().await_log("ready to serve").await;
    log_in(&stranger, "root").await.call(AUTH_DISABLE, AuthDisableRequest {}).await.unwrap();
    cluster.kill_all().await;
    cluster[0].start();
    let status = cluster[0].connect().await.call(STATUS, StatusRequest {}).await.unwrap();
    assert_eq!(status.errors, ["etcdserver: no leader"]);
}
