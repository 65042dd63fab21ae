//! Which changes a watch asks for, and the events that it gets for them.

use std::sync::Arc;

use quorate_log::storage::damage::Damage;

use super::matcher::OwnedRange;
use crate::keys::View;
use crate::proto::mvcc::event::EventType;
use crate::proto::mvcc::{Event, KeyValue};

/// The most bytes of values that one step of catching up reads. Each value's checksum is verified, whether or not it
/// matches the watch.
pub(super) const SEARCHED_BYTES_MAX: usize = 8 << 20;

/// Which events a watch gets, and in what form.
#[derive(Clone)]
pub(super) struct EventFilter {
    pub range: Arc<OwnedRange>,
    pub skips_puts: bool,
    pub skips_deletes: bool,
    pub with_previous: bool,
    pub fragment: bool,
}

impl EventFilter {
    pub fn admits(&self, kv: &KeyValue) -> bool {
        !if kv.version == 0 { self.skips_deletes } else { self.skips_puts }
    }
}

/// Makes the event for change `number`. The previous value is the key's at the revision before, if history holds it.
pub(super) fn event(view: &View, number: u64, kv: KeyValue, with_previous: bool) -> Result<Event, Damage> {
    let replaces = with_previous && kv.create_revision() != kv.mod_revision();
    let previous =
        replaces.then(|| view.history().change_at_revision(number, kv.mod_revision().saturating_sub(1))).flatten();
    let previous = previous.map(|number| view.history().kv(number)).transpose()?;
    let kind = if kv.version == 0 { EventType::Delete } else { EventType::Put };
    Ok(Event { r#type: kind.into(), kv: Some(kv), prev_kv: previous.filter(|previous| previous.version > 0) })
}
