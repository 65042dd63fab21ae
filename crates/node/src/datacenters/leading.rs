//! Keeps one follower running for each link while this member leads, and retries those that fail.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use quorate_engine::fault::Fault;
use quorate_log::Term;
use quorate_rt::Runtime;
use quorate_rt::task::unless;
use quorate_state::datacenters::links::{self, StoredLink};
use quorate_state::proto::etcd::LeaseRevokeRequest;
use quorate_state::proto::store::command::Action;
use tokio::sync::oneshot;
use tracing::warn;

use super::Datacenters;
use super::follower::Follower;
use super::transport::{LinkTransport, problem_with};

/// How often the leader looks at the stored links. A watch on them would slow all other writes.
const LOOK_INTERVAL: Duration = Duration::from_millis(250);
const RETRY_PAUSE: Duration = Duration::from_millis(100);
const RETRY_PAUSE_MAX: Duration = Duration::from_secs(1);
/// The rate at which a registry that cannot be stored is fetched again.
const RETRY_BYTES_PER_SECOND: u64 = 1 << 20;

pub(super) async fn run<R: Runtime>(service: Datacenters<R>, transport: Arc<dyn LinkTransport>) -> Result<(), Fault> {
    service.member.while_leading(|term| lead(&service, &transport, term)).await
}

async fn lead<R: Runtime>(service: &Datacenters<R>, transport: &Arc<dyn LinkTransport>, term: Term) {
    // Dropping a sender ends its follower.
    let mut followers = BTreeMap::<_, oneshot::Sender<()>>::new();
    loop {
        let links = service.member.read(|store| links::all(store.view())).await.unwrap_or_default();
        followers.retain(|&version, _| links.iter().any(|stored| (stored.link.id, stored.revision) == version));
        for stored in links {
            drop_copy_in_own_datacenter(service, term, &stored).await;
            followers.entry((stored.link.id, stored.revision)).or_insert_with(|| {
                let ((stop, stopped), link) = (oneshot::channel(), Follower::new(service.clone(), term, stored));
                let following = unless(stopped, keep_following(service.clone(), transport.clone(), link));
                service.member.engine().halt().spawn::<R>(async move {
                    following.await;
                    Ok(())
                });
                stop
            });
        }
        R::sleep(LOOK_INTERVAL).await;
    }
}

/// Deletes a copy at once if a member of this cluster has taken the name of one of its datacenters.
async fn drop_copy_in_own_datacenter<R: Runtime>(
    service: &Datacenters<R>,
    term: Term,
    StoredLink { link, .. }: &StoredLink,
) {
    if link.check_claims(&service.description().datacenters, &[]).is_err()
        && service.member.read(|store| Ok(store.leases().get(link.lease()).is_some())).await == Ok(true)
    {
        service.proposer.propose_as_leader(term, Action::LeaseRevoke(LeaseRevokeRequest { id: link.id })).await;
    }
}

async fn keep_following<R: Runtime>(
    service: Datacenters<R>,
    transport: Arc<dyn LinkTransport>,
    mut follower: Follower<R>,
) {
    let (link, mut problems, mut failures) = (follower.link().clone(), BTreeMap::new(), 0);
    let servers = link.servers();
    for server in servers.iter().cycle() {
        let ended = follower.follow(&*transport, server).await;
        if ended.was_confirmed {
            (problems, failures) = (BTreeMap::new(), 0);
        }
        problems.insert(server.to_string(), problem_with(server, &ended.problem));
        let problem = Vec::from_iter(problems.values().cloned()).join("; ");
        failures += 1;
        // One server that fails is no news, if the next takes over.
        if failures == servers.len() as u32 + 1 {
            warn!("the link to {} is down: {problem}", link.label());
            follower.announce_recovery();
        }
        service.contacts.lock().handle_problem(link.id, problem);
        let wasted_bytes = if ended.was_confirmed { 0 } else { ended.received_bytes };
        let pause = RETRY_PAUSE.saturating_mul(failures).min(RETRY_PAUSE_MAX);
        R::sleep(pause + Duration::from_secs(wasted_bytes / RETRY_BYTES_PER_SECOND)).await;
    }
}
