//! A member's data folder is replaced by an older copy, as from an image of its machine.

use std::path::PathBuf;

use quorate_log::proto::raft::MemberRecord;
use quorate_log::storage::member_record;
use quorate_state::methods::RANGE;

use crate::assert_mentions;
use crate::support::cluster::{Cluster, Member};
use crate::support::files;
use crate::support::process::{Process, quorate};
use crate::support::requests::{get, key, put};
use crate::support::wait::until;

fn copy_folder(member: &Member) -> PathBuf {
    let copy = member.data_dir.with_file_name("copy");
    files::copy(&member.data_dir, &copy);
    copy
}

fn record(member: &Member) -> MemberRecord {
    let bytes = std::fs::read(member.data_dir.join(member_record::COPIES[0])).unwrap();
    member_record::recover([Some(&bytes), None]).unwrap().unwrap()
}

/// Starts three members. Returns the cluster, and the indexes of the leader and the two followers.
async fn three() -> (Cluster, [usize; 3]) {
    let mut cluster = Cluster::start(3, &[]).await;
    let leader = cluster.leader().await;
    (cluster, [0, 1, 2].map(|step| (leader + step) % 3))
}

/// Regression: the older copy and the member that had missed the write formed a quorum. The write was lost, and the old
/// leader came back to serve different data for good.
#[tokio::test]
async fn an_older_copy_of_the_only_witness_of_a_write_does_not_vote() {
    let (mut cluster, [leader, witness, lagging]) = three().await;
    cluster[witness].stop().await;
    let copy = copy_folder(&cluster[witness]);
    let (id, generation) = (record(&cluster[witness]).member_id, record(&cluster[witness]).generation);
    cluster[witness].start();
    cluster[witness].client().await;
    let has_heard = |record: MemberRecord| {
        record.runs.is_empty() || record.peer_states.get(&id).is_some_and(|known| known.run > generation)
    };
    until("the other follower to hear of the start", || has_heard(record(&cluster[lagging]))).await;
    cluster[lagging].kill().await;
    put(&cluster[leader].client().await, "key", "acknowledged").await;

    cluster[witness].kill().await;
    cluster[witness].data_dir = copy;
    cluster[leader].freeze().await;
    cluster[witness].start();
    cluster[lagging].start();
    let read = cluster[lagging].connect().await.call(RANGE, key("key")).await;
    assert!(read.is_err(), "two members without the write have answered: {read:?}");
    cluster[witness].process().await_log("its folder is an older copy").await;

    cluster[leader].resume();
    cluster[witness].process().await_log("repair finished").await;
    for member in cluster.iter() {
        assert_eq!(get(&member.client().await, "key").await.unwrap(), "acknowledged");
    }
    cluster.assert_members_agree().await;
}

/// No running member can detect the older copy here, so two go on without the write. The one that has it must notice.
#[tokio::test]
async fn a_member_left_with_another_history_sets_it_aside() {
    // Regression: a restarted member had applied nothing, and silently let the new leader replace its entries.
    for is_killed in [false, true] {
        let (mut cluster, [leader, witness, lagging]) = three().await;
        cluster[lagging].stop().await;
        cluster[witness].stop().await;
        let copy = copy_folder(&cluster[witness]);
        cluster[witness].start();
        cluster[witness].client().await;
        put(&cluster[leader].client().await, "key", "first history").await;
        if is_killed {
            cluster[leader].kill().await
        } else {
            cluster[leader].freeze().await
        }
        go_on_from(copy, &mut cluster, [leader, witness, lagging]).await;
    }
}

/// The older copy has forgotten its vote for a leader, so two members lead one term, and their entries share log ids.
#[tokio::test]
async fn a_member_whose_entries_differ_at_one_index_and_term_sets_them_aside() {
    let (mut cluster, [first, witness, lagging]) = three().await;
    cluster[lagging].stop().await;
    cluster[witness].stop().await;
    cluster[first].kill().await;
    let copy = copy_folder(&cluster[witness]);
    cluster[first].start();
    cluster[witness].start();
    let client = cluster[first].client().await;
    for _ in 0..30 {
        put(&client, "key", "first history").await;
    }
    cluster[first].freeze().await;
    go_on_from(copy, &mut cluster, [first, witness, lagging]).await;
}

async fn go_on_from(copy: PathBuf, cluster: &mut Cluster, [away, witness, lagging]: [usize; 3]) {
    cluster[witness].kill().await;
    cluster[witness].data_dir = copy;
    cluster[witness].start();
    cluster[lagging].start();
    put(&cluster[witness].client().await, "key", "second history").await;

    if cluster[away].is_running() {
        cluster[away].resume()
    } else {
        _ = cluster[away].start()
    }
    cluster[away].process().await_log("log differs from the cluster's").await;
    cluster[away].process().await_log("repair finished").await;
    assert_eq!(get(&cluster[away].client().await, "key").await.unwrap(), "second history");
    cluster.assert_members_agree().await;

    let endpoint = cluster[lagging].client_port.url().to_string();
    let mut status = Process::spawn(quorate().args(["status", "--endpoints", &endpoint]));
    assert_eq!(status.exit().await.code(), Some(3));
    assert_mentions(&status.stdout(), &["differed from the cluster's", "diverged-"]);
}
