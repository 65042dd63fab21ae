//! What other members ask of this one.

use std::sync::Arc;

use prost::Message;

use super::Node;
use crate::core::proto::store::{PeerQuery, peer_query::Kind};
use crate::engine::env::Runtime;
use crate::engine::fault::Fault;

impl<R: Runtime> Node<R> {
    /// An audit takes long, so it runs beside the rest, and one at a time.
    pub(super) async fn answer_peer_queries(self) -> Result<(), Fault> {
        let auditing = Arc::new(tokio::sync::Semaphore::new(1));
        loop {
            let (peer_query, answer) = self.engine().next_peer_query().await;
            match (PeerQuery::decode(peer_query).unwrap_or_default().kind, auditing.clone().try_acquire_owned()) {
                (Some(Kind::Vitals(_)), _) => {
                    self.vitals().await.map(|vitals| answer.send(vitals.encode_to_vec().into())).ok();
                }
                (Some(Kind::Audit(peer_query)), Ok(turn)) => {
                    let node = self.clone();
                    self.engine().halt().spawn::<R>(async move {
                        node.hash_for_leader(peer_query).await.map(|hash| answer.send(hash.encode_to_vec().into()));
                        drop(turn);
                        Ok(())
                    });
                }
                (Some(Kind::DiskQuota(quota)), _) => self.note_disk_quota(quota),
                _ => {}
            }
        }
    }
}
