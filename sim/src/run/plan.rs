//! Derives a run's plan from its seed: the cluster, its settings, its clients and its faults.

use std::time::Duration;

use quorate_engine::config::{Limits, Timing};
use quorate_log::proposals;
use quorate_state::keys::retention::Retention;
use quorate_state::watch;

use crate::dice::Dice;
use crate::env::disk::FileKind;
use crate::env::network::LinkFaults;
use crate::env::runtime::Clock;
use crate::faults::kinds::{CrashKind, Cut, Fault, Kind, Victims};
use crate::workload::Mix;

/// The length of the fault phase. The phases that follow add about half as much again.
pub const FAULT_PHASE_DURATION: Duration = Duration::from_secs(30);

/// The hosts of a simulated cluster, with their settings, clocks and latencies.
#[derive(Clone, Debug)]
pub struct Setup {
    /// The number of hosts, including the spares.
    pub members: usize,
    /// How many hosts, counted from the last, begin without a member.
    pub spares: usize,
    /// Host `n` begins on the previous release if bit `n` is set.
    pub old_releases: u8,
    pub timing: Timing,
    pub limits: Limits,
    pub node: quorate_node::Config,
    pub clocks: Vec<Clock>,
    /// The one-way latency of the network.
    pub latency: Duration,
    pub sync_latencies: Vec<Duration>,
    /// The percentage of calls that ask to fail at once if their member has no leader.
    pub needs_leader_percent: u64,
    /// An upper bound on the bytes that one command, or its watch events, can add to a queue.
    pub largest_item_bytes: usize,
}

impl Setup {
    /// A setup with default flags, true clocks, and a fast network and disk.
    pub fn plain(members: usize) -> Self {
        Self {
            members,
            spares: 0,
            old_releases: 0,
            timing: Timing::default(),
            limits: Limits { first_segment_bytes: 16 << 10, segment_bytes: 64 << 10, ..Limits::default() },
            node: quorate_node::Config { zookeeper: short_sessions(), ..quorate_node::Config::default() },
            clocks: vec![Clock::TRUE; members],
            latency: Duration::from_millis(1),
            sync_latencies: vec![Duration::from_millis(2); members],
            needs_leader_percent: 0,
            largest_item_bytes: 8 << 10,
        }
    }

    pub fn founders(&self) -> usize {
        self.members - self.spares
    }

    /// The largest deviation of any clock's rate from the true rate, as a fraction.
    pub fn drift(&self) -> f64 {
        self.clocks.iter().map(|clock| clock.rate_ppm.abs_diff(Clock::TRUE.rate_ppm)).max().unwrap_or(0) as f64 / 1e6
    }

    fn draw(dice: &mut Dice, spares: usize) -> Self {
        let members = dice.pick(&[1, 3, 3, 3, 3, 3, 3, 5, 5, 5]) + spares;
        let drift_ppm = dice.pick(&[0, 1000, 20_000, 100_000]);
        let mut clock = || Clock {
            offset: Clock::TRUE.offset + Duration::from_millis(dice.within(0..1_000_000_000)),
            rate_ppm: Clock::TRUE.rate_ppm - drift_ppm + dice.within(0..2 * drift_ppm + 1),
        };
        let clocks = (0..members).map(|_| clock()).collect();
        let (heartbeat, election) = dice.pick(&[(100, 1000), (100, 1000), (100, 500), (200, 1000)]);
        let [heartbeat, election, scrub] =
            [heartbeat, election, dice.pick(&[3000, 3_600_000])].map(Duration::from_millis);
        Self {
            timing: Timing { heartbeat, election, scrub },
            limits: draw_limits(dice),
            node: quorate_node::Config {
                progress_interval: Duration::from_millis(dice.pick(&[300, 2000])),
                range_piece_bytes: dice.pick(&[1, 500]),
                watch: watch::Limits {
                    outbox_bytes: dice.pick(&[200, 2000, 1 << 20]),
                    response_bytes: dice.pick(&[100, 1000, 8000]),
                    catch_up_changes: dice.pick(&[1, 8, 1000]),
                    ..watch::Limits::default()
                },
                zookeeper: short_sessions(),
                comparison_interval: Some(Duration::from_secs(dice.pick(&[3, 60]))),
                ..quorate_node::Config::default()
            },
            clocks,
            latency: Duration::from_micros(dice.pick(&[200, 1000, 5000, 15_000])),
            sync_latencies: (0..members)
                .map(|_| Duration::from_micros(dice.pick(&[300, 2000, 5000, 15_000])))
                .collect(),
            needs_leader_percent: 30,
            spares,
            ..Self::plain(members)
        }
    }
}

fn short_sessions() -> quorate_node::zookeeper::Config {
    quorate_node::zookeeper::Config {
        timeout_min: Duration::from_secs(1),
        ..quorate_node::zookeeper::Config::default()
    }
}

fn draw_limits(dice: &mut Dice) -> Limits {
    Limits {
        waiting_reads: Limits::default().waiting_reads,
        proposals: proposals::Limits {
            batch_bytes: dice.pick(&[1, 500, 1 << 20]),
            batches_in_flight: dice.pick(&[1, 2, 2, 8]),
            backlog_bytes: dice.pick(&[2500, 1 << 20, 1 << 20]),
        },
        first_segment_bytes: dice.pick(&[1024, 8192]),
        segment_bytes: dice.pick(&[4096, 16 << 10, 64 << 10]),
        unwritten_bytes: dice.pick(&[1000, 1 << 20, 1 << 20]),
        append_bytes: dice.pick(&[200, 2000, 1 << 20]),
        appends_in_flight: dice.pick(&[1, 3, 8]),
        snapshot_commands: dice.pick(&[10, 50, 200, 100_000]),
        snapshot_log_bytes: dice.pick(&[32 << 10, 64 << 20]),
        snapshot_piece_bytes: dice.pick(&[2000, 8000, 1 << 20]),
        catch_up_entries: dice.pick(&[0, 5, 50]),
        catch_up_bytes: dice.pick(&[2000, 1 << 20]),
        reserve_bytes: Limits::default().reserve_bytes,
    }
}

/// Everything that a seed chooses before its run starts: the cluster, the workloads and the faults.
#[derive(Clone, Debug)]
pub struct Plan {
    pub seed: u64,
    pub setup: Setup,
    pub mix: Mix,
    /// Whether the service discovery programs run, on the production client.
    pub has_discovery: bool,
    /// Whether agents run services, which an operator keeps changing.
    pub has_services: bool,
    /// Whether clients of ZooKeeper's protocol run.
    pub has_znodes: bool,
    /// The faults in order of time. Each has a number, which it keeps when other faults are left out.
    pub faults: Vec<(usize, Fault)>,
}

impl Plan {
    /// A plan with no clients and no faults, for a script that supplies its own.
    pub fn bare(seed: u64, setup: Setup) -> Self {
        Self {
            seed,
            setup,
            mix: Mix::NONE,
            has_discovery: false,
            has_services: false,
            has_znodes: false,
            faults: Vec::new(),
        }
    }

    pub fn from_seed(seed: u64) -> Self {
        // Odd seeds get two spare hosts, with which an operator changes the membership.
        Self::with_spares(seed, if seed % 2 == 1 { 2 } else { 0 })
    }

    pub(crate) fn with_spares(seed: u64, spares: usize) -> Self {
        let dice = &mut Dice::new(seed);
        let mut setup = Setup::draw(dice, spares);
        let has_discovery = seed % 4 < 2;
        let mix = Mix {
            register_clients: dice.pick(&[2, 3, 4, 6]),
            register_pairs: dice.pick(&[1, 2, 8]),
            watch_clients: dice.below(3),
            proxied_watch_clients: if has_discovery { 3 } else { 0 },
            lease_clients: dice.below(3),
            compacts: dice.percent(70),
            value_bytes_max: dice.pick(&[16, 600, 1500]),
            rest: Duration::from_millis(dice.pick(&[200, 400, 800])),
            time_limit: Duration::from_millis(dice.pick(&[700, 2500, 8000])),
        };
        setup.node.retention = (mix.compacts && dice.percent(30)).then_some(Retention::Time(Duration::from_secs(2)));
        setup.node.retention_with_hosts = (mix.compacts && seed % 8 >= 6).then_some(Duration::from_secs(2));
        // Each seed enables only some kinds of fault, so that those strike often enough to reach rare states.
        let mut kinds: Vec<Draw> = DRAWS.into_iter().filter(|_| dice.percent(45)).collect();
        kinds.push(dice.pick(&DRAWS));
        if dice.percent(20) {
            setup.old_releases = dice.within(1..1 << setup.members) as u8;
            kinds.extend([(|d| d.other_release()) as Draw; 2]);
        }
        let mut builder = PlanBuilder {
            members: setup.members,
            loses_data: dice.percent(8),
            at: Duration::ZERO,
            faults: Vec::new(),
            dice,
        };
        let gap_ms = builder.dice.pick(&[1500, 4000, 8000]);
        loop {
            // Faults come in bursts, so that one strikes while the cluster is still handling another.
            builder.at +=
                if builder.dice.percent(35) { builder.dice.millis(0..300) } else { builder.dice.millis(0..gap_ms) };
            if builder.at >= FAULT_PHASE_DURATION {
                break;
            }
            builder.dice.pick(&kinds)(&mut builder);
        }
        // The model does not know how znodes count against a quota, so seeds with znodes get no `DiskFilledByOthers`.
        let has_znodes = seed % 16 < 8;
        if !has_znodes && builder.dice.percent(40) {
            builder.at = builder.dice.millis(0..FAULT_PHASE_DURATION.as_millis() as u64);
            builder.inject(|_| Kind::DiskFilledByOthers);
        }
        builder.faults.retain(|fault| fault.at < FAULT_PHASE_DURATION);
        builder.faults.sort_by_key(|fault| fault.at);
        Self {
            seed,
            setup,
            mix,
            has_discovery,
            has_services: !has_discovery,
            has_znodes,
            faults: builder.faults.into_iter().enumerate().collect(),
        }
    }

    pub fn keeping_faults(mut self, numbers: &[usize]) -> Self {
        self.faults.retain(|(number, _)| numbers.contains(number));
        self
    }
}

struct PlanBuilder<'a> {
    dice: &'a mut Dice,
    members: usize,
    /// Whether corruption may damage a quorum, after which only safety is checked.
    loses_data: bool,
    at: Duration,
    faults: Vec<Fault>,
}

type Draw = fn(&mut PlanBuilder);

const DRAWS: [Draw; 17] = [
    |d| d.inject(|d| d.crash()),
    |d| d.add(Victims::ALL, PlanBuilder::crash),
    |d| d.inject(|_| Kind::Stop),
    |d| d.inject(|_| Kind::Pause),
    |d| d.inject(|d| Kind::Partition(d.cut())),
    |d| d.inject(|d| Kind::Flap { cut: d.cut(), period: d.dice.millis(100..1200) }),
    |d| d.inject(|d| Kind::Partition(d.dice.pick(&[Cut::Clients, Cut::Answers]))),
    |d| d.inject(PlanBuilder::link_faults),
    |d| d.inject(|d| d.dice.pick(&[Kind::Reset, Kind::Reset, Kind::Forge])),
    |d| d.inject(|d| Kind::ClockJump(d.dice.pick(&[200, 2000, 3_600_000].map(Duration::from_millis)))),
    |d| d.inject(|d| d.dice.pick(&[Kind::DiskStall, Kind::DiskStall, Kind::DiskFull])),
    |d| d.disk_error(),
    |d| d.corrupt(),
    |d| d.inject(|d| if d.dice.percent(25) { Kind::Wipe } else { Kind::Partition(Cut::Both) }),
    |d| d.add(Victims::LEADER, |d| Kind::Partition(d.dice.pick(&[Cut::Both, Cut::InboundBlocked]))),
    |d| d.lose_only_follower_with_entry(),
    |d| d.older_copy(),
];

impl PlanBuilder<'_> {
    fn victims(&mut self) -> Victims {
        match self.dice.below(4) {
            0 => Victims::LEADER,
            1 | 2 => Victims::host(self.dice.below(self.members)),
            _ => Victims::FromLeader(self.dice.within(1..1 << self.members) as u8),
        }
    }

    fn inject(&mut self, kind: fn(&mut Self) -> Kind) {
        let victims = self.victims();
        self.add(victims, kind);
    }

    fn add(&mut self, victims: Victims, kind: impl FnOnce(&mut Self) -> Kind) {
        let longest_ms = self.dice.pick(&[200, 1500, 3000, 7000]);
        let fault = Fault { at: self.at, lasts: self.dice.millis(1..longest_ms), victims, kind: kind(self) };
        self.faults.push(fault);
    }

    fn crash(&mut self) -> Kind {
        if self.dice.percent(15) {
            return Kind::TornWrite;
        }
        Kind::Crash {
            death: self.dice.pick(&[CrashKind::Killed, CrashKind::PowerCut, CrashKind::PowerCut]),
            at_disk_step: self.dice.percent(50).then(|| self.dice.within(0..25) as u32),
            again_in_recovery: self.dice.percent(25).then(|| self.dice.within(0..45) as u32),
        }
    }

    fn cut(&mut self) -> Cut {
        self.dice.pick(&[Cut::Both, Cut::Both, Cut::InboundBlocked, Cut::OutboundBlocked, Cut::Bridged, Cut::HalfOpen])
    }

    fn link_faults(&mut self) -> Kind {
        let (loss_percent, duplicate_percent) = (self.dice.pick(&[0, 5, 30]), self.dice.pick(&[0, 5, 30]));
        Kind::LinkFaults(LinkFaults {
            loss_percent,
            duplicate_percent,
            jitter: Duration::from_millis(self.dice.pick(&[0, 30, 800])),
        })
    }

    /// Adds a disk error, and often a later power cut, which reveals what a failed sync left only in the page cache.
    fn disk_error(&mut self) {
        let victim = Victims::host(self.dice.below(self.members));
        self.add(victim, |d| Kind::DiskError { at_disk_step: d.dice.within(0..12) as u32 });
        if self.dice.percent(50) {
            self.at += self.dice.millis(1000..3000);
            self.add(victim, |_| Kind::crash(CrashKind::PowerCut));
        }
    }

    fn other_release(&mut self) {
        let victim = Victims::host(self.dice.below(self.members));
        self.add(victim, |_| Kind::OtherRelease);
    }

    /// Copies a host's data folder, and later puts the copy back. Often that host is the only follower with the last
    /// writes, and the leader is paused or cut off just as the copy is put back.
    fn older_copy(&mut self) {
        let host = self.dice.below(self.members);
        self.add(Victims::host(host), |_| Kind::Copy);
        if self.dice.percent(40) {
            self.faults.push(Fault {
                at: self.at,
                lasts: Duration::ZERO,
                victims: Victims::host(host),
                kind: Kind::Stop,
            });
        }
        self.at += self.dice.millis(1500..4000);
        let is_only_witness = self.dice.percent(60);
        if is_only_witness {
            let (lasts, victims) = (self.dice.millis(300..1200), Victims::host((host + 1) % self.members));
            self.faults.push(Fault { at: self.at, lasts, victims, kind: Kind::Partition(Cut::Both) });
            self.at += lasts;
            self.add(Victims::LEADER, |d| d.dice.pick(&[Kind::Pause, Kind::Partition(Cut::Both)]));
        }
        let lasts = self.dice.millis(0..500);
        self.faults.push(Fault { at: self.at, lasts, victims: Victims::host(host), kind: Kind::PutBack });
    }

    /// Adds a bit flip, and often a crash after it, since much corruption is found only at a restart.
    fn corrupt(&mut self) {
        let victims = self.victims();
        let file = self.dice.pick(&[FileKind::Wal, FileKind::Wal, FileKind::Snapshot, FileKind::MemberRecord]);
        self.add(victims, |d| Kind::Corrupt { file, loses_data: d.loses_data });
        if self.dice.percent(60) {
            self.at += self.dice.millis(1..100);
            self.add(victims, Self::crash);
        }
    }

    /// Lets writes reach only a minimal quorum. Then the leader is cut off, and a follower with the writes loses data.
    fn lose_only_follower_with_entry(&mut self) {
        let (lagging, witness) =
            (Victims::FromLeader(if self.members == 5 { 0b11000 } else { 0b100 }), Victims::FromLeader(0b10));
        let lasts = self.dice.millis(500..2500);
        self.faults.push(Fault { at: self.at, lasts, victims: lagging, kind: Kind::Partition(Cut::Both) });
        self.at += lasts - Duration::from_millis(5);
        self.add(witness, |d| {
            if d.dice.percent(85) { Kind::Corrupt { file: FileKind::Wal, loses_data: false } } else { Kind::Wipe }
        });
        self.at += Duration::from_millis(1);
        self.faults.push(Fault {
            at: self.at,
            lasts: Duration::ZERO,
            victims: witness,
            kind: Kind::crash(CrashKind::Killed),
        });
        self.at += Duration::from_millis(1);
        let lasts = self.dice.millis(2000..5000);
        self.faults.push(Fault { at: self.at, lasts, victims: Victims::LEADER, kind: Kind::Partition(Cut::Both) });
    }
}
