//! What agents write: their hosts' records, and reports on instances that do well or badly.

use quorate_state::services::host_key::HostKey;
use quorate_state::services::keys::{HOSTS, Name, PlacementId, REPORTS, named};
use quorate_state::services::records::InstanceHealth::{Healthy, Proven, Unhealthy};
use quorate_state::services::records::{Host, Placement, Record, Report, State, TargetState};
use quorate_state::services::spec::Resources;

use super::records::set;
use super::world::{Illness, World};

pub const DATACENTERS: [&str; 3] = ["east", "west", "north"];

pub const ILLNESSES: [Illness; 4] = [Illness::Hangs, Illness::Crashes, Illness::Lapses, Illness::PortIsTaken];

impl World {
    pub fn set_host(&mut self, name: &Name, host: Option<Host>) {
        self.write(named(HOSTS, name), host.as_ref().map(Record::encode));
        set(&mut self.records.hosts, name.clone(), host.map(Some));
    }

    /// A roomy host in the first datacenter, whose agent has no key yet.
    pub fn plain_host(&mut self, name: &Name) -> Host {
        Host {
            agent: name.clone(),
            key: None,
            datacenter: DATACENTERS[0].to_owned(),
            address: [10, 0, 0, self.dice.below(256) as u8].into(),
            capacity: Resources { millicores: 16_000, memory_bytes: 16 << 30 },
            labels: Default::default(),
            ttl_seconds: self.dice.within(3..16) as u32,
            unenforced: self.dice.percent(20).then(|| "no cgroup".to_owned()),
            refusal: None,
        }
    }

    /// Registers a host, or brings it back, and changes `count` things about it.
    pub fn change_host(&mut self, name: &Name, count: usize) {
        let last = self.records.host(name).or(self.records.known_hosts.get(name)).cloned();
        let mut host = Host { refusal: None, ..last.unwrap_or_else(|| self.plain_host(name)) };
        for _ in 0..count {
            match self.dice.below(13) {
                0..3 => host.capacity.millicores = 1000 << self.dice.below(3),
                3 | 4 => host.capacity.memory_bytes = 1 << self.dice.within(30..33),
                5 | 6 => host.datacenter = self.dice.pick(&DATACENTERS).to_owned(),
                7 | 8 => host.labels = [("disk".to_owned(), self.dice.pick(&["ssd", "ssd", "hdd"]).to_owned())].into(),
                9 => host.refusal = self.dice.percent(50).then(|| "the cluster is open".to_owned()),
                10 => host.agent = self.dice.roll().to_string().into(),
                _ => {
                    let key = HostKey::derive(name, &self.dice.roll().to_string());
                    host.key = Some(key.public());
                    self.host_keys.insert(name.clone(), key);
                }
            }
        }
        self.set_host(name, Some(host));
    }

    pub fn shrink_host(&mut self, name: &Name) {
        let (cpu, memory) = (500 << self.dice.below(3), 1 << self.dice.within(29..32));
        let capacity = Resources { millicores: cpu, memory_bytes: memory };
        if let Some(host) = self.records.host(name).cloned() {
            self.set_host(name, Some(Host { capacity, ..host }));
        }
    }

    /// Ends the lease of a host's agent.
    pub fn lose_host(&mut self, name: &Name) {
        self.set_host(name, None);
        for place in Vec::from_iter(self.records.reports.keys().filter(|place| place.host == *name).cloned()) {
            self.set_report(&place, None);
        }
    }

    pub fn set_report(&mut self, place: &PlacementId, report: Option<Report>) {
        if self.records.reports.get(place) != report.as_ref() {
            self.write(place.key(REPORTS), report.as_ref().map(Record::encode));
            self.records.signers.remove(place);
            set(&mut self.records.reports, place.clone(), report);
        }
    }

    /// Lets each instance take its next step, with a probability of `chance` percent.
    pub fn run_agents(&mut self, chance: u64) {
        let placements = self.records.schedule.placements.clone();
        let is_stale = |place: &&PlacementId| !placements.contains_key(place);
        for place in Vec::from_iter(self.records.reports.keys().filter(is_stale).cloned()) {
            if self.dice.percent(chance) {
                self.set_report(&place, None);
            }
        }
        for (place, placement) in &placements {
            if self.dice.percent(chance) && !self.records.is_lost(place, placement) {
                self.run_instance(place, placement, chance);
            }
        }
    }

    fn run_instance(&mut self, place: &PlacementId, placement: &Placement, chance: u64) {
        let old = self.records.reports.get(place).cloned().unwrap_or_default();
        let illness = self.illnesses.get(&placement.edition).or(self.illnesses.get(&place.host)).copied();
        let report = match (placement.want, illness) {
            (TargetState::Stop, _) => return self.report_exit(place),
            _ if old.state == State::Stopped => return,
            (TargetState::Pause, _) => Report { state: State::Paused, fitness: Unhealthy, ..old },
            (TargetState::Run, Some(illness)) => return self.fall_ill(place, illness),
            (TargetState::Run, None) if old.fitness == Proven => return,
            (TargetState::Run, None) => Report {
                state: State::Running,
                fitness: if self.dice.percent(chance) { Proven } else { Healthy },
                address: Some(format!("{}:80", place.host)),
                pid: Some(self.dice.within(2..999) as u32),
                start_ms: self.dice.percent(80).then(|| self.dice.within(0..30_000)),
                is_listed: self.dice.percent(75),
                is_blocked: false,
                ..old
            },
        };
        self.set_report(place, Some(report));
    }

    pub fn fall_ill(&mut self, place: &PlacementId, illness: Illness) {
        let mut report = self.records.reports.get(place).cloned().unwrap_or_default();
        (report.state, report.fitness) = (State::Running, Unhealthy);
        match illness {
            Illness::Hangs => {}
            Illness::Crashes => (report.state, report.crashes) = (State::Crashed, report.crashes + 1),
            Illness::Lapses => report.lapses += 1,
            Illness::PortIsTaken => report.is_blocked = self.records.schedule.placements[place].port.is_some(),
        }
        if report.note.is_none() && self.dice.percent(40) {
            report.note = Some(format!("trouble\non {}", place.host));
        }
        self.set_report(place, Some(report));
    }

    fn report_exit(&mut self, place: &PlacementId) {
        let needs_proof = self.records.schedule.placements[place].key.is_some();
        let key = self.host_keys.get(&place.host).filter(|_| needs_proof);
        let (signature, signer) = key.map(|key| (key.sign_exit(place), key.public())).unzip();
        self.set_report(place, Some(Report { state: State::Stopped, signature, ..Report::default() }));
        set(&mut self.records.signers, place.clone(), signer);
    }

    /// Reports an exit that nobody has asked for, a forged exit, or a change of the host's address.
    pub fn report_oddity(&mut self, place: &PlacementId) {
        let old = self.records.reports.get(place).cloned().unwrap_or_default();
        let other = PlacementId { token: place.token + 1, ..place.clone() };
        match self.dice.below(5) {
            0 => self.report_exit(place),
            1 => {
                let signature =
                    self.host_keys.get(&place.host).filter(|_| self.dice.percent(70)).map(|it| it.sign_exit(&other));
                self.set_report(place, Some(Report { state: State::Stopped, signature, ..Report::default() }));
            }
            _ if old.state == State::Stopped => {}
            _ => self.set_report(place, Some(Report { needs_restart: true, ..old })),
        }
    }
}
