//! What a proxy answers to MemberList.

use quorate_state::methods::{DELETE_RANGE, MEMBER_LIST};
use quorate_state::proto::etcd::{DeleteRangeRequest, MemberListRequest};

use crate::support::cluster::Member;
use crate::support::logins::{CHEAP_HASHES, enable_auth};
use crate::support::proxy::spawn_proxy;
use crate::support::requests::put;
use crate::support::wait::eventually;

const REGISTER: [&str; 2] = ["--resolver-prefix=p", "--resolver-ttl=600"];

async fn await_list(proxy: &Member, expected: &[(&str, &str)]) {
    eventually(&format!("the list {expected:?}"), async || {
        let members = proxy.connect().await.call(MEMBER_LIST, MemberListRequest::default()).await.ok()?.members;
        members
            .iter()
            .map(|member| (&member.name[..], &member.client_ur_ls[0][..]))
            .eq(expected.iter().copied())
            .then_some(())
    })
    .await;
}

fn host_name() -> String {
    std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap().trim().to_owned()
}

#[tokio::test]
async fn registered_proxies_are_listed_until_they_go_and_a_bad_record_hides_none() {
    let mut member = Member::start_sole(&[]).await;
    let (client, host) = (member.client().await, host_name());
    put(&client, "p/bad", "{").await;
    put(&client, "p/c", r#"{"Addr":"c:1","Metadata":"{\"name\":\"far\"}"}"#).await;
    let [mut a, mut b] =
        ["a:1", "b:1"].map(|url| spawn_proxy(&[&member], &[REGISTER[0], REGISTER[1], "--advertise-client-url", url]));
    await_list(&a, &[(&host, "a:1"), (&host, "b:1"), ("far", "c:1")]).await;
    b.stop().await;
    await_list(&a, &[(&host, "a:1"), ("far", "c:1")]).await;

    member.kill().await;
    member.start();
    member
        .client()
        .await
        .call(DELETE_RANGE, DeleteRangeRequest { key: "p/c".into(), ..Default::default() })
        .await
        .unwrap();
    await_list(&a, &[(&host, "a:1")]).await;
    assert_eq!(a.process().stderr().matches("skipping the record \"p/bad\"").count(), 1);
}

#[tokio::test]
async fn it_lists_itself_with_no_prefix_or_before_it_is_registered_and_the_cluster_with_no_url() {
    let member = Member::start_sole(&[CHEAP_HASHES]).await;
    let silent = spawn_proxy(&[&member], &["--advertise-client-url="]);
    await_list(&silent, &[("m0", &member.client_port.url().to_string())]).await;

    enable_auth(&member.client().await).await;
    let (plain, mut refused) = (spawn_proxy(&[&member], &[]), spawn_proxy(&[&member], &REGISTER));
    refused.process().await_log("cannot register yet: etcdserver: user name is empty").await;
    for proxy in [plain, refused] {
        await_list(&proxy, &[(&host_name(), &proxy.client_port.address().to_string())]).await;
    }
}
