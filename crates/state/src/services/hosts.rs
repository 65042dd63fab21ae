//! Reads the status of hosts from their keys, and builds the transaction that forgets a host.

use std::collections::BTreeMap;

use super::edits::refusal;
use super::keys;
use super::keys::{DRAINS, HOSTS, KNOWN_HOSTS, Key};
use super::records::{Host, Record};
use super::spec::Resources;
use super::status::placements;
use crate::error::{ApiError, Code, StoreError};
use crate::keys::View;
use crate::keys::requests::{modified_at, with_prefix, write};
use crate::proto::etcd::TxnRequest;
use crate::proto::own::HostStatus;
use crate::{LeaseId, Revision};

#[derive(Default)]
struct Facts {
    record: Option<Host>,
    has_agent: bool,
    is_drained: bool,
    used: Resources,
    instances: u32,
}

/// The status of every host. A host whose agent has gone stays listed until it is forgotten.
pub fn all(view: &View) -> Result<Vec<HostStatus>, StoreError> {
    let mut all = BTreeMap::<String, Facts>::new();
    // `HOSTS` is read after `KNOWN_HOSTS`, so that a host's live record replaces the scheduler's copy.
    for prefix in [KNOWN_HOSTS, HOSTS, DRAINS] {
        for kv in view.range(&with_prefix(prefix))?.kvs {
            match Key::read(&kv.key) {
                Some(Key::Host(name) | Key::KnownHost(name)) => {
                    let facts = all.entry(name.to_owned()).or_default();
                    facts.record = Host::decode(&kv.value).ok();
                    facts.has_agent = prefix == HOSTS && facts.record.is_some();
                }
                Some(Key::Drain(name)) => all.entry(name.to_owned()).or_default().is_drained = true,
                _ => {}
            }
        }
    }
    for (placement_id, placement) in placements(view, None)? {
        let facts = all.entry(placement_id.host.to_string()).or_default();
        (facts.used, facts.instances) = (facts.used.plus(placement.resources), facts.instances + 1);
    }
    Ok(all.into_iter().map(|(name, facts)| described(name, facts)).collect())
}

fn described(name: String, Facts { record, has_agent, is_drained, used, instances }: Facts) -> HostStatus {
    let cores = |resources: Resources| resources.millicores as f64 / 1000.0;
    let state = match (has_agent, is_drained, instances) {
        (_, true, 0) => "drained",
        (false, ..) => "lost",
        (_, true, _) => "draining",
        (_, false, _) => "ready",
    };
    let unenforced = match &record {
        Some(host) if has_agent => host.unenforced.clone().unwrap_or_default(),
        _ => "no agent is running there".to_owned(),
    };
    let (state, cpu_used, memory_used) = (state.to_owned(), cores(used), used.memory_bytes);
    let status =
        HostStatus { name, state, instances, cpu_used, memory_used, unenforced, has_agent, ..HostStatus::default() };
    let Some(Host { datacenter, address, capacity, labels, refusal, .. }) = record else { return status };
    let (address, cpu, memory) = (address.to_string(), cores(capacity), capacity.memory_bytes);
    HostStatus {
        datacenter,
        address,
        cpu,
        memory,
        labels,
        refusal: refusal.filter(|_| has_agent).unwrap_or_default(),
        ..status
    }
}

pub fn named(view: &View, name: &str) -> Result<HostStatus, StoreError> {
    let found = all(view)?.into_iter().find(|host| host.name == name);
    found.ok_or_else(|| ApiError::explained(Code::NotFound, format!("unknown host {name:?}")).into())
}

/// Builds the transaction that forgets a host. The transaction fails if an agent has registered the host meanwhile.
pub fn forget_txn(view: &View, name: &str) -> Result<TxnRequest, StoreError> {
    match named(view, name)? {
        HostStatus { has_agent: true, .. } => {
            Err(refusal(format!("{name} has an agent; drain it, stop the agent, and wait for its TTL")))
        }
        HostStatus { instances: 1.., .. } => {
            Err(refusal(format!("{name} still has instances that have not been given up")))
        }
        _ => Ok(TxnRequest {
            compare: vec![modified_at(keys::named(HOSTS, name), Revision(0))],
            success: [KNOWN_HOSTS, DRAINS].map(|prefix| write(keys::named(prefix, name), None, LeaseId(0))).into(),
            failure: Vec::new(),
        }),
    }
}
