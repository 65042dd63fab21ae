//! Compares the leader's metrics with what the simulated network and disk have seen.

use std::collections::BTreeSet;
use std::time::Duration;

use prost::Message;
use quorate_engine::meters::Histogram;
use quorate_log::LogIndex;
use quorate_log::proto::raft::Batch;
use quorate_log::proto::raft::entry::Payload;
use quorate_log::versions::PROTOCOL;
use quorate_rt::Lane;

use super::control::{engine, id_of, last_applied, ms, roles, sent_since, timing, until};
use super::latencies::{ROUND_TRIP_MAX, SYNC_TIME};
use super::{Verdict, ensure_in, segments};
use crate::check::expect::same;
use crate::cluster::member_hosts;
use crate::env::Host;
use crate::env::network::append_in;
use crate::env::runtime::elapsed;
use crate::{cluster, journal};

/// The leader's counters, and the true figures, at a moment when nothing is in flight.
pub struct Readings {
    leader: Host,
    peer: Host,
    counters: [(&'static str, u64, usize); 4],
}

pub fn samples_in(histogram: &Histogram) -> u64 {
    histogram.buckets().map(|(_, count)| count).sum()
}

impl Readings {
    pub async fn take(leader: Host) -> Verdict<Self> {
        let is_quiet = || sent_since(elapsed() - ROUND_TRIP_MAX, |_| true).is_empty();
        until("no frame is in flight", timing().election, is_quiet).await?;
        let (member, peer) = (engine(leader)?, roles()?.1[0]);
        let traffic = member.peer_traffic().remove(&id_of(peer)).unwrap_or_default();
        let between = |from, to| sent_since(Duration::ZERO, |sent| (sent.from, sent.to) == (from, to)).into_iter();
        let heartbeats =
            between(leader, peer).filter(|sent| sent.lane == Lane::Control && append_in(&sent.frame).is_some());
        let counters = [
            ("bytes sent", traffic.sent_bytes, between(leader, peer).map(|sent| sent.bytes).sum()),
            ("bytes received", traffic.received_bytes, between(peer, leader).map(|sent| sent.bytes).sum()),
            ("round trips", samples_in(&traffic.round_trips), heartbeats.count()),
            ("WAL writes", samples_in(member.wal_write_times()), segments::count_writes(leader)),
        ];
        Ok(Self { leader, peer, counters })
    }

    pub async fn compare_with_events(self) -> Verdict {
        let (later, member) = (Self::take(self.leader).await?, engine(self.leader)?);
        for ((name, counted, seen), (_, counted_later, seen_later)) in self.counters.into_iter().zip(later.counters) {
            same(name, counted_later - counted, (seen_later - seen) as u64)?;
        }
        member.note_send_failure(id_of(self.peer));
        let traffic = member.peer_traffic().remove(&id_of(self.peer)).unwrap_or_default();
        let mean = |histogram: &Histogram| histogram.sum() / samples_in(histogram) as u32;
        ensure_in("the mean round trip", mean(&traffic.round_trips), ROUND_TRIP_MAX / 4..ROUND_TRIP_MAX + ms(5))?;
        ensure_in("the mean sync", mean(member.wal_write_times()), SYNC_TIME / 2..2 * SYNC_TIME)?;
        ensure_in("the recent sync time", member.recent_sync_time(), SYNC_TIME * 2 / 3..SYNC_TIME * 3 / 2)?;
        let meters = member.meters();
        let counts = (traffic.send_failures, meters.proposals_pending(), meters.proposals_failed.get());
        same("the failed sends, and the pending and failed proposals", counts, (1, 0, 0))?;
        let appends = sent_since(Duration::ZERO, |_| true).into_iter().filter_map(|sent| append_in(&sent.frame)?.vote);
        let terms = BTreeSet::from_iter(appends.map(|vote| vote.term)).len() as u64;
        ensure_in("the leader changes", meters.leader_changes.get(), 1..=terms)?;
        same(
            "the starts",
            member.starts_applied(),
            batches_from(0).iter().filter(|it| it.profile.is_some()).count() as u64,
        )?;
        same("the peers heard", member.recently_heard_peers(), roles()?.1.into_iter().map(id_of).collect())?;
        let last = last_applied().unwrap_or_default().index();
        let (logged, end) = member.logged_commands(LogIndex(last.0 / 2));
        let commands = batches_from(last.0 / 2).into_iter().flat_map(|batch| batch.commands).collect();
        same("the logged commands", (Vec::from_iter(logged.flatten()), end), (commands, last + 1))?;
        same(
            "the members, the version and whether files are lost",
            (member.recorded_members(), member.cluster_version(), member.has_lost_its_files()),
            (member_hosts::membership().members, PROTOCOL, false),
        )?;
        let matched = cluster::hosts().map(|host| (id_of(host), last)).collect();
        same("the committed and matched indexes", (member.committed(), member.matched()), (last, matched))
    }
}

/// The batches that have been applied, from that index on.
fn batches_from(index: u64) -> Vec<Batch> {
    let decode = |payload| if let Some(Payload::Batch(batch)) = payload { Batch::decode(batch).ok() } else { None };
    journal::with(|journal| {
        journal.consensus.applied[index as usize..]
            .iter()
            .filter_map(|(entry, _)| decode(entry.payload.clone()))
            .collect()
    })
}
