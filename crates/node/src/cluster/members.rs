//! The Cluster service.

use std::sync::Arc;

use quorate_log::membership::changes::{Change, checked_urls};
use quorate_log::proto::raft::{MemberInfo, Profile};
use quorate_rt::Runtime;
use quorate_state::auth::Privilege;
use quorate_state::error::ApiError;
use quorate_state::proto::etcd::{
    Member, MemberAddRequest, MemberAddResponse, MemberListRequest, MemberListResponse, MemberPromoteRequest,
    MemberPromoteResponse, MemberRemoveRequest, MemberRemoveResponse, MemberUpdateRequest, MemberUpdateResponse,
};
use quorate_state::proto::own::{MembersRequest, MembersResponse};

use crate::auth::logins::Logins;
use crate::member;
use crate::member::Caller;
use crate::services::local_users::check_local_user_for_members;

/// Who can reach the member's client ports.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Exposure {
    #[default]
    Loopback,
    WithCertificate,
    Open,
}

/// etcd's Cluster service, and the list of members for resolvers.
#[derive(Clone)]
pub struct ClusterService<R: Runtime> {
    pub(crate) member: Arc<member::Member<R>>,
    pub(crate) logins: Arc<Logins<R>>,
    pub(crate) exposure: Exposure,
}

impl<R: Runtime> ClusterService<R> {
    pub async fn member_list(
        &self,
        caller: &Caller,
        request: MemberListRequest,
    ) -> Result<MemberListResponse, ApiError> {
        let requester = self.logins.admit_and_identify(caller).await?;
        self.member.catch_up(!request.linearizable).await?;
        self.logins.check_privilege(&requester.identity, Privilege::LoggedIn).await?;
        Ok(MemberListResponse { header: self.member.header_without_revision(), members: self.members() })
    }

    pub async fn list_members(&self, caller: &Caller, request: MembersRequest) -> Result<MembersResponse, ApiError> {
        let header = self.member_list(caller, MemberListRequest { linearizable: !request.serializable }).await?.header;
        let (exposure, has_auth) = (self.exposure, self.member.summary().logins.are_required());
        Ok(MembersResponse {
            header,
            members: self.member.members_with_datacenters(),
            listens_beyond_loopback: exposure != Exposure::Loopback,
            admits_strangers: exposure == Exposure::Open && !has_auth,
        })
    }

    /// Adds a member. A voter begins as a learner, so a mistyped URL cannot cost the cluster its quorum.
    pub async fn member_add(&self, caller: &Caller, request: MemberAddRequest) -> Result<MemberAddResponse, ApiError> {
        let (id, peer_urls) = (R::random().max(1), checked_urls(&request.peer_ur_ls).ok_or(ApiError::BadMemberUrls));
        let member =
            peer_urls.map(|peer_urls| MemberInfo { id, peer_urls, learner: true, to_promote: !request.is_learner });
        let members = self.change_members(caller, member.clone().map(Change::Add)).await?;
        let member = Member { id, peer_ur_ls: member?.peer_urls, is_learner: request.is_learner, ..Member::default() };
        Ok(MemberAddResponse { header: self.member.header_without_revision(), member: Some(member), members })
    }

    pub async fn member_remove(
        &self,
        caller: &Caller,
        request: MemberRemoveRequest,
    ) -> Result<MemberRemoveResponse, ApiError> {
        let mut members = self.change_members(caller, Ok(Change::Remove(request.id))).await?;
        // A member that removes itself learns of it from a peer, and may never apply the change.
        members.retain(|member| member.id != request.id);
        Ok(MemberRemoveResponse { header: self.member.header_without_revision(), members })
    }

    pub async fn member_update(
        &self,
        caller: &Caller,
        request: MemberUpdateRequest,
    ) -> Result<MemberUpdateResponse, ApiError> {
        let member = checked_urls(&request.peer_ur_ls).ok_or(ApiError::BadMemberUrls).map(|peer_urls| MemberInfo {
            id: request.id,
            peer_urls,
            ..MemberInfo::default()
        });
        let members = self.change_members(caller, member.map(Change::Update)).await?;
        Ok(MemberUpdateResponse { header: self.member.header_without_revision(), members })
    }

    pub async fn member_promote(
        &self,
        caller: &Caller,
        request: MemberPromoteRequest,
    ) -> Result<MemberPromoteResponse, ApiError> {
        let members = self.change_members(caller, Ok(Change::Promote(request.id))).await?;
        Ok(MemberPromoteResponse { header: self.member.header_without_revision(), members })
    }

    async fn change_members(&self, caller: &Caller, change: Result<Change, ApiError>) -> Result<Vec<Member>, ApiError> {
        check_local_user_for_members(&self.member, &self.logins.admit_root(caller).await?).await?;
        self.member.engine().change_members(change?).await??;
        Ok(self.members())
    }

    fn members(&self) -> Vec<Member> {
        let member = |(MemberInfo { id, peer_urls, learner, .. }, Profile { name, client_urls, .. })| Member {
            id,
            name,
            peer_ur_ls: peer_urls,
            client_ur_ls: client_urls,
            is_learner: learner,
        };
        self.member.members().map(member).collect()
    }
}
