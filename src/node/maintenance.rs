//! The Maintenance service.

use super::{Caller, ETCD_VERSION, Node, propose};
use crate::core::error::ApiError;
use crate::core::proto::etcd::alarm_request::AlarmAction;
use crate::core::proto::etcd::{
    AlarmRequest, AlarmResponse, AlarmType, DefragmentRequest, DefragmentResponse, DowngradeInfo, DowngradeRequest,
    DowngradeResponse, HashKvRequest, HashKvResponse, HashRequest, HashResponse, MoveLeaderRequest, MoveLeaderResponse,
    ResponseHeader, StatusRequest, StatusResponse,
};
use crate::core::proto::store::command::Action;
use crate::core::store::auth::Rank;
use crate::core::store::{Response, Store};
use crate::engine::env::Runtime;
use crate::engine::task::within;

impl<R: Runtime> Node<R> {
    /// A member that cannot catch up still answers, since that is when operators ask. It gives no revision then.
    pub async fn status(&self, caller: &Caller, _: StatusRequest) -> Result<StatusResponse, ApiError> {
        self.admit_on_learner(caller)?;
        let engine = self.engine();
        let settled = engine.status().wait_until(|status| status.ready || status.leaderless);
        within::<R, _>(engine.config().timing.leaderless(), settled).await;
        let identity = self.identify(caller).await?;
        self.check_rank_by_log(&identity, Rank::LoggedIn).await?;
        let (status, applied) = (engine.status().get(), engine.applied());
        let (header, size, alarms) = {
            let summary = self.0.summary.lock();
            summary.logins.check(&identity)?;
            (summary.header, summary.size_bytes as i64, summary.alarms.clone())
        };
        let mut errors = Vec::from_iter(status.leader.is_none().then(|| ApiError::NoLeader.to_string()));
        errors.extend(engine.is_repairing().then(|| "quorate: repairing damaged data, and not voting".to_owned()));
        errors.extend(
            alarms.iter().map(|alarm| format!("memberID:{} alarm:{} ", alarm.member_id, alarm.alarm().as_str_name())),
        );
        let raft_applied_index = applied.last.unwrap_or_default().index;
        Ok(StatusResponse {
            header: self.complete_header(if status.ready { header } else { Some(ResponseHeader::default()) }),
            version: ETCD_VERSION.to_owned(),
            db_size: size,
            leader: status.leader.unwrap_or(0),
            raft_index: engine.committed().max(raft_applied_index),
            raft_term: status.term,
            raft_applied_index,
            errors,
            db_size_in_use: size,
            is_learner: self.holds_learner_member_entry(),
            storage_version: ETCD_VERSION.to_owned(),
            db_size_quota: i64::try_from(self.config().quota_bytes).unwrap_or(-1),
            downgrade_info: Some(DowngradeInfo::default()),
        })
    }

    pub async fn hash_kv(&self, caller: &Caller, request: HashKvRequest) -> Result<HashKvResponse, ApiError> {
        let identity = self.admit_and_identify(caller).await?;
        self.catch_up(true).await?;
        let view = self.read_as(&identity, Rank::Root, |store| store.view().clone()).await?;
        let response = self.in_bulk(move || view.hash(request.revision)).await?;
        Ok(HashKvResponse { header: self.complete_header(response.header), ..response })
    }

    pub async fn alarm(&self, caller: &Caller, request: AlarmRequest) -> Result<AlarmResponse, ApiError> {
        let identity = self.admit_and_identify(caller).await?;
        if AlarmAction::try_from(request.action).is_err() || AlarmType::try_from(request.alarm).is_err() {
            return Err(ApiError::Invalid("unknown alarm or action"));
        }
        if request.action() != AlarmAction::Get {
            return propose!(self, identity, Alarm(request) -> Alarm);
        }
        self.catch_up(false).await?;
        let (header, alarms) = self
            .read_as(&identity, Rank::LoggedIn, |store| (store.view().header(), store.alarms().list(request.alarm())))
            .await?;
        Ok(AlarmResponse { header: self.complete_header(header), alarms })
    }

    /// Unlike HashKV, it covers the znodes.
    pub async fn hash(&self, caller: &Caller, _: HashRequest) -> Result<HashResponse, ApiError> {
        let identity = self.admit_and_identify(caller).await?;
        self.catch_up(true).await?;
        let both =
            |store: &Store| (store.view().clone(), (store.znodes().zxid() > 0).then(|| store.znodes().tree().clone()));
        let (view, tree) = self.read_as(&identity, Rank::Root, both).await?;
        let hashes = move || view.hash(0).map(|keys| (keys, tree.map_or(0, |tree| tree.hash())));
        let (keys, znodes) = self.in_bulk(hashes).await?;
        Ok(HashResponse { header: self.complete_header(keys.header), hash: keys.hash ^ znodes })
    }

    /// Compaction frees space by itself.
    pub async fn defragment(&self, caller: &Caller, _: DefragmentRequest) -> Result<DefragmentResponse, ApiError> {
        let identity = self.admit_and_identify(caller).await?;
        self.catch_up(true).await?;
        self.check_rank(&identity, Rank::Root).await?;
        Ok(DefragmentResponse { header: self.bare_header() })
    }

    pub async fn downgrade(&self, caller: &Caller, _: DowngradeRequest) -> Result<DowngradeResponse, ApiError> {
        let identity = self.admit_and_identify(caller).await?;
        self.catch_up(true).await?;
        self.check_rank(&identity, Rank::Root).await?;
        Err(ApiError::Unsupported("there is no earlier storage format to go back to"))
    }

    pub async fn move_leader(
        &self,
        caller: &Caller,
        request: MoveLeaderRequest,
    ) -> Result<MoveLeaderResponse, ApiError> {
        self.admit_root(caller).await?;
        let (engine, successor) = (self.engine(), request.target_id);
        engine.leading_term().ok_or(ApiError::NotLeader)?;
        if successor != engine.id() {
            // A leader that has begun to hand over takes no more writes, so it begins only if the other answers.
            if !engine.successors().contains(&successor) {
                return Err(ApiError::BadSuccessor);
            }
            let leader = engine.hand_over_to(successor, engine.config().timing.request()).await;
            leader.filter(|&leader| leader == successor).ok_or(ApiError::Timeout)?;
        }
        Ok(MoveLeaderResponse { header: self.bare_header() })
    }
}
