//! What a member says about itself and its cluster.

use super::{Caller, ETCD_VERSION, Node, propose};
use crate::core::error::ApiError;
use crate::core::proto::etcd::alarm_request::AlarmAction;
use crate::core::proto::etcd::{
    AlarmRequest, AlarmResponse, AlarmType, DowngradeInfo, HashKvRequest, HashKvResponse, Member, MemberListRequest,
    MemberListResponse, ResponseHeader, StatusRequest, StatusResponse,
};
use crate::core::proto::raft::Seat;
use crate::core::proto::store::command::Action;
use crate::core::store::Response;
use crate::engine::env::Runtime;

impl<R: Runtime> Node<R> {
    /// A member that cannot catch up still answers, since that is when operators ask. It gives no revision then.
    pub async fn status(&self, caller: &Caller, _: StatusRequest) -> Result<StatusResponse, ApiError> {
        self.admit(caller)?;
        let engine = self.engine();
        let settled = engine.status().wait_until(|status| status.ready || status.leaderless);
        crate::engine::task::within::<R, _>(engine.config().timing.leaderless(), settled).await;
        let (status, applied) = (engine.status().get(), engine.applied());
        let (header, size, alarms) = self
            .read(|store| Ok((store.view().header(), store.size_bytes() as i64, store.alarms().list(AlarmType::None))))
            .await?;
        let mut errors = Vec::from_iter(status.leader.is_none().then(|| ApiError::NoLeader.to_string()));
        errors.extend(engine.is_repairing().then(|| "quorate: repairing damaged data, and not voting".to_owned()));
        errors.extend(
            alarms.iter().map(|alarm| format!("memberID:{} alarm:{} ", alarm.member_id, alarm.alarm().as_str_name())),
        );
        let raft_applied_index = applied.last.unwrap_or_default().index;
        Ok(StatusResponse {
            header: self.sign(if status.ready { header } else { Some(ResponseHeader::default()) }),
            version: ETCD_VERSION.to_owned(),
            db_size: size,
            leader: status.leader.unwrap_or(0),
            raft_index: engine.committed().max(raft_applied_index),
            raft_term: status.term,
            raft_applied_index,
            errors,
            db_size_in_use: size,
            is_learner: applied.membership.is_some_and(|all| all.seat(engine.id()).is_some_and(|seat| seat.learner)),
            storage_version: ETCD_VERSION.to_owned(),
            db_size_quota: i64::try_from(self.config().quota_bytes).unwrap_or(-1),
            downgrade_info: Some(DowngradeInfo::default()),
        })
    }

    pub async fn hash_kv(&self, caller: &Caller, request: HashKvRequest) -> Result<HashKvResponse, ApiError> {
        self.admit(caller)?;
        self.catch_up(true).await?;
        let view = self.read(|store| Ok(store.view().clone())).await?;
        let response = self.verdict(R::blocking(move || view.hash(request.revision)).await)?;
        Ok(HashKvResponse { header: self.sign(response.header), ..response })
    }

    pub async fn alarm(&self, caller: &Caller, request: AlarmRequest) -> Result<AlarmResponse, ApiError> {
        self.admit(caller)?;
        if AlarmAction::try_from(request.action).is_err() || AlarmType::try_from(request.alarm).is_err() {
            return Err(ApiError::Invalid("unknown alarm or action"));
        }
        if request.action() != AlarmAction::Get {
            return propose!(self, Alarm(request) -> Alarm);
        }
        self.catch_up(false).await?;
        let (header, alarms) =
            self.read(|store| Ok((store.view().header(), store.alarms().list(request.alarm())))).await?;
        Ok(AlarmResponse { header: self.sign(header), alarms })
    }

    pub async fn member_list(
        &self,
        caller: &Caller,
        request: MemberListRequest,
    ) -> Result<MemberListResponse, ApiError> {
        self.admit(caller)?;
        self.catch_up(!request.linearizable).await?;
        Ok(MemberListResponse { header: self.sign(Some(ResponseHeader::default())), members: self.members() })
    }

    /// One that has never started has no name and no client URLs.
    fn members(&self) -> Vec<Member> {
        let applied = self.engine().applied();
        let member = |seat: Seat| {
            let profile = applied.profiles.iter().find(|profile| profile.id == seat.id).cloned().unwrap_or_default();
            Member {
                id: seat.id,
                name: profile.name,
                peer_ur_ls: seat.peer_urls,
                client_ur_ls: profile.client_urls,
                is_learner: seat.learner,
            }
        };
        applied.membership.clone().unwrap_or_default().seats.into_iter().map(member).collect()
    }
}
