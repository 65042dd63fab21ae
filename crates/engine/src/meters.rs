//! What one member has counted and timed since it started. Nothing that it decides depends on these.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::Mutex;
use quorate_log::{MemberId, Term};
use quorate_rt::Runtime;

use crate::Engine;
use crate::machine::StateMachine;

#[derive(Default)]
pub struct Counter(AtomicU64);

impl Counter {
    pub fn add(&self, amount: u64) {
        self.0.fetch_add(amount, Relaxed);
    }

    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

/// After so long without a write, a disk is no longer judged by its last.
const SYNC_MEMORY: Duration = Duration::from_secs(60);

/// Bounds double from 125 µs to about 8 s, so they include all of etcd's, which alerts may name.
const BUCKETS: usize = 17;
const FIRST_BOUND_MICROS: u64 = 125;

#[derive(Default)]
pub struct Histogram {
    /// The last one has no bound.
    counts: [Counter; BUCKETS + 1],
    sum_nanos: Counter,
    /// A mean in which each sample counts for an eighth.
    recent_nanos: AtomicU64,
}

impl Histogram {
    fn bound(bucket: usize) -> Option<Duration> {
        (bucket < BUCKETS).then(|| Duration::from_micros(FIRST_BOUND_MICROS << bucket))
    }

    pub fn record(&self, taken: Duration) {
        let bucket = (0..BUCKETS).find(|&bucket| Some(taken) <= Self::bound(bucket)).unwrap_or(BUCKETS);
        self.counts[bucket].add(1);
        self.sum_nanos.add(taken.as_nanos() as u64);
        self.recent_nanos.store(self.recent_nanos.load(Relaxed) / 8 * 7 + taken.as_nanos() as u64 / 8, Relaxed);
    }

    /// Each upper bound, with the number of samples that lie between it and the one before.
    pub fn buckets(&self) -> impl Iterator<Item = (Option<Duration>, u64)> {
        self.counts.iter().enumerate().map(|(bucket, count)| (Self::bound(bucket), count.get()))
    }

    pub fn sum(&self) -> Duration {
        Duration::from_nanos(self.sum_nanos.get())
    }
}

#[derive(Clone, Default)]
pub struct PeerTraffic {
    pub sent_bytes: u64,
    pub received_bytes: u64,
    /// Frames that met a full queue, and connections that broke or could not be made, with the frames on them.
    pub send_failures: u64,
    /// Of heartbeats, so only a leader adds to it.
    pub round_trips: Arc<Histogram>,
}

#[derive(Default)]
pub(crate) struct Traffic(Mutex<BTreeMap<MemberId, PeerTraffic>>);

impl Traffic {
    pub fn note_sent(&self, to: MemberId, bytes: usize, left: bool) {
        let mut all = self.0.lock();
        let peer = all.entry(to).or_default();
        if left { peer.sent_bytes += bytes as u64 } else { peer.send_failures += 1 }
    }

    pub fn note_round_trip(&self, to: MemberId, taken: Duration) {
        self.0.lock().entry(to).or_default().round_trips.record(taken);
    }

    pub fn note_received(&self, from: MemberId, bytes: usize) {
        self.0.lock().entry(from).or_default().received_bytes += bytes as u64;
    }
}

#[derive(Default)]
pub struct Meters {
    /// One for each term whose leader this member has known.
    pub leader_changes: Counter,
    pub proposals_failed: Counter,
    proposals_pending: AtomicU64,
    last_led_term: AtomicU64,
}

/// Counts as pending until it is dropped.
pub(crate) struct PendingProposal(Arc<Meters>);

impl Meters {
    pub fn proposals_pending(&self) -> u64 {
        self.proposals_pending.load(Relaxed)
    }

    pub(crate) fn note_leader(&self, term: Term) {
        if self.last_led_term.fetch_max(term.0, Relaxed) < term.0 {
            self.leader_changes.add(1);
        }
    }

    pub(crate) fn begin_proposal(self: &Arc<Self>) -> PendingProposal {
        self.proposals_pending.fetch_add(1, Relaxed);
        PendingProposal(self.clone())
    }
}

impl PendingProposal {
    pub fn fail(self) {
        self.0.proposals_failed.add(1);
    }
}

impl Drop for PendingProposal {
    fn drop(&mut self) {
        self.0.proposals_pending.fetch_sub(1, Relaxed);
    }
}

impl<R: Runtime, M: StateMachine> Engine<R, M> {
    pub fn meters(&self) -> &Meters {
        &self.shared.meters
    }

    pub fn peer_traffic(&self) -> BTreeMap<MemberId, PeerTraffic> {
        self.shared.peers.traffic.0.lock().clone()
    }

    /// The transport took frames for `peer`, and then could not deliver them.
    pub fn note_send_failure(&self, peer: MemberId) {
        self.shared.peers.traffic.note_sent(peer, 0, false);
    }

    /// Within an election timeout. Those in repair are left out.
    pub fn peers_heard_of_late(&self) -> Vec<MemberId> {
        self.shared.peers.able_since(R::now().saturating_sub(self.shared.config.timing.election))
    }

    /// How long it took to write and sync each batch of the WAL.
    pub fn wal_write_times(&self) -> &Histogram {
        &self.shared.storage.wal.write_times
    }

    /// Or how long the one under way has taken, if that is more.
    pub fn recent_sync_time(&self) -> Duration {
        let wal = &self.shared.storage.wal;
        let mean = Duration::from_nanos(wal.write_times.recent_nanos.load(Relaxed));
        wal.stalled_for(R::now()).max(if wal.idle_for(R::now()) < SYNC_MEMORY { mean } else { Duration::ZERO })
    }

    /// How long it took for each piece of this member's own snapshots.
    pub fn snapshot_write_times(&self) -> &Histogram {
        &self.shared.storage.snapshots.piece_times
    }
}
