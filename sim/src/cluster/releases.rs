//! Upgrades and rolls back members, so that two releases run in one cluster.

use std::time::Duration;

use quorate_log::versions::{PROTOCOL, PROTOCOL_MIN};

use super::{disk, hosts, kill, machine};
use crate::env::Host;
use crate::faults::kinds::CrashKind;
use crate::journal::{self, Path};

pub fn is_old(host: Host) -> bool {
    machine(host, |machine| machine.config.protocol < PROTOCOL)
}

pub fn has_cluster_version_risen() -> bool {
    hosts().any(|host| disk(host).stored_record().is_some_and(|record| record.cluster_version == PROTOCOL))
}

/// Restarts the member on the other release. As the manual says, none is rolled back once the cluster version rises.
pub fn switch(host: Host, down_for: Duration) {
    let (protocol, path) = match is_old(host) {
        true => (PROTOCOL, Path::Upgraded),
        false if has_cluster_version_risen() => return,
        false => (PROTOCOL_MIN, Path::Downgraded),
    };
    journal::reach(path);
    journal::note(Some(host), format!("is restarted with protocol {protocol}"));
    machine(host, |machine| (machine.config.protocol, machine.has_run_new_release) = (protocol, true));
    kill(host, CrashKind::Killed, down_for);
}

/// Upgrades a member that is on the old release after the cluster version has risen. That can happen when the member's
/// last version announcement commits while it is being rolled back.
pub(super) fn upgrade_if_left_behind(host: Host) {
    if is_old(host) && has_cluster_version_risen() {
        if !machine(host, |machine| machine.has_run_new_release) && super::member_hosts::member_on(host).is_some() {
            journal::violate("version gate", format!("the cluster moved on, and member {host} was never upgraded"));
        }
        switch(host, Duration::ZERO);
    }
}
