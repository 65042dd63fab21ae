//! The API for managing services and hosts. Each call needs permission on the key of the service or host concerned.

pub(crate) mod local_users;
mod logs;
pub(crate) mod scheduler;

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use quorate_rt::Runtime;
use quorate_rt::task::unless;
use quorate_state::LeaseId;
use quorate_state::auth::Right;
use quorate_state::command::Response;
use quorate_state::discovery::registry::names;
use quorate_state::error::{ApiError, StoreError};
use quorate_state::keys::View;
use quorate_state::keys::key_range::KeyRange;
use quorate_state::keys::requests::{one_key, with_prefix, write};
use quorate_state::proto::etcd::{RangeRequest, ResponseHeader, TxnRequest};
use quorate_state::proto::own::*;
use quorate_state::proto::store::Identity;
use quorate_state::proto::store::command::Action;
use quorate_state::services::edits::{Edit, invalid};
use quorate_state::services::keys::{DRAINS, HOSTS, LOCK, SERVICES};
use quorate_state::services::waiting::Goal;
use quorate_state::services::{edits, hosts, keys, records, status};

pub(crate) use self::logs::Agents;
use crate::auth::logins::Logins;
use crate::keys::KvService;
use crate::member::proposer::Proposer;
use crate::member::{Caller, Member, Requester};

/// How many times an edit may conflict with other edits before it gives up.
const EDIT_TRIES_MAX: usize = 16;
const WAIT_SECONDS_DEFAULT: f64 = 30.0;
const WAIT_SECONDS_MAX: f64 = 600.0;
const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// The range that covers the key of the named service, or of all services if `name` is empty.
fn service_keys(name: &str) -> RangeRequest {
    if name.is_empty() { with_prefix(SERVICES) } else { one_key(keys::named(SERVICES, name)) }
}

fn changed(name: String, change: &str) -> Change {
    Change { name, change: change.to_owned(), ..Change::default() }
}

/// The calls behind `quorate service` and `quorate host`.
#[derive(Clone)]
pub struct Services<R: Runtime> {
    pub(crate) member: Arc<Member<R>>,
    pub(crate) logins: Arc<Logins<R>>,
    pub(crate) proposer: Arc<Proposer<R>>,
    pub(crate) kv: KvService<R>,
    pub(crate) agents: Arc<Agents>,
}

impl<R: Runtime> Services<R> {
    /// Returns a view with every acknowledged write, after checking that `requester` has `right` on `keys`.
    async fn view_for(&self, requester: &Requester, right: Right, keys: &[RangeRequest]) -> Result<View, ApiError> {
        self.member.catch_up(false).await?;
        self.member
            .read_data(|store| {
                let access = store.access(&requester.identity)?;
                keys.iter().try_for_each(|keys| access.check_keys(right, KeyRange::new(&keys.key, &keys.range_end)))?;
                Ok(store.view().clone())
            })
            .await
    }

    async fn look<T: Send + 'static>(
        &self,
        view: View,
        look: impl FnOnce(&View) -> Result<T, StoreError> + Send + 'static,
    ) -> Result<(Option<ResponseHeader>, T), ApiError> {
        Ok((self.member.complete_header(view.header()), self.member.run_bulk_read(move || look(&view)).await?))
    }

    /// Plans and commits an edit, and plans again if another edit came between. Its transaction may have more
    /// operations than a client's may.
    async fn edit(
        &self,
        requester: Requester,
        keys: Vec<RangeRequest>,
        plan: impl Fn(&View) -> Result<Edit, StoreError> + Clone + Send + 'static,
    ) -> Result<ChangesResponse, ApiError> {
        for _ in 0..EDIT_TRIES_MAX {
            let view = self.view_for(&requester, Right::Write, &keys).await?;
            let (header, Edit { txn, changes }) = self.look(view, plan.clone()).await?;
            if txn.success.is_empty() {
                return Ok(ChangesResponse { header, changes });
            } else if let Response::Txn(done) = self.proposer.propose_for(requester.clone(), Action::Txn(txn)).await?
                && done.succeeded
            {
                return Ok(ChangesResponse { header: self.member.complete_header(done.header), changes });
            }
        }
        Err(ApiError::TooManyRequests)
    }

    pub async fn apply_specs(&self, caller: &Caller, request: ApplyRequest) -> Result<ChangesResponse, ApiError> {
        let (requester, ApplyRequest { specs, prune, dry_run }) =
            (self.logins.admit_and_identify(caller).await?, request);
        self.view_for(&requester, Right::Write, &[]).await?;
        let cluster_version = self.member.engine().cluster_version();
        let specs = self.member.run_bulk_read(move || edits::read_specs(&specs, cluster_version)).await?;
        let mut keys: Vec<_> = specs.keys().map(|name| service_keys(name)).collect();
        keys.extend((prune || specs.is_empty()).then(|| service_keys("")));
        let plan = move |view: &View| {
            let edit = Edit::apply(view, &specs, prune)?;
            Ok(if dry_run { Edit { txn: TxnRequest::default(), ..edit } } else { edit })
        };
        self.edit(requester, keys, plan).boxed().await
    }

    pub async fn control_service(&self, caller: &Caller, request: ControlRequest) -> Result<ChangesResponse, ApiError> {
        let (requester, keys) = (self.logins.admit_and_identify(caller).await?, vec![service_keys(&request.name)]);
        self.edit(requester, keys, move |view| Edit::control(view, &request)).boxed().await
    }

    pub async fn set_service_lock(
        &self,
        caller: &Caller,
        request: SetLockRequest,
    ) -> Result<ChangesResponse, ApiError> {
        let change = changed(String::new(), if request.unlock { "unlocked" } else { "locked" });
        self.set_mark(self.logins.admit_and_identify(caller).await?, LOCK.into(), !request.unlock, change).await
    }

    pub async fn drain_host(&self, caller: &Caller, request: DrainRequest) -> Result<ChangesResponse, ApiError> {
        let (requester, DrainRequest { name, undrain }) = (self.logins.admit_and_identify(caller).await?, request);
        let key = keys::named(DRAINS, &name);
        let view = self.view_for(&requester, Right::Write, &[one_key(key.clone())]).await?;
        names::host(&name).map_err(invalid)?;
        let name = self.look(view, move |view| hosts::named(view, &name)).await?.1.name;
        self.set_mark(requester, key, !undrain, changed(name, if undrain { "undrained" } else { "draining" })).await
    }

    /// Removes a host that is gone from the list of hosts. It needs the same permission as draining that host.
    pub async fn forget_host(&self, caller: &Caller, request: ForgetRequest) -> Result<ChangesResponse, ApiError> {
        let (requester, name) = (self.logins.admit_and_identify(caller).await?, request.name);
        for _ in 0..EDIT_TRIES_MAX {
            let view = self.view_for(&requester, Right::Write, &[one_key(keys::named(DRAINS, &name))]).await?;
            let host = name.clone();
            let (_, txn) = self.look(view, move |view| hosts::forget_txn(view, &host)).await?;
            let done = self.kv.txn_as(Requester { identity: Identity::member(), ..requester.clone() }, txn).await?;
            if done.succeeded {
                return Ok(ChangesResponse { header: done.header, changes: vec![changed(name, "forgotten")] });
            }
        }
        Err(ApiError::TooManyRequests)
    }

    async fn set_mark(
        &self,
        requester: Requester,
        key: Bytes,
        is_set: bool,
        change: Change,
    ) -> Result<ChangesResponse, ApiError> {
        let txn =
            TxnRequest { success: vec![write(key, is_set.then(records::mark), LeaseId(0))], ..TxnRequest::default() };
        Ok(ChangesResponse { header: self.kv.txn_as(requester, txn).await?.header, changes: vec![change] })
    }

    pub async fn list_services(&self, caller: &Caller, request: ServicesRequest) -> Result<ServicesResponse, ApiError> {
        self.services_as(&self.logins.admit_and_identify(caller).await?, request.name).await
    }

    async fn services_as(&self, requester: &Requester, name: String) -> Result<ServicesResponse, ApiError> {
        let view = self.view_for(requester, Right::Read, &[service_keys(&name)]).await?;
        let read = move |view: &View| {
            let mut services = status::services(view, Some(&name[..]).filter(|name| !name.is_empty()))?;
            if name.is_empty() {
                services.iter_mut().for_each(|service| service.instances = Vec::new());
            } else if services.is_empty() {
                return Err(edits::unknown(&name).into());
            }
            Ok((services, status::is_locked(view)?))
        };
        let (header, (services, locked)) = self.look(view, read).await?;
        Ok(ServicesResponse { header, services, locked })
    }

    async fn service_as(
        &self,
        requester: &Requester,
        name: &str,
    ) -> Result<(Option<ResponseHeader>, ServiceStatus), ApiError> {
        let ServicesResponse { header, mut services, .. } = self.services_as(requester, name.to_owned()).await?;
        Ok((header, services.pop().filter(|service| service.name == name).ok_or_else(|| edits::unknown(name))?))
    }

    pub async fn wait_for_service(&self, caller: &Caller, request: WaitRequest) -> Result<WaitResponse, ApiError> {
        let (requester, goal) = (self.logins.admit_and_identify(caller).await?, Goal::named(&request.state)?);
        let mut version = Some(request.version).filter(|version| !version.is_empty());
        let seconds = if request.timeout_seconds > 0.0 { request.timeout_seconds } else { WAIT_SECONDS_DEFAULT };
        let deadline = R::now() + Duration::from_secs_f64(seconds.min(WAIT_SECONDS_MAX));
        loop {
            let began = R::now();
            let (header, service) = self.service_as(&requester, &request.name).await?;
            let verdict = goal.is_reached(&service, version.get_or_insert_with(|| service.applied_version.clone()));
            if verdict != Ok(false) || R::now() >= deadline {
                let (reached, failure) = (verdict == Ok(true), verdict.err().unwrap_or_default());
                return Ok(WaitResponse { header, reached, service: Some(service), failure });
            }
            if let Some(end) =
                unless(R::sleep_until(deadline.min(next_poll_time::<R>(began))), self.member.stream_end(caller)).await
            {
                return Err(end);
            }
        }
    }

    pub async fn list_hosts(&self, caller: &Caller, _: HostsRequest) -> Result<HostsResponse, ApiError> {
        let view =
            self.view_for(&self.logins.admit_and_identify(caller).await?, Right::Read, &[with_prefix(HOSTS)]).await?;
        let (header, hosts) = self.look(view, hosts::all).await?;
        Ok(HostsResponse { header, hosts })
    }
}

/// Returns when to poll next. A poll reads all placements, so the pause grows by the time that the last one took.
fn next_poll_time<R: Runtime>(began: Duration) -> Duration {
    R::now() + POLL_INTERVAL + (R::now() - began)
}
