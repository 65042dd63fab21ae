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

/// A member that moves gets another port.
pub fn peer_url(host: Host, moves: u64) -> String {
    format!("http://host{host}:{}", 2380 + moves)
}

pub fn host_of(member: &MemberInfo) -> Option<Host> {
    member.peer_urls.first()?.strip_prefix("http://host")?.split_once(':')?.0.parse().ok()
}

/// The latest that any member has applied.
pub fn membership() -> Membership {
    journal::with(|journal| journal.consensus.members.current.clone())
}

pub fn member_on(host: Host) -> Option<MemberInfo> {
    journal::with(|journal| {
        journal.consensus.members.current.members.iter().find(|member| host_of(member) == Some(host)).cloned()
    })
}

pub fn voters() -> Vec<Host> {
    hosts().filter(|&host| member_on(host).is_some_and(|member| !member.learner)).collect()
}

pub(super) fn provision(host: Host) {
    let Some(member) = member_on(host) else { return };
    if machine(host, |machine| machine.member_id != member.id()) {
        // A process that was waiting here as an earlier member may have taken the invitation already.
        if disk(host).stored_record().is_some_and(|record| record.member_id() == member.id()) {
            journal::note(Some(host), format!("has the new member {:x} already", member.id()));
        } else {
            journal::note(Some(host), format!("is set up for the new member {:x}", member.id()));
            start_afresh(host);
        }
        machine(host, |machine| {
            (machine.member_id, machine.wiped, machine.vacant) = (member.id(), false, false);
            machine.config.bootstrap = Bootstrap::Join { others: Vec::new(), join_listener: Default::default() };
            // Whatever it runs, the cluster may have moved on before it joined.
            machine.has_been_new = true;
        });
    }
    machine(host, |machine| (machine.url, machine.config.peer_urls) = (member.peer_urls[0].clone(), member.peer_urls));
}

/// A move changes a member's address at once, and its flags at the next start. One that was removed before it heard of
/// the move asks to be answered at the old address, so it needs that start to learn that it is out.
pub fn finish_move(host: Host) {
    let has_old_flags =
        |node: Node<Sim>| machine(host, |machine| machine.config.peer_urls != node.engine().config().peer_urls);
    if member_on(host).is_none() && super::node(host).is_some_and(has_old_flags) {
        journal::note(Some(host), "is restarted with the flags of its new address");
        kill(host, CrashKind::Killed, Duration::ZERO);
    }
}

/// Returns whether the member that has stopped here was indeed removed.
pub(super) fn handle_removed(host: Host) -> bool {
    let id = disk(host).stored_record().unwrap_or_default().member_id();
    match member_on(host) {
        None => machine(host, |machine| machine.vacant = true),
        // It took an invitation that was meant for the host's last member.
        Some(_) if machine(host, |machine| machine.member_id != id) => start_afresh(host),
        Some(_) => {}
    }
    journal::with(|journal| journal.consensus.members.removed.contains(&id))
}

/// Wiped founders that make a quorum of the first membership cannot tell that they are not new. The manual says to take
/// their founding flags away, and here that is done at the last moment.
pub fn keep_founders_from_founding_again(wiped: Host) {
    let founds =
        |host| machine(host, |machine| machine.wiped && matches!(machine.config.bootstrap, Bootstrap::Found(_)));
    if hosts().filter(|&host| founds(host)).count() > super::with(|cluster| cluster.setup.founders()) / 2 {
        machine(wiped, |machine| {
            machine.config.bootstrap = Bootstrap::Join { others: Vec::new(), join_listener: Default::default() }
        });
    }
}

fn start_afresh(host: Host) {
    kill(host, CrashKind::Killed, Duration::ZERO);
    disk(host).wipe();
    journal::with(|journal| journal.consensus.rotted.remove(&host));
    journal::with(|journal| journal.consensus.older_copies.remove(&host));
}
