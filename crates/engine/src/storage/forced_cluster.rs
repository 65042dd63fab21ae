//! `--force-new-cluster`: the last resort when a quorum is gone for good.

use prost::Message;
use quorate_log::Term;
use quorate_log::proto::raft::entry::Payload;
use quorate_log::proto::raft::{Batch, Entry, MemberInfo, MemberRecord, Membership, Repair, Vote};
use quorate_log::versions::RESTORES_SINCE;
use quorate_rt::Runtime;
use tracing::warn;

use super::{Identity, Snapshots, Wal};
use crate::config::Config;
use crate::fault::Fault;
use crate::machine::StateMachine;

/// Whether `--force-new-cluster` acts at this start. It acts only at the first of consecutive starts that have it: left
/// in a unit file, it would otherwise split the cluster at the first restart after members were added.
pub fn is_forced(config: &Config, record: &MemberRecord) -> bool {
    config.force_new_cluster && !record.force_is_spent
}

/// Appends a membership of one, so that the member commits all that it holds, and a command that skips revisions. The
/// cluster id changes first, so that after a crash in between the member cannot lead alone where its old peers listen.
pub async fn force_cluster<R: Runtime, M: StateMachine>(
    config: &Config,
    identity: &Identity,
    snapshots: &Snapshots,
    wal: &Wal,
) -> Result<(), Fault> {
    let record = identity.record().clone();
    let (last, member) = wal.log().last().zip(record.member()).ok_or(Fault::NothingToForce)?;
    if record.is_older_copy() {
        warn!(
            "this folder is an older copy, so writes that its member has acknowledged are lost; keep the others' folders"
        );
    }
    let alone = Membership { members: vec![MemberInfo { learner: false, ..member.clone() }] };
    let clock_ms = (config.protocol >= RESTORES_SINCE).then(|| R::wall_clock().as_millis() as u64);
    // Clients use terms for ordering too, and the lost members may have reached later terms.
    let term = (last.term().max(record.vote.unwrap_or_default().term()) + 1).max(Term(clock_ms.unwrap_or(0)));
    let skips_anyway =
        snapshots.current().is_some_and(|file| file.meta().skip_is_due() && file.meta().last == Some(last));
    let skip = clock_ms.filter(|_| !skips_anyway).and_then(M::skip_command);
    let (index, had_peers) =
        (last.index() + 1, record.membership.as_ref() != Some(&alone) || !record.peer_folders.is_empty());
    let forced = identity.update(|record| {
        if had_peers {
            record.cluster_id = R::random().max(1);
        }
        if skip.is_some() {
            record.cluster_version = record.cluster_version.max(RESTORES_SINCE);
        }
        record.vote = Some(Vote { term: term.0 + 1, member: record.member_id, won: false });
        (record.membership, record.membership_index) = (Some(alone.clone()), index.0);
        (record.was_forced, record.is_founder, record.displaced_by) = (true, false, 0);
        record.peer_folders.clear();
        // End any repair: an older copy has no peer left to catch up with.
        record.set_repair(Repair::None);
        (record.peer_keys, record.vouchers) = Default::default();
    });
    forced.await?;
    let skip =
        skip.map(|skip| Payload::Batch(Batch { commands: vec![skip], ..Batch::default() }.encode_to_vec().into()));
    let payloads = [Payload::Membership(alone)].into_iter().chain(skip);
    wal.append(
        payloads.zip(index.0..).map(|(payload, index)| Entry { term: term.0, index, payload: Some(payload) }),
        drop,
    );
    warn!("this member is now a cluster of one; --force-new-cluster will not act again until after a start without it");
    Ok(())
}
