//! Queries from other members: vitals, hashes, disk quotas and the ages of linked copies.

use std::sync::Arc;

use prost::Message;
use quorate_engine::fault::Fault;
use quorate_rt::Runtime;
use quorate_state::proto::store::PeerQuery;
use quorate_state::proto::store::peer_query::Kind;

use crate::alarms::quota::Quota;
use crate::cluster::comparison::Comparison;
use crate::cluster::overview::Overview;
use crate::datacenters::Datacenters;
use crate::member::Member;

/// Answers the queries that other members send to this one outside the log.
#[derive(Clone)]
pub struct PeerQueries<R: Runtime> {
    pub(crate) member: Arc<Member<R>>,
    pub(crate) quota: Arc<Quota<R>>,
    pub(crate) overview: Overview<R>,
    pub(crate) comparison: Comparison<R>,
    pub(crate) datacenters: Datacenters<R>,
}

impl<R: Runtime> PeerQueries<R> {
    /// Answers queries until the member stops. Hashing is slow, so it runs in a separate task, one query at a time.
    pub(crate) async fn run(self) -> Result<(), Fault> {
        let hashing = Arc::new(tokio::sync::Semaphore::new(1));
        loop {
            let (query, answer) = self.member.engine().next_peer_query().await;
            match (PeerQuery::decode(query).unwrap_or_default().kind, hashing.clone().try_acquire_owned()) {
                (Some(Kind::Vitals(_)), _) => {
                    self.overview.vitals().await.map(|vitals| answer.send(vitals.encode_to_vec().into())).ok();
                }
                (Some(Kind::Hash(query)), Ok(guard)) => {
                    let service = self.clone();
                    self.member.engine().halt().spawn::<R>(async move {
                        service
                            .comparison
                            .hash_for_leader(query)
                            .await
                            .map(|hash| answer.send(hash.encode_to_vec().into()));
                        drop(guard);
                        Ok(())
                    });
                }
                (Some(Kind::DiskQuota(quota)), _) => self.quota.note_disk_quota(quota),
                (Some(Kind::Links(_)), _) => _ = answer.send(self.datacenters.reports()),
                _ => {}
            }
        }
    }
}
