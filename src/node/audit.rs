//! Compares the members' data. Checksums catch what a disk does; this catches what a bug or bad memory has done.

use std::time::Duration;

use bytes::Bytes;
use futures_util::future::{join, join_all};
use prost::Message;
use tracing::{error, info};

use super::Node;
use crate::core::proto::etcd::alarm_request::AlarmAction;
use crate::core::proto::etcd::{AlarmRequest, AlarmType, HashKvRequest, HashKvResponse};
use crate::core::proto::store::command::Action;
use crate::core::store::View;
use crate::core::{MemberId, Revision, Term};
use crate::engine::env::Runtime;
use crate::engine::fault::Fault;

/// The slowest that a member is expected to read its data.
const HASHED_BYTES_PER_SECOND_MIN: u64 = 10 << 20;
/// As in etcd, the alarm names no member when there is no majority to go by.
const UNKNOWN_MEMBER: MemberId = 0;

impl<R: Runtime> Node<R> {
    pub(super) async fn run_audits(self, interval: Duration) -> Result<(), Fault> {
        loop {
            R::sleep(interval).await;
            if let Some(term) = self.engine().leading_term() {
                self.audit(term).await;
            }
        }
    }

    pub(super) async fn answer_audits(self) -> Result<(), Fault> {
        loop {
            let (question, answer) = self.engine().next_question().await;
            if let Some(hash) = self.hash_for_leader(question).await {
                answer.send(hash.encode_to_vec().into()).ok();
            }
        }
    }

    async fn hash_for_leader(&self, question: Bytes) -> Option<HashKvResponse> {
        let request = HashKvRequest::decode(question).ok()?;
        self.catch_up(false).await.ok()?;
        self.hash_of(self.read(|store| Ok(store.view().clone())).await.ok()?, request.revision).await
    }

    async fn hash_of(&self, view: View, revision: Revision) -> Option<HashKvResponse> {
        self.verdict(R::blocking(move || view.hash(revision)).await).ok()
    }

    /// Members that do not answer, or have compacted meanwhile, are left for the next time.
    async fn audit(&self, term: Term) -> Option<()> {
        let engine = self.engine();
        let (view, size_bytes) = self.read(|store| Ok((store.view().clone(), store.size_bytes()))).await.ok()?;
        let (revision, compacted) = (view.revision(), view.compacted());
        let patience = engine.config().timing.request() + Duration::from_secs(size_bytes / HASHED_BYTES_PER_SECOND_MIN);
        let peers = engine.applied().membership?.seats.into_iter().map(|seat| seat.id).filter(|&id| id != engine.id());
        let theirs = join_all(peers.map(async |peer| {
            let answer = engine.ask(peer, HashKvRequest { revision }.encode_to_vec().into(), patience).await?;
            let answer = HashKvResponse::decode(answer).ok().filter(|answer| answer.compact_revision == compacted)?;
            Some((peer, answer.hash))
        }));
        let (theirs, own) = join(theirs, self.hash_of(view, revision)).await;
        let hashes: Vec<_> = theirs.into_iter().flatten().chain([(engine.id(), own?.hash)]).collect();

        let dissenters = dissenters(&hashes);
        if dissenters.is_empty() {
            info!(revision, members = hashes.len(), "the members' data agrees");
        }
        for member_id in dissenters {
            error!(revision, "the members' data differs, so CORRUPT is raised for {member_id:x}: {hashes:x?}");
            let (action, alarm) = (AlarmAction::Activate.into(), AlarmType::Corrupt.into());
            engine
                .propose_as_leader(term, self.command(Action::Alarm(AlarmRequest { action, member_id, alarm })))
                .await;
        }
        Some(())
    }
}

fn dissenters(hashes: &[(MemberId, u32)]) -> Vec<MemberId> {
    let holders = |wanted: u32| hashes.iter().filter(|&&(_, hash)| hash == wanted).count();
    match hashes.iter().find(|&&(_, hash)| holders(hash) > hashes.len() / 2) {
        Some(&(_, usual)) => hashes.iter().filter(|&&(_, hash)| hash != usual).map(|&(id, _)| id).collect(),
        None => vec![UNKNOWN_MEMBER],
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_minority_is_blamed_if_there_is_one() {
        assert_eq!(super::dissenters(&[(1, 7), (2, 7)]), [0; 0]);
        assert_eq!(super::dissenters(&[(1, 8), (2, 7), (3, 7)]), [1]);
        assert_eq!(super::dissenters(&[(1, 8), (2, 7)]), [super::UNKNOWN_MEMBER]);
    }
}
