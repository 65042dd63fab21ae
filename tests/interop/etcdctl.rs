//! Real etcdctl against each member of a cluster.

use std::io::{Seek, Write};
use std::process::Command;

use quorate_state::methods::RANGE;

use crate::peer;
use crate::support::cluster::{Cluster, Member};
use crate::support::process::{Process, command, output_of};
use crate::support::requests::{get, key};
use crate::support::wait::eventually;

struct Etcdctl<'a>(&'a Member);

impl Etcdctl<'_> {
    fn command(&self, words: &str) -> Command {
        let mut command = command(peer("etcdctl"));
        command.args(["--endpoints", &self.0.client_port.url().to_string()]);
        command.args(["--dial-timeout=60s", "--command-timeout=60s"]).args(words.split(' '));
        command
    }

    async fn run(&self, words: &str) -> String {
        output_of(&mut self.command(words)).await
    }

    async fn txn(&self, script: &str) -> String {
        let mut input = tempfile::tempfile().unwrap();
        input.write_all(script.as_bytes()).and_then(|()| input.rewind()).unwrap();
        output_of(self.command("txn").stdin(input)).await
    }

    async fn assert_fails(&self, words: &str, error: &str) {
        let mut process = Process::spawn(&mut self.command(words));
        assert!(!process.exit().await.success(), "{words}");
        assert!(process.stderr().contains(error), "{words}");
    }

    async fn revision(&self) -> i64 {
        self.0.client().await.call(RANGE, key("any")).await.unwrap().header.unwrap().revision
    }

    async fn grant(&self, ttl: u32) -> String {
        let output = self.run(&format!("lease grant {ttl}")).await;
        let id =
            output.strip_prefix("lease ").and_then(|rest| rest.strip_suffix(&format!(" granted with TTL({ttl}s)\n")));
        id.expect(&output).to_owned()
    }
}

async fn on_each_member(scenario: impl AsyncFn(Etcdctl<'_>)) {
    let cluster = Cluster::start(3, &[]).await;
    for member in cluster.iter() {
        scenario(Etcdctl(member)).await;
    }
    cluster.assert_members_agree().await;
}

#[tokio::test]
async fn put_get_and_del() {
    on_each_member(async |etcdctl| {
        assert_eq!(etcdctl.run("put k/a 1").await, "OK\n");
        assert_eq!(etcdctl.run("put k/b 2").await, "OK\n");
        assert_eq!(etcdctl.run("put k/a 3 --prev-kv").await, "OK\nk/a\n1\n");
        assert_eq!(etcdctl.run("get k/ --prefix").await, "k/a\n3\nk/b\n2\n");
        assert_eq!(etcdctl.run("get k/ --prefix --sort-by=VALUE --limit=1 --consistency=s").await, "k/b\n2\n");
        assert_eq!(etcdctl.run("del k/ --prefix").await, "2\n");
        assert_eq!(etcdctl.run("get k/a").await, "");
    })
    .await;
}

#[tokio::test]
async fn txn() {
    on_each_member(async |etcdctl| {
        let claim = "create(\"lock\") = \"0\"\n\nput lock mine\n\nget lock\n\n";
        assert_eq!(etcdctl.txn(claim).await, "SUCCESS\n\nOK\n");
        assert_eq!(etcdctl.txn(claim).await, "FAILURE\n\nlock\nmine\n");
        assert_eq!(etcdctl.txn("value(\"lock\") = \"mine\"\n\ndel lock\n\n\n").await, "SUCCESS\n\n1\n");
    })
    .await;
}

#[tokio::test]
async fn watch() {
    on_each_member(async |etcdctl| {
        etcdctl.run("put w/a past").await;
        let words = format!("watch w/ --prefix --prev-kv --rev={}", etcdctl.revision().await);
        let watch = Process::spawn(&mut etcdctl.command(&words));
        watch.await_output("past\n").await;
        etcdctl.run("put w/a live").await;
        etcdctl.run("del w/a").await;
        watch.await_output("DELETE\nw/a\nlive\nw/a\n\n").await;
        assert_eq!(watch.stdout(), "PUT\nw/a\npast\nPUT\nw/a\npast\nw/a\nlive\nDELETE\nw/a\nlive\nw/a\n\n");
    })
    .await;
}

#[tokio::test]
async fn lease() {
    on_each_member(async |etcdctl| {
        let id = etcdctl.grant(600).await;
        etcdctl.run(&format!("put held v --lease={id}")).await;
        let renewed = etcdctl.run(&format!("lease keep-alive {id} --once")).await;
        assert_eq!(renewed, format!("lease {id} keepalived with TTL(600)\n"));
        assert!(etcdctl.run(&format!("lease timetolive {id} --keys")).await.ends_with("attached keys([held])\n"));
        assert_eq!(etcdctl.run("lease list").await, format!("found 1 leases\n{id}\n"));
        assert_eq!(etcdctl.run(&format!("lease revoke {id}")).await, format!("lease {id} revoked\n"));
        assert_eq!(etcdctl.run("get held").await, "");
        etcdctl.assert_fails(&format!("put held v --lease={id}"), "etcdserver: requested lease not found").await;

        // On a slow machine the lease can end before the key is put.
        let id = eventually("a key to be put on a short lease", async || {
            let id = etcdctl.grant(2).await;
            let status = Process::spawn(&mut etcdctl.command(&format!("put brief v --lease={id}"))).exit().await;
            status.success().then_some(id)
        })
        .await;
        let client = etcdctl.0.client().await;
        eventually("the key to expire", async || get(&client, "brief").await.is_none().then_some(())).await;
        assert_eq!(etcdctl.run(&format!("lease timetolive {id}")).await, format!("lease {id} already expired\n"));
    })
    .await;
}

#[tokio::test]
async fn compaction() {
    const COMPACTED: &str = "etcdserver: mvcc: required revision has been compacted";
    on_each_member(async |etcdctl| {
        etcdctl.run("put c old").await;
        etcdctl.run("put c new").await;
        let new = etcdctl.revision().await;
        let old = new - 1;
        assert_eq!(etcdctl.run(&format!("get c --rev={old}")).await, "c\nold\n");
        assert_eq!(etcdctl.run(&format!("compaction {new} --physical")).await, format!("compacted revision {new}\n"));
        assert_eq!(etcdctl.run(&format!("get c --rev={new}")).await, "c\nnew\n");
        etcdctl.assert_fails(&format!("get c --rev={old}"), COMPACTED).await;
        etcdctl.assert_fails(&format!("watch c --rev={old}"), COMPACTED).await;
        etcdctl.assert_fails(&format!("compaction {}", new + 1), "required revision is a future revision").await;
    })
    .await;
}

#[tokio::test]
async fn member_list_and_endpoint_status() {
    on_each_member(async |etcdctl| {
        let Member { name, peer_port, client_port, .. } = etcdctl.0;
        let members = etcdctl.run("member list").await;
        assert_eq!(members.lines().count(), 3);
        let own_line = format!("started, {name}, {}, {}, false\n", peer_port.url(), client_port.url());
        assert!(members.contains(&own_line), "{members}");
        let status = etcdctl.run("endpoint status").await;
        let id = etcdctl.0.status().await.header.unwrap().member_id;
        assert!(status.contains(&format!(", {id:x}, 3.7.0, ")), "{status}");
    })
    .await;
}

/// Regression: etcdctl saved whatever the member had, and exited with 0. The member must not answer `Unavailable`
/// either, since etcdctl then never exits.
#[tokio::test]
async fn a_backup_from_a_member_without_a_quorum_fails() {
    let mut cluster = Cluster::start(2, &[]).await;
    cluster[1].kill().await;
    let file = cluster[0].data_dir.with_file_name("backup.db");
    let mut save = Process::spawn(Etcdctl(&cluster[0]).command("snapshot save").arg(&file));
    assert!(!save.exit().await.success() && !file.exists());
    assert!(save.stderr().contains("this member has no quorum"), "{}", save.stderr());
}
