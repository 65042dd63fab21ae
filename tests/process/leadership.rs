//! What clients see while there is no leader.

use std::time::{Duration, Instant};

use quorate_state::methods::{LEASE_GRANT, LEASE_KEEP_ALIVE, PUT, RANGE};
use quorate_state::proto::etcd::{LeaseGrantRequest, LeaseKeepAliveRequest, RangeRequest};
use tonic::Code;

use crate::support::cluster::Cluster;
use crate::support::requests::{Duplex, WatchStream, assert_fails, get, key, pair, put};
use crate::support::writers;
use crate::support::writers::Writers;

const THREE_ELECTION_TIMEOUTS: Duration = Duration::from_secs(3);
const NO_LEADER: &str = "etcdserver: no leader";
const TIMED_OUT: &str = "etcdserver: request timed out";
const LEASE: LeaseGrantRequest = LeaseGrantRequest { id: 7, ttl: 600 };
const RENEWAL: LeaseKeepAliveRequest = LeaseKeepAliveRequest { id: LEASE.id };

#[tokio::test]
async fn an_election_is_only_a_pause() {
    let mut cluster = Cluster::start(3, &[]).await;
    let leader = cluster.leader().await;
    let survivors = [(leader + 1) % 3, (leader + 2) % 3];
    let client = cluster[survivors[0]].client().await;
    let mut watch = WatchStream::of_prefix(&client, writers::PREFIX).await.unwrap();
    client.call(LEASE_GRANT, LEASE).await.unwrap();
    let mut renewals = Duplex::open(&client, LEASE_KEEP_ALIVE, RENEWAL).await.unwrap();
    let term = renewals.next().await.unwrap().header.unwrap().raft_term;
    let writers = Writers::start(survivors.map(|index| &cluster[index]));
    writers.await_more(100).await;

    cluster[leader].kill().await;
    renewals.send(RENEWAL);
    let read = client.call(RANGE, key("any")).await.unwrap();
    assert!(read.header.unwrap().raft_term > term);
    assert_eq!(renewals.next().await.unwrap().ttl, LEASE.ttl);
    writers.await_more(100).await;

    let ledger = writers.finish().await;
    assert!(ledger.errors.is_empty(), "{:?}", ledger.errors);
    ledger.assert_kept_by(&cluster[survivors[1]]).await;
    let changes = watch.changes_through(*ledger.acknowledged.values().max().unwrap()).await;
    assert!(changes.iter().zip(2..).all(|(kv, revision)| kv.mod_revision == revision), "a gap or a repeat");
}

#[tokio::test]
async fn a_leader_that_slept_through_an_election_serves_nothing_stale() {
    let mut cluster = Cluster::start(3, &[]).await;
    let leader = cluster.leader().await;
    let sleeper = cluster[leader].client().await;
    put(&sleeper, "owner", "old").await;
    cluster[leader].pause();
    put(&cluster[(leader + 1) % 3].client().await, "owner", "new").await;
    let (owner, ()) = tokio::join!(get(&sleeper, "owner"), async {
        // Wait, so that the read is already in the old leader's socket when it resumes.
        tokio::time::sleep(Duration::from_millis(50)).await;
        cluster[leader].resume();
    });
    assert_eq!(owner.unwrap(), "new");
}

#[tokio::test]
async fn a_follower_left_alone_serves_only_serializable_reads() {
    let mut cluster = Cluster::start(3, &[]).await;
    let follower = cluster.follower().await;
    lose_and_regain_quorum(cluster, follower).await;
}

#[tokio::test]
async fn a_leader_left_alone_serves_only_serializable_reads() {
    let mut cluster = Cluster::start(3, &[]).await;
    let leader = cluster.leader().await;
    lose_and_regain_quorum(cluster, leader).await;
}

async fn lose_and_regain_quorum(mut cluster: Cluster, survivor: usize) {
    let patient = cluster[survivor].client().await;
    let demanding = patient.clone().needing_leader();
    let mut patient_watch = WatchStream::of_prefix(&patient, "watched").await.unwrap();
    let mut demanding_watch = WatchStream::of_prefix(&demanding, "watched").await.unwrap();
    let mut renewals = Duplex::open(&demanding, LEASE_KEEP_ALIVE, RENEWAL).await.unwrap();
    renewals.next().await.unwrap();

    // The write shows that there was a leader with a quorum after this moment.
    let had_leader = Instant::now();
    put(&patient, "kept", "value").await;
    for other in [1, 2] {
        cluster[(survivor + other) % 3].kill().await;
    }

    let stale_read = || RangeRequest { serializable: true, ..key("kept") };
    let (write, read, ()) =
        tokio::join!(patient.call(PUT, pair("doubtful", "")), patient.call(RANGE, key("kept")), async {
            assert_fails(demanding_watch.next().await, Code::Unavailable, NO_LEADER);
            assert!(had_leader.elapsed() >= THREE_ELECTION_TIMEOUTS, "gave up after {:?}", had_leader.elapsed());
            assert_fails(renewals.next().await, Code::Unavailable, NO_LEADER);
        });
    assert_fails(write, Code::Unavailable, TIMED_OUT);
    assert_fails(read, Code::Unavailable, TIMED_OUT);
    assert_fails(demanding.call(PUT, pair("refused", "")).await, Code::Unavailable, NO_LEADER);
    assert_fails(demanding.call(RANGE, stale_read()).await, Code::Unavailable, NO_LEADER);
    assert_fails(WatchStream::of_prefix(&demanding, "watched").await, Code::Unavailable, NO_LEADER);
    assert_eq!(patient.call(RANGE, stale_read()).await.unwrap().kvs[0].value, "value");

    cluster.start_all().await;
    let revision = put(&demanding, "watched", "again").await;
    assert_eq!(patient_watch.changes_through(revision).await[0].value, "again");
    assert_eq!(get(&patient, "refused").await, None);
}

#[tokio::test]
async fn a_member_that_has_just_started_waits_before_it_says_no_leader() {
    let mut cluster = Cluster::new(3, &[]);
    let started = Instant::now();
    cluster[0].start();
    let demanding = cluster[0].connect().await.needing_leader();
    assert_fails(WatchStream::of_prefix(&demanding, "any").await, Code::Unavailable, NO_LEADER);
    assert!(started.elapsed() >= THREE_ELECTION_TIMEOUTS, "gave up after {:?}", started.elapsed());
}
