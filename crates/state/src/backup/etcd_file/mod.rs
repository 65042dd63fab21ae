//! Reads the database of etcd 3.4 or later, which is what its snapshots hold, into a store.

mod pages;

#[cfg(test)]
pub(crate) mod tests;

use std::collections::BTreeMap;

use bytes::Bytes;
use prost::Message;

use self::pages::Pages;
use crate::keys::ImportError;
use crate::proto::mvcc::KeyValue;
use crate::store::import::{Import, ImportedLease};
use crate::{LeaseId, Revision, Store};

/// The length of a change's id in the `key` bucket: a revision, an underscore, and the position in that revision.
const CHANGE_ID_BYTES: usize = 17;
/// The byte that follows a change's id to mark a deletion.
const TOMBSTONE: u8 = b't';

/// Why an etcd database cannot be read.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unreadable {
    #[error("both of its meta pages are damaged")]
    NoMeta,
    #[error("it is cut short: it has {found_bytes} of {expected_bytes} bytes")]
    CutShort { expected_bytes: u64, found_bytes: u64 },
    #[error("page {number} is damaged: {problem}")]
    Page { number: u64, problem: &'static str },
    #[error("it is damaged: {0} cannot be decoded")]
    Record(&'static str),
    #[error("it is a bbolt file, but has no {0:?} bucket as etcd's has")]
    NoBucket(&'static str),
    #[error("it is damaged: {0}")]
    ImportError(#[from] ImportError),
}

#[derive(Message)]
struct StoredLease {
    #[prost(int64, tag = "1")]
    id: i64,
    #[prost(int64, tag = "2")]
    ttl_seconds: i64,
    /// The time that the lease has left. Zero unless etcd has checkpointed it.
    #[prost(int64, tag = "3")]
    remaining_seconds: i64,
}

pub fn is_bbolt_file(bytes: &[u8]) -> bool {
    Pages::has_magic(bytes)
}

/// Reads an etcd database into a store, whose values share `bytes`. `progress` is told the size of each change read.
pub fn read(bytes: Bytes, mut progress: impl FnMut(usize)) -> Result<Store, Unreadable> {
    let (pages, mut import) = (Pages::open(bytes)?, Import::default());
    for value in records(&pages, "lease")?.into_values() {
        let StoredLease { id, ttl_seconds, remaining_seconds } = decode(value, "a lease")?;
        import.lease(ImportedLease { id: LeaseId(id), ttl_seconds, remaining_seconds })?;
    }

    // etcd keeps a key whose lease is gone for ever. Detach such keys, so that no later lease with that id owns them.
    let mut orphans = BTreeMap::new();
    each_change(&pages, |kv| {
        if kv.lease() == 0 || import.has_lease(kv.lease()) {
            orphans.remove(&kv.key);
        } else {
            orphans.insert(kv.key, Revision(kv.mod_revision));
        }
        Ok(())
    })?;
    each_change(&pages, |kv| {
        progress(kv.encoded_len());
        match orphans.get(&kv.key) == Some(&kv.mod_revision()) {
            // `etcdutl snapshot restore --bump-revision` leaves a record with no key.
            _ if kv.key.is_empty() => import.reach(kv.mod_revision()),
            true => import.change(KeyValue { lease: 0, ..kv }),
            false => import.change(kv),
        }
    })?;

    let (meta, mut compacted) = (records(&pages, "meta")?, None);
    // etcd tells clients of a compaction as soon as it is scheduled, so a scheduled one counts too.
    for id in ["scheduledCompactRev", "finishedCompactRev"].iter().filter_map(|name| meta.get(name.as_bytes())) {
        compacted = compacted.max(Some(revision_of(id).ok_or(Unreadable::Record("the compaction point"))?));
    }
    let mut store = import.finish(compacted)?;
    read_auth(&pages, &mut store)?;
    Ok(store)
}

fn read_auth(pages: &Pages, store: &mut Store) -> Result<(), Unreadable> {
    let settings = records(pages, "auth")?;
    let enabled = match settings.get(b"authEnabled".as_slice()).map(|value| &value[..]) {
        None | Some([0]) => false,
        Some([1]) => true,
        Some(_) => return Err(Unreadable::Record("the switch for auth")),
    };
    let revision = settings.get(b"authRevision".as_slice()).map_or(Ok([0; 8]), |value| value[..].try_into());
    let revision = u64::from_be_bytes(revision.map_err(|_| Unreadable::Record("the auth revision"))?);
    let users = records(pages, "authUsers")?.into_values().map(|value| decode(value, "a user"));
    let roles = records(pages, "authRoles")?.into_values().map(|value| decode(value, "a role"));
    store.import_auth(enabled, revision, users.collect::<Result<_, _>>()?, roles.collect::<Result<_, _>>()?);
    Ok(())
}

/// Visits the changes to keys in the order they were made. A deletion has version zero.
fn each_change(pages: &Pages, mut visit: impl FnMut(KeyValue) -> Result<(), ImportError>) -> Result<(), Unreadable> {
    pages.each_in(pages.bucket("key")?.ok_or(Unreadable::NoBucket("key"))?, |id, value| {
        let undecodable = Unreadable::Record("a change");
        let Some(mod_revision) = revision_of(id) else { return Err(undecodable) };
        let kv: KeyValue = decode(value, "a change")?;
        let kv = match id[CHANGE_ID_BYTES..] {
            [TOMBSTONE] => KeyValue { key: kv.key, mod_revision: mod_revision.0, ..KeyValue::default() },
            [] if kv == KeyValue::default() => KeyValue { mod_revision: mod_revision.0, ..kv },
            [] if kv.mod_revision() == mod_revision && kv.version > 0 && !kv.key.is_empty() => kv,
            _ => return Err(undecodable),
        };
        Ok(visit(kv)?)
    })
}

/// Reads all of a small bucket. etcd creates its buckets at its first start, so a missing one means lost data.
fn records(pages: &Pages, name: &'static str) -> Result<BTreeMap<Vec<u8>, Bytes>, Unreadable> {
    let mut records = BTreeMap::new();
    pages.each_in(pages.bucket(name)?.ok_or(Unreadable::NoBucket(name))?, |key, value| {
        records.insert(key.to_vec(), value);
        Ok(())
    })?;
    Ok(records)
}

fn decode<M: Message + Default>(value: Bytes, what: &'static str) -> Result<M, Unreadable> {
    M::decode(value).map_err(|_| Unreadable::Record(what))
}

fn revision_of(change_id: &[u8]) -> Option<Revision> {
    let (revision, rest) = change_id.get(..CHANGE_ID_BYTES)?.split_first_chunk()?;
    rest.starts_with(b"_").then(|| Revision(i64::from_be_bytes(*revision)))
}
