//! Snapshots that arrive when they are no longer needed.

use prost::Message;
use quorate_log::proto::peer::frame::Body;
use quorate_log::proto::peer::{Append, Frame, Request, SnapshotChunk, SnapshotInstall, request};
use quorate_log::proto::raft::{Entry, SnapshotMeta};
use quorate_log::storage::snapshot::{Frozen, SnapshotWriter};
use quorate_log::versions::PROTOCOL;
use quorate_sim::cluster;
use quorate_sim::faults::kinds::{CrashKind, Kind};
use quorate_sim::journal::{Path, reached};
use quorate_sim::run::plan::Setup;
use quorate_state::Store;

use crate::support::{inject, run_scenario, wait};

/// Regression: a follower's log reached beyond a snapshot, but its commit index did not. It installed the snapshot and
/// tripped an assertion in Raft. The scenario sends the leader's messages itself.
#[test]
fn a_snapshot_that_the_log_already_covers_only_commits() {
    run_scenario(Setup::plain(3), async |test| {
        wait(500).await;
        let (follower, leader) = (test.followers[0], cluster::disk(test.leader).stored_record().unwrap());
        inject(&[test.leader, test.followers[1]], Kind::crash(CrashKind::PowerCut)).await;
        let applied = || cluster::node(follower).unwrap().engine().applied();
        let (previous, vote) = (applied().last.unwrap(), leader.vote);
        let entries = [1, 2].map(|step| Entry { term: previous.term, index: previous.index + step, payload: None });
        let last = Some(entries[0].id());

        let (mut frozen, mut writer) = (Store::default().freeze(), SnapshotWriter::default());
        while frozen.write_more(&mut writer).unwrap() {}
        writer.finish(SnapshotMeta { last, ..applied() });
        let data = writer.take();
        let length = data.len() as u64;
        for kind in [
            request::Kind::Append(Append {
                vote,
                previous: Some(previous),
                entries: entries.into(),
                ..Append::default()
            }),
            request::Kind::SnapshotChunk(SnapshotChunk { transfer: 1, offset: 0, data, vote }),
            request::Kind::SnapshotInstall(SnapshotInstall { transfer: 1, length, vote }),
        ] {
            let frame = Frame {
                protocol: PROTOCOL,
                cluster_id: leader.cluster_id,
                from: leader.member_id,
                to: cluster::machine(follower, |machine| machine.member_id).0,
                folder_id: leader.folder_id,
                call: 1,
                body: Some(Body::Request(Request { kind: Some(kind) })),
                ..Frame::default()
            };
            let mut encoded = frame.encode_to_vec();
            let [own, peer] = [test.leader, follower].map(|host| cluster::disk(host).stored_key().unwrap());
            own.pair_with(peer.public()).unwrap().append_proof(&mut encoded);
            let frame = encoded.into();
            cluster::spawn_on(follower, |node| async move { node.engine().receive(frame).await.unwrap() });
            wait(200).await;
        }
        assert_eq!((applied().last, reached(Path::SnapshotInstall)), (last, 0));
    });
}
