//! Patroni, with its Consul back end. The agent runs the HTTP checks of the services that Patroni registers.

use serde_json::json;

use super::host::Host;
use crate::patroni::{Patroni, Site};

#[tokio::test]
async fn patroni_outlives_a_member_and_switches_over() {
    let (mut host, site) = (Host::start().await, Site::new().await);
    let settings = json!({ "host": host.address(), "register_service": true, "service_check_interval": "1s" });
    let pair = Patroni::start_pair(&site, "consul", &settings).await;
    let [one, two] = pair.each_ref().map(Patroni::postgres_port);
    host.await_sole_instance("pets", "primary", one).await;
    host.await_sole_instance("pets", "replica", two).await;

    host.kill_leader().await;
    Patroni::switch_over(&pair).await;
    assert_eq!(host.api().get("/v1/kv/service/pets/leader?raw").await.text, "two");
    host.await_sole_instance("pets", "primary", two).await;
    host.await_sole_instance("pets", "replica", one).await;
}
