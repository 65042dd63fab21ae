//! The Lock and Election services. Both are built on ordinary keys, and need the caller's permissions on those keys.

mod observer;
mod queue;

use std::sync::Arc;

use bytes::Bytes;
use futures_util::Stream;
use quorate_rt::Runtime;
use quorate_state::error::ApiError;
use quorate_state::keys::requests::{created_at, delete, operations};
use quorate_state::locks::queue::Queue;
use quorate_state::proto::election::{
    CampaignRequest, CampaignResponse, LeaderKey, LeaderRequest, LeaderResponse, ProclaimRequest, ProclaimResponse,
    ResignRequest, ResignResponse,
};
use quorate_state::proto::etcd::request_op::Request;
use quorate_state::proto::etcd::{DeleteRangeRequest, PutRequest, TxnRequest, TxnResponse};
use quorate_state::proto::lock::{LockRequest, LockResponse, UnlockRequest, UnlockResponse};
use quorate_state::{LeaseId, Revision};

use self::observer::Observer;
use self::queue::Acquired;
use crate::auth::logins::Logins;
use crate::keys::KvService;
use crate::leases::LeaseService;
use crate::member::{Caller, Member};
use crate::watch::WatchService;

/// etcd's Lock and Election services.
#[derive(Clone)]
pub struct LockService<R: Runtime> {
    pub(crate) member: Arc<Member<R>>,
    pub(crate) logins: Arc<Logins<R>>,
    pub(crate) kv: KvService<R>,
    pub(crate) leases: LeaseService<R>,
    pub(crate) watches: WatchService<R>,
}

impl<R: Runtime> LockService<R> {
    pub async fn lock(&self, caller: &Caller, request: LockRequest) -> Result<LockResponse, ApiError> {
        let Acquired { header, key, .. } =
            self.acquire(caller, &request.name, LeaseId(request.lease), Bytes::new()).await?;
        Ok(LockResponse { header, key })
    }

    pub async fn unlock(&self, caller: &Caller, request: UnlockRequest) -> Result<UnlockResponse, ApiError> {
        let delete = DeleteRangeRequest { key: request.key, ..DeleteRangeRequest::default() };
        Ok(UnlockResponse { header: self.kv.delete_range(caller, delete).await?.header })
    }

    pub async fn campaign(&self, caller: &Caller, request: CampaignRequest) -> Result<CampaignResponse, ApiError> {
        let CampaignRequest { name, lease, value } = request;
        let Acquired { header, key, created, lease } = self.acquire(caller, &name, LeaseId(lease), value).await?;
        Ok(CampaignResponse { header, leader: Some(LeaderKey { name, key, rev: created.0, lease: lease.0 }) })
    }

    pub async fn proclaim(&self, caller: &Caller, request: ProclaimRequest) -> Result<ProclaimResponse, ApiError> {
        let leader = request.leader.ok_or(ApiError::LeaderKeyMissing)?;
        let put =
            PutRequest { key: leader.key.clone(), value: request.value, lease: leader.lease, ..Default::default() };
        let response = self.if_leading(caller, leader, Request::RequestPut(put)).await?;
        response.succeeded.then_some(ProclaimResponse { header: response.header }).ok_or(ApiError::NotElected)
    }

    /// Gives up the leadership of an election. It also succeeds if the caller no longer leads.
    pub async fn resign(&self, caller: &Caller, request: ResignRequest) -> Result<ResignResponse, ApiError> {
        let leader = request.leader.ok_or(ApiError::LeaderKeyMissing)?;
        let delete = delete(leader.key.clone());
        Ok(ResignResponse { header: self.if_leading(caller, leader, delete).await?.header })
    }

    pub async fn leader(&self, caller: &Caller, request: LeaderRequest) -> Result<LeaderResponse, ApiError> {
        let mut response = self.kv.range(caller, Queue::named(&request.name).head()).await?;
        Ok(LeaderResponse { header: response.header, kv: Some(response.kvs.pop().ok_or(ApiError::NobodyElected)?) })
    }

    pub async fn observe(
        &self,
        caller: &Caller,
        request: LeaderRequest,
    ) -> Result<impl Stream<Item = Result<LeaderResponse, ApiError>> + Send + use<R>, ApiError> {
        let observer = Observer::start(self.clone(), caller.clone(), Queue::named(&request.name)).await?;
        Ok(futures_util::stream::try_unfold(observer, |mut observer| async move {
            Ok(Some((observer.next().await?, observer)))
        }))
    }

    async fn if_leading(&self, caller: &Caller, leader: LeaderKey, then: Request) -> Result<TxnResponse, ApiError> {
        let compare = vec![created_at(leader.key, Revision(leader.rev))];
        self.kv.txn(caller, TxnRequest { compare, success: operations([then]), failure: Vec::new() }).await
    }
}
