//! Alarms. They change only through the log, so every member refuses the same commands.

use std::collections::BTreeMap;

use super::Store;
use crate::core::MemberId;
use crate::core::proto::etcd::alarm_request::AlarmAction;
use crate::core::proto::etcd::request_op::Request;
use crate::core::proto::etcd::{AlarmMember, AlarmRequest, AlarmType};
use crate::core::proto::store::{AlarmRow, Identity, command::Action};

#[derive(Default)]
pub struct Alarms {
    /// Whether each was raised by hand.
    raised: BTreeMap<(AlarmType, MemberId), bool>,
}

impl Alarms {
    pub(super) fn from_rows(rows: &[AlarmRow]) -> Self {
        Self { raised: rows.iter().map(|row| ((row.kind(), row.member), row.by_hand)).collect() }
    }

    pub(super) fn rows(&self) -> Vec<AlarmRow> {
        self.raised.iter().map(|(&(kind, member), &by_hand)| AlarmRow { member, kind: kind.into(), by_hand }).collect()
    }

    pub fn is_raised(&self, kind: AlarmType) -> bool {
        self.raised.keys().any(|&(raised, _)| raised == kind)
    }

    /// CORRUPT is raised, and nobody knows whose data is right.
    pub fn stops_all(&self) -> bool {
        self.raised.iter().any(|(&(kind, _), &by_hand)| kind == AlarmType::Corrupt && by_hand)
    }

    /// Whether CORRUPT keeps this member from serving.
    pub fn stops(&self, member: MemberId) -> bool {
        self.stops_all() || self.raised.contains_key(&(AlarmType::Corrupt, member))
    }

    pub(super) fn raise_for_differing(&mut self, member: MemberId) {
        self.raised.entry((AlarmType::Corrupt, member)).or_insert(false);
    }

    /// `AlarmType::None` lists all kinds.
    pub fn list(&self, kind: AlarmType) -> Vec<AlarmMember> {
        let wanted = self.raised.keys().filter(|&&(raised, _)| kind == AlarmType::None || kind == raised);
        wanted.map(|&(kind, member_id)| AlarmMember { member_id, alarm: kind.into() }).collect()
    }

    /// Disarming succeeds even if the alarm has cleared itself meanwhile: scripts check for the answer.
    pub(super) fn handle(&mut self, request: &AlarmRequest) -> Vec<AlarmMember> {
        let alarm = (request.alarm(), request.member_id);
        match request.action() {
            AlarmAction::Get => return self.list(request.alarm()),
            _ if request.alarm() == AlarmType::None => return Vec::new(),
            AlarmAction::Activate => self.raised.insert(alarm, true),
            AlarmAction::Deactivate => self.raised.remove(&alarm),
        };
        vec![AlarmMember { member_id: request.member_id, alarm: request.alarm }]
    }

    pub(super) fn raise_over_quota(&mut self, member: MemberId) {
        self.raised.entry((AlarmType::Nospace, member)).or_insert(false);
    }

    pub(super) fn clear_over_quota(&mut self) {
        self.raised.retain(|&(kind, _), &mut by_hand| kind != AlarmType::Nospace || by_hand);
    }
}

impl Action {
    /// Whether NOSPACE refuses it.
    pub(super) fn grows(&self) -> bool {
        match self {
            Self::Put(_) | Self::LeaseGrant(_) => true,
            Self::Znodes(znodes) => znodes.grows(),
            Self::Txn(txn) => txn.any_operation(&|request| matches!(request, Request::RequestPut(_))),
            _ => false,
        }
    }
}

impl Store {
    /// Whether the next command with that quota would end an alarm.
    pub fn can_end_nospace(&self, quota_bytes: u64) -> bool {
        self.has_room_again(quota_bytes) && self.nospace_alarms().any(|by_hand| !by_hand)
    }

    /// Whether an alarm that is raised already would refuse the action now, and nothing else would first.
    pub fn refuses_for_space(&self, caller: &Identity, action: &Action, quota_bytes: u64) -> bool {
        self.nospace_alarms().any(|by_hand| by_hand || !self.has_room_again(quota_bytes))
            && self.is_held_to_quota(caller, action)
    }

    /// Whether the action would raise that alarm.
    pub fn would_pass_quota(&self, caller: &Identity, action: &Action, quota_bytes: u64) -> bool {
        self.size_bytes() + action.encoded_len() as u64 > quota_bytes && self.is_held_to_quota(caller, action)
    }

    fn is_held_to_quota(&self, caller: &Identity, action: &Action) -> bool {
        action.grows()
            && !self.alarms.stops_all()
            && self.access(caller).and_then(|access| access.check_action(action)).is_ok()
    }

    pub(super) fn has_room_again(&self, quota_bytes: u64) -> bool {
        self.size_bytes() < quota_bytes / 5 * 4
    }

    /// Whether each was raised by hand.
    fn nospace_alarms(&self) -> impl Iterator<Item = bool> {
        self.alarms.raised.iter().filter(|&(&(kind, _), _)| kind == AlarmType::Nospace).map(|(_, &by_hand)| by_hand)
    }
}

impl AlarmMember {
    /// Member 0 stands for all, since there was no majority to go by.
    pub fn marks_corrupt(&self, member: MemberId) -> bool {
        self.alarm() == AlarmType::Corrupt && [member, 0].contains(&self.member_id)
    }
}
