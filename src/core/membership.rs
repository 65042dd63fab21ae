//! How members and clusters get their ids.

use std::collections::{BTreeMap, BTreeSet};

use sha2::{Digest, Sha256};

use super::MemberId;
use super::proto::raft::{Membership, Seat};

/// A cluster as its founders' flags describe it. Every founder derives the same ids from the same flags.
#[derive(Clone, Debug)]
pub struct InitialCluster {
    token: String,
    peer_urls: BTreeMap<String, BTreeSet<String>>,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("the peer URL {0} is given to more than one member")]
pub struct SharedUrl(pub String);

impl InitialCluster {
    /// A name that is repeated has several URLs.
    pub fn new(token: &str, members: impl IntoIterator<Item = (String, String)>) -> Result<Self, SharedUrl> {
        let mut peer_urls = BTreeMap::<String, BTreeSet<String>>::new();
        for (name, url) in members {
            if peer_urls.iter().any(|(other, urls)| *other != name && urls.contains(&url)) {
                return Err(SharedUrl(url));
            }
            peer_urls.entry(name).or_default().insert(url);
        }
        Ok(Self { token: token.to_owned(), peer_urls })
    }

    pub fn seat(&self, name: &str) -> Option<Seat> {
        let urls = self.peer_urls.get(name)?;
        let id = derive_id(urls.iter().chain([&self.token]));
        Some(Seat { id, peer_urls: urls.iter().cloned().collect(), learner: false })
    }

    pub fn membership(&self) -> Membership {
        let mut seats: Vec<Seat> = self.peer_urls.keys().filter_map(|name| self.seat(name)).collect();
        seats.sort_by_key(|seat| seat.id);
        Membership { seats }
    }

    pub fn cluster_id(&self) -> u64 {
        derive_id(self.membership().seats.iter().map(|seat| seat.id.to_le_bytes()))
    }
}

/// Never zero, which clients read as "none".
fn derive_id(parts: impl Iterator<Item = impl AsRef<[u8]>>) -> u64 {
    let mut hasher = Sha256::new();
    for part in parts {
        hasher.update((part.as_ref().len() as u64).to_le_bytes());
        hasher.update(part);
    }
    let digest = hasher.finalize();
    u64::from_be_bytes(*digest.first_chunk().expect("a digest has 32 bytes")).max(1)
}

pub fn is_well_formed(membership: &Membership) -> bool {
    membership.seats.is_sorted_by(|a, b| a.id < b.id) && membership.voters().next().is_some()
}

impl Membership {
    pub fn seat(&self, id: MemberId) -> Option<&Seat> {
        self.seats.iter().find(|seat| seat.id == id)
    }

    pub fn voters(&self) -> impl Iterator<Item = MemberId> {
        self.seats.iter().filter(|seat| !seat.learner).map(|seat| seat.id)
    }
}
