//! How members and clusters get their ids.

pub mod changes;

use std::collections::{BTreeMap, BTreeSet};

use sha2::{Digest, Sha256};

use crate::MemberId;
use crate::proto::raft::{MemberEntry, Membership};

pub const DEFAULT_DATACENTER: &str = "dc1";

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

    pub fn member_entry(&self, name: &str) -> Option<MemberEntry> {
        let urls = self.peer_urls.get(name)?;
        let id = derive_id(urls.iter().chain([&self.token]));
        Some(MemberEntry { id, peer_urls: urls.iter().cloned().collect(), ..MemberEntry::default() })
    }

    pub fn membership(&self) -> Membership {
        let mut member_entries: Vec<MemberEntry> =
            self.peer_urls.keys().filter_map(|name| self.member_entry(name)).collect();
        member_entries.sort_by_key(|member_entry| member_entry.id);
        Membership { member_entries }
    }

    pub fn cluster_id(&self) -> u64 {
        derive_id(self.membership().member_entries.iter().map(|member_entry| member_entry.id.to_le_bytes()))
    }
}

/// Never zero, which clients read as "none".
pub fn derive_id(parts: impl Iterator<Item = impl AsRef<[u8]>>) -> u64 {
    let mut hasher = Sha256::new();
    for part in parts {
        hasher.update((part.as_ref().len() as u64).to_le_bytes());
        hasher.update(part);
    }
    let digest = hasher.finalize();
    u64::from_be_bytes(*digest.first_chunk().expect("a digest has 32 bytes")).max(1)
}

pub fn is_well_formed(membership: &Membership) -> bool {
    membership.member_entries.is_sorted_by(|a, b| a.id < b.id) && membership.voters().next().is_some()
}

impl Membership {
    pub fn member_entry(&self, id: MemberId) -> Option<&MemberEntry> {
        self.member_entries.iter().find(|member_entry| member_entry.id == id)
    }

    pub fn voters(&self) -> impl Iterator<Item = MemberId> {
        self.member_entries.iter().filter(|member_entry| !member_entry.learner).map(|member_entry| member_entry.id)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FOUNDERS: [(&str, &str); 4] =
        [("a", "http://a:1"), ("b", "http://b:1"), ("b", "http://b:2"), ("c", "http://c:1")];

    fn cluster(token: &str, members: &[(&str, &str)]) -> Result<InitialCluster, SharedUrl> {
        InitialCluster::new(token, members.iter().map(|&(name, url)| (name.to_owned(), url.to_owned())))
    }

    fn ids(token: &str, members: &[(&str, &str)]) -> Vec<u64> {
        let cluster = cluster(token, members).unwrap();
        cluster.membership().voters().chain([cluster.cluster_id()]).collect()
    }

    #[test]
    fn founders_agree_whatever_the_order_of_their_flags() {
        let mut reordered = FOUNDERS;
        for _ in 0..FOUNDERS.len() {
            reordered.rotate_left(1);
            assert_eq!(ids("token", &reordered), ids("token", &FOUNDERS));
        }
        let cluster = cluster("token", &reordered).unwrap();
        assert!(is_well_formed(&cluster.membership()));
        let member_entry = cluster.member_entry("b").unwrap();
        assert_eq!(member_entry.peer_urls, ["http://b:1", "http://b:2"]);
        assert_eq!(cluster.membership().member_entry(member_entry.id), Some(&member_entry));
        assert_eq!(cluster.member_entry("d"), None);
    }

    /// Founders that run different releases must still agree.
    #[test]
    fn ids_never_change() {
        assert_eq!(ids("token", &FOUNDERS[..1]), [0x0b15c3f2b86e1981, 0xb0d954772c53829f]);
    }

    #[test]
    fn another_token_or_other_founders_make_another_cluster() {
        let ours = ids("token", &FOUNDERS);
        assert!(ids("other", &FOUNDERS).iter().all(|id| !ours.contains(id)));
        assert_ne!(ids("token", &FOUNDERS[1..]).last(), ours.last());
        assert_ne!(ids("1x", &[("a", "http://a:1")]), ids("x", &[("a", "http://a:11")]));
    }

    #[test]
    fn two_members_cannot_share_a_url() {
        let shared = cluster("token", &[("a", "http://a:1"), ("b", "http://a:1")]);
        assert_eq!(shared.err(), Some(SharedUrl("http://a:1".into())));
    }

    #[test]
    fn a_membership_needs_a_voter_and_ids_in_order() {
        let holds = |member_entries: &[(u64, bool)]| {
            let member_entries = member_entries
                .iter()
                .map(|&(id, learner)| MemberEntry { id, learner, ..MemberEntry::default() })
                .collect();
            is_well_formed(&Membership { member_entries })
        };
        assert!(holds(&[(1, true), (2, false)]));
        for member_entries in [&[][..], &[(1, true)], &[(2, false), (1, false)], &[(1, false), (1, false)]] {
            assert!(!holds(member_entries), "{member_entries:?}");
        }
    }
}
