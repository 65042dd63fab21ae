//! The section in a snapshot.

use std::sync::Arc;

use bytes::Bytes;
use quorate_log::proto::raft::LogId;
use quorate_log::storage::damage::Damage;
use quorate_log::storage::snapshot::{SnapshotFile, SnapshotWriter, next_rows};

use super::naming::NodeName;
use super::{Consul, TIMER_MS_MAX, View};
use crate::error::StoreError;
use crate::proto::consul::row::Kind;
use crate::proto::consul::{self, KeyEntry, Row, ScopeRow, TimerRow};
use crate::proto::store::{IndexBlock, Summary};
use crate::section::{Image, Loader, hash_of};

/// A frozen copy of the section, to be saved or hashed.
pub struct ConsulImage {
    rows: Box<dyn Iterator<Item = Row> + Send>,
    summary: consul::Summary,
}

impl ConsulImage {
    pub fn of(Consul { view, timers, changed: _, outdated_records: _ }: &Consul) -> Self {
        let View { has_begun, indexes, keys, sessions, catalog, tokens, locks: _, dependents: _, usage: _ } =
            view.clone();
        let summary = consul::Summary {
            has_begun,
            clock_ms: timers.clock_ms(),
            renewals: timers.renewals(),
            ..indexes.summary()
        };
        let timers =
            Vec::from_iter(timers.iter().map(|(key, timer)| TimerRow { key: Some(key.clone()), timer: Some(timer) }));
        let rows = (catalog.into_rows())
            .chain(sessions.into_iter().map(|(_, session)| Kind::Session(Arc::unwrap_or_clone(session))))
            .chain(keys.into_iter().map(|(_, entry)| Kind::Key(Arc::unwrap_or_clone(entry))))
            .chain(tokens.into_iter().map(|(_, token)| Kind::Token(Arc::unwrap_or_clone(token))))
            .chain(indexes.into_rows().map(Kind::Scope))
            .chain(timers.into_iter().map(Kind::Timer));
        Self { rows: Box::new(rows.map(|kind| Row { kind: Some(kind) })), summary }
    }
}

impl Image for ConsulImage {
    /// An unused section writes nothing, so that the snapshot can have format 1.
    fn save_more(&mut self, out: &mut SnapshotWriter, summary: &mut Summary) -> Result<bool, Damage> {
        summary.consul = Some(self.summary).filter(|own| *own != consul::Summary::default());
        let consul = next_rows(|| self.rows.next());
        let has_rows = !consul.is_empty();
        if has_rows {
            out.index_block(&IndexBlock { consul, ..IndexBlock::default() });
        }
        Ok(has_rows)
    }

    fn hash(self: Box<Self>) -> Result<u32, StoreError> {
        Ok(hash_of([hash_of([self.summary]), hash_of(self.rows)]))
    }
}

/// Fills `target` with the rows of a snapshot.
pub struct ConsulLoader<'a> {
    target: &'a mut Consul,
    /// The node that the next services and checks belong to.
    node: NodeName,
    timers: Vec<TimerRow>,
    is_sound: bool,
}

impl<'a> ConsulLoader<'a> {
    pub fn new(target: &'a mut Consul) -> Self {
        Self { target, node: NodeName::default(), timers: Vec::new(), is_sound: true }
    }

    /// Returns `None` if the row refers to something that is missing, or could make a number overflow.
    fn load(&mut self, row: Row) -> Option<()> {
        let view = &mut self.target.view;
        match row.kind? {
            Kind::Node(node) => {
                self.node = NodeName::of(&node);
                view.catalog.store_node(node);
            }
            Kind::Service(service) => {
                view.catalog.named(&self.node)?;
                view.catalog.store_service(&self.node, service);
            }
            Kind::Check(check) => {
                let entry = view.catalog.named(&self.node)?;
                (check.service_id.is_empty() || entry.service(&check.service_id).is_some()).then_some(())?;
                view.catalog.store_check(&self.node, check);
            }
            Kind::Session(session) => {
                view.catalog
                    .node(&session.datacenter, &session.node)
                    .filter(|_| view.session(&session.id).is_none())?;
                view.store_session(session);
            }
            Kind::Key(entry) => {
                let has_holder = entry.session.is_empty() || view.session(&entry.session).is_some();
                (has_holder && entry.lock_index < LogId::COUNT_MAX).then_some(())?;
                // The copy keeps the snapshot from staying mapped.
                let entry = Arc::new(KeyEntry { value: Bytes::copy_from_slice(&entry.value), ..entry });
                view.store_key(&entry.key, Some(entry.clone()));
            }
            Kind::Token(token) => self.target.store_token(token),
            Kind::Scope(ScopeRow { scope, index }) => view.indexes.record(scope?, index),
            Kind::Timer(row) => self.timers.push(row),
        }
        Some(())
    }
}

impl Loader for ConsulLoader<'_> {
    fn read_block(&mut self, block: &mut IndexBlock, _: &SnapshotFile, _: u64) {
        for row in std::mem::take(&mut block.consul) {
            self.is_sound &= self.load(row).is_some();
        }
    }

    fn finish(self: Box<Self>, summary: &Summary, _: &SnapshotFile) -> Option<()> {
        let (Self { target, timers, is_sound, .. }, own) = (*self, summary.consul.unwrap_or_default());
        (is_sound && own.index.max(own.clock_ms).max(own.renewals) < LogId::COUNT_MAX).then_some(())?;
        target.view.has_begun = own.has_begun;
        target.view.indexes.load(&own);
        target.timers = crate::timers::Timers::at(own.clock_ms, own.renewals);
        for TimerRow { key, timer } in timers {
            target.timers.insert(key?, timer.filter(|timer| timer.duration_ms <= TIMER_MS_MAX)?);
        }
        Some(())
    }
}
