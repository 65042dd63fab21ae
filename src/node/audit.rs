//! Compares the members' data. Checksums catch what a disk does; this catches what a bug or bad memory has done.

use std::time::Duration;

use futures_util::future::{join, join_all};
use prost::Message;
use tracing::{error, info};

use super::Node;
use crate::core::proto::etcd::alarm_request::AlarmAction;
use crate::core::proto::etcd::{AlarmRequest, AlarmType};
use crate::core::proto::store::{AuditAnswer, AuditQuestion, Question, command::Action, question};
use crate::core::proto::znode::command::Kind;
use crate::core::store::View;
use crate::core::{MemberId, Term};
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

    pub(super) async fn hash_for_leader(&self, question: AuditQuestion) -> Option<AuditAnswer> {
        self.catch_up(false).await.ok()?;
        self.hash_of(self.read(|store| Ok(store.view().clone())).await.ok()?, question).await
    }

    async fn hash_of(&self, view: View, question: AuditQuestion) -> Option<AuditAnswer> {
        let znodes = match question.znode_mark {
            0 => None,
            mark => Some(self.engine().read(|keyspace| keyspace.take_marked(mark)).await.ok()??),
        };
        let (keys, znode_hash) =
            R::blocking(move || (view.hash(question.revision), znodes.map_or(0, |image| image.hash()))).await;
        let keys = self.verdict(keys).ok()?;
        Some(AuditAnswer { key_hash: keys.hash, compacted: keys.compact_revision, znode_hash })
    }

    /// Znodes have no history, so all members set theirs aside at one point of the log.
    async fn mark_znodes(&self, term: Term) -> Option<u64> {
        if self.read(|store| Ok(store.znodes().zxid())).await.ok()? == 0 {
            return Some(0);
        }
        let mark = R::random().max(1);
        self.propose_as_leader(term, Kind::AuditMark(mark).into()).await.then_some(mark)
    }

    /// Members that do not answer, or have compacted meanwhile, are left for the next time.
    async fn audit(&self, term: Term) -> Option<()> {
        let (engine, znode_mark) = (self.engine(), self.mark_znodes(term).await?);
        let (view, size_bytes) = self.read(|store| Ok((store.view().clone(), store.size_bytes()))).await.ok()?;
        let (revision, compacted) = (view.revision(), view.compacted());
        let question = AuditQuestion { revision, znode_mark };
        let asked = Question { kind: Some(question::Kind::Audit(question)) };
        let patience = engine.config().timing.request() + Duration::from_secs(size_bytes / HASHED_BYTES_PER_SECOND_MIN);
        let peers = engine.applied().membership?.seats.into_iter().map(|seat| seat.id).filter(|&id| id != engine.id());
        let theirs = join_all(peers.map(async |peer| {
            let answer = engine.ask(peer, asked.encode_to_vec().into(), patience).await?;
            Some((peer, AuditAnswer::decode(answer).ok().filter(|answer| answer.compacted == compacted)?))
        }));
        let (theirs, own) = join(theirs, self.hash_of(view, question)).await;
        let answers = theirs.into_iter().flatten().chain([(engine.id(), own?)]);
        let hashes: Vec<_> = answers.map(|(id, answer)| (id, (answer.key_hash, answer.znode_hash))).collect();

        let dissenters = dissenters(&hashes);
        if dissenters.is_empty() {
            info!(revision, members = hashes.len(), "the members' data agrees");
        }
        for member_id in dissenters {
            error!(revision, "the members' data differs, so CORRUPT is raised for {member_id:x}: {hashes:x?}");
            let (action, alarm) = (AlarmAction::Activate.into(), AlarmType::Corrupt.into());
            self.propose_as_leader(term, Action::Alarm(AlarmRequest { action, member_id, alarm })).await;
        }
        Some(())
    }
}

fn dissenters<H: Copy + Eq>(hashes: &[(MemberId, H)]) -> Vec<MemberId> {
    let holders = |wanted: H| hashes.iter().filter(|&&(_, hash)| hash == wanted).count();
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
