//! Tracks which members the CORRUPT alarm names.

use std::collections::BTreeMap;

use quorate_log::MemberId;
use quorate_state::Store;
use quorate_state::proto::etcd::AlarmType;

/// The members that the CORRUPT alarm names, kept where calls can read them without waiting for the state.
#[derive(Clone, Default, PartialEq)]
pub struct DivergedMembers {
    members: Vec<MemberId>,
    /// For each member, the id of its latest process whose data was found to differ.
    pub processes: BTreeMap<MemberId, u64>,
}

impl DivergedMembers {
    pub fn names(&self, member: MemberId) -> bool {
        self.members.contains(&member)
    }

    pub fn follow(&mut self, store: &Store) {
        let named = store.alarms().list(AlarmType::Corrupt).into_iter().map(|alarm| alarm.member_id);
        // The store itself enforces an alarm that stops all members, with etcd's error.
        self.members = named.map(MemberId).filter(|_| !store.alarms().stops_all()).collect();
    }
}
