//! Users read, watch and write while root revokes their permissions and grants them again.

use std::pin::pin;
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use futures_util::future::{join_all, join3};
use futures_util::{StreamExt, stream};
use quorate_node::{Caller, Secret};
use quorate_rt::task::unless;
use quorate_sim::auth::check::{AuthenticatedCall, Timeline};
use quorate_sim::check::model;
use quorate_sim::env::runtime::dice;
use quorate_sim::run::plan::Setup;
use quorate_sim::{Plan, Revision, cluster, journal, simulate};
use quorate_state::error::ApiError;
use quorate_state::proto::authpb::{Permission, permission};
use quorate_state::proto::etcd::watch_request::RequestUnion;
use quorate_state::proto::etcd::*;

use crate::support::direct_calls::{ask, call, call_until_answered, rest, run_under_faults, seeds};
use crate::support::wait;

/// The users other than root. Each has a role of the same name.
const USERS: [&str; 2] = ["ann", "bob"];
/// The keys in use. Any role may be granted any of them.
const KEYS: [&str; 2] = ["a", "b"];
const PASSWORD: &str = "sesame";

#[derive(Default)]
struct Observations {
    calls: Vec<AuthenticatedCall>,
    /// Each put's key and value, with its revision unless it was refused.
    puts: Vec<(Bytes, Bytes, Option<Revision>)>,
    events: usize,
    watches_cancelled: usize,
    timeline: Timeline,
}

type Shared = Arc<Mutex<Observations>>;

#[derive(Clone)]
struct Session {
    user: &'static str,
    caller: Caller,
    logged_in_at: Revision,
}

fn any_key() -> Bytes {
    dice(|dice| dice.pick(&KEYS)).into()
}

fn revision(header: Option<ResponseHeader>) -> Revision {
    header.expect("every response has a header").revision
}

fn new_user(name: &str) -> AuthUserAddRequest {
    AuthUserAddRequest { name: name.into(), password: PASSWORD.into(), ..Default::default() }
}

fn grant(role: &str, key: Bytes) -> AuthRoleGrantPermissionRequest {
    let perm = Some(Permission { perm_type: permission::Type::Readwrite.into(), key, range_end: Bytes::new() });
    AuthRoleGrantPermissionRequest { name: role.into(), perm }
}

fn own_role(name: &str) -> AuthUserGrantRoleRequest {
    AuthUserGrantRoleRequest { user: name.into(), role: name.into() }
}

/// Creates the users and roles, and enables auth. Errors are ignored: a retry can fail if a timed-out try took effect.
async fn enable_auth() {
    let anyone = Caller::default();
    for name in ["root", USERS[0], USERS[1]] {
        call_until_answered!(anyone, auth.user_add(new_user(name))).ok();
        call_until_answered!(anyone, auth.role_add(AuthRoleAddRequest { name: name.into() })).ok();
        call_until_answered!(anyone, auth.user_grant_role(own_role(name))).ok();
        call_until_answered!(anyone, auth.role_grant_permission(grant(name, any_key()))).ok();
    }
    call_until_answered!(anyone, auth.auth_enable(AuthEnableRequest {})).ok();
}

impl Session {
    async fn open(user: &'static str) -> Self {
        loop {
            let request = AuthenticateRequest { name: user.into(), password: PASSWORD.into() };
            if let Ok(AuthenticateResponse { header, token }) =
                call!(Caller::default(), auth.authenticate(request)).await
            {
                let caller = Caller { token: Some(Secret(token)), ..Caller::default() };
                return Self { user, caller, logged_in_at: revision(header) };
            }
            rest(500).await;
        }
    }

    /// Logs in and calls `act` repeatedly. An invalid token is tried a few more times, in case a member still takes it.
    async fn repeat(user: &'static str, rest_ms: u64, act: impl AsyncFn(&Self) -> Result<(), ApiError>) {
        loop {
            let session = Self::open(user).await;
            while act(&session).await != Err(ApiError::InvalidToken) || dice(|dice| dice.percent(60)) {
                rest(rest_ms).await;
            }
        }
    }

    fn contact(&self, key: Bytes, during: (Revision, Revision)) -> AuthenticatedCall {
        AuthenticatedCall { user: self.user.into(), logged_in_at: self.logged_in_at, key, during }
    }

    async fn administer(&self) -> Result<(), ApiError> {
        let (name, key) = (dice(|dice| dice.pick(&USERS)).to_owned(), any_key());
        let (caller, role) = (&self.caller, name.clone());
        match dice(|dice| dice.below(20)) {
            0 => call!(caller, auth.user_delete(AuthUserDeleteRequest { name })).await.map(drop),
            1..4 => call!(caller, auth.user_add(new_user(&name))).await.map(drop),
            4 => {
                let request = AuthUserChangePasswordRequest { name, password: PASSWORD.into(), ..Default::default() };
                call!(caller, auth.user_change_password(request)).await.map(drop)
            }
            5 => call!(caller, auth.user_revoke_role(AuthUserRevokeRoleRequest { name, role })).await.map(drop),
            6..10 => call!(caller, auth.user_grant_role(own_role(&name))).await.map(drop),
            10..15 => call!(caller, auth.role_grant_permission(grant(&role, key))).await.map(drop),
            _ => {
                let request = AuthRoleRevokePermissionRequest { role, key, range_end: Bytes::new() };
                call!(caller, auth.role_revoke_permission(request)).await.map(drop)
            }
        }
    }

    async fn put(&self, observations: &Shared) -> Result<(), ApiError> {
        let (key, value) = (any_key(), Bytes::from(dice(|dice| dice.roll()).to_string()));
        let request = PutRequest { key: key.clone(), value: value.clone(), ..Default::default() };
        let written = call!(self.caller, kv.put(request)).await.map(|response| revision(response.header));
        let mut observations = observations.lock().unwrap();
        if let Ok(at) = written {
            observations.calls.push(self.contact(key.clone(), (at - 1, at - 1)));
        }
        if matches!(written, Ok(_) | Err(ApiError::PermissionDenied | ApiError::InvalidToken)) {
            observations.puts.push((key, value, written.clone().ok()));
        }
        written.map(drop)
    }

    async fn read(&self, observations: &Shared) -> Result<(), ApiError> {
        let (key, serializable) = (any_key(), dice(|dice| dice.percent(50)));
        let request = RangeRequest { key: key.clone(), serializable, ..Default::default() };
        let at = revision(call!(self.caller, kv.range(request)).await?.header);
        // A lagging member may not know yet that auth is on, but then it has no key to show either.
        observations.lock().unwrap().calls.extend((at > 1).then(|| self.contact(key, (at, at))));
        Ok(())
    }

    async fn watch(&self, observations: &Shared) -> Result<(), ApiError> {
        let (session, observations) = (self.clone(), observations.clone());
        let create = RequestUnion::CreateRequest(WatchCreateRequest { key: any_key(), ..Default::default() });
        let requests = stream::iter([WatchRequest { request_union: Some(create) }]);
        ask(|node| async move {
            let mut responses = node.watches.watch(&session.caller, requests).await?;
            while let Some(response) = responses.next().await {
                let response = response.map_err(|end| match end {
                    ApiError::Unavailable(reason) if reason.contains("log in") => ApiError::InvalidToken,
                    end => end,
                })?;
                let mut observations = observations.lock().unwrap();
                observations.events += response.events.len();
                let kvs = response.events.into_iter().filter_map(|event| event.kv);
                let sent_at = revision(response.header);
                observations
                    .calls
                    .extend(kvs.map(|kv| session.contact(kv.key.to_vec().into(), (kv.mod_revision, sent_at))));
                if response.canceled {
                    observations.watches_cancelled += usize::from(!response.created && response.compact_revision == 0);
                    let bad_token = response.cancel_reason.ends_with("invalid auth token");
                    return if bad_token { Err(ApiError::InvalidToken) } else { Ok(()) };
                }
            }
            Ok(())
        })
        .await
    }
}

fn scenario(seed: u64) -> Observations {
    let observations = &Shared::default();
    let work = async || {
        // Root's own puts advance the revision, by which the changes of permissions are dated.
        let root = futures_util::future::join(
            Session::repeat("root", 600, async |root| root.administer().await),
            Session::repeat("root", 200, async |root| root.put(observations).await),
        );
        let users = USERS.map(|user| {
            join3(
                Session::repeat(user, 400, async |user| user.put(observations).await),
                Session::repeat(user, 200, async |user| user.read(observations).await),
                Session::repeat(user, 200, async |user| user.watch(observations).await),
            )
        });
        futures_util::future::join(root, join_all(users)).await;
    };
    let conclude = || {
        observations.lock().unwrap().timeline = journal::with(|journal| model::rights_of(&journal.consensus.applied));
    };
    let applied_changes = run_under_faults(Plan::from_seed(seed), enable_auth, work, conclude).applied_changes;
    let observations = std::mem::take(&mut *observations.lock().unwrap());
    for (key, value, written_at) in &observations.puts {
        let stored = applied_changes.versions(key).iter().find(|kv| kv.value == value);
        assert_eq!(stored.map(|kv| kv.mod_revision), *written_at, "seed {seed}: the model judges a put otherwise");
    }
    observations
}

#[test]
fn nothing_is_read_watched_or_written_without_the_right() {
    let (mut events, mut cancelled, mut refused) = (0, 0, 0);
    for seed in seeds(6) {
        let observations = scenario(seed);
        assert_eq!(
            observations.calls.iter().try_for_each(|contact| observations.timeline.judge(contact)),
            Ok(()),
            "seed {seed}"
        );
        events += observations.events;
        cancelled += observations.watches_cancelled;
        refused += observations.puts.iter().filter(|(.., written_at)| written_at.is_none()).count();
    }
    assert!(events > 0 && cancelled > 0 && refused > 0, "{events} events, {cancelled} cancelled, {refused} refused");
}

#[test]
fn the_checker_sees_a_right_or_a_login_that_has_outlived_its_end() {
    let (mut late_reads, mut old_logins) = (0, 0);
    for Observations { calls, timeline, .. } in seeds(3).map(scenario) {
        let last = timeline.0.last().unwrap().0 + 1;
        let is_caught = |forged: AuthenticatedCall| usize::from(timeline.judge(&forged).is_err());
        for contact in calls.into_iter().filter(|contact| contact.user != "root") {
            late_reads += is_caught(AuthenticatedCall { logged_in_at: last, during: (last, last), ..contact.clone() });
            old_logins += is_caught(AuthenticatedCall { logged_in_at: 2, ..contact });
        }
    }
    assert!(late_reads > 0 && old_logins > 0, "{late_reads} late reads and {old_logins} old logins were caught");
}

#[test]
fn a_flood_of_logins_is_cut_off_and_holds_up_no_write() {
    let mut setup = Setup::plain(1);
    setup.node.auth.bcrypt_cost = 4;
    let scenario = async |_, _| {
        enable_auth().await;
        let (root, node) = (Session::open("root").await, cluster::node(0).unwrap());
        let guess = || {
            node.auth.authenticate(&root.caller, AuthenticateRequest { name: "ann".into(), password: "guess".into() })
        };
        let mut flood = pin!(join_all((0..1100).map(|_| guess())));
        let write = async {
            wait(50).await;
            node.kv.put(&root.caller, PutRequest { key: any_key(), ..Default::default() }).await
        };
        assert!(matches!(unless(&mut flood, write).await, Some(Ok(_))));
        let refusals = flood.await.into_iter().map(Result::unwrap_err).collect::<Vec<_>>();
        let count = |kind| refusals.iter().filter(|&refusal| *refusal == kind).count();
        assert_eq!((count(ApiError::AuthFailed), count(ApiError::TooManyRequests)), (1024, 76));
    };
    simulate(Plan::bare(0, setup), scenario).assert_clean();
}
