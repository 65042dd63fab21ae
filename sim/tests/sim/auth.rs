//! Logins under load, and proof that the checker of permissions can fail.

use std::pin::pin;
use std::time::Duration;

use futures_util::future::join_all;
use quorate_node::Caller;
use quorate_rt::task::unless;
use quorate_sim::check::responses::Responses;
use quorate_sim::cluster::direct_calls::root;
use quorate_sim::faults::kinds::CrashKind;
use quorate_sim::run::plan::Setup;
use quorate_sim::run::scenario;
use quorate_sim::workload::{Answer, Call, History, Login, Mix};
use quorate_sim::{Plan, auth, call_until_answered, cluster, simulate};
use quorate_state::error::ApiError;
use quorate_state::proto::etcd::*;

use crate::support::wait;

fn setup(members: usize) -> Setup {
    let mut setup = Setup::plain(members);
    setup.node.auth.bcrypt_cost = auth::workload::BCRYPT_COST;
    setup
}

async fn enable_auth() {
    let user = || AuthUserAddRequest { name: "root".into(), password: "sesame".into(), ..Default::default() };
    let role = || AuthUserGrantRoleRequest { user: "root".into(), role: "root".into() };
    // A retry fails if a try that timed out took effect.
    call_until_answered!(root(), auth.user_add(user())).ok();
    call_until_answered!(root(), auth.user_grant_role(role())).unwrap();
    call_until_answered!(root(), auth.auth_enable(AuthEnableRequest {})).unwrap();
}

#[test]
fn the_checker_sees_a_read_or_a_watch_without_the_right() {
    let mix = Mix { has_auth: true, drawing_clients: 2, ..Mix::NONE };
    let outcome = scenario::run(Plan { mix, ..Plan::bare(1, setup(3)) });
    outcome.assert_clean();
    let mut history: History = outcome.history.clone();
    let reads = history.operations.iter_mut().filter(|operation| matches!(operation.result, Ok(Answer::Range(_))));
    reads.filter(|read| matches!(read.call, Call::Range(_))).for_each(|read| read.login = Login::Certificate("eve"));
    history.watches.iter_mut().for_each(|watch| watch.login = Login::Certificate("eve"));

    let (applied_changes, replay, setup) = (&outcome.applied_changes, &outcome.replay, &outcome.plan.setup);
    assert_eq!(
        Responses { history: &history, applied_changes, replay, setup }.check().unwrap_err().checker,
        "permissions"
    );
    assert_eq!(auth::check::check_watches(&history, replay).unwrap_err().checker, "permissions");
}

/// Regression: a restarted member went by its whole log alone, and gave its data to anyone.
#[test]
fn turning_auth_off_opens_no_stale_backup_until_it_is_committed() {
    let scenario = async |_, _| {
        enable_auth().await;
        wait(500).await;
        let (leader, for_good) = (cluster::leader().unwrap(), Duration::from_secs(3600));
        let node = cluster::node(leader).unwrap();
        node.engine().request_snapshot();
        wait(1000).await;
        let last_entry = || cluster::node(leader).unwrap().engine().stored().2;
        let before = last_entry();
        for host in cluster::hosts().filter(|&host| host != leader) {
            cluster::kill(host, CrashKind::PowerCut, for_good);
        }
        assert!(unless(wait(500), node.auth.auth_disable(&root(), AuthDisableRequest {})).await.is_none());
        drop(node);
        cluster::kill(leader, CrashKind::Killed, Duration::ZERO);
        wait(1000).await;
        assert!(last_entry() > before);

        let node = cluster::node(leader).unwrap();
        let save = async |caller| node.backup.stale_snapshot(&caller, Default::default()).await.map(drop);
        let guest = Caller { common_name: Some("guest".into()), ..Caller::default() };
        assert_eq!((save(guest).await, save(root()).await), (Err(ApiError::PermissionDenied), Ok(())));
    };
    simulate(Plan::bare(1, setup(3)), scenario).assert_clean();
}

#[test]
fn a_flood_of_logins_is_cut_off_and_holds_up_no_write() {
    let scenario = async |_, _| {
        enable_auth().await;
        let (root, node) = (root(), cluster::node(0).unwrap());
        let guess =
            || node.auth.authenticate(&root, AuthenticateRequest { name: "root".into(), password: "guess".into() });
        let mut flood = pin!(join_all((0..1100).map(|_| guess())));
        let write = async {
            wait(50).await;
            node.kv.put(&root, PutRequest { key: "key".into(), ..Default::default() }).await
        };
        assert!(matches!(unless(&mut flood, write).await, Some(Ok(_))));
        let refusals = flood.await.into_iter().map(Result::unwrap_err).collect::<Vec<_>>();
        let count = |kind| refusals.iter().filter(|&refusal| *refusal == kind).count();
        assert_eq!((count(ApiError::AuthFailed), count(ApiError::TooManyRequests)), (1024, 76));
    };
    simulate(Plan::bare(0, setup(1)), scenario).assert_clean();
}
