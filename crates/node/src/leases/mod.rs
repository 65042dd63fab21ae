//! The Lease service.

pub(crate) mod clock;

use std::sync::Arc;

use bytes::Bytes;
use futures_util::{FutureExt, Stream, StreamExt, stream};
use quorate_rt::Runtime;
use quorate_rt::task::yield_now;
use quorate_state::LeaseId;
use quorate_state::auth::Right;
use quorate_state::command::Response;
use quorate_state::error::{ApiError, Code};
use quorate_state::keys::key_range::{End, KeyRange};
use quorate_state::proto::etcd::{
    LeaseGrantRequest, LeaseGrantResponse, LeaseKeepAliveRequest, LeaseKeepAliveResponse, LeaseLeasesRequest,
    LeaseLeasesResponse, LeaseRevokeRequest, LeaseRevokeResponse, LeaseStatus, LeaseTimeToLiveRequest,
    LeaseTimeToLiveResponse,
};
use quorate_state::proto::store::command::Action;

use crate::auth::logins::Logins;
use crate::member::proposer::{Proposer, propose};
use crate::member::{Caller, INLINE_KEYS_MAX, Member};

/// The most unanswered renewals on one stream. At the limit, the next is not read until one is answered.
const RENEWALS_IN_FLIGHT_MAX: usize = 1024;

/// etcd's Lease service.
#[derive(Clone)]
pub struct LeaseService<R: Runtime> {
    pub(crate) member: Arc<Member<R>>,
    pub(crate) logins: Arc<Logins<R>>,
    pub(crate) proposer: Arc<Proposer<R>>,
    pub(crate) unsent_bytes_max: usize,
}

impl<R: Runtime> LeaseService<R> {
    pub async fn lease_grant(
        &self,
        caller: &Caller,
        request: LeaseGrantRequest,
    ) -> Result<LeaseGrantResponse, ApiError> {
        let requester = self.logins.admit_and_identify(caller).await?;
        // As in etcd, a lease lasts long enough to be renewed across an election.
        let ttl_min = (self.member.engine().config().timing.election.as_millis() * 3 / 2).div_ceil(1000) as i64;
        let id = if request.id == 0 { ((R::random() >> 1) as i64).max(1) } else { request.id };
        propose!(self, requester, LeaseGrant(LeaseGrantRequest { id, ttl: request.ttl.max(ttl_min) }) -> LeaseGrant)
    }

    pub async fn lease_revoke(
        &self,
        caller: &Caller,
        request: LeaseRevokeRequest,
    ) -> Result<LeaseRevokeResponse, ApiError> {
        let requester = self.logins.admit_and_identify(caller).await?;
        propose!(self, requester, LeaseRevoke(request) -> LeaseRevoke)
    }

    /// Serves a stream of renewals. They go through the log, so a new leader knows of every one that was acknowledged.
    pub async fn lease_keep_alive<S: Stream<Item = LeaseKeepAliveRequest> + Send + 'static>(
        &self,
        caller: &Caller,
        requests: S,
    ) -> Result<impl Stream<Item = Result<LeaseKeepAliveResponse, ApiError>> + Send + use<R, S>, ApiError> {
        let requester = self.logins.admit_and_identify(caller).await?;
        let service = self.clone();
        let renew = move |request| {
            let (service, requester) = (service.clone(), requester.clone());
            async move { propose!(service, requester, LeaseRenew(request) -> LeaseRenew) }
        };
        // `None` marks the end of the renewals, which ends the stream without an error.
        let renewals = requests.map(renew).buffered(RENEWALS_IN_FLIGHT_MAX).map(Some).chain(stream::iter([None]));
        let end = self.member.stream_end(caller).map(|error| Some(Err(error))).into_stream();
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
        let requester = self.logins.admit_and_identify(caller).await?;
        self.member.catch_up(false).await?;
        let (mut response, keys) = self
            .member
            .read(|store| {
                let (header, access) = (store.view().header(), store.access(&requester.identity)?);
                if request.keys {
                    access.check_lease(Right::Read, LeaseId(request.id))?;
                }
                let mut response = LeaseTimeToLiveResponse { header, id: request.id, ttl: -1, ..Default::default() };
                let Some(lease) = store.leases().get(LeaseId(request.id)) else { return Ok((response, None)) };
                (response.ttl, response.granted_ttl) = (store.leases().remaining_seconds(lease), lease.ttl_seconds);
                if request.keys && lease.keys.len() > INLINE_KEYS_MAX {
                    let bounds = lease.keys.first().cloned().zip(lease.keys.last().cloned());
                    return Ok((response, bounds.map(|bounds| (store.view().clone(), bounds))));
                }
                response.keys =
                    lease.keys.iter().take_while(|_| request.keys).cloned().map(Bytes::from_owner).collect();
                Ok((response, None))
            })
            .await?;
        if let Some((view, (first, last))) = keys {
            let bytes_max = self.unsent_bytes_max;
            let listing = move || {
                let range = KeyRange { start: &first, end: End::Through(&last) };
                let too_many = || ApiError::explained(Code::ResourceExhausted, "the lease has too many keys to list");
                view.keys_of_lease(LeaseId(request.id), range, bytes_max).ok_or_else(too_many)
            };
            response.keys = self.member.run_bulk_read(listing).await?;
        }
        response.header = self.member.complete_header(response.header);
        Ok(response)
    }

    /// Lists the leases. Commands are applied between pages, so a lease that begins or ends meanwhile may or may not be
    /// listed.
    pub async fn lease_leases(&self, caller: &Caller, _: LeaseLeasesRequest) -> Result<LeaseLeasesResponse, ApiError> {
        let requester = self.logins.admit_and_identify(caller).await?;
        self.member.catch_up(false).await?;
        let (mut leases, mut first) = (Vec::new(), LeaseId::MIN);
        loop {
            let page = self.member.read(|store| {
                let (access, mut ids) = (store.access(&requester.identity)?, store.leases().ids_from(first));
                for id in ids.by_ref().take(INLINE_KEYS_MAX) {
                    access.check_lease(Right::Read, id)?;
                    leases.push(LeaseStatus { id: id.0 });
                }
                Ok((store.view().header(), ids.next()))
            });
            match page.await? {
                (header, None) => {
                    return Ok(LeaseLeasesResponse { header: self.member.complete_header(header), leases });
                }
                (_, Some(next)) => first = next,
            }
            yield_now().await;
        }
    }
}
