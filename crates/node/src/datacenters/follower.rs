//! The receiving end of a link: follows the other cluster's registry, and stores the copy.
//!
//! Every write is proposed for one term, and guarded by the link's revision. So nothing that a deposed leader or an
//! ended link has received can overwrite what came later.

use std::convert::Infallible;
use std::time::Duration;

use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream;
use prost::Message;
use quorate_log::Term;
use quorate_log::url::Url;
use quorate_rt::Runtime;
use quorate_rt::task::{unless, within};
use quorate_state::Store;
use quorate_state::datacenters::CONFIRMATION_INTERVAL;
use quorate_state::datacenters::copy::RegistryCopy;
use quorate_state::datacenters::links::{self, StoredLink};
use quorate_state::error::StoreError;
use quorate_state::methods::FOLLOW_REGISTRY;
use quorate_state::proto::etcd::{LeaseGrantRequest, LeaseKeepAliveRequest, LeaseRevokeRequest};
use quorate_state::proto::own::{ClusterDescription, FollowRequest, FollowResponse, Link};
use quorate_state::proto::store::command::Action;
use tokio::sync::mpsc;
use tracing::info;

use super::Datacenters;
use super::transport::{LinkTransport, SILENCE, SILENCE_MAX};

/// The most responses that are stored together.
const RESPONSES_PER_SAVE_MAX: usize = 64;
/// Above this share of the quota no copy is written, so that the history of its changes leaves room for local writes.
const QUOTA_PERCENT_MAX: u64 = 80;
const NOT_STORED: &str = "this cluster did not store the copy; is an alarm raised?";

/// How one stream has ended.
#[derive(Default)]
pub(super) struct Ended {
    pub problem: String,
    pub was_confirmed: bool,
    pub received_bytes: u64,
}

/// Follows one version of a link, for one term.
pub(super) struct Follower<R: Runtime> {
    service: Datacenters<R>,
    term: Term,
    stored: StoredLink,
    announces_recovery: bool,
}

impl<R: Runtime> Follower<R> {
    pub fn new(service: Datacenters<R>, term: Term, stored: StoredLink) -> Self {
        Self { service, term, stored, announces_recovery: false }
    }

    pub fn link(&self) -> &Link {
        &self.stored.link
    }

    /// Has the next confirmation logged.
    pub fn announce_recovery(&mut self) {
        self.announces_recovery = true;
    }

    /// Follows `server` until something fails.
    pub async fn follow(&mut self, transport: &dyn LinkTransport, server: &Url) -> Ended {
        let mut ended = Ended::default();
        let Err(problem) = self.receive(transport, server, &mut ended).await;
        Ended { problem, ..ended }
    }

    async fn receive(
        &mut self,
        transport: &dyn LinkTransport,
        server: &Url,
        ended: &mut Ended,
    ) -> Result<Infallible, String> {
        let (requests, mut queued) = mpsc::unbounded_channel();
        let ask = |login| {
            requests.send(Bytes::from(FollowRequest { login }.encode_to_vec())).ok();
            R::now()
        };
        let queued = stream::poll_fn(move |context| queued.poll_recv(context)).boxed();
        let mut responses = transport.call(self.link(), server, FOLLOW_REGISTRY.path, queued);
        let (mut asked_at, mut is_waiting) = (ask(Some(self.link().login())), true);
        let first = within::<R, _>(SILENCE_MAX, responses.next()).await.flatten().ok_or(SILENCE)?;
        self.accept(decode(first?)?.cluster.unwrap_or_default()).await?;

        let mut responses = responses.ready_chunks(RESPONSES_PER_SAVE_MAX);
        let mut copy = RegistryCopy::new(self.stored.clone(), self.service.proposer.quota.in_force().0);
        let (mut confirmed_at, mut due_at) = (None, R::now());
        loop {
            if !is_waiting && R::now() >= due_at {
                (asked_at, is_waiting, due_at) = (ask(None), true, R::now() + CONFIRMATION_INTERVAL);
            }
            let deadline = if is_waiting { R::now() + SILENCE_MAX } else { due_at };
            let arrived = match unless(R::sleep_until(deadline), responses.next()).await {
                None if is_waiting => return Err(SILENCE.to_owned()),
                None => continue,
                Some(arrived) => arrived.ok_or("it has ended the stream")?,
            };
            let mut is_partial = false;
            for response in arrived {
                let response = decode(response.inspect(|bytes| ended.received_bytes += bytes.len() as u64)?)?;
                copy.handle_changes(response.changes)?;
                is_partial = response.more;
                if response.confirms && std::mem::take(&mut is_waiting) {
                    confirmed_at = Some(asked_at);
                    // The first request's time includes connecting and the whole list.
                    if ended.was_confirmed {
                        let round_trip =
                            (R::now() - asked_at).saturating_sub(Duration::from_micros(response.held_micros));
                        self.service.contacts.lock().handle_round_trip(self.link().id, round_trip);
                    }
                }
            }
            if is_partial || !(ended.was_confirmed || confirmed_at.is_some()) {
                continue;
            } else if !ended.was_confirmed {
                copy.handle_earlier_keys(self.take_lease().await?);
            }
            copy = self.save(copy).await?;
            if let Some(asked_at) = confirmed_at.take() {
                self.confirm(copy.key_count(), asked_at).await?;
                ended.was_confirmed = true;
            }
        }
    }

    /// Checks the other cluster's names. If they or its URLs have changed, this stores them and never returns, since
    /// the link's new version gets a new follower.
    async fn accept(&self, description: ClusterDescription) -> Result<(), String> {
        let link = self.link().following(description)?;
        let (view, all) = self.read(|store| Ok((store.view().clone(), links::all(store.view())?))).await?;
        link.check_claims(&self.service.description().datacenters, &all)?;
        if link == *self.link() {
            return Ok(());
        } else if all.contains(&self.stored) {
            let mut txn = links::store_txn(&view, &link);
            txn.compare.push(self.stored.guard());
            self.propose(Action::Txn(txn)).await?;
        }
        if self.read(|store| links::all(store.view())).await?.contains(&self.stored) {
            return Err(NOT_STORED.to_owned());
        }
        std::future::pending().await
    }

    /// Makes sure that the link's lease exists with the right TTL, and returns its keys.
    async fn take_lease(&self) -> Result<Vec<Bytes>, String> {
        let (id, ttl) = (self.link().id, i64::from(self.link().stale_max_seconds));
        let found = self.read(|store| {
            let lease = store.leases().get(self.link().lease());
            Ok(lease
                .map(|lease| (lease.ttl_seconds, Vec::from_iter(lease.keys.iter().cloned().map(Bytes::from_owner)))))
        });
        match found.await? {
            Some((granted, keys)) if granted == ttl => return Ok(keys),
            Some(_) => self.propose(Action::LeaseRevoke(LeaseRevokeRequest { id })).await?,
            None => {}
        }
        self.propose(Action::LeaseGrant(LeaseGrantRequest { id, ttl })).await.map(|()| Vec::new())
    }

    async fn save(&self, mut copy: RegistryCopy) -> Result<RegistryCopy, String> {
        let mut last = None;
        while !copy.is_saved() {
            let (view, size_bytes) = self.read(|store| Ok((store.view().clone(), store.size_bytes()))).await?;
            let planning = self.service.member.run_bulk_read(move || copy.plan(&view).map(|txn| (txn, copy)));
            let txn;
            (txn, copy) = planning.await.map_err(|error| error.to_string())?;
            let Some(txn) = txn else { break };
            self.link().check_claims(&self.service.description().datacenters, &[])?;
            if last.replace(txn.clone()).as_ref() == Some(&txn) {
                return Err(NOT_STORED.to_owned());
            } else if size_bytes + txn.encoded_len() as u64
                > self.service.proposer.quota.in_force().0 / 100 * QUOTA_PERCENT_MAX
            {
                return Err(format!(
                    "this cluster has used {QUOTA_PERCENT_MAX}% of its quota, so it stores no copies; compact it"
                ));
            }
            self.propose(Action::Txn(txn)).await?;
        }
        Ok(copy)
    }

    /// Renews the lease, and records that the stored copy has all that was acknowledged before `asked_at`.
    async fn confirm(&mut self, key_count: usize, asked_at: Duration) -> Result<(), String> {
        let id = self.link().id;
        self.propose(Action::LeaseRenew(LeaseKeepAliveRequest { id })).await?;
        let stored = self.read(|store| {
            Ok((store.leases().get(self.link().lease()).map(|lease| lease.keys.len()), store.view().revision()))
        });
        let (held, revision) = stored.await?;
        if held != Some(key_count) {
            return Err("the copy has expired, or something else has written to it".to_owned());
        }
        self.service.contacts.lock().handle_confirmation(id, asked_at, revision);
        if std::mem::take(&mut self.announces_recovery) {
            info!("the link to {} is up", self.link().label());
        }
        Ok(())
    }

    async fn read<T>(&self, read: impl FnOnce(&Store) -> Result<T, StoreError>) -> Result<T, String> {
        self.service.member.read_data(read).await.map_err(|error| error.to_string())
    }

    async fn propose(&self, action: Action) -> Result<(), String> {
        if self.service.proposer.propose_as_leader(self.term, action).await {
            Ok(())
        } else {
            Err(NOT_STORED.to_owned())
        }
    }
}

fn decode(response: Bytes) -> Result<FollowResponse, String> {
    FollowResponse::decode(response).map_err(|error| format!("its answer cannot be read: {error}"))
}
