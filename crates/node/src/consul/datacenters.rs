//! Which datacenters a request may name.

use std::collections::BTreeSet;

use quorate_rt::Runtime;
use quorate_state::consul::Refusal;
use quorate_state::consul::api::Surroundings;

use super::surroundings::Place;
use super::{ConsulService, Credentials};

impl<R: Runtime> ConsulService<R> {
    /// Lists the datacenters in `place`, and refuses a request for any other. A stretched cluster has several, which
    /// share their keys and sessions.
    pub(super) async fn reach<'a>(
        &self,
        mut place: Place<'a, R>,
        credentials: &Credentials,
    ) -> Result<Place<'a, R>, Refusal> {
        self.screen(|store| credentials.rights(store).map(drop)).await?;
        let with_nodes =
            self.member.read(|store| Ok(store.consul().view().catalog().datacenters().map(str::to_owned).collect()));
        let mut others: BTreeSet<String> = with_nodes.await?;
        others.extend(self.member.members().map(|(_, profile)| profile.datacenter).filter(|name| !name.is_empty()));
        others.remove(place.own_datacenter());
        if !place.is_local() && !others.contains(place.datacenter()) {
            return Err(Refusal::failed("No path to datacenter"));
        }
        place.datacenters = [place.own_datacenter().to_owned()].into_iter().chain(others).collect();
        Ok(place)
    }
}
