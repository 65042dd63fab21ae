//! Adding, moving and removing members, and going on without a quorum.

pub(crate) mod identity;

use quorate_state::methods::*;
use quorate_state::proto::etcd;
use quorate_state::proto::etcd::*;
use tonic::Code;

use crate::assert_mentions;
use crate::support::cluster::{Cluster, Member};
use crate::support::connection::Connection;
use crate::support::ports::Port;
use crate::support::requests::{assert_fails, get, key, pair, put};
use crate::support::wait::eventually;

const EXISTING: &str = "--initial-cluster-state=existing";

async fn list(client: &Connection) -> Vec<etcd::Member> {
    client.call(MEMBER_LIST, MemberListRequest { linearizable: true }).await.unwrap().members
}

async fn id_of(member: &Member) -> u64 {
    member.status().await.header.unwrap().member_id
}

fn addition(url: &str, is_learner: bool) -> MemberAddRequest {
    MemberAddRequest { peer_ur_ls: vec![url.to_owned()], is_learner }
}

/// A new member for the cluster of `beside`, not yet started.
fn newcomer(beside: &Member, flags: &[&str]) -> Member {
    let mut member = Member::new("new".to_owned(), &[&[EXISTING], flags].concat());
    member.founders = format!("{},new={}", beside.founders, member.peer_port.url());
    member
}

async fn join(beside: &Member, is_learner: bool) -> (Member, u64) {
    let mut member = newcomer(beside, &[]);
    let added = beside.client().await.call(MEMBER_ADD, addition(&member.peer_port.url().to_string(), is_learner)).await;
    member.start();
    (member, added.unwrap().member.unwrap().id)
}

async fn await_voters(client: &Connection, count: usize) {
    let voters = async || list(client).await.iter().filter(|member| !member.is_learner).count();
    eventually("a promotion", async || (voters().await == count).then_some(())).await;
}

#[tokio::test]
async fn a_cluster_moves_to_another_member_one_step_at_a_time() {
    let mut first = Member::start_sole(&["--snapshot-count=5", "--snapshot-catchup-entries=1"]).await;
    let client = first.client().await;
    for round in 0..20 {
        put(&client, "key", format!("round {round}")).await;
    }
    first.process().await_log("wrote a snapshot").await;
    let (mut second, _) = join(&first, false).await;
    await_voters(&client, 2).await;

    let left = client.call(MEMBER_REMOVE, MemberRemoveRequest { id: id_of(&first).await }).await.unwrap().members;
    assert_eq!(Vec::from_iter(left.iter().map(|member| &member.name)), ["new"]);
    assert_eq!(first.process().exit().await.code(), Some(0));
    assert_mentions(&first.start().failure().await, &["has been removed", "add it as a new member"]);

    second.kill().await;
    second.start();
    assert_eq!(get(&second.client().await, "key").await.unwrap(), "round 19");
    let last = second.client().await.call(MEMBER_REMOVE, MemberRemoveRequest { id: left[0].id }).await;
    assert_fails(
        last,
        Code::FailedPrecondition,
        "etcdserver: re-configuration failed due to not enough started members",
    );
}

#[tokio::test]
async fn a_learner_serves_only_stale_reads_until_it_is_promoted() {
    let voter = Member::start_sole(&[]).await;
    let client = voter.client().await;
    put(&client, "key", "value").await;
    let (learner, id) = join(&voter, true).await;
    let stale = RangeRequest { serializable: true, ..key("key") };
    let read = eventually("a read", async || learner.connect().await.call(RANGE, stale.clone()).await.ok()).await;
    assert_eq!(read.kvs[0].value, "value");
    assert!(learner.save(&[]).await.exists());
    let write = learner.connect().await.call(PUT, pair("key", "other")).await;
    assert_fails(write, Code::Unavailable, "etcdserver: rpc not supported for learner");
    let to_learner = client.call(MOVE_LEADER, MoveLeaderRequest { target_id: id }).await;
    assert_fails(to_learner, Code::FailedPrecondition, "etcdserver: bad leader transferee");

    eventually("a promotion", async || client.call(MEMBER_PROMOTE, MemberPromoteRequest { id }).await.ok()).await;
    put(&learner.client().await, "key", "other").await;
    let again = client.call(MEMBER_PROMOTE, MemberPromoteRequest { id }).await;
    assert_fails(again, Code::FailedPrecondition, "etcdserver: can only promote a learner member");
}

#[tokio::test]
async fn mistakes_are_refused_or_do_no_harm() {
    let member = Member::start_sole(&[]).await;
    let (client, nobody) = (member.client().await, [Port::reserve(), Port::reserve(), Port::reserve()]);
    for url in ["", "127.0.0.1:2380", "ftp://127.0.0.1:1", "http://127.0.0.1", "unix://a\nb"] {
        let refused = client.call(MEMBER_ADD, addition(url, false)).await;
        assert_fails(refused, Code::InvalidArgument, "etcdserver: given member URLs are invalid");
    }
    let taken = client.call(MEMBER_ADD, addition(&format!("{}/", member.peer_port.url()), false)).await;
    assert_fails(taken, Code::FailedPrecondition, "etcdserver: Peer URLs already exists");
    assert_fails(
        client.call(MEMBER_REMOVE, MemberRemoveRequest { id: 7 }).await,
        Code::NotFound,
        "etcdserver: member not found",
    );

    client.call(MEMBER_ADD, addition(&nobody[0].url().to_string(), false)).await.unwrap();
    client.call(MEMBER_ADD, addition(&nobody[1].url().to_string(), true)).await.unwrap();
    let second_learner = client.call(MEMBER_ADD, addition(&nobody[2].url().to_string(), true)).await;
    assert_fails(second_learner, Code::FailedPrecondition, "etcdserver: too many learner members in cluster");
    put(&client, "still", "serving").await;
    assert_eq!(list(&client).await.len(), 3);
}

#[tokio::test]
async fn a_member_that_nobody_added_says_so_and_can_be_stopped_meanwhile() {
    let absent = Member::sole(&[]);
    let mut member = newcomer(&absent, &[]);
    member.start().await_log("waiting for the cluster's leader").await;
    member.stop().await;
    member.flags.extend(["--heartbeat-interval=10".to_owned(), "--election-timeout=50".to_owned()]);
    assert_mentions(&member.start().failure().await, &["etcdctl member add", "point --data-dir at this member's data"]);
}

#[tokio::test]
async fn a_wiped_member_cannot_join_as_its_old_self() {
    let mut cluster = Cluster::start(3, &[]).await;
    cluster[0].stop().await;
    std::fs::remove_dir_all(&cluster[0].data_dir).unwrap();
    cluster[0].flags.push(EXISTING.to_owned());
    assert_mentions(&cluster[0].start().failure().await, &["another data folder", "replace it with a new member"]);

    // The suggested remedy works, even with the data folder as the failed start left it.
    let (client, url) = (cluster[1].client().await, cluster[0].peer_port.url().to_string());
    let id = list(&client).await.into_iter().find(|member| member.name == "m0").unwrap().id;
    client.call(MEMBER_REMOVE, MemberRemoveRequest { id }).await.unwrap();
    client.call(MEMBER_ADD, addition(&url, false)).await.unwrap();
    cluster[0].start();
    await_voters(&client, 3).await;
    cluster.assert_members_agree().await;
}

#[tokio::test]
async fn a_member_is_found_at_its_new_address() {
    let mut cluster = Cluster::start(3, &[]).await;
    let (id, port) = (id_of(&cluster[0]).await, Port::reserve());
    let moved = MemberUpdateRequest { id, peer_ur_ls: vec![port.url().to_string()] };
    cluster[0].stop().await;
    cluster[1].client().await.call(MEMBER_UPDATE, moved).await.unwrap();
    cluster[0].peer_port = port;
    cluster[0].start();
    cluster[2].kill().await;
    put(&cluster[0].client().await, "needs", "the moved member").await;
}

#[tokio::test]
async fn a_survivor_goes_on_alone_and_its_old_peers_cannot_return() {
    let mut cluster = Cluster::start(3, &[]).await;
    let revision = put(&cluster[0].client().await, "last", "word").await;
    cluster.kill_all().await;
    cluster[0].flags.push("--force-new-cluster".to_owned());
    cluster[0].start();
    let client = cluster[0].client().await;
    assert_eq!((list(&client).await.len(), get(&client, "last").await), (1, Some("word".into())));
    assert!(put(&client, "new", "life").await > revision);

    cluster[1].start().await_log("cluster ID mismatch").await;
    let (newcomer, _) = join(&cluster[0], false).await;
    await_voters(&client, 2).await;
    assert_eq!(get(&newcomer.client().await, "last").await.unwrap(), "word");
}
