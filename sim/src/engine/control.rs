//! What the engine's scenarios do to their clusters, and how they look at them. All clocks there are true, so a script
//! can call an engine directly.

use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use prost::Message;
use quorate_engine::Unavailable;
use quorate_engine::config::{Limits, Timing};
use quorate_log::MemberId;
use quorate_log::proposals::Priority;
use quorate_log::proto::peer::Frame;
use quorate_log::proto::raft::{LogId, MemberRecord};

use super::Verdict;
use super::machine::{Command, SizedEngine, SizedState};
use crate::check::expect::require;
use crate::cluster::{self, member_hosts};
use crate::env::Host;
use crate::env::network::{End, Sent};
use crate::env::runtime::{elapsed, pause_for};
use crate::faults::kinds::CrashKind;
use crate::journal;
use crate::probes::RECOVERY_MAX;
use crate::run::recovery::heal_everything;

/// How late `until` may notice a change.
pub const POLL_INTERVAL: Duration = ms(10);

pub const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

pub fn engine(host: Host) -> Verdict<SizedEngine> {
    cluster::running(host).ok_or_else(|| format!("member {host} is down"))
}

/// Whether the host's member runs, and passes the test.
pub fn shows(host: Host, test: impl FnOnce(SizedEngine) -> bool) -> bool {
    cluster::running(host).is_some_and(test)
}

pub fn state<T>(host: Host, read: impl FnOnce(&SizedState) -> T) -> Verdict<T> {
    engine(host)?.read(read).now_or_never().and_then(Result::ok).ok_or_else(|| format!("member {host} shows no state"))
}

pub fn id_of(host: Host) -> MemberId {
    cluster::machine(host, |machine| machine.member_id)
}

pub fn record_of(host: Host) -> MemberRecord {
    cluster::disk(host).stored_record().unwrap_or_default()
}

pub fn timing() -> Timing {
    cluster::machine(0, |machine| machine.config.timing)
}

pub fn limits() -> Limits {
    cluster::machine(0, |machine| machine.config.limits)
}

/// The leader, and the other voters in the order of their ids.
pub fn roles() -> Verdict<(Host, Vec<Host>)> {
    let (leader, mut followers) = (cluster::leader().ok_or("nobody leads")?, member_hosts::voters());
    followers.retain(|&host| host != leader);
    followers.sort_by_key(|&host| id_of(host));
    Ok((leader, followers))
}

pub fn last_applied() -> Option<LogId> {
    journal::with(|journal| journal.consensus.applied.last().map(|(entry, _)| entry.id()))
}

/// The last entry in the member's snapshot.
pub fn covered(host: Host) -> Option<LogId> {
    cluster::running::<SizedEngine>(host)?.stored().0?.meta().last
}

/// Waits until the condition holds, and returns how long that took.
pub async fn until(what: &str, time_limit: Duration, mut holds: impl FnMut() -> bool) -> Verdict<Duration> {
    let began = elapsed();
    while !holds() {
        require!(elapsed() < began + time_limit, "waited {time_limit:?} in vain until {what}");
        pause_for(POLL_INTERVAL).await;
    }
    Ok(elapsed() - began)
}

pub fn has_caught_up(host: Host) -> bool {
    shows(host, |engine| {
        let status = engine.status().get();
        let follows = status.leader.is_some() && status.leader == cluster::leader().map(id_of);
        follows && status.ready && !engine.is_repairing() && engine.applied().last == last_applied()
    })
}

/// Ends all faults, and waits until every voter has applied the whole log.
pub async fn await_all_caught_up() -> Verdict {
    cluster::with(|cluster| cluster.network.drops = None);
    heal_everything();
    until("all have caught up", RECOVERY_MAX, || member_hosts::voters().into_iter().all(has_caught_up)).await.map(drop)
}

pub fn propose(engine: &SizedEngine, command: &Command) -> impl Future<Output = Result<(), Unavailable>> + use<> {
    engine.propose(Priority::Normal, command.encode_to_vec().into())
}

/// Has the command applied through `host`, and returns how long that took.
pub async fn write(host: Host, command: &Command) -> Verdict<Duration> {
    let (began, applied) = (elapsed(), propose(&engine(host)?, command));
    applied.await.map_err(|error| format!("a write through member {host} gave {error:?}"))?;
    Ok(elapsed() - began)
}

/// Has the member take a snapshot of all that it has applied.
pub async fn take_snapshot(host: Host) -> Verdict {
    let applied = engine(host)?.applied().last;
    engine(host)?.request_snapshot();
    until("the requested snapshot is taken", ms(3000), || covered(host) >= applied).await.map(drop)
}

/// Crashes the member, and keeps it down until it is healed.
pub fn take_down(host: Host, death: CrashKind) {
    cluster::kill(host, death, Duration::from_secs(3600));
}

pub fn cut_off(host: Host) {
    for other in cluster::hosts().map(End::Member) {
        cluster::with(|cluster| {
            cluster.network.block(End::Member(host), other);
            cluster.network.block(other, End::Member(host));
        });
    }
}

pub fn drop_frames(filter: impl Fn(&Frame) -> bool + 'static) {
    cluster::with(|cluster| cluster.network.drops = Some(Box::new(move |_, frame| filter(frame))));
}

/// The frames that were sent from that time on, and pass the test.
pub fn sent_since(since: Duration, test: impl Fn(&Sent) -> bool) -> Vec<Sent> {
    cluster::with(|cluster| {
        let all = cluster.network.sent.as_deref().unwrap_or_default();
        all[all.partition_point(|sent| sent.at < since)..].iter().filter(|sent| test(sent)).cloned().collect()
    })
}

/// Encodes a frame with the MAC that the member on `from` would give it for the one on `to`.
pub fn sign(frame: &Frame, from: Host, to: Host) -> Bytes {
    let [own, peer] = [from, to].map(|host| cluster::disk(host).stored_key().expect("both members have started"));
    let mut encoded = Frame { proof: Bytes::new(), ..frame.clone() }.encode_to_vec();
    own.pair_with(peer.public()).expect("a member's key is sound").append_proof(&mut encoded);
    encoded.into()
}
