//! The Cluster service.

use super::{Caller, Exposure, Node};
use crate::core::error::ApiError;
use crate::core::membership::changes::{Change, checked_urls};
use crate::core::proto::etcd::{
    Member, MemberAddRequest, MemberAddResponse, MemberListRequest, MemberListResponse, MemberPromoteRequest,
    MemberPromoteResponse, MemberRemoveRequest, MemberRemoveResponse, MemberUpdateRequest, MemberUpdateResponse,
    ResponseHeader,
};
use crate::core::proto::own::{self, MembersRequest, MembersResponse};
use crate::core::proto::peer::Denial;
use crate::core::proto::raft::{MemberEntry, Profile};
use crate::core::store::auth::Rank;
use crate::engine::env::Runtime;

impl From<Denial> for ApiError {
    fn from(denial: Denial) -> Self {
        match denial {
            Denial::Busy => Self::Timeout,
            Denial::NoSuchMember => Self::MemberNotFound,
            Denial::UrlTaken => Self::PeerUrlExists,
            Denial::TooManyLearners => Self::TooManyLearners,
            Denial::TooManyMembers => Self::Invalid("the cluster has as many members as it can have"),
            Denial::NotALearner => Self::NotLearner,
            Denial::LearnerBehind => Self::LearnerBehind,
            Denial::LastVoter => Self::NotEnoughMembers,
            Denial::NoQuorumLeft => Self::Unhealthy,
        }
    }
}

impl<R: Runtime> Node<R> {
    pub async fn member_list(
        &self,
        caller: &Caller,
        request: MemberListRequest,
    ) -> Result<MemberListResponse, ApiError> {
        let identity = self.admit_and_identify(caller).await?;
        self.catch_up(!request.linearizable).await?;
        self.check_rank(&identity, Rank::LoggedIn).await?;
        Ok(MemberListResponse { header: self.bare_header(), members: self.members() })
    }

    pub async fn list_members(&self, caller: &Caller, request: MembersRequest) -> Result<MembersResponse, ApiError> {
        let header = self.member_list(caller, MemberListRequest { linearizable: !request.serializable }).await?.header;
        let (exposure, has_auth) = (self.config().exposure, self.0.summary.lock().logins.are_required());
        Ok(MembersResponse {
            header,
            members: self.members_with_datacenters(),
            listens_beyond_loopback: exposure != Exposure::Loopback,
            admits_strangers: exposure == Exposure::Open && !has_auth,
        })
    }

    /// A voter begins as a learner, so a mistyped URL costs the cluster nothing.
    pub async fn member_add(&self, caller: &Caller, request: MemberAddRequest) -> Result<MemberAddResponse, ApiError> {
        let (id, peer_urls) = (R::random().max(1), checked_urls(&request.peer_ur_ls));
        let member_entry =
            peer_urls.map(|peer_urls| MemberEntry { id, peer_urls, learner: true, to_promote: !request.is_learner });
        let members = self.change_members(caller, member_entry.clone().map(Change::Add)).await?;
        let member =
            Member { id, peer_ur_ls: member_entry?.peer_urls, is_learner: request.is_learner, ..Member::default() };
        Ok(MemberAddResponse { header: self.bare_header(), member: Some(member), members })
    }

    pub async fn member_remove(
        &self,
        caller: &Caller,
        request: MemberRemoveRequest,
    ) -> Result<MemberRemoveResponse, ApiError> {
        let mut members = self.change_members(caller, Ok(Change::Remove(request.id))).await?;
        // A member is told of its own removal, and may never apply it.
        members.retain(|member| member.id != request.id);
        Ok(MemberRemoveResponse { header: self.bare_header(), members })
    }

    pub async fn member_update(
        &self,
        caller: &Caller,
        request: MemberUpdateRequest,
    ) -> Result<MemberUpdateResponse, ApiError> {
        let member_entry = checked_urls(&request.peer_ur_ls).map(|peer_urls| MemberEntry {
            id: request.id,
            peer_urls,
            ..MemberEntry::default()
        });
        let members = self.change_members(caller, member_entry.map(Change::Update)).await?;
        Ok(MemberUpdateResponse { header: self.bare_header(), members })
    }

    pub async fn member_promote(
        &self,
        caller: &Caller,
        request: MemberPromoteRequest,
    ) -> Result<MemberPromoteResponse, ApiError> {
        let members = self.change_members(caller, Ok(Change::Promote(request.id))).await?;
        Ok(MemberPromoteResponse { header: self.bare_header(), members })
    }

    async fn change_members(&self, caller: &Caller, change: Result<Change, ApiError>) -> Result<Vec<Member>, ApiError> {
        self.admit_root(caller).await?;
        self.check_local_user_for_members().await?;
        self.engine().change_members(change?).await??;
        Ok(self.members())
    }

    /// With no revision.
    pub(super) fn bare_header(&self) -> Option<ResponseHeader> {
        self.complete_header(Some(ResponseHeader::default()))
    }

    /// One that has never started has an empty profile.
    fn member_entries(&self) -> impl Iterator<Item = (MemberEntry, Profile)> {
        let applied = self.engine().applied();
        applied.membership.clone().unwrap_or_default().member_entries.into_iter().map(move |member_entry| {
            let profile =
                applied.profiles.iter().find(|profile| profile.id == member_entry.id).cloned().unwrap_or_default();
            (member_entry, profile)
        })
    }

    fn members(&self) -> Vec<Member> {
        let member = |(MemberEntry { id, peer_urls, learner, .. }, Profile { name, client_urls, .. })| Member {
            id,
            name,
            peer_ur_ls: peer_urls,
            client_ur_ls: client_urls,
            is_learner: learner,
        };
        self.member_entries().map(member).collect()
    }

    pub(super) fn members_with_datacenters(&self) -> Vec<own::Member> {
        let member = |(MemberEntry { id, learner, .. }, Profile { name, datacenter, client_urls, .. })| own::Member {
            id,
            name,
            datacenter,
            client_urls,
            is_learner: learner,
        };
        self.member_entries().map(member).collect()
    }
}
