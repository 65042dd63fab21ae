//! Checks that a restored cluster has all of a backup's state beside its keys: logins, leases, znodes, and
//! Consul's keys and tokens.

use std::time::Duration;

use quorate_node::Node;
use quorate_state::Store;
use quorate_state::proto::etcd::AlarmType;
use quorate_state::zookeeper::tree::Lifetime;

use crate::cluster::direct_calls::ask_until_served;
use crate::env::Host;
use crate::env::runtime::{Sim, pause_for};

/// A lease with a longer TTL than this outlasts the check, and one with at most `SHORT_TTL_SECONDS` expires in it.
const LONG_TTL_SECONDS: i64 = 100;
const SHORT_TTL_SECONDS: i64 = 3;

/// What a restore has to keep, as lines of text. It leaves out what time alone can change.
fn lasting_contents(store: &Store) -> Vec<String> {
    let auth = store.auth();
    let users = auth
        .user_names()
        .into_iter()
        .map(|name| format!("user {name} {:?}", auth.user(&name).map(|user| (&user.password_hash, &user.roles)).ok()));
    let roles = auth
        .role_names()
        .into_iter()
        .map(|name| format!("role {name} {:?}", auth.role(&name).map(|role| &role.permissions).ok()));
    let leases = store.leases().rows().filter(|lease| lease.ttl_seconds > LONG_TTL_SECONDS);
    let leases = leases.map(|lease| format!("lease {} of {} s", lease.id, lease.ttl_seconds));
    let tree = store.znodes().tree();
    let znodes = tree.after("").filter(|(_, znode)| znode.lifetime == Lifetime::Persistent).map(|(_, znode)| {
        let (acl, data) = (tree.acl(&znode), tree.data(&znode));
        format!("znode {} {} {} {acl:?} {data:?}", znode.czxid, znode.mzxid, znode.version)
    });
    let consul = store.consul().view();
    let keys = consul.keys_under("").filter(|entry| !entry.key.starts_with("lock/")).map(|entry| format!("{entry:?}"));
    let consul = keys.chain(consul.tokens().map(|token| format!("{token:?}")));
    users
        .chain(roles)
        .chain(leases)
        .chain(znodes)
        .chain(consul)
        .chain([format!("auth on: {}", auth.is_enabled())])
        .collect()
}

/// Compares a serving member of the restored cluster with `saved`. Returns `None` if the member does not answer.
pub(super) async fn compare(host: Host, saved: &Store) -> Option<Result<(), String>> {
    let short_leases = |store: &Store| store.leases().rows().filter(|it| it.ttl_seconds <= SHORT_TTL_SECONDS).count();
    if short_leases(saved) > 0 {
        pause_for(Duration::from_secs(SHORT_TTL_SECONDS as u64 + 2)).await;
    }
    let look = move |store: &Store| {
        (lasting_contents(store), short_leases(store), store.alarms().is_raised(AlarmType::Nospace))
    };
    let read = move |node: Node<Sim>| async move { node.engine().read(|state| look(state.store())).await.ok() };
    let ((restored, unexpired, has_alarm), saved) = (ask_until_served(host, read).await?, lasting_contents(saved));
    Some(match saved.iter().chain(&restored).find(|line| saved.contains(line) != restored.contains(line)) {
        Some(line) => Err(format!("only one of a backup and its restore has: {line}")),
        None if unexpired > 0 => Err("a restored lease does not expire".to_owned()),
        None if has_alarm => Err("a restore has kept NOSPACE".to_owned()),
        None => Ok(()),
    })
}
