//! Patroni, with its ZooKeeper back end.

use serde_json::json;

use crate::patroni::{Patroni, Site};
use crate::support::cluster::Cluster;

#[tokio::test]
async fn patroni_outlives_a_member_and_switches_over() {
    let (mut cluster, site) = (Cluster::start_with_zookeeper(3, &[]).await, Site::new().await);
    let hosts = Vec::from_iter(cluster.iter().map(|member| member.zookeeper_port.address()));
    let pair = Patroni::start_pair(&site, "zookeeper", &json!({ "hosts": hosts })).await;

    let leader = cluster.leader().await;
    cluster[leader].kill().await;
    Patroni::switch_over(&pair).await;
    let holder = cluster[(leader + 1) % 3].session().await.get("/service/pets/leader").await.unwrap();
    assert_eq!(holder.0.unwrap(), "two");
}
