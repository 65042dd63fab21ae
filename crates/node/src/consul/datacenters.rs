//! Which datacenters a request may name, and what it may do in a linked one.

use std::collections::BTreeSet;
use std::time::Duration;

use quorate_rt::Runtime;
use quorate_state::consul::Refusal;
use quorate_state::consul::api::Surroundings;
use quorate_state::error::ApiError;
use quorate_state::proto::consul::{Header, HttpRequest, HttpResponse};

use super::surroundings::Place;
use super::{ConsulService, Credentials};

const NO_PATH: &str = "No path to datacenter";

impl<R: Runtime> ConsulService<R> {
    /// Lists the datacenters in `place`, and refuses a request for any other. A stretched cluster has several, which
    /// share their keys and sessions. They come first, and then the linked ones by their round trip.
    pub(super) async fn reach<'a>(
        &self,
        mut place: Place<'a, R>,
        request: &HttpRequest,
        credentials: &Credentials,
    ) -> Result<Place<'a, R>, Refusal> {
        self.screen(|store| credentials.rights(store).map(drop)).await?;
        let known = self.member.read(|store| {
            let with_nodes = BTreeSet::from_iter(store.consul().view().catalog().datacenters().map(str::to_owned));
            Ok((with_nodes, self.datacenters.statuses_in(store)?))
        });
        let ((mut others, links), own) = (known.await?, self.datacenters.description().datacenters);
        let linked =
            Vec::from_iter(links.into_iter().flat_map(|link| link.datacenters).filter(|name| !own.contains(name)));
        let has_member = place.is_local() || own.iter().any(|name| name == place.datacenter());
        others.extend(own);
        others.retain(|name| !linked.contains(name));
        let others = others.into_iter().chain(linked.clone()).filter(|name| name != place.own_datacenter());
        place.datacenters = [place.own_datacenter().to_owned()].into_iter().chain(others).collect();

        let name = place.datacenter().to_owned();
        place.is_linked = linked.contains(&name);
        let is_for_catalog = ["/v1/catalog/", "/v1/health/"].iter().any(|prefix| request.path.starts_with(prefix));
        if !place.datacenters.contains(&name) {
            return Err(Refusal::failed(NO_PATH));
        } else if place.is_linked && !(is_for_catalog && request.method == "GET") {
            let text = format!("{name} is a linked datacenter: only its catalog and health can be read from here");
            return Err(Refusal::failed(text));
        } else if !is_for_catalog && !has_member {
            // A name that is merely left in the catalog must not lead a write for another cluster to this one's keys.
            return Err(Refusal::failed(NO_PATH));
        }
        Ok(place)
    }
}

/// The refusal of a read in a linked datacenter that has no usable copy.
pub(super) fn no_path(cause: ApiError) -> Refusal {
    Refusal::failed(format!("{NO_PATH}: {}", cause.to_string().trim_start_matches("quorate: ")))
}

/// Marks an answer from a linked datacenter's copy with its age.
pub(super) fn with_age(mut response: HttpResponse, age: Duration) -> HttpResponse {
    response.last_contact_ms = age.as_nanos().div_ceil(1_000_000) as u64;
    response.headers.push(Header { name: "age".to_owned(), value: age.as_secs().to_string() });
    response
}
