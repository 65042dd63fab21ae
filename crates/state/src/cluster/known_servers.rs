//! The servers that a client may call: those it was given, and the members that it has learnt of.

use core::net::IpAddr;

use quorate_log::url::{Location, Url};

use crate::proto::etcd::MemberListResponse;

const LEARNT_MAX: usize = 64;

/// A client's list of servers, in the order in which it tries them.
pub struct KnownServers {
    given: Vec<Url>,
    /// The servers in order of preference.
    order: Vec<Url>,
    cluster_id: Option<u64>,
}

pub fn is_local(url: &Url) -> bool {
    let host = url.host_name();
    matches!(url.location, Location::Unix(_))
        || host == "localhost"
        || host.parse::<IpAddr>().is_ok_and(|ip| ip.is_loopback())
}

impl KnownServers {
    /// Starts with the given URLs. Returns `None` if there are none.
    pub fn new(given: Vec<Url>) -> Option<Self> {
        (!given.is_empty()).then(|| Self { order: given.clone(), given, cluster_id: None })
    }

    pub fn order(&self) -> &[Url] {
        &self.order
    }

    /// Moves `server` to the back if it is the preferred one. So calls that fail together move the client on only once.
    pub fn handle_failure(&mut self, server: &Url) {
        if self.order[0] == *server {
            self.order.rotate_left(1);
        }
    }

    /// Updates the list from `server`'s member list. Returns false if `server` has turned out to belong to another
    /// cluster. A server that the client was given is always believed, since a restore changes the cluster's id.
    pub fn handle_members(&mut self, server: &Url, list: &MemberListResponse) -> bool {
        let header = list.header.unwrap_or_default();
        if !self.given.contains(server) && self.cluster_id != Some(header.cluster_id) {
            return false;
        }
        self.cluster_id = Some(header.cluster_id);
        // A proxy that has a namespace leaves itself out of the list, so that clients do not bypass it.
        if list.members.iter().any(|member| member.id == header.member_id) {
            let urls = list.members.iter().filter(|member| !member.is_learner).flat_map(|member| &member.client_ur_ls);
            // Proxies list themselves without a scheme.
            let bare = |text| format!("http://{text}").parse().map(|url| Url { tls: server.tls, ..url });
            let urls =
                urls.filter_map(|text| text.parse().or_else(|_| bare(text)).ok()).filter(|url| self.may_use(url));
            let learnt: Vec<Url> = urls.take(LEARNT_MAX).collect();
            // Proxies have no cluster id to check, and one reached through a mapped port may list an unrelated server.
            if header.cluster_id == 0 && !learnt.contains(server) {
                return true;
            }
            self.order.retain(|url| url == server || self.given.contains(url) || learnt.contains(url));
            for url in learnt {
                if !self.order.contains(&url) {
                    self.order.push(url);
                }
            }
        }
        true
    }

    /// Whether a learnt URL is safe to use. It must match a given URL in its use of TLS, so that no password is sent in
    /// the clear. It may be local only if that URL is, since a remote member's `localhost` is not the client's.
    fn may_use(&self, url: &Url) -> bool {
        self.given.iter().any(|given| given.tls == url.tls && (is_local(given) || !is_local(url)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::proto::etcd::{Member, ResponseHeader};

    fn url(text: &str) -> Url {
        text.parse().unwrap()
    }

    fn list(cluster_id: u64, member_id: u64, urls: &[&str]) -> MemberListResponse {
        let member = |(id, url): (u64, &&str)| Member { id, client_ur_ls: vec![url.to_string()], ..Member::default() };
        let header = Some(ResponseHeader { cluster_id, member_id, ..ResponseHeader::default() });
        MemberListResponse { header, members: (1..).zip(urls).map(member).collect() }
    }

    #[test]
    fn members_are_learnt_and_forgotten_but_never_at_the_cost_of_tls() {
        let (given, mut known_servers) = (url("https://a:1"), KnownServers::new(vec![url("https://a:1")]).unwrap());
        known_servers.handle_members(&given, &list(7, 1, &["https://b:1", "http://c:1", "https://localhost:1", "?"]));
        assert_eq!(known_servers.order(), ["https://a:1", "https://b:1"].map(url));
        (0..2).for_each(|_| known_servers.handle_failure(&given));
        assert_eq!(known_servers.order(), ["https://b:1", "https://a:1"].map(url));
        known_servers.handle_members(&given, &list(7, 1, &["https://d:1"]));
        assert_eq!(known_servers.order(), ["https://a:1", "https://d:1"].map(url));
    }

    #[test]
    fn proxies_are_learnt_only_from_one_that_knows_where_it_is() {
        let (given, mut known_servers) = (url("http://a:1"), KnownServers::new(vec![url("http://a:1")]).unwrap());
        known_servers.handle_members(&given, &list(0, 1, &["b:1"]));
        assert_eq!(known_servers.order(), std::slice::from_ref(&given));
        known_servers.handle_members(&given, &list(0, 1, &["a:1", "b:1"]));
        assert_eq!(known_servers.order(), ["http://a:1", "http://b:1"].map(url));
    }

    #[test]
    fn neither_another_cluster_nor_one_behind_a_namespace_is_taken_up() {
        let (given, mut known_servers) = (url("http://a:1"), KnownServers::new(vec![url("http://a:1")]).unwrap());
        assert!(known_servers.handle_members(&given, &list(7, 0, &["http://b:1"])));
        assert_eq!(known_servers.order(), std::slice::from_ref(&given));
        assert!(!known_servers.handle_members(&url("http://b:1"), &list(8, 1, &["http://b:1"])));
        assert!(known_servers.handle_members(&given, &list(8, 1, &["http://b:1"])));
    }
}
