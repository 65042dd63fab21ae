//! Carries members' encoded peer frames over the simulated network.

use std::time::Duration;

use bytes::Bytes;
use madsim::runtime::NodeHandle;
use prost::Message;
use quorate_engine::config::{Bootstrap, Limits};
use quorate_engine::{JoinListener, Rejected};
use quorate_log::proto::peer::frame::Body;
use quorate_log::proto::peer::{Frame, Reply, reply, request};
use quorate_log::proto::raft::MemberInfo;
use quorate_rt::{Lane, Transport};

use super::{disk, machine, spawn_in, with};
use crate::env::Host;
use crate::env::network::{End, Sent, reply_in, request_in};
use crate::env::runtime::{elapsed, on_host, pause_for};
use crate::faults::outsider;
use crate::journal;

/// The peer transport of one member process.
pub struct SimTransport {
    pub host: Host,
    pub incarnation: u64,
}

impl Transport for SimTransport {
    fn send(&self, to: &MemberInfo, lane: Lane, frame: Bytes) -> bool {
        let from = self.host;
        let alive = machine(from, |machine| machine.incarnation == self.incarnation && machine.process.is_some());
        let is_removed = || disk(from).stored_record().is_none_or(|record| record.removed.contains(&to.id));
        if to.peer_urls.iter().any(|url| url == outsider::URL) && !is_removed() {
            journal::violate("proven frames", format!("member {from} has taken an outsider's URL for a peer's"));
        }
        let Some(to) = host_at(&to.peer_urls).filter(|_| alive) else { return false };
        journal::trace((from, to, frame.len(), &frame[frame.len().saturating_sub(32)..]));
        let decoded = Frame::decode(frame.clone()).expect("members send sound frames");
        tracing::debug!(from, to, "{:?}", decoded.body);
        journal::consensus(|consensus| consensus.check_frame(from, &decoded, || disk(from).stored_record()));
        if !fits_lane_and_limits(&decoded, lane, machine(from, |machine| machine.config.limits)) {
            journal::violate("sound frames", format!("member {from} sent this on the lane {lane:?}: {decoded:?}"));
        }
        let sent = || Sent { at: elapsed(), from, to, lane, bytes: frame.len(), frame: decoded.clone() };
        with(|cluster| cluster.network.sent.iter_mut().for_each(|all| all.push(sent())));

        if with(|cluster| cluster.network.drops.as_ref().is_some_and(|drops| drops(from, &decoded))) {
            return true;
        }
        for delay in with(|cluster| cluster.network.frame_delays(from, to, lane, frame.len())).into_iter().flatten() {
            let (frame, copy) = (frame.clone(), frame.clone());
            let listening = spawn_in(to, |member_process| async move {
                pause_for(delay).await;
                if member_process.receive(frame).await == Err(Rejected::Malformed) {
                    journal::violate(
                        "sound frames",
                        format!("member {to} took a frame of member {from} for malformed"),
                    );
                }
            });
            if !listening && !offer_to_joiner(to, copy, delay) && !machine(to, |machine| machine.powered_off) {
                report_lost(from, to, true);
            }
        }
        true
    }
}

/// Whether the frame is no larger than the limits allow, and cannot hold up heartbeats if it is large.
fn fits_lane_and_limits(frame: &Frame, lane: Lane, limits: Limits) -> bool {
    use request::Kind::*;
    match (request_in(frame), reply_in(frame)) {
        (Some(Append(append)), _) => match append.entries.split_last() {
            Some((_, earlier)) => {
                lane == Lane::Entries
                    && earlier.iter().map(Message::encoded_len).sum::<usize>() < limits.append_bytes as usize
            }
            None => lane != Lane::Snapshot,
        },
        (Some(SnapshotChunk(chunk)), _) => lane == Lane::Snapshot && chunk.data.len() <= limits.snapshot_piece_bytes,
        (Some(SnapshotInstall(_) | FetchEntries(_) | FetchBlocks(_)), _)
        | (_, Some(reply::Kind::Entries(_) | reply::Kind::Blocks(_))) => lane == Lane::Snapshot,
        _ => match frame.body {
            Some(Body::Proposal(_)) => lane == Lane::Entries,
            Some(Body::Reply(Reply { kind: None })) => lane != Lane::Entries,
            _ => lane == Lane::Control,
        },
    }
}

fn host_at(urls: &[String]) -> Option<Host> {
    with(|cluster| cluster.machines.iter().position(|machine| urls.contains(&machine.url)))
}

/// Delivers a frame to a member that waits for an invitation to join, and so has no engine yet. Returns whether the
/// host has such a member.
fn offer_to_joiner(host: Host, frame: Bytes, delay: Duration) -> bool {
    let waiting = machine(host, |machine| match (&machine.process, &machine.config.bootstrap) {
        (Some(process), Bootstrap::Join { join_listener, .. }) => Some((process.tasks.clone(), join_listener.clone())),
        _ => None,
    });
    let offer_to_joiner = |(tasks, join_listener): (NodeHandle, JoinListener)| {
        tasks.spawn(on_host(Some(host), async move {
            pause_for(delay).await;
            join_listener.offer_frame(frame);
        }))
    };
    waiting.map(offer_to_joiner).is_some()
}

/// Tells `host` that its connection to `peer` has closed, unless the link from `peer` is blocked.
pub(super) fn report_closed(host: Host, peer: Host) {
    report_lost(host, peer, false);
}

fn report_lost(host: Host, peer: Host, is_refused: bool) {
    if with(|cluster| cluster.network.is_open(End::Member(peer), End::Member(host))) {
        let peer = machine(peer, |machine| machine.member_id);
        spawn_in(host, |member_process| async move {
            pause_for(Duration::from_millis(1)).await;
            member_process.handle_link_lost(peer, is_refused);
        });
    }
}
