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
const WAIT_PER_TERM: f64 = 1.25;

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

    pub(super) fn set_placement(&mut self, place: PlacementId, placement: Option<Placement>) {
        let value = placement.as_ref().map(Record::encode);
        let placed = placement.map(|placement| Placed { placement, seen_at: self.now });
        let old = self.service.set_placement(self.hosts, place.clone(), placed);
        self.batch.write(place.key(PLACEMENTS), value, Undo::Placement(place, old));
    }

    pub(super) fn set_last_host(&mut self, id: u32, last: Option<LastHost>) {
        let (name, value) = (self.service.name.clone(), last.as_ref().map(Record::encode));
        let old = self.service.set_last_host(id, last);
        self.batch.write(keys::last_host(&name, id), value, Undo::LastHost(name, id, old));
    }

    fn remove(&mut self, place: PlacementId) {
        let service = &*self.service;
        let has_better = service.live(place.id).any(|(other, _)| {
            other.token < place.token || (*other != place && service.fitness(other) == InstanceHealth::Proven)
        });
        if service.revision != 0 && !has_better && !service.last_hosts.contains_key(&place.id) {
            let datacenter = self.hosts.datacenter_of(&place.host);
            self.set_last_host(place.id, Some(LastHost { host: place.host.clone(), datacenter }));
        }
        self.set_placement(place, None);
    }

    pub(super) fn set_desired_state(&mut self, place: PlacementId, want: TargetState) {
        let placement = self.service.placements[&place].placement.clone();
        if placement.want != want && placement.want != TargetState::Stop {
            // A scheduler of cluster version 1 would not clear `may_finish` when the host is lost.
            let may_finish = want == TargetState::Stop && placement.term_seconds.is_some() && self.cluster_version >= 2;
            self.set_placement(place, Some(Placement { want, may_finish, ..placement }));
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
            for (place, placed) in
                Vec::from_iter(self.service.placements_of(id).map(|(place, placed)| (place.clone(), placed.clone())))
            {
                self.reconcile(place, placed);
            }
            self.finish_move(id);
            let has_settled =
                self.service.live(id).any(|(place, _)| self.service.fitness(place) == InstanceHealth::Proven);
            if (has_settled || self.service.revision == 0) && self.service.last_hosts.contains_key(&id) {
                self.set_last_host(id, None);
            }
            self.count(id);
        }
    }

    fn reconcile(&mut self, place: PlacementId, Placed { placement, seen_at }: Placed) {
        let has_exited = self.has_exited(&place, &placement);
        let host_key = self.hosts.get(&place.host).and_then(|host| host.record.as_ref()?.key.clone());
        let is_lost = self.hosts.has_lost(&place.host, &placement);
        match (placement.want, placement.term_seconds) {
            (TargetState::Stop, _) if has_exited => self.remove(place),
            // The service lock prevents a replacement, and the host may come back, so keep the placement.
            (TargetState::Run | TargetState::Pause, None)
                if is_lost && self.is_locked && self.service.desired_state_of(place.id) != Some(TargetState::Stop) =>
            {
                self.service.stranded.insert(place.id);
            }
            (_, None) if is_lost => self.remove(place),
            (TargetState::Stop, _) if is_lost && placement.may_finish => {
                self.set_placement(place, Some(Placement { may_finish: false, ..placement }));
            }
            // No read since `seen_at` can have renewed the term,
            // so waiting it out is safe whatever the host's lease does.
            (TargetState::Stop, Some(term)) if is_lost => {
                match seen_at + Duration::from_secs(term.into()).mul_f64(WAIT_PER_TERM) {
                    due if due <= self.now => self.remove(place),
                    due => _ = self.timers.insert((due, place.service, Some(place.id))),
                }
            }
            _ if is_lost || has_exited => self.set_desired_state(place, TargetState::Stop),
            // The placement was made before its agent had a host key, so add the key now.
            (TargetState::Run | TargetState::Pause, Some(_)) if placement.key.is_none() && host_key.is_some() => {
                self.set_placement(place, Some(Placement { key: host_key, ..placement }));
            }
            _ => self
                .service
                .desired_state_of(place.id)
                .into_iter()
                .for_each(|want| self.set_desired_state(place.clone(), want)),
        }
    }

    /// Whether the instance is reported stopped. If the placement names a host key, the report must be signed with it,
    /// since agents may share a role and so write each other's reports.
    fn has_exited(&self, place: &PlacementId, placement: &Placement) -> bool {
        let report = self.service.reports.get(place).filter(|report| report.state == State::Stopped);
        report.is_some_and(|report| {
            let signature = report.signature.as_deref().unwrap_or_default();
            placement.key.as_ref().is_none_or(|key| key.has_signed_exit(place, signature))
        })
    }

    /// Stops one of a moving instance's two placements. The older stays until the newer is `Proven`, unless the older
    /// is unhealthy. The newer goes if it is misplaced, or is unhealthy while the older need not move.
    fn finish_move(&mut self, id: u32) {
        let [older, newer, ..] = &Vec::from_iter(self.service.live(id).map(|(place, _)| place.clone()))[..] else {
            return;
        };
        let is_healthy = |place| self.service.fitness(place) >= InstanceHealth::Healthy;
        if self.is_misplaced(newer) || !(self.is_misplaced(older) || is_healthy(newer)) {
            self.set_desired_state(newer.clone(), TargetState::Stop);
        } else if self.service.fitness(newer) == InstanceHealth::Proven || !is_healthy(older) {
            self.set_desired_state(older.clone(), TargetState::Stop);
        }
    }
}
