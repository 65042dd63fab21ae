//! Which host runs which member. Hosts follow the committed membership, as an operator's scripts would.

use std::time::Duration;

use quorate_engine::config::Bootstrap;
use quorate_log::proto::raft::{MemberInfo, Membership};
use quorate_node::Node;

use super::{disk, hosts, kill, machine};
use crate::env::Host;
use crate::env::runtime::Sim;
use crate::faults::kinds::CrashKind;
use crate::journal;

/// The host's peer URL after `moves` changes of address. Each change gives it another port.
pub fn peer_url(host: Host, moves: u64) -> String {
    format!("http://host{host}:{}", 2380 + moves)
}

pub fn host_of(member: &MemberInfo) -> Option<Host> {
    member.peer_urls.first()?.strip_prefix("http://host")?.split_once(':')?.0.parse().ok()
}

/// The latest membership that any member has applied.
pub fn membership() -> Membership {
    journal::with(|journal| journal.consensus.members.current.clone())
}

/// The member that the host runs. The operator's slip of adding a URL that is taken succeeds if its member moves
/// meanwhile, and the learner that this adds must not displace that member.
pub fn member_on(host: Host) -> Option<MemberInfo> {
    journal::with(|journal| {
        let named = journal.consensus.members.current.members.iter().filter(|member| host_of(member) == Some(host));
        named.min_by_key(|member| member.is_plain_learner()).cloned()
    })
}

pub fn voters() -> Vec<Host> {
    hosts().filter(|&host| member_on(host).is_some_and(|member| !member.learner)).collect()
}

pub(super) fn provision(host: Host) {
    let Some(member) = member_on(host) else { return };
    if machine(host, |machine| machine.member_id != member.id()) {
        // A process that was waiting here to join as an earlier member may already have accepted the new invitation.
        if disk(host).stored_record().is_some_and(|record| record.member_id() == member.id()) {
            journal::note(Some(host), format!("has the new member {:x} already", member.id()));
        } else {
            journal::note(Some(host), format!("is set up for the new member {:x}", member.id()));
            kill_and_wipe(host);
        }
        machine(host, |machine| {
            (machine.member_id, machine.wiped, machine.vacant) = (member.id(), false, false);
            machine.config.bootstrap = Bootstrap::Join { others: Vec::new(), join_listener: Default::default() };
            // The cluster version may have risen before this member joined, so it counts as upgraded on either release.
            machine.has_run_new_release = true;
        });
    }
    machine(host, |machine| (machine.url, machine.config.peer_urls) = (member.peer_urls[0].clone(), member.peer_urls));
}

/// Restarts a removed member that still runs with the flags of its old peer URL. A move changes a member's address at
/// once, but its flags only at the next start. A member that was removed before it heard of the move asks for replies
/// at the old address, so without a restart it never learns of its removal.
pub fn finish_move(host: Host) {
    let has_old_flags =
        |node: Node<Sim>| machine(host, |machine| machine.config.peer_urls != node.engine().config().peer_urls);
    if member_on(host).is_none() && super::node(host).is_some_and(has_old_flags) {
        journal::note(Some(host), "is restarted with the flags of its new address");
        kill(host, CrashKind::Killed, Duration::ZERO);
    }
}

/// Handles a member that stopped because it believes that it was removed. Returns whether it really was.
pub(super) fn handle_removed(host: Host) -> bool {
    let id = disk(host).stored_record().unwrap_or_default().member_id();
    match member_on(host) {
        None => machine(host, |machine| machine.vacant = true),
        // The process accepted an invitation that was meant for the host's previous member.
        Some(_) if machine(host, |machine| machine.member_id != id) => kill_and_wipe(host),
        Some(_) => {}
    }
    journal::with(|journal| journal.consensus.members.removed.contains(&id))
}

/// Takes the bootstrap flags away from a wiped founding member, once wiped founders make a quorum of the first
/// membership. Such a quorum cannot tell that the cluster exists, so the manual says to remove those flags.
pub fn drop_bootstrap_flags_if_quorum_wiped(wiped: Host) {
    let founds =
        |host| machine(host, |machine| machine.wiped && matches!(machine.config.bootstrap, Bootstrap::Found(_)));
    if hosts().filter(|&host| founds(host)).count() > super::with(|cluster| cluster.setup.founders()) / 2 {
        machine(wiped, |machine| {
            machine.config.bootstrap = Bootstrap::Join { others: Vec::new(), join_listener: Default::default() }
        });
    }
}

fn kill_and_wipe(host: Host) {
    kill(host, CrashKind::Killed, Duration::ZERO);
    disk(host).wipe();
    journal::with(|journal| journal.consensus.corrupted.remove(&host));
    journal::with(|journal| journal.consensus.older_copies.remove(&host));
    journal::with(|journal| journal.consensus.lacking_files.remove(&host));
}
