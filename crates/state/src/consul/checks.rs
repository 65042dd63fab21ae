//! The statuses of checks, and what follows when one fails.

use super::naming::NodeName;
use super::{Consul, NODE_CHECK, Refusal};
use crate::proto::consul::timer_key::Kind;
use crate::proto::consul::{Check, CheckResult, Status, TimerKey, UpdateCheck};

/// How long a new output is held back while the status stays the same, since it would wake every blocking query.
const OUTPUT_DELAY_MS: u64 = 5 * 60_000;
/// A longer output is cut off.
pub const OUTPUT_BYTES_MAX: usize = 4 << 10;

fn timer_of(kind: Kind, node: &NodeName, id: &str) -> TimerKey {
    TimerKey { kind: kind.into(), datacenter: node.datacenter.clone(), node: node.name.clone(), id: id.to_owned() }
}

impl Consul {
    fn check(&self, node: &NodeName, id: &str) -> Option<&Check> {
        self.view.catalog.named(node)?.check(id)
    }

    fn check_of(&self, timer: &TimerKey) -> Option<(NodeName, Check)> {
        let node = NodeName::new(&timer.datacenter, &timer.node);
        self.check(&node, &timer.id).cloned().map(|check| (node, check))
    }

    pub(super) fn update_check(&mut self, update: &UpdateCheck) -> Result<(), Refusal> {
        let (node, result) =
            (NodeName::new(&update.datacenter, &update.node), update.result.clone().unwrap_or_default());
        let id = &result.check_id;
        let check = self.check(&node, id).filter(|check| check.by_agent);
        let check = check.ok_or_else(|| Refusal::not_found(format!("Unknown check ID {id:?}")))?;
        if check.ttl_ms == 0 {
            return Err(Refusal::failed(format!("CheckID {id:?} does not have associated TTL")));
        }
        self.put_check_and_start_ttl(&node, with_result(check, result.status(), &result.output));
        Ok(())
    }

    pub(super) fn take_probe_result(&mut self, node: &NodeName, result: &CheckResult) {
        let check =
            self.check(node, &result.check_id).filter(|check| check.probe.is_some() && check.probe == result.probe);
        check
            .map(|check| with_result(check, result.status(), &result.output))
            .into_iter()
            .for_each(|new| self.put_check(node, new));
    }

    pub(super) fn expire_check(&mut self, timer: &TimerKey) {
        let Some((node, check)) = self.check_of(timer) else { return };
        let output = match &*check.latest_output {
            _ if check.id == NODE_CHECK && !check.by_agent => "Agent not live or unreachable".to_owned(),
            "" => "TTL expired".to_owned(),
            last if last.starts_with("TTL expired") => last.to_owned(),
            last => format!("TTL expired (last output before timeout follows): {last}"),
        };
        self.put_check(&node, with_result(&check, Status::Critical, &output));
    }

    pub(super) fn publish_output(&mut self, timer: &TimerKey) {
        if let Some((node, check)) = self.check_of(timer) {
            self.put_check(&node, Check { output: check.latest_output.clone(), ..check });
        }
    }

    /// Removes what a check that has long been critical stands for.
    pub(super) fn remove_failed(&mut self, timer: &TimerKey) {
        match self.check_of(timer) {
            Some((node, check)) if !check.service_id.is_empty() => self.remove_service(&node, &check.service_id),
            Some((node, check)) if check.id == NODE_CHECK && !check.by_agent => self.remove_node(&node),
            _ => {}
        }
    }

    pub(super) fn put_check_and_start_ttl(&mut self, node: &NodeName, check: Check) {
        match (timer_of(Kind::CheckTtl, node, &check.id), check.ttl_ms) {
            (timer, 0) => self.timers.cancel(&timer),
            (timer, ttl_ms) => self.start_timer(timer, ttl_ms),
        }
        self.put_check(node, check);
    }

    /// Stores a check. Its index moves unless the only change is to `latest_output`, which the catalog does not show.
    pub(super) fn put_check(&mut self, node: &NodeName, mut check: Check) {
        let (old, index) = (self.check(node, &check.id).cloned(), self.next_index());
        (check.create_index, check.modify_index) =
            old.as_ref().map_or((index, 0), |old| (old.create_index, old.modify_index));
        if old.as_ref() == Some(&check) {
            return;
        }
        let is_critical = check.status() == Status::Critical;
        let removal_ms = if is_critical { check.deregister_after_ms } else { 0 };
        self.keep_timer(timer_of(Kind::CheckCritical, node, &check.id), removal_ms);
        let output_delay_ms = if check.output == check.latest_output { 0 } else { OUTPUT_DELAY_MS };
        self.keep_timer(timer_of(Kind::CheckOutput, node, &check.id), output_delay_ms);

        let old = old.map(|old| Check { latest_output: check.latest_output.clone(), ..old });
        if old.as_ref() != Some(&check) {
            check.modify_index = index;
            let former_service = old.map(|old| old.service_id).filter(|former| *former != check.service_id);
            former_service
                .iter()
                .chain([&check.service_id])
                .for_each(|service| self.note_health_changed(node, service));
        }
        if is_critical {
            self.end_sessions_of(node, &check.id);
        }
        self.view.catalog.store_check(node, check);
    }

    pub(super) fn remove_check(&mut self, node: &NodeName, id: &str) {
        let Some(check) = self.view.catalog.remove_check(node, id) else { return };
        for kind in [Kind::CheckTtl, Kind::CheckOutput, Kind::CheckCritical] {
            self.timers.cancel(&timer_of(kind, node, id));
        }
        self.note_health_changed(node, &check.service_id);
        self.end_sessions_of(node, id);
    }

    /// Starts a timer unless it already runs for this duration, or stops it if the duration is zero.
    fn keep_timer(&mut self, key: TimerKey, duration_ms: u64) {
        match self.timers.get(&key) {
            _ if duration_ms == 0 => self.timers.cancel(&key),
            Some(timer) if timer.duration_ms == duration_ms => {}
            _ => self.start_timer(key, duration_ms),
        }
    }
}

fn with_result(check: &Check, status: Status, output: &str) -> Check {
    let latest_output = output[..output.floor_char_boundary(OUTPUT_BYTES_MAX)].to_owned();
    let output = if status == check.status() { check.output.clone() } else { latest_output.clone() };
    Check { status: status.into(), output, latest_output, ..check.clone() }
}
