//! Alarms. They change only through the log, so every member refuses the same commands.

use std::collections::BTreeMap;

use crate::core::MemberId;
use crate::core::proto::etcd::alarm_request::AlarmAction;
use crate::core::proto::etcd::{AlarmMember, AlarmRequest, AlarmType};
use crate::core::proto::store::AlarmRow;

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
