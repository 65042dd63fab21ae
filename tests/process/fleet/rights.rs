//! Who may have commands run, and whom an agent obeys.

use quorate::adapters::grpc::methods::ROLE_GRANT_PERMISSION;
use quorate::core::proto::authpb::{Permission, permission};
use quorate::core::proto::etcd::{AuthRoleGrantPermissionRequest, RangeRequest};

use super::script;
use crate::assert_mentions;
use crate::support::cluster::Member;
use crate::support::fleet::Desk;
use crate::support::logins::{CHEAP_HASHES, add_user, enable_auth, password_of};
use crate::support::ports::Port;
use crate::support::requests::prefix;
use crate::support::wait::eventually;

/// It listens on loopback all the same, and an agent never goes from plain text to TLS.
const FAR_AWAY: &str = "--advertise-client-urls=https://cluster.invalid:2379";

#[tokio::test]
async fn an_agent_refuses_an_open_cluster_and_with_its_own_role_cannot_write_a_spec() {
    let member = Member::start_sole(&[CHEAP_HASHES, FAR_AWAY]).await;
    let mut desk = Desk::at(&[&member]);
    assert_mentions(&desk.agent("a", "").process.failure().await, &["neither on loopback nor authenticated"]);
    let closed = Port::reserve();
    let mut unasked = desk.agent("a", &format!("--endpoints 0.0.0.0:{}", closed.number));
    assert_mentions(&unasked.process.failure().await, &["--allow-unauthenticated"]);
    desk.agent("bold", "--allow-unauthenticated --cpu 0 --ttl 2").process.await_log("is registered").await;

    let root = enable_auth(&member.client().await).await;
    add_user(&root, "agent", &["/quorate/hosts/", "/quorate/reports/", "/quorate/registry/"]).await;
    for RangeRequest { key, range_end, .. } in
        ["/quorate/placements/", "/quorate/rollouts/", "/quorate/service-lock"].map(prefix)
    {
        let perm = Some(Permission { perm_type: permission::Type::Read.into(), key, range_end });
        root.call(ROLE_GRANT_PERMISSION, AuthRoleGrantPermissionRequest { name: "agent".into(), perm }).await.unwrap();
    }
    add_user(&root, "owner", &["/quorate/services/web"]).await;
    let login = |name: &str| Some(format!("{name}:{}", password_of(name)));
    desk.user = login("agent");
    let agent = desk.agent("a", "--ttl 600");

    desk.user = login("owner");
    desk.apply(&script("env; exec sleep 600", "resources.cpu = 0.1")).await;
    desk.run("service wait web").await;
    let log =
        eventually("a log", async || Some(desk.run("service logs web").await).filter(|log| log.contains("PORT=")))
            .await;
    assert!(!log.contains("sesame") && !agent.process.stderr().contains("may write specs"));

    desk.user = login("agent");
    for words in ["service apply web.toml", "service stop web", "service logs web", "service lock", "host drain a"] {
        assert_mentions(&desk.refusal(words).await, &["permission denied"]);
    }
    desk.user = login("root");
    desk.agent("mighty", "--cpu 0").process.await_log("may write specs").await;
}
