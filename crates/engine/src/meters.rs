//! A member's metrics: counters and timings since it started. None of the member's decisions depends on them.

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

/// After this long without a WAL write, earlier writes no longer count towards the recent sync time.
const SYNC_TIME_MAX_AGE: Duration = Duration::from_secs(60);

/// The bucket bounds double from 125 µs to about 8 s, so they include all of etcd's, which alerts may name.
const BUCKETS: usize = 17;
const FIRST_BOUND_MICROS: u64 = 125;

#[derive(Default)]
pub struct Histogram {
    /// The number of samples in each bucket. The last bucket has no upper bound.
    counts: [Counter; BUCKETS + 1],
    sum_nanos: Counter,
    /// An exponential moving average, in which each new sample has a weight of one eighth.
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

    /// Each bucket's upper bound, with the number of samples between it and the previous bound.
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
    /// Counts the frames that met a full queue, and the connections that broke or could not be made.
    pub send_failures: u64,
    /// The round-trip times of heartbeats, so only a leader adds samples.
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

/// A member's counters of leader changes and proposals.
#[derive(Default)]
pub struct Meters {
    /// The number of terms whose leader this member has known.
    pub leader_changes: Counter,
    pub proposals_failed: Counter,
    proposals_pending: AtomicU64,
    last_led_term: AtomicU64,
}

/// A guard that counts one proposal as pending until it is dropped.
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

    /// Counts a failure in which the transport accepted frames for `peer`, and then could not deliver them.
    pub fn note_send_failure(&self, peer: MemberId) {
        self.shared.peers.traffic.note_sent(peer, 0, false);
    }

    /// The peers heard from within the last election timeout, except those that are in repair.
    pub fn recently_heard_peers(&self) -> Vec<MemberId> {
        self.shared.peers.responsive_since(R::now().saturating_sub(self.shared.config.timing.election))
    }

    /// How long it took to write and sync each batch of the WAL.
    pub fn wal_write_times(&self) -> &Histogram {
        &self.shared.storage.wal.write_times
    }

    /// The recent average time of a WAL write and sync, or the time that the current one has taken if that is longer.
    pub fn recent_sync_time(&self) -> Duration {
        let wal = &self.shared.storage.wal;
        let mean = Duration::from_nanos(wal.write_times.recent_nanos.load(Relaxed));
        wal.stalled_for(R::now()).max(if wal.idle_for(R::now()) < SYNC_TIME_MAX_AGE { mean } else { Duration::ZERO })
    }

    /// How long it took to write and sync each piece of this member's own snapshots.
    pub fn snapshot_write_times(&self) -> &Histogram {
        &self.shared.storage.snapshots.piece_times
    }
}
