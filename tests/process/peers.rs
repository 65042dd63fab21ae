//! A non-member that reaches the peer port can do no harm.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use prost::Message;
use quorate_log::peers::keys::file::COPIES;
use quorate_log::proto::peer::frame::Body;
use quorate_log::proto::peer::refusal::Reason;
use quorate_log::proto::peer::{Done, Frame, Hello, Packet, Proposal};
use quorate_log::proto::raft::{Batch, MemberRecord};
use quorate_log::storage::member_record;
use quorate_state::methods::{MEMBER_LIST, Method, STATUS};
use quorate_state::proto::etcd::{MemberListRequest, StatusRequest};
use quorate_state::proto::store::command::Action;
use quorate_state::proto::store::{Command, Identity};

use crate::assert_mentions;
use crate::support::cluster::{Cluster, Member};
use crate::support::connection::Connection;
use crate::support::logins::{CHEAP_HASHES, enable_auth, log_in};
use crate::support::ports::Port;
use crate::support::requests::{get, pair, put};
use crate::support::wait::eventually;

const DELIVER: Method<Packet, Done> = Method::at("/quorate.peer.Peer/Deliver");

fn record_of(member: &Member) -> MemberRecord {
    let copy = fs::read(member.data_dir.join(member_record::COPIES[0])).unwrap();
    member_record::recover([Some(&copy), None]).unwrap().unwrap()
}

/// Forges a hello message, a put in the member's own name, and finally an order to stop, each in both protocols.
async fn forge(victim: &Member, term: u64, from: u64, folder_id: u64, own_port: &Port) {
    let MemberRecord { cluster_id, member_id: to, membership, .. } = record_of(victim);
    let hello = Hello { membership, peer_urls: vec![own_port.url().to_string()], ..Hello::default() };
    let action = Some(Action::Put(pair("forged", "yes")));
    let command = Command { action, caller: Some(Identity::member()), quota_bytes: u64::MAX, ..Command::default() };
    let batch = Batch { session: from, commands: vec![command.encode_to_vec().into()], ..Batch::default() };
    let proposal = Proposal { term, session: from, batch: batch.encode_to_vec().into(), ..Proposal::default() };
    let port = Connection::open(&victim.peer_port.url()).await.unwrap();
    for body in [Body::Hello(hello), Body::Proposal(proposal), Reason::Removed(Done {}).into()] {
        for protocol in [1, 2] {
            let body = Some(body.clone());
            let frame = Frame { protocol, protocol_min: 1, cluster_id, from, to, folder_id, body, ..Frame::default() };
            port.call(DELIVER, Packet { frame: frame.encode_to_vec().into() }).await.ok();
        }
    }
}

/// Regression: a hello message got any unknown peer accepted. It could then write as the member itself, whatever auth
/// said, or stop the member.
#[tokio::test]
async fn neither_a_stranger_nor_one_who_knows_a_members_folder_id_is_listened_to() {
    let mut cluster = Cluster::start(3, &[CHEAP_HASHES]).await;
    let (leader, own_port) = (cluster.leader().await, Port::reserve());
    let root = enable_auth(&cluster[leader].client().await).await;
    eventually("all members to announce themselves", async || {
        let members = root.call(MEMBER_LIST, MemberListRequest::default()).await.ok()?.members;
        members.iter().all(|member| !member.name.is_empty()).then_some(())
    })
    .await;
    let term = root.call(STATUS, StatusRequest {}).await.unwrap().raft_term;
    let follower = record_of(&cluster[(leader + 1) % 3]);
    for (from, folder_id) in [(follower.member_id, follower.folder_id), (5, 5)] {
        forge(&cluster[leader], term, from, folder_id, &own_port).await;
        put(&root, "true", "yes").await;
        assert_eq!(get(&root, "forged").await, None);
    }
    assert!(!record_of(&cluster[leader]).peer_folders.contains_key(&5));
    assert!(!cluster[leader].process().stderr().contains(&own_port.url().to_string()));
}

/// Until every founding member has started, the cluster still accepts protocol 1, which does not authenticate peers.
#[tokio::test]
async fn the_identity_of_a_founder_that_has_yet_to_start_cannot_be_taken() {
    let mut cluster = Cluster::new(3, &[CHEAP_HASHES]);
    cluster[..2].iter_mut().for_each(|member| _ = member.start());
    let root = enable_auth(&cluster[0].client().await).await;
    let late_urls = [cluster[2].peer_port.url().to_string()];
    let late =
        record_of(&cluster[0]).membership.unwrap().members.into_iter().find(|member| member.peer_urls == late_urls);
    let (term, own_port) = (root.call(STATUS, StatusRequest {}).await.unwrap().raft_term, Port::reserve());
    for victim in &cluster[..2] {
        for from in [late.as_ref().unwrap().id, 5] {
            forge(victim, term, from, 5, &own_port).await;
        }
    }
    put(&root, "true", "yes").await;

    cluster[2].start().await_log("ready to serve").await;
    let root = log_in(&cluster[2].connect().await, "root").await;
    assert_eq!((get(&root, "true").await.unwrap(), get(&root, "forged").await), ("yes".into(), None));
}

/// Regression: until the member had applied its log, it took itself for empty, and believed any peer
/// that called it wiped.
#[tokio::test]
async fn a_founder_that_has_just_restarted_cannot_be_stopped_by_a_greeting() {
    let mut cluster = Cluster::start(2, &[]).await;
    put(&cluster[0].client().await, "key", "kept").await;
    cluster.kill_all().await;
    cluster[0].start().await_log("has started").await;
    let MemberRecord { cluster_id, member_id: to, membership, .. } = record_of(&cluster[0]);
    let port = Connection::open(&cluster[0].peer_port.url()).await.unwrap();
    let body = Some(Body::Hello(Hello { membership, peer_folders: [(to, 5)].into(), ..Hello::default() }));
    for cluster_id in [cluster_id, 5] {
        let frame =
            Frame { protocol: 2, protocol_min: 1, cluster_id, from: 5, to, body: body.clone(), ..Frame::default() };
        port.call(DELIVER, Packet { frame: frame.encode_to_vec().into() }).await.ok();
    }
    cluster[1].start();
    assert_eq!(get(&cluster[0].client().await, "key").await.unwrap(), "kept");
}

#[tokio::test]
async fn the_key_is_private_and_outlives_damage_to_one_copy() {
    let mut member = Member::start_sole(&[]).await;
    member.stop().await;
    let copies = COPIES.map(|name| member.data_dir.join(name));
    let key = fs::read(&copies[0]).unwrap();
    for damaged in &copies {
        fs::write(damaged, "rot").unwrap();
        member.start().await_log("ready to serve").await;
        member.stop().await;
        assert_eq!(fs::read(damaged).unwrap(), key);
        assert_eq!(fs::metadata(damaged).unwrap().permissions().mode() & 0o777, 0o600);
    }
    copies.iter().for_each(|copy| fs::write(copy, "rot").unwrap());
    assert_mentions(&member.start().failure().await, &["key.0", "replace it with a new member"]);
}
