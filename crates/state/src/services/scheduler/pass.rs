//! One scheduling pass over one service: reconciles its instances, advances its update, and places instances.

use std::collections::BTreeSet;
use std::time::Duration;

use super::batch::{Batch, Undo};
use super::hosts::Hosts;
use super::service::{Placed, ServiceState};
use crate::Revision;
use crate::services::keys;
use crate::services::keys::{LOCK, Name, PLACEMENTS, PlacementId, ROLLOUTS, SERVICES};
use crate::services::records::{InstanceHealth, LastHost, Placement, Record, Rollout, State, TargetState};

/// How many terms to wait before replacing a lost `at_most_one` instance. It allows for the agent's clock running 10%
/// slow, and the scheduler's 10% fast.
const WAIT_PER_TTL: f64 = 1.25;

/// The state that one scheduling pass over one service works on.
pub struct Pass<'a> {
    pub service: &'a mut ServiceState,
    pub hosts: &'a mut Hosts,
    pub batch: &'a mut Batch,
    pub timers: &'a mut BTreeSet<(Duration, Name, Option<u32>)>,
    pub visits: &'a mut u64,
    pub is_locked: bool,
    pub token: Revision,
    pub cluster_version: u32,
    pub now: Duration,
    /// Why no host could take the replacement of an outdated instance, which is therefore kept for now.
    pub update_shortage: Option<String>,
}

impl Pass<'_> {
    /// Runs the stages in order, and starts over after any write, so that each stage sees current instance sets.
    pub fn run(mut self) {
        let stages = [Self::follow_record, Self::reconcile_dirty, Self::roll_out, Self::find_hosts];
        let mut remaining = stages.iter();
        while let Some(stage) = remaining.next().filter(|_| !self.batch.is_full()) {
            let before = self.batch.changes();
            stage(&mut self);
            if self.batch.changes() > before {
                self.batch.guard(keys::named(SERVICES, &self.service.name), self.service.revision);
                remaining = stages.iter();
            }
        }
    }

    pub(super) fn set_rollout(&mut self, rollout: Option<Rollout>) {
        if rollout != self.service.rollout {
            let (name, value) = (self.service.name.clone(), rollout.as_ref().map(Record::encode));
            let old = self.service.set_rollout(rollout).map(Box::new);
            self.batch.write(keys::named(ROLLOUTS, &name), value, Undo::Rollout(name, old));
        }
    }

    pub(super) fn set_placement(&mut self, placement_id: PlacementId, placement: Option<Placement>) {
        let value = placement.as_ref().map(Record::encode);
        let placed = placement.map(|placement| Placed { placement, seen_at: self.now });
        let old = self.service.set_placement(self.hosts, placement_id.clone(), placed);
        self.batch.write(placement_id.key(PLACEMENTS), value, Undo::Placement(placement_id, old));
    }

    pub(super) fn set_last_host(&mut self, id: u32, last: Option<LastHost>) {
        let (name, value) = (self.service.name.clone(), last.as_ref().map(Record::encode));
        let old = self.service.set_last_host(id, last);
        self.batch.write(keys::last_host(&name, id), value, Undo::LastHost(name, id, old));
    }

    fn remove(&mut self, placement_id: PlacementId) {
        let service = &*self.service;
        let has_better = service.live(placement_id.id).any(|(other, _)| {
            other.token < placement_id.token
                || (*other != placement_id && service.fitness(other) == InstanceHealth::Proven)
        });
        if service.revision != 0 && !has_better && !service.last_hosts.contains_key(&placement_id.id) {
            let datacenter = self.hosts.datacenter_of(&placement_id.host);
            self.set_last_host(placement_id.id, Some(LastHost { host: placement_id.host.clone(), datacenter }));
        }
        self.set_placement(placement_id, None);
    }

    pub(super) fn set_desired_state(&mut self, placement_id: PlacementId, want: TargetState) {
        let placement = self.service.placements[&placement_id].placement.clone();
        if placement.want != want && placement.want != TargetState::Stop {
            // A scheduler of cluster version 1 would not clear `may_finish` when the host is lost.
            let may_finish = want == TargetState::Stop && placement.ttl_seconds.is_some() && self.cluster_version >= 2;
            self.set_placement(placement_id, Some(Placement { want, may_finish, ..placement }));
        }
    }

    /// Guards the transaction on the service lock being off. Needed to start an instance, or to stop one for a restart.
    pub(super) fn rely_on_no_lock(&mut self) {
        self.batch.guard(LOCK.into(), Revision(0));
    }

    /// The rollout, if instances may be started for it now.
    pub(super) fn starting(&self) -> Option<Rollout> {
        let may_start = !self.is_locked && self.service.revision != 0;
        self.service
            .rollout
            .clone()
            .filter(|rollout| may_start && rollout.desired == TargetState::Run && !rollout.is_regrouping)
    }

    fn reconcile_dirty(&mut self) {
        while !self.batch.is_full()
            && let Some(id) = self.service.dirty.pop_first()
        {
            *self.visits += 1;
            for (placement_id, placed) in Vec::from_iter(
                self.service.placements_of(id).map(|(placement_id, placed)| (placement_id.clone(), placed.clone())),
            ) {
                self.reconcile(placement_id, placed);
            }
            self.finish_move(id);
            let has_settled = self
                .service
                .live(id)
                .any(|(placement_id, _)| self.service.fitness(placement_id) == InstanceHealth::Proven);
            if (has_settled || self.service.revision == 0) && self.service.last_hosts.contains_key(&id) {
                self.set_last_host(id, None);
            }
            self.count(id);
        }
    }

    fn reconcile(&mut self, placement_id: PlacementId, Placed { placement, seen_at }: Placed) {
        let has_exited = self.has_exited(&placement_id, &placement);
        let host_key = self.hosts.get(&placement_id.host).and_then(|host| host.record.as_ref()?.key.clone());
        let is_lost = self.hosts.has_lost(&placement_id.host, &placement);
        match (placement.want, placement.ttl_seconds) {
            (TargetState::Stop, _) if has_exited => self.remove(placement_id),
            // The service lock prevents a replacement, and the host may come back, so keep the placement.
            (TargetState::Run | TargetState::Pause, None)
                if is_lost
                    && self.is_locked
                    && self.service.desired_state_of(placement_id.id) != Some(TargetState::Stop) =>
            {
                self.service.stranded.insert(placement_id.id);
            }
            (_, None) if is_lost => self.remove(placement_id),
            (TargetState::Stop, _) if is_lost && placement.may_finish => {
                self.set_placement(placement_id, Some(Placement { may_finish: false, ..placement }));
            }
            // No read since `seen_at` can have renewed the TTL,
            // so waiting it out is safe whatever the host's lease does.
            (TargetState::Stop, Some(ttl)) if is_lost => {
                match seen_at + Duration::from_secs(ttl.into()).mul_f64(WAIT_PER_TTL) {
                    due if due <= self.now => self.remove(placement_id),
                    due => _ = self.timers.insert((due, placement_id.service, Some(placement_id.id))),
                }
            }
            _ if is_lost || has_exited => self.set_desired_state(placement_id, TargetState::Stop),
            // The placement was made before its agent had a host key, so add the key now.
            (TargetState::Run | TargetState::Pause, Some(_)) if placement.key.is_none() && host_key.is_some() => {
                self.set_placement(placement_id, Some(Placement { key: host_key, ..placement }));
            }
            _ => self
                .service
                .desired_state_of(placement_id.id)
                .into_iter()
                .for_each(|want| self.set_desired_state(placement_id.clone(), want)),
        }
    }

    /// Whether the instance is reported stopped. If the placement names a host key, the report must be signed with it,
    /// since agents may share a role and so write each other's reports.
    fn has_exited(&self, placement_id: &PlacementId, placement: &Placement) -> bool {
        let report = self.service.reports.get(placement_id).filter(|report| report.state == State::Stopped);
        report.is_some_and(|report| {
            let signature = report.signature.as_deref().unwrap_or_default();
            placement.key.as_ref().is_none_or(|key| key.has_signed_exit(placement_id, signature))
        })
    }

    /// Stops one of a moving instance's two placements. The older stays until the newer is `Proven`, unless the older
    /// is unhealthy. The newer goes if it is misplaced, or is unhealthy while the older need not move.
    fn finish_move(&mut self, id: u32) {
        let [older, newer, ..] =
            &Vec::from_iter(self.service.live(id).map(|(placement_id, _)| placement_id.clone()))[..]
        else {
            return;
        };
        let is_healthy = |placement_id| self.service.fitness(placement_id) >= InstanceHealth::Healthy;
        if self.is_misplaced(newer) || !(self.is_misplaced(older) || is_healthy(newer)) {
            self.set_desired_state(newer.clone(), TargetState::Stop);
        } else if self.service.fitness(newer) == InstanceHealth::Proven || !is_healthy(older) {
            self.set_desired_state(older.clone(), TargetState::Stop);
        }
    }
}
