//! A summary of the state that can be read without waiting for the command that is being applied.

use quorate_state::Store;
use quorate_state::auth::Logins;
use quorate_state::proto::etcd::{AlarmMember, AlarmType, ResponseHeader};

/// A summary of the store as of the last applied entry.
pub struct Summary {
    pub header: Option<ResponseHeader>,
    pub alarms: Vec<AlarmMember>,
    pub logins: Logins,
    pub size_bytes: u64,
    pub memory_bytes: u64,
}

impl Summary {
    pub fn of(store: &Store) -> Self {
        Self {
            header: store.view().header(),
            alarms: store.alarms().list(AlarmType::None),
            logins: Logins::of(store.auth()),
            size_bytes: store.size_bytes(),
            memory_bytes: store.memory_bytes(),
        }
    }
}
