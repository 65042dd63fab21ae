//! Quorate's gRPC proxy between real etcd and etcdctl.

use crate::support::cluster::Member;
use crate::support::process::{Process, command};
use crate::support::proxy::spawn_proxy;
use crate::support::requests::put;
use crate::support::wait::eventually;
use crate::{ctl, peer, real_etcd};

fn watcher(proxy: &Member, from: i64) -> Process {
    let endpoint = proxy.client_port.url().to_string();
    let words = ["--dial-timeout=60s", "--endpoints", &endpoint, "watch", "hot", &format!("--rev={from}")];
    Process::spawn(command(peer("etcdctl")).args(words))
}

#[tokio::test]
async fn it_shares_watches_on_etcd_and_keeps_them_through_a_restart() {
    let mut etcd = real_etcd(&["--unsafe-no-fsync=false"]);
    etcd.start();
    let proxy = spawn_proxy(&[&etcd], &["--namespace=t/", "--resolver-prefix=p", "--resolver-ttl=600"]);
    let first = put(&proxy.client().await, "hot", "one").await;
    let watchers = [(); 4].map(|()| watcher(&proxy, first));
    ctl(&etcd, "put t/hot two").await;
    for watcher in &watchers {
        watcher.await_output("two").await;
    }
    // etcd has three watches: the shared one, and two for the proxy's registration and its list of proxies.
    let is_shared = async || (etcd.gauge("etcd_debugging_mvcc_watcher_total").await == 3).then_some(());
    eventually("the watches to be shared", is_shared).await;

    etcd.kill().await;
    etcd.start();
    put(&etcd.client().await, "t/hot", "three").await;
    for watcher in &watchers {
        watcher.await_output("three").await;
        assert_eq!(watcher.stdout(), "PUT\nhot\none\nPUT\nhot\ntwo\nPUT\nhot\nthree\n");
    }
    assert!(ctl(&proxy, "member list").await.contains(&proxy.client_port.address().to_string()));
    assert!(ctl(&proxy, "lock mutex /bin/echo inside").await.contains("inside"));
    let plain = spawn_proxy(&[&etcd], &[]);
    let backup = tempfile::tempdir().unwrap();
    assert!(ctl(&plain, &format!("snapshot save {}/b.db", backup.path().display())).await.contains("saved"));
}
