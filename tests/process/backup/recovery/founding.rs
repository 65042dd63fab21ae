//! Regression tests: members that had lost their data folders bootstrapped again, as their flags said. The cluster with
//! the data had another id, so it never refused them, and they served an empty store.

use super::{FORCE, add_voter, restore_over, wipe};
use crate::assert_mentions;
use crate::cluster::status::status;
use crate::support::cluster::{Cluster, Member};
use crate::support::requests::{get, put};
use crate::support::wait::until;

/// A long election timeout, so that a member that is slow to answer is waited for even on a loaded machine.
const LONG_ELECTION_TIMEOUT: &str = "--election-timeout=3000";

async fn restored(size: usize, flags: &[&str]) -> Cluster {
    let old = Member::start_sole(&[]).await;
    put(&old.client().await, "key", "value").await;
    Cluster::start_from(&old.save(&[]).await, size, flags).await
}

async fn assert_gives_way(member: &mut Member) {
    assert_mentions(&member.process().failure().await, &["has data at these peer URLs", FORCE]);
}

async fn assert_none_serves(wiped: &mut [Member]) {
    for member in wiped.iter_mut() {
        wipe(member).await;
        member.flags.push(LONG_ELECTION_TIMEOUT.to_owned());
    }
    wiped.iter_mut().for_each(|member| _ = member.start());
    for member in wiped {
        until("an exit", || member.process().stderr().contains("ready to serve") || !member.is_running()).await;
        assert!(!member.process().stderr().contains("ready to serve"), "it serves an empty store");
        assert_gives_way(member).await;
    }
}

#[tokio::test]
async fn wiped_members_of_a_restored_cluster_found_nothing_and_remember_why() {
    // With another cluster token, the members' ids differ too.
    for flags in [&[][..], &["--initial-cluster-token=second"]] {
        let mut cluster = restored(3, flags).await;
        assert_none_serves(&mut cluster[..2]).await;
        let (code, text) = status(&cluster, &[]).await;
        assert!(code == 1 && !text.contains("member remove"), "{text}");

        cluster[2].kill().await;
        cluster[0].start();
        assert_gives_way(&mut cluster[0]).await;
        cluster[2].flags.push(FORCE.to_owned());
        cluster[2].start();
        assert_eq!(get(&cluster[2].client().await, "key").await.unwrap(), "value");
    }
}

#[tokio::test]
async fn the_old_peers_of_a_forced_survivor_found_nothing() {
    let mut cluster = Cluster::start(3, &[]).await;
    cluster.kill_all().await;
    cluster[2].flags.push(FORCE.to_owned());
    cluster[2].start().await_log("ready to serve").await;
    assert_none_serves(&mut cluster[..2]).await;
}

#[tokio::test]
async fn an_empty_cluster_stops_when_the_member_with_the_data_starts_later() {
    let mut cluster = restored(3, &[]).await;
    cluster[2].kill().await;
    for member in &mut cluster[..2] {
        wipe(member).await;
    }
    // A quorum of wiped founding members cannot tell that the cluster already exists.
    cluster[..2].iter_mut().for_each(|member| _ = member.start());
    assert_eq!(get(&cluster[0].client().await, "key").await, None);
    let text = status(&cluster, &[]).await.1;
    assert!(text.contains("does not answer") && !text.contains("member remove"), "{text}");

    cluster[2].start();
    for member in &mut cluster[..2] {
        assert_gives_way(member).await;
    }
}

#[tokio::test]
async fn the_wiped_first_member_of_a_restored_cluster_that_has_grown_gives_way() {
    let mut first = restored(1, &[]).await;
    let _second = add_voter(&first[0], "second").await;
    // With these timeouts, the member's first election waits for four seconds.
    first[0].flags.extend(["--heartbeat-interval=1000", "--election-timeout=5000"].map(str::to_owned));
    wipe(&mut first[0]).await;
    first[0].start();
    assert_gives_way(&mut first[0]).await;
}

/// Regression: the member left from the first restore refused the new data folders, which stopped their
/// members for good.
#[tokio::test]
async fn a_member_of_an_earlier_restore_of_the_same_file_is_kept_apart() {
    let old = Member::start_sole(&[]).await;
    put(&old.client().await, "key", "saved").await;
    let file = old.save(&[]).await;
    let mut cluster = Cluster::start_from(&file, 3, &[]).await;
    put(&cluster[2].client().await, "key", "first restore").await;

    cluster[1].kill().await;
    restore_over(&mut cluster[..2], &file, &[]).await;
    assert_eq!(get(&cluster[0].client().await, "key").await.unwrap(), "saved");
    cluster[2].process().await_log("different restores").await;
    assert_mentions(&status(&cluster, &[]).await.1, &["different clusters", "restored in term"]);

    put(&cluster[1].client().await, "key", "second restore").await;
    restore_over(&mut cluster[2..], &file, &[]).await;
    assert_eq!(get(&cluster[2].client().await, "key").await.unwrap(), "second restore");
}

/// Regression: `quorate status` asked only until one endpoint had a quorum, and then said that nothing was wrong.
#[tokio::test]
async fn status_notices_endpoints_of_different_clusters() {
    let members = [Member::start_sole(&[]).await, Member::start_sole(&[]).await];
    let (code, text) = status(&members, &[]).await;
    assert_mentions(
        &text,
        &["CRITICAL: The endpoints are in different clusters", &members[1].client_port.url().to_string()],
    );
    assert_eq!(code, 1);
}
