//! Adding, listing and removing links.

use quorate_log::proposals::Priority;
use quorate_log::versions::LINKS_SINCE;
use quorate_rt::Runtime;
use quorate_state::auth::Privilege;
use quorate_state::command::Response;
use quorate_state::datacenters::links;
use quorate_state::error::{ApiError, Code, StoreError};
use quorate_state::proto::etcd::{DeleteRangeRequest, LeaseRevokeRequest};
use quorate_state::proto::own::{
    AddLinkRequest, Link, LinkChangeResponse, LinkLogin, LinksRequest, LinksResponse, RemoveLinkRequest,
};
use quorate_state::proto::store::command::Action;

use super::Datacenters;
use super::transport::end_link;
use crate::member::Caller;

/// How many times storing a link may conflict with changes of other links.
const TRIES_MAX: usize = 8;

impl<R: Runtime> Datacenters<R> {
    pub async fn add_link(&self, caller: &Caller, request: AddLinkRequest) -> Result<LinkChangeResponse, ApiError> {
        let (requester, link) = (self.logins.admit_root(caller).await?, request.link.unwrap_or_default());
        if self.member.engine().cluster_version() < LINKS_SINCE {
            return Err(ApiError::NeedsClusterVersion(LINKS_SINCE));
        }
        for _ in 0..TRIES_MAX {
            let view = self.member.read_data(|store| Ok(store.view().clone())).await?;
            let (own, new) = (self.description().datacenters, link.clone());
            let plan = move || {
                links::check_addition(&view, &own, &new)?;
                Ok::<_, StoreError>(links::store_txn(&view, &new))
            };
            let txn = self.member.run_bulk_read(plan).await?;
            if request.check_only {
                // No link has the empty login, so this only shows that the other cluster answers.
                let unreachable =
                    |problem| ApiError::explained(Code::FailedPrecondition, format!("a member cannot reach {problem}"));
                self.tell_to_end(&link, LinkLogin::default()).await.map_err(unreachable)?;
                return Ok(self.changed());
            }
            let response = self.proposer.propose_for(requester.clone(), Action::Txn(txn)).await?;
            if matches!(response, Response::Txn(done) if done.succeeded) {
                return Ok(self.changed());
            }
        }
        Err(ApiError::TooManyRequests)
    }

    pub async fn list_links(&self, caller: &Caller, _: LinksRequest) -> Result<LinksResponse, ApiError> {
        let requester = self.logins.admit_and_identify(caller).await?;
        self.member.catch_up(false).await?;
        self.logins.check_privilege(&requester.identity, Privilege::LoggedIn).await?;
        let (links, own_datacenters) = (self.statuses().await?, self.description().datacenters);
        Ok(LinksResponse { header: self.member.header_without_revision(), own_datacenters, links })
    }

    /// Ends a link. The other cluster is told first, since that needs the stored login.
    pub async fn remove_link(
        &self,
        caller: &Caller,
        request: RemoveLinkRequest,
    ) -> Result<LinkChangeResponse, ApiError> {
        self.logins.admit_root(caller).await?;
        let all = self.member.read_data(|store| links::all(store.view())).await?;
        let Some(stored) = all.into_iter().find(|stored| stored.link.datacenters.contains(&request.datacenter)) else {
            let name = String::from_iter(request.datacenter.chars().take(64));
            return Err(ApiError::explained(Code::NotFound, format!("no link leads to the datacenter {name:?}")));
        };
        let not_told = self.tell_to_end(&stored.link, stored.link.login()).await.err().unwrap_or_default();
        self.forget(&stored.link).await?;
        Ok(LinkChangeResponse { not_told, ..self.changed() })
    }

    /// Ends a link at the other cluster's request.
    pub async fn end_link(&self, caller: &Caller, login: LinkLogin) -> Result<LinkChangeResponse, ApiError> {
        self.member.admit(caller)?;
        self.member.catch_up(false).await?;
        let stored = self.member.read_data(|store| links::authenticate(store.view(), &login)).await?;
        self.forget(&stored.link).await?;
        Ok(self.changed())
    }

    async fn tell_to_end(&self, link: &Link, login: LinkLogin) -> Result<(), String> {
        let transport = self.transport.as_deref().ok_or("other clusters, since it has no transport for links")?;
        end_link::<R>(transport, link, login).await
    }

    /// Deletes a link and its copy. If the member stops between the two, the copy's lease still runs out.
    async fn forget(&self, link: &Link) -> Result<(), ApiError> {
        let delete = DeleteRangeRequest { key: links::key_of(link.id), ..DeleteRangeRequest::default() };
        self.proposer.propose_as_member(Priority::Normal, Action::DeleteRange(delete)).await?;
        let revoke = Action::LeaseRevoke(LeaseRevokeRequest { id: link.id });
        match self.proposer.propose_as_member(Priority::Normal, revoke).await {
            Ok(_) | Err(ApiError::LeaseNotFound) => Ok(()),
            Err(error) => Err(error),
        }
    }

    fn changed(&self) -> LinkChangeResponse {
        LinkChangeResponse { header: self.member.header_without_revision(), not_told: String::new() }
    }
}
