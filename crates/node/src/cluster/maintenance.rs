//! The Maintenance service.

use std::sync::Arc;

use quorate_log::MemberId;
use quorate_rt::Runtime;
use quorate_rt::task::within;
use quorate_state::auth::Privilege;
use quorate_state::command::Response;
use quorate_state::error::ApiError;
use quorate_state::proto::etcd::alarm_request::AlarmAction;
use quorate_state::proto::etcd::{
    AlarmRequest, AlarmResponse, AlarmType, DefragmentRequest, DefragmentResponse, DowngradeInfo, DowngradeRequest,
    DowngradeResponse, HashKvRequest, HashKvResponse, HashRequest, HashResponse, MoveLeaderRequest, MoveLeaderResponse,
    ResponseHeader, StatusRequest, StatusResponse,
};
use quorate_state::proto::store::command::Action;
use quorate_state::{Revision, Store};

use crate::ETCD_VERSION;
use crate::auth::logins::Logins;
use crate::member::proposer::{Proposer, propose};
use crate::member::{Caller, Member};

/// etcd's Maintenance service, except for backups.
#[derive(Clone)]
pub struct MaintenanceService<R: Runtime> {
    pub(crate) member: Arc<Member<R>>,
    pub(crate) logins: Arc<Logins<R>>,
    pub(crate) proposer: Arc<Proposer<R>>,
    pub(crate) quota_bytes: u64,
}

impl<R: Runtime> MaintenanceService<R> {
    /// Reports the member's status. A member that cannot catch up still answers, since that is when operators ask, but
    /// it gives no revision.
    pub async fn status(&self, caller: &Caller, _: StatusRequest) -> Result<StatusResponse, ApiError> {
        self.member.admit_even_on_learner(caller)?;
        let engine = self.member.engine();
        let settled = engine.status().wait_until(|status| status.ready || status.leaderless);
        within::<R, _>(engine.config().timing.leaderless(), settled).await;
        let requester = self.logins.identify(caller).await?;
        self.logins.check_privilege_by_log(&requester.identity, Privilege::LoggedIn).await?;
        let (status, applied) = (engine.current_status(), engine.applied());
        let (header, size, alarms) = {
            let summary = self.member.summary();
            summary.logins.check(&requester.identity)?;
            (summary.header, summary.size_bytes as i64, summary.alarms.clone())
        };
        let mut errors = Vec::from_iter(status.leader.is_none().then(|| ApiError::NoLeader.to_string()));
        errors.extend(engine.is_repairing().then(|| "quorate: repairing damaged data, and not voting".to_owned()));
        errors
            .extend(engine.repair_obstacle().map(|obstacle| format!("quorate: cannot rebuild the files: {obstacle}")));
        errors.extend(
            alarms.iter().map(|alarm| format!("memberID:{} alarm:{} ", alarm.member_id, alarm.alarm().as_str_name())),
        );
        let raft_applied_index = applied.last.unwrap_or_default().index();
        Ok(StatusResponse {
            header: self.member.complete_header(if status.ready { header } else { Some(ResponseHeader::default()) }),
            version: ETCD_VERSION.to_owned(),
            db_size: size,
            leader: status.leader.unwrap_or(MemberId(0)).0,
            raft_index: engine.committed().max(raft_applied_index).0,
            raft_term: status.term.0,
            raft_applied_index: raft_applied_index.0,
            errors,
            db_size_in_use: size,
            is_learner: self.member.is_learner(),
            storage_version: ETCD_VERSION.to_owned(),
            db_size_quota: i64::try_from(self.quota_bytes).unwrap_or(-1),
            downgrade_info: Some(DowngradeInfo::default()),
        })
    }

    pub async fn hash_kv(&self, caller: &Caller, request: HashKvRequest) -> Result<HashKvResponse, ApiError> {
        let requester = self.logins.admit_and_identify(caller).await?;
        self.member.catch_up(true).await?;
        let view = self.logins.read_as(&requester.identity, Privilege::Root, |store| store.view().clone()).await?;
        let (revision, releaser) = (Revision(request.revision), self.member.engine().page_releaser());
        let response = self.member.run_bulk_read(move || view.hash_noting_reads(revision, releaser)).await?;
        Ok(HashKvResponse { header: self.member.complete_header(response.header), ..response })
    }

    pub async fn alarm(&self, caller: &Caller, request: AlarmRequest) -> Result<AlarmResponse, ApiError> {
        let requester = self.logins.admit_and_identify(caller).await?;
        if AlarmAction::try_from(request.action).is_err() || AlarmType::try_from(request.alarm).is_err() {
            return Err(ApiError::Invalid("unknown alarm or action"));
        }
        if request.action() != AlarmAction::Get {
            return propose!(self, requester, Alarm(request) -> Alarm);
        }
        self.member.catch_up(false).await?;
        let (header, alarms) = self
            .logins
            .read_as(&requester.identity, Privilege::LoggedIn, |store| {
                (store.view().header(), store.alarms().list(request.alarm()))
            })
            .await?;
        Ok(AlarmResponse { header: self.member.complete_header(header), alarms })
    }

    /// Hashes every section of the state with its counters. HashKV covers only the keys.
    pub async fn hash(&self, caller: &Caller, _: HashRequest) -> Result<HashResponse, ApiError> {
        let requester = self.logins.admit_and_identify(caller).await?;
        self.member.catch_up(true).await?;
        let freeze = |store: &Store| (store.view().header(), store.hash_later());
        let (header, hash) = self.logins.read_as(&requester.identity, Privilege::Root, freeze).await?;
        Ok(HashResponse { header: self.member.complete_header(header), hash: self.member.run_bulk_read(hash).await? })
    }

    /// Does nothing beyond checking the caller, since compaction frees space by itself.
    pub async fn defragment(&self, caller: &Caller, _: DefragmentRequest) -> Result<DefragmentResponse, ApiError> {
        let requester = self.logins.admit_and_identify(caller).await?;
        self.member.catch_up(true).await?;
        self.logins.check_privilege(&requester.identity, Privilege::Root).await?;
        Ok(DefragmentResponse { header: self.member.header_without_revision() })
    }

    pub async fn downgrade(&self, caller: &Caller, _: DowngradeRequest) -> Result<DowngradeResponse, ApiError> {
        let requester = self.logins.admit_and_identify(caller).await?;
        self.member.catch_up(true).await?;
        self.logins.check_privilege(&requester.identity, Privilege::Root).await?;
        Err(ApiError::Unsupported("there is no earlier storage format to go back to"))
    }

    pub async fn move_leader(
        &self,
        caller: &Caller,
        request: MoveLeaderRequest,
    ) -> Result<MoveLeaderResponse, ApiError> {
        self.logins.admit_root(caller).await?;
        let (engine, successor) = (self.member.engine(), request.target_id);
        engine.leading_term().ok_or(ApiError::NotLeader)?;
        if engine.id() != successor {
            // A leadership transfer blocks writes, so begin one only if the target has been answering.
            if !engine.successors().contains(&MemberId(successor)) {
                return Err(ApiError::BadTransferee);
            }
            let leader = engine.transfer_leadership_to(MemberId(successor), engine.config().timing.request()).await;
            leader.filter(|&leader| leader == successor).ok_or(ApiError::Timeout)?;
        }
        Ok(MoveLeaderResponse { header: self.member.header_without_revision() })
    }
}
