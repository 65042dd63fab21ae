//! What holds of an instance, and when its placements are paused, stopped and given up.

use std::collections::BTreeSet;
use std::time::Duration;

use quorate_state::services::keys::PlacementId;
use quorate_state::services::records::InstanceHealth::{Proven, Unhealthy};
use quorate_state::services::records::TargetState::Stop;
use quorate_state::services::records::{LastHost, Placement, Report, State, TargetState};

use super::super::records::set;
use super::Model;

impl Model<'_> {
    /// The ids of the instances that have a placement.
    pub(super) fn ids(&self) -> BTreeSet<u32> {
        self.plan.schedule.of(self.name).map(|(place, _)| place.id).collect()
    }

    /// The placements of an instance, oldest first.
    pub(super) fn placed(&self, id: u32) -> impl Iterator<Item = (&PlacementId, &Placement)> {
        self.plan.schedule.placements.iter().filter(move |(place, _)| place.id == id && place.service == *self.name)
    }

    /// Those of them that have not been told to stop.
    pub(super) fn live(&self, id: u32) -> impl Iterator<Item = &PlacementId> {
        self.placed(id).filter(|(_, placement)| placement.want != Stop).map(|(place, _)| place)
    }

    /// Those of them that need no update.
    pub(super) fn current(&self, id: u32) -> impl Iterator<Item = &PlacementId> {
        self.live(id).filter(|place| !self.is_outdated(place))
    }

    pub(super) fn placement(&self, place: &PlacementId) -> &Placement {
        &self.plan.schedule.placements[place]
    }

    pub(super) fn report(&self, place: &PlacementId) -> &Report {
        self.records.reports.get(place).unwrap_or(self.no_report)
    }

    /// The service's reports, with those whose placements are gone.
    pub(super) fn reports(&self) -> impl Iterator<Item = (u32, &Report)> {
        let own = self.records.reports.iter().filter(|(place, _)| place.service == *self.name);
        own.map(|(place, report)| (place.id, report))
    }

    pub(super) fn last_host(&self, id: u32) -> Option<&LastHost> {
        self.plan.schedule.last_hosts.get(&(self.name.clone(), id))
    }

    pub(super) fn is_outdated(&self, place: &PlacementId) -> bool {
        self.report(place).needs_restart
            || self.rollout().is_some_and(|it| it.target.id != self.placement(place).edition)
    }

    pub(super) fn is_proven(&self, id: u32) -> bool {
        self.current(id).any(|place| self.report(place).fitness == Proven)
    }

    /// Whether the instance is on the target version, and has yet to be healthy for `min_healthy`.
    pub(super) fn is_in_doubt(&self, id: u32) -> bool {
        self.current(id).next().is_some() && !self.is_proven(id)
    }

    pub(super) fn age(&self, place: &PlacementId) -> Duration {
        let is_unchanged = self.records.schedule.placements.get(place) == Some(self.placement(place));
        if is_unchanged { self.moment.now - self.records.seen_at[place] } else { Duration::ZERO }
    }

    pub(super) fn set_placement(&mut self, place: &PlacementId, placement: Option<Placement>) {
        self.writes += usize::from(self.plan.schedule.placements.get(place) != placement.as_ref());
        set(&mut self.plan.schedule.placements, place.clone(), placement);
    }

    pub(super) fn set_want(&mut self, place: &PlacementId, want: TargetState) {
        let old = self.placement(place);
        if old.want != Stop && old.want != want {
            let may_finish = want == Stop && old.ttl_seconds.is_some() && self.moment.cluster_version > 1;
            self.set_placement(place, Some(Placement { want, may_finish, ..old.clone() }));
        }
    }

    pub(super) fn tend_instances(&mut self) {
        let remembered = self.plan.schedule.last_hosts.keys().filter(|(name, _)| name == self.name).map(|key| key.1);
        for id in BTreeSet::from_iter(remembered.chain(self.ids())) {
            while self.tend_instance(id) {}
        }
    }

    /// Returns whether anything has changed.
    fn tend_instance(&mut self, id: u32) -> bool {
        let before = self.writes;
        for place in Vec::from_iter(self.placed(id).map(|(place, _)| place.clone())) {
            self.tend_placement(&place);
        }
        if let Some(loser) = self.loser_of_move(id) {
            self.set_want(&loser, Stop);
        }
        let proven = self.live(id).filter(|place| self.report(place).fitness == Proven);
        let serving_hosts = Vec::from_iter(proven.map(|place| place.host.clone()));
        self.memory.failed_hosts.retain(|host, blocked_until| blocked_until.is_none() || !serving_hosts.contains(host));
        if !serving_hosts.is_empty() || !self.exists() {
            self.writes += usize::from(self.plan.schedule.last_hosts.remove(&(self.name.clone(), id)).is_some());
        }
        self.writes > before
    }

    fn tend_placement(&mut self, place: &PlacementId) {
        let (records, placement) = (self.records, self.placement(place).clone());
        let rollout = self.rollout().filter(|it| self.exists() && place.id < it.instances && !it.is_regrouping);
        let due = rollout.map_or(Stop, |rollout| rollout.desired);
        let has_exited = self.report(place).state == State::Stopped
            && (placement.key.is_none() || placement.key.as_ref() == records.signers.get(place));
        let (is_stopping, is_lost) = (placement.want == Stop, records.is_lost(place, &placement));
        let host_key = records.host(&place.host).and_then(|host| host.key.clone());
        if is_stopping && has_exited {
            self.give_up(place);
        } else if is_lost {
            match placement.ttl_seconds {
                None if records.is_locked && !is_stopping && due != Stop => {}
                None => self.give_up(place),
                Some(_) if !is_stopping => self.set_want(place, Stop),
                Some(_) if placement.may_finish => {
                    self.set_placement(place, Some(Placement { may_finish: false, ..placement }));
                }
                Some(ttl) if self.age(place) >= Duration::from_millis(1250) * ttl => self.give_up(place),
                Some(_) => {}
            }
        } else if has_exited {
            self.set_want(place, Stop);
        } else if !is_stopping && placement.ttl_seconds.is_some() && placement.key.is_none() && host_key.is_some() {
            self.set_placement(place, Some(Placement { key: host_key, ..placement }));
        } else {
            self.set_want(place, due);
        }
    }

    /// Deletes a placement. Its host is remembered, unless the instance has its files on another.
    fn give_up(&mut self, place: &PlacementId) {
        if self.is_overfull(&place.host) || self.is_crowded(&place.host) {
            let is_moving = |(left, _): (&PlacementId, _)| {
                let all = self.plan.schedule.of(&left.service);
                all.filter(|(other, placement)| other.id == left.id && placement.want != Stop).count() > 1
            };
            let is_any_moving = self.plan.schedule.on(&place.host).any(is_moving);
            self.plan.is_ambiguous |= is_any_moving;
            self.plan.relieves_a_host = true;
        }
        self.set_placement(place, None);
        let has_a_home = self.live(place.id).any(|other| other < place || self.report(other).fitness == Proven);
        if self.exists() && !has_a_home {
            let last = LastHost { host: place.host.clone(), datacenter: self.records.datacenter_of(&place.host) };
            self.plan.schedule.last_hosts.entry((self.name.clone(), place.id)).or_insert(last);
        }
    }

    /// Which of a moving instance's two placements has to stop, if that is clear yet.
    fn loser_of_move(&self, id: u32) -> Option<PlacementId> {
        let (old, new) = (self.live(id).next()?, self.live(id).nth(1)?);
        match (self.report(old).fitness, self.report(new).fitness) {
            _ if self.has_to_move(new) => Some(new.clone()),
            (_, Unhealthy) if !self.has_to_move(old) => Some(new.clone()),
            (Unhealthy, _) | (_, Proven) => Some(old.clone()),
            _ => None,
        }
    }
}
