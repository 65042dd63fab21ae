//! All of the model's state but the keys and the znodes.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use quorate_state::proto::etcd::alarm_request::AlarmAction;
use quorate_state::proto::etcd::{AlarmMember, AlarmRequest, AlarmType};

use crate::auth::model::Rights;
use crate::consul::model::section::Section;
use crate::{LeaseId, Revision};

#[derive(Clone, PartialEq)]
pub struct Lease {
    pub ttl_seconds: i64,
    pub(super) renewal: u64,
    pub(super) deadline_ms: Option<u64>,
}

/// The state at one point of the log.
#[derive(Clone, Default, PartialEq)]
pub struct State {
    /// When a member first applied that point.
    pub at: Duration,
    pub revision: Revision,
    pub compacted: Revision,
    pub skipped: Arc<Vec<Range<Revision>>>,
    pub size_bytes: u64,
    pub leases: Arc<BTreeMap<LeaseId, Lease>>,
    pub(super) clock_ms: u64,
    /// The NOSPACE alarms by member, each with whether a request raised it.
    pub nospace: Arc<BTreeMap<u64, bool>>,
    /// The CORRUPT alarms, likewise.
    pub corrupt: Arc<BTreeMap<u64, bool>>,
    pub rights: Arc<Rights>,
    pub consul: Arc<Section>,
}

impl State {
    pub fn is_compacted(&self, revision: Revision) -> bool {
        revision < self.compacted || self.skipped.iter().any(|skipped| skipped.contains(&revision))
    }

    pub fn seconds_left(&self, lease: &Lease) -> i64 {
        let left_ms = lease.deadline_ms.map_or(lease.ttl_seconds as u64 * 1000, |deadline| deadline - self.clock_ms);
        (left_ms.saturating_sub(1) / 1000) as i64
    }

    pub fn are_all_stopped(&self) -> bool {
        self.corrupt.values().any(|&by_request| by_request)
    }

    pub fn alarms(&self, wanted: AlarmType) -> Vec<AlarmMember> {
        let kinds = [(AlarmType::Nospace, &self.nospace), (AlarmType::Corrupt, &self.corrupt)].into_iter();
        kinds
            .filter(|&(kind, _)| wanted == kind || wanted == AlarmType::None)
            .flat_map(|(kind, raised)| {
                raised.keys().map(move |&member_id| AlarmMember { member_id, alarm: kind.into() })
            })
            .collect()
    }

    pub(super) fn handle_alarm(&mut self, request: &AlarmRequest) -> Vec<AlarmMember> {
        let raised = match (request.action(), request.alarm()) {
            (AlarmAction::Get, kind) => return self.alarms(kind),
            (_, AlarmType::None) => return Vec::new(),
            (_, AlarmType::Nospace) => Arc::make_mut(&mut self.nospace),
            (_, AlarmType::Corrupt) => Arc::make_mut(&mut self.corrupt),
        };
        match request.action() {
            AlarmAction::Activate => raised.insert(request.member_id, true),
            _ => raised.remove(&request.member_id),
        };
        vec![AlarmMember { member_id: request.member_id, alarm: request.alarm }]
    }
}
