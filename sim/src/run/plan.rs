//! Derives a run's plan from its seed: the cluster, its settings, its clients and its faults.

use std::time::Duration;

use quorate_engine::config::{Limits, Timing};
use quorate_log::proposals;
use quorate_state::keys::retention::Retention;
use quorate_state::watch;

use crate::auth;
use crate::dice::Dice;
use crate::discovery::dns::lookup;
use crate::env::runtime::Clock;
use crate::faults::kinds::Fault;
use crate::faults::schedule;
use crate::keys::bulk;
use crate::workload::{Mix, grammar};

/// The length of the fault phase. The phases that follow add about half as much again.
pub const FAULT_PHASE_DURATION: Duration = Duration::from_secs(30);
const REPLICATED_BYTES_PER_SECOND_MIN: f64 = 12_000.0;

/// The hosts of a simulated cluster, with their settings, clocks and latencies.
#[derive(Clone, Debug)]
pub struct Setup {
    /// The number of hosts, including the spares.
    pub members: usize,
    /// How many hosts, counted from the last, begin without a member.
    pub spares: usize,
    /// Host `n` begins on the previous release if bit `n` is set.
    pub old_releases: u8,
    /// Host `n` has its WAL on a separate volume if bit `n` is set.
    pub log_volumes: u8,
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
            log_volumes: 0,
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
        let members = dice.pick(&[1, 2, 3, 3, 3, 3, 3, 3, 4, 5, 5, 5]) + spares;
        let drift_ppm = dice.pick(&[0, 1000, 20_000, 100_000]);
        let mut clock = || Clock {
            offset: Clock::TRUE.offset + Duration::from_millis(dice.within(0..1_000_000_000)),
            rate_ppm: Clock::TRUE.rate_ppm - drift_ppm + dice.within(0..2 * drift_ppm + 1),
        };
        let clocks = (0..members).map(|_| clock()).collect();
        let (heartbeat, election) = dice.pick(&[(100, 1000), (100, 1000), (100, 500), (200, 1000)]);
        let [heartbeat, election, scrub] =
            [heartbeat, election, dice.pick(&[3000, 3_600_000])].map(Duration::from_millis);
        let mut setup = Self {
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
                request_bytes_max: grammar::REQUEST_BYTES_MAX,
                auth: quorate_node::auth::Config { bcrypt_cost: auth::workload::BCRYPT_COST, ..Default::default() },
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
        };
        // Znodes' data is then served from files, from memory, or from each in turn.
        setup.node.small_tree_bytes_max = match setup.limits.snapshot_piece_bytes {
            ..=2000 => 0,
            2001..=8000 => 1000,
            _ => 8 << 20,
        };
        setup.let_followers_outpace_clients();
        setup
    }

    /// In the smallest pieces, one revision or one snapshot of that many keys would take longer than a run.
    fn make_room_for_many_keys(&mut self) {
        (self.node.watch.response_bytes, self.node.range_piece_bytes) = (64 << 10, 8 << 10);
        (self.limits.snapshot_piece_bytes, self.largest_item_bytes) = (256 << 10, bulk::ITEM_BYTES_MAX);
    }

    /// Tiny appends, one at a time, to a slow and distant disk carry less than the clients write. A follower that is
    /// behind would never catch up, so such a setup gets more appends in flight.
    fn let_followers_outpace_clients(&mut self) {
        let round_trip = 2 * self.latency + self.sync_latencies.iter().copied().max().unwrap_or_default();
        let needed = (REPLICATED_BYTES_PER_SECOND_MIN * round_trip.as_secs_f64()) as u64;
        self.limits.appends_in_flight =
            self.limits.appends_in_flight.max(needed.div_ceil(self.limits.append_bytes) as usize);
    }
}

fn short_sessions() -> quorate_node::zookeeper::Config {
    quorate_node::zookeeper::Config {
        timeout_min: Duration::from_secs(1),
        frame_bytes_max: crate::zookeeper::limits::FRAME_BYTES_MAX,
        super_digest: Some(crate::zookeeper::identities::SUPER_DIGEST.to_owned()),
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
    /// Whether clients of Consul's API run, and the members are nodes of its catalog.
    pub has_consul: bool,
    /// Whether clients of the Lock and Election services run.
    pub has_locks: bool,
    /// Whether a client saves backups, of which the last is restored in the end.
    pub has_backups: bool,
    /// Whether an operator asks for the cluster's status.
    pub has_status: bool,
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
            has_consul: false,
            has_locks: false,
            has_backups: false,
            has_status: false,
            faults: Vec::new(),
        }
    }

    pub fn from_seed(seed: u64) -> Self {
        // Two spare hosts let an operator change the membership.
        Self::with_spares(seed, if Dice::new(!seed).percent(50) { 2 } else { 0 })
    }

    pub fn with_spares(seed: u64, spares: usize) -> Self {
        let dice = &mut Dice::new(seed);
        let mut setup = Setup::draw(dice, spares);
        let [has_discovery, has_services, has_znodes, has_locks, has_backups, has_status, has_auth, has_dns] =
            [50, 50, 50, 25, 30, 40, 30, 40].map(|chance| dice.percent(chance));
        let mix = Mix {
            register_clients: dice.pick(&[2, 3, 4, 6]),
            register_pairs: dice.pick(&[1, 2, 8]),
            watch_clients: dice.below(3),
            proxied_watch_clients: if has_discovery { 3 } else { 0 },
            lease_clients: dice.below(3),
            drawing_clients: dice.pick(&[1, 1, 2]),
            has_auth,
            has_many_keys: dice.percent(10),
            compacts: dice.percent(70),
            value_bytes_max: dice.pick(&[16, 600, 1500]),
            rest: Duration::from_millis(dice.pick(&[200, 400, 800])),
            time_limit: Duration::from_millis(dice.pick(&[700, 2500, 8000])),
        };
        setup.node.retention = (mix.compacts && dice.percent(30)).then_some(Retention::Time(Duration::from_secs(2)));
        setup.node.retention_with_hosts = (mix.compacts && dice.percent(25)).then_some(Duration::from_secs(2));
        setup.node.dns = (has_dns && (has_discovery || has_services)).then(lookup::config);
        if mix.has_many_keys {
            setup.make_room_for_many_keys();
        } else if dice.percent(20) {
            setup.node.quota_bytes = dice.pick(&[12_000, 25_000, 60_000]);
        }
        if has_auth && dice.percent(40) {
            setup.node.auth.token_ttl = auth::outsiders::SHORT_TOKEN_TTL;
        }
        if dice.percent(20) {
            setup.old_releases = dice.within(1..1 << setup.members) as u8;
        }
        let faults = schedule::draw(dice, setup.members, setup.old_releases != 0, FAULT_PHASE_DURATION);
        let faults = faults.into_iter().enumerate().collect();
        setup.log_volumes = (dice.roll() & dice.roll()) as u8;
        let has_consul = dice.percent(35);
        setup.node.serves_consul = has_consul;
        Self {
            seed,
            setup,
            mix,
            has_discovery,
            has_services,
            has_znodes,
            has_consul,
            has_locks,
            has_backups,
            has_status,
            faults,
        }
    }

    pub fn keeping_faults(mut self, numbers: &[usize]) -> Self {
        self.faults.retain(|(number, _)| numbers.contains(number));
        self
    }
}
