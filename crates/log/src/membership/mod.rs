//! The membership of a cluster, and how members and clusters get their ids.

pub mod changes;

use std::collections::{BTreeMap, BTreeSet};

use sha2::{Digest, Sha256};

use crate::MemberId;
use crate::proto::raft::{MemberInfo, Membership};

pub const DEFAULT_DATACENTER: &str = "dc1";

/// A cluster as the flags of its founding members describe it. Each of them derives the same ids from the same flags.
#[derive(Clone, Debug)]
pub struct InitialCluster {
    token: String,
    peer_urls: BTreeMap<String, BTreeSet<String>>,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("the peer URL {0} is given to more than one member")]
pub struct SharedUrl(pub String);

impl InitialCluster {
    /// Takes pairs of a name and a peer URL. A name that is repeated is one member with several URLs.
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

    pub fn member(&self, name: &str) -> Option<MemberInfo> {
        let urls = self.peer_urls.get(name)?;
        let id = derive_id(urls.iter().chain([&self.token]));
        Some(MemberInfo { id, peer_urls: urls.iter().cloned().collect(), ..MemberInfo::default() })
    }

    pub fn membership(&self) -> Membership {
        let mut members: Vec<MemberInfo> = self.peer_urls.keys().filter_map(|name| self.member(name)).collect();
        members.sort_by_key(|member| member.id());
        Membership { members }
    }

    pub fn cluster_id(&self) -> u64 {
        derive_id(self.membership().members.iter().map(|member| member.id.to_le_bytes()))
    }
}

/// Hashes `parts` to an id. The id is never zero, which clients read as "none".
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
    membership.members.is_sorted_by(|a, b| a.id() < b.id()) && membership.voters().next().is_some()
}

impl Membership {
    pub fn member(&self, id: MemberId) -> Option<&MemberInfo> {
        self.members.iter().find(|member| member.id() == id)
    }

    pub fn voters(&self) -> impl Iterator<Item = MemberId> {
        self.members.iter().filter(|member| !member.learner).map(|member| member.id())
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
        cluster.membership().voters().map(|id| id.0).chain([cluster.cluster_id()]).collect()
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
        let member = cluster.member("b").unwrap();
        assert_eq!(member.peer_urls, ["http://b:1", "http://b:2"]);
        assert_eq!(cluster.membership().member(member.id()), Some(&member));
        assert_eq!(cluster.member("d"), None);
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
        let holds = |members: &[(u64, bool)]| {
            let members =
                members.iter().map(|&(id, learner)| MemberInfo { id, learner, ..MemberInfo::default() }).collect();
            is_well_formed(&Membership { members })
        };
        assert!(holds(&[(1, true), (2, false)]));
        for members in [&[][..], &[(1, true)], &[(2, false), (1, false)], &[(1, false), (1, false)]] {
            assert!(!holds(members), "{members:?}");
        }
    }
}
