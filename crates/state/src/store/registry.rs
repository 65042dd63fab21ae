//! Makes the registry's keys and the catalog of Consul's API agree, as a part of the command that changed either.

use bytes::Bytes;

use crate::Store;
use crate::discovery::registry;
use crate::error::StoreError;
use crate::keys::requests::{one_key, with_prefix};

impl Store {
    /// `had_catalog` says whether Consul's section had begun before the command.
    pub(super) fn reconcile_registry(&mut self, had_catalog: bool) -> Result<(), StoreError> {
        let changed_keys = self.keys.take_registry_changes();
        if !self.consul.view().has_begun() {
            return Ok(());
        }
        if !had_catalog {
            for kv in self.view().range(&with_prefix(registry::PREFIX))?.kvs {
                self.consul.follow_record(&kv.key, Some(&kv.value));
            }
        }
        for key in changed_keys {
            let record = self.value_of(&key)?;
            self.consul.follow_record(&key, record.as_deref());
        }
        let mut writes = Vec::new();
        for (key, record) in self.consul.take_outdated_records() {
            if self.value_of(&key)? != record {
                writes.push((key, record));
            }
        }
        self.keys.write_all(writes, &mut self.leases)?;
        self.keys.take_registry_changes();
        Ok(())
    }

    fn value_of(&self, key: &Bytes) -> Result<Option<Bytes>, StoreError> {
        Ok(self.view().range(&one_key(key.clone()))?.kvs.pop().map(|kv| kv.value))
    }
}
