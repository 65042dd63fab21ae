//! SIGTERM and SIGINT.

use futures_util::FutureExt;
use futures_util::future::join;
use quorate_state::methods::{PUT, RANGE};
use tokio::sync::oneshot;
use tonic::Code;

use crate::support::cluster::{Cluster, Member};
use crate::support::requests::{WatchStream, assert_fails, get, key, pair};
use crate::support::wait::eventually;
use crate::support::writers::Writers;

#[tokio::test]
async fn a_leader_that_is_told_to_stop_hands_over_and_exits_cleanly() {
    let mut cluster = Cluster::start(3, &[]).await;
    let writers = Writers::start(cluster.iter());
    for signal in [libc::SIGTERM, libc::SIGINT] {
        // A leadership transfer gets one election timeout, which a loaded machine can miss.
        eventually("a leader to see its successor before it exits", async || {
            cluster.start_all().await;
            writers.await_more(100).await;
            let leader = cluster.leader().await;
            let process = cluster[leader].process();
            process.signal(signal);
            assert_eq!(process.exit().await.code(), Some(0));
            process.stderr().split_once("transferring leadership to")?.1.contains("following").then_some(())
        })
        .await;
        writers.await_more(100).await;
    }
    let ledger = writers.finish().await;
    cluster.start_all().await;
    for member in cluster.iter() {
        ledger.assert_kept_by(member).await;
    }
}

#[tokio::test]
async fn a_stopping_member_ends_streams_and_finishes_requests_under_way() {
    // The time allowed for draining grows with the election timeout.
    let mut member = Member::start_sole(&["--election-timeout", "20000"]).await;
    for signal in [libc::SIGTERM, libc::SIGINT] {
        let (client, value) = (member.client().await, signal.to_string());
        let mut watch = WatchStream::of_prefix(&client, "unwritten").await.unwrap();
        let ((begun, has_begun), (release, released)) = (oneshot::channel(), oneshot::channel());
        let held_back = async move {
            begun.send(()).unwrap();
            released.await.unwrap()
        };
        let slow_put = async { client.stream(PUT, held_back.into_stream()).await?.message().await };
        let stop = async {
            has_begun.await.unwrap();
            // A later call on the same connection shows that the server has seen the slow one.
            client.call(RANGE, key("late")).await.unwrap();
            member.process().signal(signal);
            assert_fails(watch.next().await, Code::Unavailable, "etcdserver: server stopped");
            drop(watch);
            release.send(pair("late", &value)).unwrap();
        };
        assert!(join(slow_put, stop).await.0.unwrap().is_some());
        assert_eq!(member.process().exit().await.code(), Some(0));

        member.start();
        assert_eq!(get(&member.client().await, "late").await.unwrap(), value);
    }
}
