//! Which changes a watch asks for, and the events that it gets for them.

use std::sync::Arc;

use quorate_log::storage::damage::Damage;

use super::matcher::OwnedRange;
use crate::keys::{StoredChange, View};
use crate::proto::mvcc::Event;
use crate::proto::mvcc::event::EventType;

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
    pub fn admits(&self, change: &StoredChange) -> bool {
        !if change.version == 0 { self.skips_deletes } else { self.skips_puts }
    }
}

/// Makes the event for a change. The previous value is the key's at the revision before, if history holds it.
pub(super) fn event(view: &View, change: StoredChange, with_previous: bool) -> Result<Event, Damage> {
    let (history, replaces) = (view.history(), with_previous && change.create_revision != change.mod_revision);
    let before = change.mod_revision.saturating_sub(1);
    let previous = if replaces { history.change_at_revision(change.previous, before)? } else { None };
    let previous = previous.map(|number| history.kv(number)).transpose()?;
    let kind = if change.version == 0 { EventType::Delete } else { EventType::Put };
    Ok(Event { r#type: kind.into(), kv: Some(change.to_key_value()), prev_kv: previous.filter(|it| it.version > 0) })
}
