//! DNS, from this member's copy of the registry.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tracing::warn;

use super::Node;
use crate::core::Revision;
use crate::core::dns::{Carrier, Domain, Inquiry, Subject};
use crate::core::error::ApiError;
use crate::core::proto::etcd::RangeRequest;
use crate::core::proto::mvcc::KeyValue;
use crate::core::proto::store::Identity;
use crate::core::registry::{self, Instance, MEMBERS_SERVICE, Unreadable};
use crate::engine::env::Runtime;
use crate::engine::task::within;

/// After this, an old answer is worth more than a late one.
const QUORUM_PATIENCE: Duration = Duration::from_millis(500);
const INLINE_RECORDS_MAX: usize = 256;
/// Unreadable records beyond this many get no warning.
const WARNINGS_MAX: usize = 4096;

#[derive(Clone)]
pub struct Dns<R: Runtime> {
    node: Node<R>,
    domain: Domain,
    warned: Arc<Mutex<BTreeSet<(Revision, u32)>>>,
}

impl<R: Runtime> Dns<R> {
    pub fn new(node: Node<R>, domain: Domain) -> Self {
        Self { node, domain, warned: Arc::default() }
    }

    /// Some packets get no reply.
    pub async fn answer(&self, packet: &[u8], carrier: Carrier) -> Option<Vec<u8>> {
        let inquiry = match Inquiry::read(packet, carrier, &self.domain, &self.node.engine().config().datacenter) {
            Ok(inquiry) => inquiry,
            Err(refusal) => return refusal,
        };
        match self.instances(&inquiry.subject).await {
            Ok(instances) => inquiry.answer(instances, &mut R::random),
            Err(_) => inquiry.fail(),
        }
    }

    async fn instances(&self, subject: &Subject) -> Result<Vec<Instance>, ApiError> {
        let engine = self.node.engine();
        if !matches!(subject, Subject::Service { .. } | Subject::Node(_)) {
            return Ok(Vec::new());
        } else if !engine.status().borrow().leaderless {
            within::<R, _>(QUORUM_PATIENCE, engine.linearize()).await;
        }
        if !engine.status().borrow().ready {
            return Err(ApiError::NoLeader);
        }
        let members = || self.node.members_with_datacenters().into_iter();
        match subject {
            Subject::Service { name, .. } if name != MEMBERS_SERVICE => self.registered(name).await,
            Subject::Node(_) => {
                Ok(members().filter_map(|member| Some(registry::instance_of(&member)?.with_id(member.name))).collect())
            }
            _ => Ok(members().filter_map(|member| registry::instance_of(&member)).collect()),
        }
    }

    async fn registered(&self, service: &str) -> Result<Vec<Instance>, ApiError> {
        let ((key, range_end), dns) = (registry::keys_of(service), self.clone());
        let request = RangeRequest { key, range_end, serializable: true, ..RangeRequest::default() };
        let kvs = self.node.range_as(&Identity::member(), request).await?.kvs;
        let is_quick = kvs.len() <= INLINE_RECORDS_MAX;
        let read_all = move || Ok::<_, ApiError>(kvs.iter().filter_map(|kv| dns.read(kv)).collect());
        if is_quick { read_all() } else { self.node.in_bulk(read_all).await }
    }

    fn read(&self, kv: &KeyValue) -> Option<Instance> {
        let warn_once = |reason| {
            let mut warned = self.warned.lock();
            if warned.len() < WARNINGS_MAX && warned.insert((kv.mod_revision, crc32fast::hash(&kv.key))) {
                warn!("DNS: {}", Unreadable { key: kv.key.to_vec(), reason });
            }
        };
        registry::read(&kv.key, &kv.value).map_err(warn_once).ok()
    }
}
