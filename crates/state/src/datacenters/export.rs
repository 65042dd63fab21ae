//! What a cluster sends of its registry to a linked one.

use super::links::StoredLink;
use crate::LeaseId;
use crate::discovery::registry;
use crate::proto::mvcc::KeyValue;
use crate::proto::own::{FollowResponse, RegistryChange};

/// The size at which a response is cut. One record may come on top.
const PIECE_BYTES: usize = 512 << 10;
/// No valid record has a longer key.
const KEY_BYTES_MAX: usize = 1024;

/// Whether `key` is that of a record in one of `datacenters`.
pub(super) fn is_in(datacenters: &[String], key: &[u8]) -> bool {
    key.len() <= KEY_BYTES_MAX
        && registry::datacenter_of(key).is_some_and(|name| datacenters.iter().any(|own| own == name))
}

/// Picks the records of a cluster's own datacenters.
pub struct Export {
    datacenters: Vec<String>,
    /// The leases of this cluster's copies. A copy is in an own datacenter for a moment after a member has claimed it.
    copies: Vec<LeaseId>,
}

impl Export {
    pub fn new(datacenters: Vec<String>, links: &[StoredLink]) -> Self {
        Self { datacenters, copies: links.iter().map(|stored| stored.link.lease()).collect() }
    }

    /// Turns keys, in which a deletion has version zero, into responses. All but the last are marked with `more`.
    pub fn responses(&self, kvs: impl IntoIterator<Item = KeyValue>) -> Vec<FollowResponse> {
        let (mut responses, mut bytes) = (Vec::<FollowResponse>::new(), PIECE_BYTES);
        for kv in kvs.into_iter().filter(|kv| is_in(&self.datacenters, &kv.key)) {
            let is_sent =
                kv.version > 0 && kv.value.len() <= registry::VALUE_BYTES_MAX && !self.copies.contains(&kv.lease());
            let change = RegistryChange { key: kv.key, value: is_sent.then_some(kv.value) };
            if bytes >= PIECE_BYTES {
                responses.last_mut().into_iter().for_each(|full| full.more = true);
                responses.push(FollowResponse::default());
                bytes = 0;
            }
            bytes += prost::Message::encoded_len(&change);
            responses.last_mut().expect("the first change has made one").changes.push(change);
        }
        responses
    }
}
