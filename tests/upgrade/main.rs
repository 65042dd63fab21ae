//! Rolls a cluster from the last release to this build. `just upgrade` builds that release, and runs this.

mod consul;
#[path = "../support/mod.rs"]
mod support;

use std::path::{Path, PathBuf};

use quorate_log::versions::PROTOCOL;
use quorate_state::methods::{LEASE_GRANT, OVERVIEW, PUT};
use quorate_state::proto::etcd::{LeaseGrantRequest, PutRequest};
use quorate_state::proto::own::{OverviewRequest, OverviewResponse};
use quorate_state::zookeeper::wire::flags;

use self::support::cluster::{Cluster, Member};
use self::support::files;
use self::support::process::quorate;
use self::support::requests::{get, pair};
use self::support::wait::eventually;
use self::support::writers::Writers;
use self::support::zookeeper::{Session, create_as, znode};

/// The writes in each step. A member that misses this many needs a snapshot, so each release reads the other's.
const WRITES_PER_STEP: usize = 1500;
/// Flags for frequent snapshots and corruption checks, so that each release compares the members whenever it leads.
const FLAGS: [&str; 3] = ["--snapshot-count=100", "--snapshot-catchup-entries=10", "--corrupt-check-time=300ms"];

fn released() -> PathBuf {
    std::env::var_os("QUORATE_RELEASED").expect("`just upgrade` sets QUORATE_RELEASED").into()
}

async fn overview(member: &Member) -> OverviewResponse {
    member.client().await.call(OVERVIEW, OverviewRequest {}).await.unwrap()
}

async fn restart(member: &mut Member, program: &Path, writers: &Writers) {
    member.stop().await;
    writers.await_more(WRITES_PER_STEP).await;
    member.program = program.into();
    consul::set_listener(member, program != released());
    member.start();
    member.client().await;
    writers.await_more(WRITES_PER_STEP).await;
    let log = member.process().stderr();
    assert!(!["repair", "CORRUPT", "older copy"].iter().any(|word| log.contains(word)), "{log}");
}

#[tokio::test(flavor = "multi_thread")]
async fn three_members_are_upgraded_under_load_and_one_goes_there_and_back() {
    let (old, new) = (released(), PathBuf::from(quorate().get_program()));
    let mut cluster = Cluster::with_zookeeper(3, &FLAGS);
    cluster.iter_mut().for_each(|member| member.program.clone_from(&old));
    cluster.start_all().await;
    let client = cluster[0].client().await;
    let lease = client.call(LEASE_GRANT, LeaseGrantRequest { id: 0, ttl: 3600 }).await.unwrap().id;
    client.call(PUT, PutRequest { lease, ..pair("leased", "kept") }).await.unwrap();
    cluster[0].session().await.ok(create_as(znode("/znode", "kept", flags::PERSISTENT))).await;
    let _registration = consul::register(&old, &cluster).await;
    let writers = Writers::start(cluster.iter());

    let mut snapshots_installed = 0;
    for (index, program) in [(0, &new), (1, &new), (0, &old), (0, &new), (2, &new)] {
        assert_eq!(overview(&cluster[index]).await.cluster_version, 1);
        for member in cluster.iter().filter(|member| member.program == new) {
            consul::assert_waits(member).await;
        }
        restart(&mut cluster[index], program, &writers).await;
        snapshots_installed +=
            usize::from(cluster[index].process().stderr().contains("installed the leader's snapshot"));
    }
    assert!(snapshots_installed > 0, "no snapshot has passed between members");
    let is_done = |overview: OverviewResponse| overview.cluster_version == PROTOCOL && overview.findings.is_empty();
    eventually("the cluster to move on", async || is_done(overview(&cluster[0]).await).then_some(())).await;
    consul::assert_serves(&cluster).await;
    writers.await_more(WRITES_PER_STEP).await;

    let ledger = writers.finish().await;
    for member in cluster.iter() {
        ledger.assert_kept_by(member).await;
        assert_eq!(get(&member.client().await, "leased").await.unwrap(), "kept");
        assert_eq!(Session::open(&member.zookeeper_port).await.get("/znode").await.unwrap().0.unwrap(), "kept");
    }
    cluster.assert_members_agree().await;
    println!("{} writes were acknowledged, and {snapshots_installed} snapshots installed", ledger.acknowledged.len());

    cluster[0].stop().await;
    let before = files::contents(&cluster[0].data_dir);
    cluster[0].program = old;
    consul::set_listener(&mut cluster[0], false);
    assert!(cluster[0].start().failure().await.contains("format 2"));
    assert_eq!(files::contents(&cluster[0].data_dir), before);
}
