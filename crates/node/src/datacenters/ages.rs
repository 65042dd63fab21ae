//! Tells this member's readers how old a copy is. A member that does not lead asks the leader.

use std::time::Duration;

use bytes::Bytes;
use prost::Message;
use quorate_engine::fault::Fault;
use quorate_rt::Runtime;
use quorate_state::datacenters::{CONFIRMATION_INTERVAL, copy, links};
use quorate_state::error::{ApiError, Code, StoreError};
use quorate_state::proto::own::link_status::State;
use quorate_state::proto::own::{Link, LinkReports, LinkStatus};
use quorate_state::proto::store::peer_query::Kind;
use quorate_state::proto::store::{LinksQuery, PeerQuery};
use quorate_state::{Revision, Store};

use super::Datacenters;

/// How long a member waits for the leader's answer, and for the revisions that it names.
const QUERY_TIMEOUT: Duration = Duration::from_millis(500);
const APPLY_POLL_INTERVAL: Duration = Duration::from_millis(5);

impl<R: Runtime> Datacenters<R> {
    /// Keeps the ages up to date, so that readers need not ask, and so that this member knows them if it comes to lead.
    pub(super) async fn keep_asking_leader(self) -> Result<(), Fault> {
        loop {
            if let Ok(links) = self.member.read(|store| links::all(store.view())).await {
                self.contacts.lock().keep_only(&links);
                if !links.is_empty() {
                    self.ask_leader().await;
                }
            }
            R::sleep(CONFIRMATION_INTERVAL).await;
        }
    }

    async fn ask_leader(&self) -> Option<()> {
        let (engine, asked_at) = (self.member.engine(), R::now());
        let leader = engine.status().get().leader.filter(|&leader| leader != engine.id())?;
        let query = PeerQuery { kind: Some(Kind::Links(LinksQuery {})) }.encode_to_vec().into();
        let reports = LinkReports::decode(engine.ask(leader, query, QUERY_TIMEOUT).await?).ok()?;
        let needed = Revision(reports.reports.iter().map(|report| report.revision).max()?);
        while self.applied_revision() < needed && R::now() < asked_at + QUERY_TIMEOUT {
            R::sleep(APPLY_POLL_INTERVAL).await;
        }
        let applied = self.applied_revision();
        self.contacts.lock().handle_reports(reports, asked_at, applied);
        Some(())
    }

    fn applied_revision(&self) -> Revision {
        self.member.summary().header.unwrap_or_default().revision()
    }

    /// The answer to another member's [`LinksQuery`].
    pub(crate) fn reports(&self) -> Bytes {
        self.contacts.lock().reports(R::now()).encode_to_vec().into()
    }

    /// The status of each link, the nearest first.
    pub(crate) async fn statuses(&self) -> Result<Vec<LinkStatus>, ApiError> {
        if !self.member.read(|store| links::all(store.view())).await?.is_empty() {
            self.ask_leader().await;
        }
        self.member.read_data(|store| self.statuses_in(store)).await
    }

    pub(crate) fn statuses_in(&self, store: &Store) -> Result<Vec<LinkStatus>, StoreError> {
        self.contacts.lock().statuses(store.view(), R::now())
    }

    /// Runs `read`, which reads the registry or the catalog of `datacenter`. If that is a linked one, this also returns
    /// the age of what was read, or fails if the copy may not be used.
    pub(crate) async fn read_with_age<T>(
        &self,
        datacenter: &str,
        read: impl Future<Output = T>,
    ) -> Result<(T, Option<Duration>), ApiError> {
        let is_in_doubt = self.member.read(|store| {
            let Some(link) = self.link_to(store, datacenter)? else { return Ok(false) };
            let state = self.contacts.lock().status(store.view(), &link, R::now())?.state();
            Ok(state == State::Unavailable && copy::is_whole(store.view(), &link)?)
        });
        // The link may have come up since this member last asked.
        if is_in_doubt.await? {
            self.ask_leader().await;
        }
        let (began, age) = (R::now(), self.usable_age(datacenter).await?);
        let found = read.await;
        // The copy may have been deleted meanwhile, and what is left of it must not pass for "none".
        match (age, self.usable_age(datacenter).await?) {
            (None, None) => Ok((found, None)),
            (Some(age), Some(_)) => Ok((found, Some(age + (R::now() - began)))),
            _ => Err(ApiError::Unavailable("the link to that datacenter has just changed")),
        }
    }

    async fn usable_age(&self, datacenter: &str) -> Result<Option<Duration>, ApiError> {
        let status = self.member.read(|store| {
            let link = self.link_to(store, datacenter)?;
            link.map(|link| self.contacts.lock().status(store.view(), &link, R::now())).transpose()
        });
        let age = status.await?.map(|status| status.usable_age()).transpose();
        age.map_err(|cause| ApiError::explained(Code::Unavailable, cause))
    }

    fn link_to(&self, store: &Store, datacenter: &str) -> Result<Option<Link>, StoreError> {
        let has_it = |names: &[String]| names.iter().any(|name| name == datacenter);
        let found = links::all(store.view())?.into_iter().find(|stored| has_it(&stored.link.datacenters));
        // A name that both clusters have come to claim means this one.
        Ok(found.map(|stored| stored.link).filter(|_| !has_it(&self.description().datacenters)))
    }
}
