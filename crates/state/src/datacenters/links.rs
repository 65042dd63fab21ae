//! The stored links, and the rules for their settings and the names that they claim.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use bytes::Bytes;
use prost::Message;
use quorate_log::url::{Location, Url};
use sha2::{Digest, Sha256};

use crate::cluster::known_servers::is_local;
use crate::discovery::registry::{self, names};
use crate::error::{ApiError, Code, StoreError};
use crate::keys::View;
use crate::keys::requests::{modified_at, one_key, with_prefix, write};
use crate::proto::etcd::compare::CompareResult;
use crate::proto::etcd::{Compare, RangeRequest, TxnRequest};
use crate::proto::own::{ClusterDescription, Link, LinkLogin, Member};
use crate::services::hosts;
use crate::{LeaseId, Revision};

/// Links hold secrets, so their keys lie outside `/quorate/` and `/`, which many users may read.
const PREFIX: &str = "quorate-links/settings/";
pub const LINKS_MAX: usize = 32;
pub const DATACENTERS_MAX: usize = 64;
/// The limit on the given endpoints of a link, and again on the learnt ones.
pub const ENDPOINTS_MAX: usize = 16;
const URL_BYTES_MAX: usize = 300;
const LINK_BYTES_MAX: usize = 256 << 10;
pub const SECRET_BYTES: usize = 32;
pub const STALE_MAX_SECONDS: RangeInclusive<u32> = 5..=7 * 24 * 3600;
pub const NO_LINK: ApiError = ApiError::Invalid("that cluster has no such link");

/// A link, with the revision at which it was last written.
#[derive(Clone, Debug, PartialEq)]
pub struct StoredLink {
    pub link: Link,
    pub revision: Revision,
}

impl StoredLink {
    /// A comparison that holds while the link is neither changed nor removed.
    pub fn guard(&self) -> Compare {
        modified_at(key_of(self.link.id), self.revision)
    }
}

pub fn key_of(id: i64) -> Bytes {
    format!("{PREFIX}{id:016x}").into()
}

pub fn digest(secret: &[u8]) -> Bytes {
    Sha256::digest(secret).to_vec().into()
}

/// All links. A key that holds no valid link is skipped.
pub fn all(view: &View) -> Result<Vec<StoredLink>, StoreError> {
    let kvs = view.range(&RangeRequest { limit: LINKS_MAX as i64, ..with_prefix(PREFIX) })?.kvs;
    let stored = kvs.into_iter().filter_map(|kv| {
        let link = Link::decode(kv.value.clone()).ok().filter(|link| key_of(link.id) == kv.key)?;
        link.check().is_ok().then(|| StoredLink { link, revision: kv.mod_revision() })
    });
    Ok(stored.collect())
}

/// The link that `login` is for.
pub fn authenticate(view: &View, login: &LinkLogin) -> Result<StoredLink, StoreError> {
    let is_it =
        |stored: &StoredLink| stored.link.id == login.id && stored.link.accepted_digest == digest(&login.secret);
    Ok(all(view)?.into_iter().find(is_it).ok_or(NO_LINK)?)
}

/// What a cluster with these members tells a linked one about itself.
pub fn describe(members: &[Member]) -> ClusterDescription {
    // A member that has never started has no datacenter yet.
    let datacenters = members.iter().map(|member| &member.datacenter).filter(|name| !name.is_empty());
    let urls = members.iter().filter(|member| !member.is_learner).flat_map(|member| &member.client_urls);
    let [datacenters, client_urls] =
        [BTreeSet::from_iter(datacenters), BTreeSet::from_iter(urls)].map(|texts| texts.into_iter().cloned().collect());
    ClusterDescription { datacenters, client_urls }
}

impl Link {
    pub fn lease(&self) -> LeaseId {
        LeaseId(self.id)
    }

    pub fn login(&self) -> LinkLogin {
        LinkLogin { id: self.id, secret: self.secret.clone() }
    }

    /// The link's name in messages.
    pub fn label(&self) -> String {
        self.datacenters.join(",")
    }

    pub fn servers(&self) -> Vec<Url> {
        self.endpoints.iter().chain(&self.learnt_endpoints).filter_map(|text| endpoint(text).ok()).collect()
    }

    pub fn check(&self) -> Result<(), String> {
        let (least, most) = STALE_MAX_SECONDS.into_inner();
        if self.id <= 0 || self.secret.len() != SECRET_BYTES || self.accepted_digest.len() != Sha256::output_size() {
            return Err("a link needs an id above zero, a secret and a digest".to_owned());
        } else if !STALE_MAX_SECONDS.contains(&self.stale_max_seconds) {
            return Err(format!("a copy can be kept from {least} to {most} seconds"));
        } else if !(1..=ENDPOINTS_MAX).contains(&self.endpoints.len()) || self.learnt_endpoints.len() > ENDPOINTS_MAX {
            return Err(format!("a link needs from 1 to {ENDPOINTS_MAX} endpoints"));
        } else if !(1..=DATACENTERS_MAX).contains(&self.datacenters.len()) {
            return Err(format!("a linked cluster needs from 1 to {DATACENTERS_MAX} datacenters"));
        } else if self.encoded_len() > LINK_BYTES_MAX {
            return Err(format!("a link's certificates are larger than {} KiB", LINK_BYTES_MAX >> 10));
        }
        self.datacenters.iter().try_for_each(|name| names::datacenter(name)).map_err(|bad| bad.to_string())?;
        self.endpoints.iter().chain(&self.learnt_endpoints).try_for_each(|text| endpoint(text).map(drop))
    }

    /// The link as it should be stored, now that the other cluster has described itself.
    pub fn following(&self, other: ClusterDescription) -> Result<Self, String> {
        let given = Vec::from_iter(self.endpoints.iter().filter_map(|text| endpoint(text).ok()));
        // Another machine's `localhost` is not this one's.
        let is_usable = |url: Url| {
            !given.contains(&url)
                && given.iter().any(|given| given.tls == url.tls && (is_local(given) || !is_local(&url)))
        };
        let learnt =
            other.client_urls.into_iter().filter(|text| !self.fixed_endpoints && endpoint(text).is_ok_and(is_usable));
        let learnt_endpoints = learnt.take(ENDPOINTS_MAX).collect();
        let link = Self { datacenters: other.datacenters, learnt_endpoints, ..self.clone() };
        link.check().map(|()| link)
    }

    /// Fails if the other cluster claims a datacenter that is one of `own`, or that another link has.
    pub fn check_claims(&self, own: &[String], links: &[StoredLink]) -> Result<(), String> {
        let others = || links.iter().filter(|other| other.link.id != self.id);
        for name in &self.datacenters {
            if own.contains(name) {
                return Err(format!(
                    "both clusters have a datacenter named {name}; give one's members another --datacenter"
                ));
            } else if others().any(|other| other.link.datacenters.contains(name)) {
                return Err(format!(
                    "another link has a datacenter named {name}; if it is outdated, run `quorate datacenter leave {name}`"
                ));
            }
        }
        Ok(())
    }
}

/// Parses a URL that a link may use.
pub fn endpoint(text: &str) -> Result<Url, String> {
    if text.len() > URL_BYTES_MAX {
        return Err(format!("an endpoint is longer than {URL_BYTES_MAX} bytes"));
    }
    match text.parse::<Url>().map_err(|bad| bad.to_string())? {
        Url { location: Location::Unix(_), .. } => {
            Err(format!("{text:?} is a socket file, and a link needs a host and a port"))
        }
        url if !url.tls && !is_local(&url) => Err(format!("{url} has no TLS, which a link needs except on loopback")),
        url => Ok(url),
    }
}

/// A transaction that stores `link`, unless any link has been written since `view`.
pub fn store_txn(view: &View, link: &Link) -> TxnRequest {
    let RangeRequest { key, range_end, .. } = with_prefix(PREFIX);
    let before = modified_at(key, view.revision() + 1);
    TxnRequest {
        compare: vec![Compare { range_end, result: CompareResult::Less.into(), ..before }],
        success: vec![write(key_of(link.id), Some(link.encode_to_vec().into()), LeaseId(0))],
        failure: Vec::new(),
    }
}

/// Checks that a cluster whose members are in the datacenters `own` can take `link`. It reads the whole registry.
pub fn check_addition(view: &View, own: &[String], link: &Link) -> Result<(), StoreError> {
    let refusal = |text: String| ApiError::explained(Code::FailedPrecondition, text);
    link.check().map_err(|flaw| ApiError::explained(Code::InvalidArgument, flaw))?;
    let links = all(view)?;
    link.check_claims(own, &links).map_err(refusal)?;
    if links.iter().filter(|other| other.link.id != link.id).count() >= LINKS_MAX {
        return Err(refusal(format!("a cluster can have {LINKS_MAX} links")).into());
    }
    if let Some(host) = hosts::all(view)?.into_iter().find(|host| link.datacenters.contains(&host.datacenter)) {
        let (name, datacenter) = (host.name, host.datacenter);
        return Err(
            refusal(format!("both clusters have a datacenter named {datacenter}: the host {name} is in it")).into()
        );
    }
    let records = view.range(&RangeRequest { keys_only: true, ..with_prefix(registry::PREFIX) })?.kvs;
    for record in records {
        if let Some(name) =
            registry::datacenter_of(&record.key).filter(|name| link.datacenters.iter().any(|own| own == name))
            && view.range(&one_key(record.key.clone()))?.kvs.iter().any(|kv| kv.lease() != link.lease())
        {
            let key = record.key.escape_ascii();
            let remedy =
                format!("stop what registers it, or remove its node with PUT /v1/catalog/deregister?dc={name}");
            return Err(refusal(format!(
                "both clusters have a datacenter named {name}: the record {key} is in it; {remedy}"
            ))
            .into());
        }
    }
    Ok(())
}
