//! The Lease service.

use bytes::Bytes;
use futures_util::{FutureExt, Stream, StreamExt, stream};

use super::{Caller, Node, propose};
use crate::core::error::ApiError;
use crate::core::proto::etcd::{
    LeaseGrantRequest, LeaseGrantResponse, LeaseKeepAliveRequest, LeaseKeepAliveResponse, LeaseLeasesRequest,
    LeaseLeasesResponse, LeaseRevokeRequest, LeaseRevokeResponse, LeaseStatus, LeaseTimeToLiveRequest,
    LeaseTimeToLiveResponse,
};
use crate::core::proto::store::command::Action;
use crate::core::store::Response;
use crate::core::store::auth::Right;
use crate::engine::env::Runtime;

/// Beyond this, a stream's next renewal is not read until an earlier one is answered.
const RENEWALS_IN_FLIGHT_MAX: usize = 1024;

impl<R: Runtime> Node<R> {
    pub async fn lease_grant(
        &self,
        caller: &Caller,
        request: LeaseGrantRequest,
    ) -> Result<LeaseGrantResponse, ApiError> {
        let identity = self.check_in(caller).await?;
        // As in etcd, a lease lasts long enough to be renewed across an election.
        let ttl_min = (self.engine().config().timing.election.as_millis() * 3 / 2).div_ceil(1000) as i64;
        let id = if request.id == 0 { ((R::random() >> 1) as i64).max(1) } else { request.id };
        propose!(self, identity, LeaseGrant(LeaseGrantRequest { id, ttl: request.ttl.max(ttl_min) }) -> LeaseGrant)
    }

    pub async fn lease_revoke(
        &self,
        caller: &Caller,
        request: LeaseRevokeRequest,
    ) -> Result<LeaseRevokeResponse, ApiError> {
        let identity = self.check_in(caller).await?;
        propose!(self, identity, LeaseRevoke(request) -> LeaseRevoke)
    }

    /// Renewals go through the log, so a new leader knows of every one that was acknowledged.
    pub async fn lease_keep_alive<S: Stream<Item = LeaseKeepAliveRequest> + Send + 'static>(
        &self,
        caller: &Caller,
        requests: S,
    ) -> Result<impl Stream<Item = Result<LeaseKeepAliveResponse, ApiError>> + Send + use<R, S>, ApiError> {
        let identity = self.check_in(caller).await?;
        let node = self.clone();
        let renew = move |request| {
            let (node, identity) = (node.clone(), identity.clone());
            async move { propose!(node, identity, LeaseRenew(request) -> LeaseRenew) }
        };
        // `None` marks the end of the renewals, which ends the stream without an error.
        let renewals = requests.map(renew).buffered(RENEWALS_IN_FLIGHT_MAX).map(Some).chain(stream::iter([None]));
        let end = self.stream_end(caller).map(|error| Some(Err(error))).into_stream();
        Ok(stream::select(renewals, end).scan(false, |failed, item| {
            let item = item.filter(|_| !*failed);
            *failed = matches!(item, Some(Err(_)));
            std::future::ready(item)
        }))
    }

    pub async fn lease_time_to_live(
        &self,
        caller: &Caller,
        request: LeaseTimeToLiveRequest,
    ) -> Result<LeaseTimeToLiveResponse, ApiError> {
        let identity = self.check_in(caller).await?;
        self.catch_up(false).await?;
        let mut response = self
            .read(|store| {
                let (header, access) = (store.view().header(), store.access(&identity)?);
                if request.keys {
                    access.check_lease(Right::Read, request.id)?;
                }
                let mut response = LeaseTimeToLiveResponse { header, id: request.id, ttl: -1, ..Default::default() };
                if let Some(lease) = store.leases().get(request.id) {
                    (response.ttl, response.granted_ttl) = (store.leases().remaining_seconds(lease), lease.ttl_seconds);
                    let keys = lease.keys.iter().take_while(|_| request.keys);
                    response.keys = keys.map(|key| Bytes::copy_from_slice(key)).collect();
                }
                Ok(response)
            })
            .await?;
        response.header = self.sign(response.header);
        Ok(response)
    }

    pub async fn lease_leases(&self, caller: &Caller, _: LeaseLeasesRequest) -> Result<LeaseLeasesResponse, ApiError> {
        let identity = self.check_in(caller).await?;
        self.catch_up(false).await?;
        let (header, leases) = self
            .read(|store| {
                let access = store.access(&identity)?;
                store.leases().rows().try_for_each(|row| access.check_lease(Right::Read, row.id))?;
                Ok((store.view().header(), store.leases().rows().map(|row| LeaseStatus { id: row.id }).collect()))
            })
            .await?;
        Ok(LeaseLeasesResponse { header: self.sign(header), leases })
    }
}
