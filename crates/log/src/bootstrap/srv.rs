//! Bootstrap through DNS: each SRV record of a domain names one member.

use super::Members;

/// A peer URL, with the IP addresses that its host resolves to.
#[derive(Clone, Debug, Default)]
pub struct Peer {
    pub tls: bool,
    /// The host name, without a final dot.
    pub host: String,
    pub port: u16,
    pub addresses: Vec<String>,
    /// The SRV record's priority. `weight` comes from the same record.
    pub priority: u16,
    pub weight: u16,
}

/// Why a domain's SRV records cannot be used.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("there are no SRV records at {0} or {1}")]
    NoRecords(String, String),
    #[error("none of the SRV records, which give {0}, is this member; check --initial-advertise-peer-urls")]
    Unlisted(String),
    #[error("the SRV records give this member {0}, but it advertises the other scheme")]
    OtherScheme(String),
    #[error("both {0} and {1} in the SRV records are this member, which the others would take for two")]
    Twice(String, String),
    #[error(
        "the SRV record for {0} leads out of the domain, so the system's CAs cannot vouch that it is a member; \
         give {1}"
    )]
    OutsideDomain(String, &'static str),
    #[error("the SRV records give {0}, which has no TLS; allow that with --insecure-discovery")]
    Plain(String),
}

/// The domain whose SRV records list a cluster's members.
pub struct Service {
    pub domain: String,
    /// A suffix of the SRV service name, which tells apart several clusters in one domain.
    pub suffix: Option<String>,
    /// Certificates are verified against public CAs, so hosts with TLS must be inside the domain.
    /// Anyone can get a public certificate for a host of their own, and forge a record that leads there.
    pub trusts_public_cas: bool,
}

impl Peer {
    pub fn url(&self) -> String {
        format!("{}://{}:{}", if self.tls { "https" } else { "http" }, self.host, self.port)
    }

    fn is_at(&self, other: &Self) -> bool {
        let shares_address = self.addresses.iter().any(|address| other.addresses.contains(address));
        self.port == other.port && (self.host.eq_ignore_ascii_case(&other.host) || shares_address)
    }
}

impl Service {
    pub fn record_name(&self, tls: bool) -> String {
        self.record_name_of("server", tls)
    }

    pub fn client_record_name(&self, tls: bool) -> String {
        self.record_name_of("client", tls)
    }

    fn record_name_of(&self, role: &str, tls: bool) -> String {
        let suffix = self.suffix.as_ref().map(|suffix| format!("-{suffix}")).unwrap_or_default();
        format!("_etcd-{role}{}{suffix}._tcp.{}", if tls { "-ssl" } else { "" }, self.domain)
    }

    fn check_domain(&self, listed: &[Peer], ca_flag: &'static str) -> Result<(), Refusal> {
        let domain = format!(".{}", self.domain.trim_end_matches('.').to_ascii_lowercase());
        let is_outside = |peer: &&Peer| peer.tls && !format!(".{}", peer.host.to_ascii_lowercase()).ends_with(&domain);
        let outside = listed.iter().find(is_outside).filter(|_| self.trusts_public_cas);
        outside.map_or(Ok(()), |outside| Err(Refusal::OutsideDomain(outside.url(), ca_flag)))
    }

    /// The listed endpoints that a client may use. If any has TLS, those without it are left out.
    pub fn endpoints(&self, mut listed: Vec<Peer>, allows_plain: bool) -> Result<Vec<Peer>, Refusal> {
        self.check_domain(&listed, "--cacert")?;
        match (listed.iter().any(|peer| peer.tls), listed.first()) {
            (true, _) => listed.retain(|peer| peer.tls),
            (false, None) => {
                return Err(Refusal::NoRecords(self.client_record_name(true), self.client_record_name(false)));
            }
            (false, Some(plain)) if !allows_plain => return Err(Refusal::Plain(plain.url())),
            (false, Some(_)) => {}
        }
        Ok(listed)
    }

    /// The founding members that the records list.
    /// DNS has no member names, so the other members get their URLs as names. Member ids do not depend on names.
    pub fn members(&self, mut listed: Vec<Peer>, name: &str, advertised: &[Peer]) -> Result<Members, Refusal> {
        // Resolvers may change order and case. A host and port that is listed with both schemes gets TLS.
        listed.iter_mut().for_each(|peer| peer.host.make_ascii_lowercase());
        listed.sort_by_key(|peer| (peer.host.clone(), peer.port, !peer.tls));
        listed.dedup_by_key(|peer| (peer.host.clone(), peer.port));

        self.check_domain(&listed, "--peer-trusted-ca-file")?;
        let own: Vec<_> = listed.iter().filter(|peer| advertised.iter().any(|own| own.is_at(peer))).collect();
        let own = match own[..] {
            [] if listed.is_empty() => return Err(Refusal::NoRecords(self.record_name(true), self.record_name(false))),
            [] => return Err(Refusal::Unlisted(listed.iter().map(Peer::url).collect::<Vec<_>>().join(", "))),
            [only] if advertised.iter().any(|own| own.is_at(only) && own.tls == only.tls) => only.url(),
            [only] => return Err(Refusal::OtherScheme(only.url())),
            [first, second, ..] => return Err(Refusal::Twice(first.url(), second.url())),
        };
        let named = |url: String| (if url == own { name.to_owned() } else { url.clone() }, url);
        Ok(listed.iter().map(Peer::url).map(named).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::membership::InitialCluster;

    /// A peer whose address is the first letter of its host name.
    fn peer(host: &str, tls: bool) -> Peer {
        Peer { tls, host: host.to_owned(), port: 1, addresses: vec![host[..1].to_lowercase()], ..Peer::default() }
    }

    fn service(trusts_public_cas: bool) -> Service {
        Service { domain: "x.test.".to_owned(), suffix: Some("two".to_owned()), trusts_public_cas }
    }

    #[test]
    fn founders_agree_whatever_the_order_and_case_of_the_records() {
        let listed = vec![peer("a.x.test", false), peer("a.x.test", true), peer("b.y.test", false)];
        let of_a = service(true).members(listed, "one", &[peer("a", true)]).unwrap();
        let listed = vec![peer("B.y.test", false), peer("A.x.test", true), peer("a.x.test", false)];
        let of_b = service(true).members(listed, "two", &[peer("b.y.test", false)]).unwrap();
        let [of_a, of_b] = [of_a, of_b].map(|members| InitialCluster::new("token", members).unwrap());
        assert_eq!((of_a.cluster_id(), of_a.membership().members.len()), (of_b.cluster_id(), 2));
        assert_eq!(of_a.member("one").unwrap().peer_urls, ["https://a.x.test:1"]);
        assert_eq!(of_b.member("two").unwrap().peer_urls, ["http://b.y.test:1"]);
    }

    #[test]
    fn a_member_has_to_be_listed_once_and_as_it_advertises() {
        let refusal = |hosts: &[&str], tls| {
            let listed = hosts.iter().map(|host| peer(host, tls)).collect();
            service(false).members(listed, "one", &[peer("a", false)]).unwrap_err()
        };
        let names = ["_etcd-server-ssl-two._tcp.x.test.", "_etcd-server-two._tcp.x.test."];
        assert_eq!(refusal(&[], false), Refusal::NoRecords(names[0].into(), names[1].into()));
        assert_eq!(refusal(&["b"], false), Refusal::Unlisted("http://b:1".into()));
        assert_eq!(refusal(&["a"], true), Refusal::OtherScheme("https://a:1".into()));
        assert_eq!(refusal(&["a", "a2"], false), Refusal::Twice("http://a:1".into(), "http://a2:1".into()));
    }

    #[test]
    fn public_cas_vouch_only_for_hosts_in_the_domain() {
        let listed = vec![peer("a.x.test", true), peer("notx.test", true)];
        let members = |public| service(public).members(listed.clone(), "one", &listed[..1]);
        assert_eq!(members(true), Err(Refusal::OutsideDomain("https://notx.test:1".into(), "--peer-trusted-ca-file")));
        assert_eq!(members(false).unwrap().len(), 2);
    }
}
