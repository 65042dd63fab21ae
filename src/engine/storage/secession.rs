//! `--force-new-cluster`: the last resort when a quorum is gone for good.

use tracing::warn;

use super::{Identity, Wal};
use crate::core::proto::raft::{Entry, Membership, Seat, Vote, entry::Payload};
use crate::engine::env::Runtime;
use crate::engine::fault::Fault;

/// Ends the log with a membership of one, so that the member commits all that it holds. The cluster's id changes
/// first: after a crash between the two, the member must not lead alone where its old peers would listen.
pub async fn secede<R: Runtime>(identity: &Identity, wal: &Wal) -> Result<(), Fault> {
    let record = identity.record().clone();
    let (last, seat) = wal.log().last().zip(record.seat()).ok_or(Fault::NothingToForce)?;
    let alone = Membership { seats: vec![Seat { learner: false, ..seat.clone() }] };
    let (term, index) = (last.term.max(record.vote.unwrap_or_default().term) + 1, last.index + 1);
    let had_company = record.membership.as_ref() != Some(&alone) || !record.peer_folders.is_empty();
    let seceded = identity.update(|record| {
        if had_company {
            record.cluster_id = R::random().max(1);
        }
        record.vote = Some(Vote { term: term + 1, member: record.member_id, won: false });
        (record.membership, record.membership_index) = (Some(alone.clone()), index);
        record.peer_folders.clear();
        (record.peer_keys, record.vouchers) = Default::default();
    });
    seceded.await?;
    wal.append([Entry { term, index, payload: Some(Payload::Membership(alone)) }], drop);
    warn!("this member is now a cluster of one; take --force-new-cluster off before adding others");
    Ok(())
}
