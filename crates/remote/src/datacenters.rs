//! Links two clusters, and asks how old a cluster's copy of another is.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use quorate_rt::Runtime;
use quorate_state::datacenters::links::{self, SECRET_BYTES};
use quorate_state::error::Code;
use quorate_state::methods::{ADD_LINK, LINKS, REMOVE_LINK};
use quorate_state::proto::own::link_status::State;
use quorate_state::proto::own::{AddLinkRequest, Link, LinkStatus, LinksRequest, LinksResponse, RemoveLinkRequest};

use crate::{Client, Error};

/// How long a join waits for both copies.
const FIRST_COPY_TIMEOUT: Duration = Duration::from_secs(30);
const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// One of the two clusters of a join.
pub struct Side<R> {
    /// A client with root's rights.
    pub client: Client<R>,
    /// How the other cluster is to reach this one. The id, the datacenters and the logins are filled in.
    pub reached_by: Link,
}

impl<R: Runtime> Client<R> {
    pub async fn links(&self) -> Result<LinksResponse, Error> {
        self.read(LINKS, LinksRequest {}).await
    }

    /// The status of the link to each linked datacenter. etcd and earlier releases have no links.
    async fn links_by_datacenter(&self) -> Result<BTreeMap<String, LinkStatus>, Error> {
        let list = match self.links().await {
            Err(Error::Refused { code, .. }) if code == Code::Unimplemented as i32 => LinksResponse::default(),
            outcome => outcome?,
        };
        let named = list.links.iter().flat_map(|link| link.datacenters.iter().map(|name| (name.clone(), link.clone())));
        Ok(named.filter(|(name, _)| !list.own_datacenters.contains(name)).collect())
    }

    pub async fn linked_datacenters(&self) -> Result<Vec<String>, Error> {
        Ok(self.links_by_datacenter().await?.into_keys().collect())
    }

    /// How old the cluster's copy of `datacenter` is, if that is a linked one. It fails if the copy may not be used.
    pub async fn age_of(&self, datacenter: &str) -> Result<Option<Duration>, Error> {
        self.links_by_datacenter()
            .await?
            .get(datacenter)
            .map(|link| link.usable_age().map_err(Error::Unavailable))
            .transpose()
    }
}

/// Links two clusters, or gives their link new settings and logins. Returns its status in `here`, once each cluster
/// has a copy of the other's registry. An error says which cluster it came from.
pub async fn join<R: Runtime>(here: Side<R>, there: Side<R>) -> Result<LinkStatus, String> {
    let in_here = |error: Error| format!("this cluster: {error}");
    let in_there = |error: Error| format!("the other cluster: {error}");
    let (own, other) = (here.client.links().await.map_err(in_here)?, there.client.links().await.map_err(in_there)?);
    let existing = own.links.iter().map(|link| link.id).find(|&id| other.links.iter().any(|link| link.id == id));
    let id = existing.unwrap_or_else(|| ((R::random() >> 1) as i64).max(1));
    let secret = || Bytes::from_iter((0..SECRET_BYTES / 8).flat_map(|_| R::random().to_le_bytes()));
    let (outward_secret, inward_secret) = (secret(), secret());
    let link = |settings, datacenters, secret: &Bytes, accepted: &Bytes| Link {
        id,
        datacenters,
        secret: secret.clone(),
        accepted_digest: links::digest(accepted),
        ..settings
    };
    let outward = link(there.reached_by, other.own_datacenters, &outward_secret, &inward_secret);
    let inward = link(here.reached_by, own.own_datacenters, &inward_secret, &outward_secret);
    let request = |link: &Link, check_only| AddLinkRequest { link: Some(link.clone()), check_only };

    // Adding a link twice does no harm, so these calls are retried like reads.
    here.client.read(ADD_LINK, request(&outward, true)).await.map_err(in_here)?;
    there.client.read(ADD_LINK, request(&inward, true)).await.map_err(in_there)?;
    let stored = async {
        there.client.read(ADD_LINK, request(&inward, false)).await.map_err(in_there)?;
        here.client.read(ADD_LINK, request(&outward, false)).await.map_err(in_here)
    };
    if let Err(failure) = stored.await {
        let is_undone =
            existing.is_none() && undo(&there.client, id).await.is_ok() && undo(&here.client, id).await.is_ok();
        let advice = if is_undone { "" } else { "; only one cluster may have the change, so join again" };
        return Err(format!("{failure}{advice}"));
    }
    let stored_at = R::now();
    let still_linked = |problem| format!("{problem}; the link stays, and `quorate datacenter leave` ends it");
    wait_for_copy(&there.client, id, stored_at).await.map_err(in_there).map_err(still_linked)?;
    wait_for_copy(&here.client, id, stored_at).await.map_err(in_here).map_err(still_linked)
}

async fn undo<R: Runtime>(client: &Client<R>, id: i64) -> Result<(), Error> {
    let found = client.links().await?.links.into_iter().find(|link| link.id == id);
    let Some(datacenter) = found.and_then(|mut link| link.datacenters.pop()) else { return Ok(()) };
    client.write(REMOVE_LINK, RemoveLinkRequest { datacenter }).await.map(drop)
}

/// Waits until the link's copy has been confirmed after `since`, and its round trip has been measured.
async fn wait_for_copy<R: Runtime>(client: &Client<R>, id: i64, since: Duration) -> Result<LinkStatus, Error> {
    loop {
        let waited = R::now() - since;
        let found = client.links().await?.links.into_iter().find(|link| link.id == id);
        let link = found.ok_or_else(|| Error::Unavailable("the link has been removed".to_owned()))?;
        if link.state() == State::Up
            && Duration::from_millis(link.age_ms()) <= waited
            && link.round_trip_micros.is_some()
        {
            return Ok(link);
        } else if waited >= FIRST_COPY_TIMEOUT {
            return Err(Error::Unavailable(format!("it has no copy yet: {}", link.problem)));
        }
        R::sleep(POLL_INTERVAL).await;
    }
}
