//! The store's alarms, NOSPACE and CORRUPT. They change only through the log, so all members refuse the same commands.

use std::collections::BTreeMap;

use quorate_log::MemberId;
use quorate_log::storage::damage::Damage;
use quorate_log::storage::snapshot::{SnapshotFile, SnapshotWriter};

use crate::command::Response;
use crate::error::StoreError;
use crate::proto::etcd::alarm_request::AlarmAction;
use crate::proto::etcd::{AlarmMember, AlarmRequest, AlarmResponse, AlarmType};
use crate::proto::store::{AlarmRow, ClockStep, IndexBlock, Summary};
use crate::section::{Context, Image, Loader, Recovery, Section, StepNeeded, hash_of};

/// The alarms that are raised, by kind and member.
#[derive(Default)]
pub struct Alarms {
    /// The raised alarms. The value is true if an `AlarmRequest` raised the alarm, and false if the store did.
    raised: BTreeMap<(AlarmType, MemberId), bool>,
}

impl Alarms {
    pub(crate) fn rows(&self) -> Vec<AlarmRow> {
        self.raised
            .iter()
            .map(|(&(kind, member), &by_hand)| AlarmRow { member: member.0, kind: kind.into(), by_hand })
            .collect()
    }

    pub fn is_raised(&self, kind: AlarmType) -> bool {
        self.raised.keys().any(|&(raised, _)| raised == kind)
    }

    /// Whether CORRUPT stops all members, since nobody knows whose data is right. That is so if a request raised it.
    pub fn stops_all(&self) -> bool {
        self.raised.iter().any(|(&(kind, _), &by_hand)| kind == AlarmType::Corrupt && by_hand)
    }

    /// Whether CORRUPT keeps this member from serving.
    pub fn stops(&self, member: MemberId) -> bool {
        self.stops_all() || self.raised.contains_key(&(AlarmType::Corrupt, member))
    }

    /// For each NOSPACE alarm, whether an `AlarmRequest` raised it.
    pub(crate) fn nospace(&self) -> impl Iterator<Item = bool> {
        self.raised.iter().filter(|&(&(kind, _), _)| kind == AlarmType::Nospace).map(|(_, &by_hand)| by_hand)
    }

    /// The raised alarms of one kind, or of all kinds for `AlarmType::None`.
    pub fn list(&self, kind: AlarmType) -> Vec<AlarmMember> {
        let wanted = self.raised.keys().filter(|&&(raised, _)| kind == AlarmType::None || kind == raised);
        wanted.map(|&(kind, member_id)| AlarmMember { member_id: member_id.0, alarm: kind.into() }).collect()
    }

    /// Lists, raises or disarms alarms. Disarming succeeds even if the alarm has cleared itself meanwhile, since
    /// scripts check the answer.
    fn handle(&mut self, request: &AlarmRequest) -> Vec<AlarmMember> {
        let alarm = (request.alarm(), request.member_id());
        match request.action() {
            AlarmAction::Get => return self.list(request.alarm()),
            _ if request.alarm() == AlarmType::None => return Vec::new(),
            AlarmAction::Activate => self.raised.insert(alarm, true),
            AlarmAction::Deactivate => self.raised.remove(&alarm),
        };
        vec![AlarmMember { member_id: request.member_id, alarm: request.alarm }]
    }

    pub(crate) fn raise_over_quota(&mut self, member: MemberId) {
        self.raised.entry((AlarmType::Nospace, member)).or_insert(false);
    }

    pub(crate) fn clear_over_quota(&mut self) {
        self.raised.retain(|&(kind, _), &mut by_hand| kind != AlarmType::Nospace || by_hand);
    }
}

/// A command for the alarms section.
pub enum Command<'a> {
    Request(&'a AlarmRequest),
    /// A comparison of members has found that this member's data differs from a majority's.
    MemberDiffers(MemberId),
}

impl Section for Alarms {
    type Command<'a> = Command<'a>;

    fn apply(&mut self, command: Command, _: Context) -> Result<Response, StoreError> {
        Ok(match command {
            Command::Request(request) => Response::Alarm(AlarmResponse { header: None, alarms: self.handle(request) }),
            Command::MemberDiffers(member) => {
                self.raised.entry((AlarmType::Corrupt, member)).or_insert(false);
                Response::Done
            }
        })
    }

    fn since_version(&self) -> u32 {
        1
    }

    fn plan_step(&self, _: &mut ClockStep, _: Context) -> StepNeeded {
        StepNeeded::No
    }

    fn pass_time(&mut self, _: &ClockStep, _: Context) {}

    fn size_bytes(&self) -> u64 {
        0
    }

    fn memory_bytes(&self) -> u64 {
        0
    }

    /// A restore clears the alarms: those in a backup name members of the old cluster, and are about its disks.
    fn recover(&mut self, recovery: Recovery) -> Result<(), StoreError> {
        if matches!(recovery, Recovery::Restore { .. }) {
            self.raised.clear();
        }
        Ok(())
    }

    fn freeze(&self) -> Box<dyn Image> {
        Box::new(self.rows())
    }

    fn loader(&mut self) -> Box<dyn Loader + '_> {
        Box::new(self)
    }
}

impl Image for Vec<AlarmRow> {
    fn save_more(&mut self, _: &mut SnapshotWriter, summary: &mut Summary) -> Result<bool, Damage> {
        summary.alarms = self.clone();
        Ok(false)
    }

    fn hash(self: Box<Self>) -> Result<u32, StoreError> {
        Ok(hash_of(*self))
    }
}

impl Loader for &mut Alarms {
    fn read_block(&mut self, _: &mut IndexBlock, _: &SnapshotFile, _: u64) {}

    fn finish(self: Box<Self>, summary: &Summary, _: &SnapshotFile) -> Option<()> {
        self.raised = summary.alarms.iter().map(|row| ((row.kind(), MemberId(row.member)), row.by_hand)).collect();
        Some(())
    }
}

impl AlarmMember {
    /// Whether this is a CORRUPT alarm for `member`. An alarm for member 0 covers all, since no majority agreed.
    pub fn marks_corrupt(&self, member: MemberId) -> bool {
        self.alarm() == AlarmType::Corrupt && [member, MemberId(0)].contains(&MemberId(self.member_id))
    }
}
