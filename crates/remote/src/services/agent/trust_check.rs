//! The agent's trust check. Whoever can write to a cluster can run commands on its hosts, so the agent checks who can
//! before it starts each new command.

use std::time::Duration;

use futures_util::future::join_all;
use prost::Message;
use quorate_log::url::Url;
use quorate_rt::Runtime;
use quorate_rt::task::within;
use quorate_state::cluster::known_servers::is_local;
use quorate_state::error::Code;
use quorate_state::keys::requests::{modified_at, one_key, write};
use quorate_state::proto::etcd::{AuthStatusRequest, MemberListRequest, TxnRequest};
use quorate_state::proto::own::MembersRequest;
use quorate_state::services::keys;
use quorate_state::services::keys::{LOCK, SERVICES};
use quorate_state::services::records::mark;
use quorate_state::{LeaseId, Revision, methods};
use tracing::{error, info, warn};

use super::Agent;
use crate::{Client, Error};

const OPEN: &str = "the cluster is neither on loopback nor authenticated, so whoever reaches it could run commands on this \
    host; turn on auth there and give --user or --cert, or give --allow-unauthenticated";
const INTERVAL: Duration = Duration::from_secs(5);
/// How long to wait for each member. One that does not answer passes, since a member that is down takes no writes.
const MEMBER_TIMEOUT: Duration = Duration::from_secs(2);

pub(super) struct TrustCheck {
    has_credentials: bool,
    /// When the last check began, and its result. Instances that start together share one check.
    last: tokio::sync::Mutex<Option<(Duration, Result<(), Error>)>>,
}

impl<R: Runtime> Client<R> {
    /// Fails unless all endpoints are local. A remote cluster that admits an agent without credentials admits anyone,
    /// so there is no need to ask it.
    pub fn check_trust_without_credentials(&self) -> Result<(), Error> {
        if self.servers().iter().all(is_local) { Ok(()) } else { Err(Error::Invalid(OPEN.to_owned())) }
    }

    async fn has_auth(&self) -> Result<bool, Error> {
        match self.read(methods::AUTH_STATUS, AuthStatusRequest {}).await {
            Err(Error::Refused { code, .. }) if code == Code::PermissionDenied as i32 => Ok(true),
            status => Ok(status?.enabled),
        }
    }

    async fn is_open(&self, server: &Url) -> bool {
        let request = MembersRequest { serializable: true }.encode_to_vec().into();
        let asking = async { self.anonymous_route(server).call(&methods::MEMBERS, request).await };
        matches!(within::<R, _>(MEMBER_TIMEOUT, asking).await, Some(Ok(answer)) if answer.admits_strangers)
    }

    /// Tests write permission with a transaction whose comparison fails, since both branches' permissions are checked.
    async fn may_write_specs(&self) -> bool {
        let success = vec![write(keys::named(SERVICES, "any"), Some(mark()), LeaseId(0))];
        let txn = TxnRequest { compare: vec![modified_at(LOCK.into(), Revision(-1))], success, failure: Vec::new() };
        self.write(methods::TXN, txn).await.is_ok()
    }
}

impl<R: Runtime> Agent<R> {
    /// Turns the trust check on: no new command starts while untrusted users can write to the cluster.
    /// Fails if they can now.
    pub async fn with_trust_check(self, has_credentials: bool) -> Result<Self, Error> {
        let agent = Self { trust_check: Some(TrustCheck { has_credentials, last: Default::default() }.into()), ..self };
        agent.check_trust_again().await?;
        agent.client.read(methods::RANGE, one_key(LOCK.into())).await?;
        if agent.client.has_auth().await? && agent.client.may_write_specs().await {
            warn!("this agent's user may write specs, so whoever gets its credentials can run commands on every host");
        }
        Ok(agent)
    }

    /// Repeats the check, so that the log and the host's record say what is wrong before an instance is held up.
    pub(super) async fn keep_checking_trust(&self) {
        let mut last_error = None;
        while self.trust_check.is_some() {
            R::sleep(INTERVAL).await;
            match self.check_trust_again().await {
                Err(Error::Invalid(cause)) if last_error.as_ref() != Some(&cause) => {
                    error!("no new instance is started: {}", last_error.insert(cause));
                }
                Ok(()) if last_error.take().is_some() => info!("strangers are kept out again, so instances can start"),
                _ => {}
            }
        }
    }

    /// Runs the trust check, or shares the result of one that began after this call.
    pub(super) async fn check_trust_again(&self) -> Result<(), Error> {
        let (Some(trust_check), asked) = (&self.trust_check, R::now()) else { return Ok(()) };
        let mut last = trust_check.last.lock().await;
        match &*last {
            Some((began, verdict)) if *began > asked => verdict.clone(),
            _ => {
                let (_, verdict) = last.insert((R::now(), self.check_trust(trust_check.has_credentials).await));
                // With `refusal` set, the scheduler stops no instance here that it could not replace.
                self.shared.host.update(|host| match &*verdict {
                    Ok(()) => host.refusal = None,
                    Err(Error::Invalid(cause)) => host.refusal = Some(cause.clone()),
                    Err(_) => {}
                });
                verdict.clone()
            }
        }
    }

    async fn check_trust(&self, has_credentials: bool) -> Result<(), Error> {
        if self.client.has_auth().await? {
            return Ok(());
        }
        let members = self.client.read(methods::MEMBER_LIST, MemberListRequest { linearizable: true }).await?.members;
        let (mut servers, mut peers) = (self.client.servers(), Vec::<Url>::new());
        for member in &members {
            servers.extend(member.client_ur_ls.iter().filter_map(|url| url.parse().ok()));
            peers.extend(member.peer_ur_ls.iter().filter_map(|url| url.parse().ok()));
        }
        servers.sort_by_key(Url::to_string);
        servers.dedup();
        // A member on another machine that advertises only its loopback address cannot be queried.
        let is_spread = members.len() > 1 && !peers.iter().all(is_local);
        let all_seem_closed = servers
            .iter()
            .all(|url| if is_local(url) { !is_spread || has_credentials } else { url.tls && has_credentials });
        let asked = Vec::from_iter(servers.iter().map(|server| self.client.is_open(server)));
        if !all_seem_closed || join_all(asked).await.contains(&true) {
            return Err(Error::Invalid(OPEN.to_owned()));
        }
        let unproven = Vec::from_iter(servers.into_iter().chain(peers).filter(|url| is_local(url) && !url.tls));
        let machine = self.shared.machine.clone();
        match R::blocking(move || unproven.into_iter().find(|url| machine.is_served_by_another_user(url))).await {
            None => Ok(()),
            Some(url) => Err(Error::Invalid(format!(
                "another user of this machine serves {url} without auth, and so could have this agent run commands; \
                 turn on auth there and give --user or --cert, or give --allow-unauthenticated"
            ))),
        }
    }
}
