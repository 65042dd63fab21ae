//! Members' real encoded frames, over the simulated network.

use std::time::Duration;

use bytes::Bytes;
use prost::Message;
use quorate::core::proto::peer::Frame;
use quorate::core::proto::raft::Seat;
use quorate::engine::Rejected;
use quorate::engine::env::{Lane, Transport};

use super::{disk, hosts, machine, peer_url, spawn_on, with};
use crate::env::Host;
use crate::env::network::End;
use crate::env::runtime::pause_for;
use crate::journal;

pub struct SimTransport {
    pub host: Host,
    pub incarnation: u64,
}

impl Transport for SimTransport {
    fn send(&self, to: &Seat, lane: Lane, frame: Bytes) -> bool {
        let from = self.host;
        let alive = machine(from, |machine| machine.incarnation == self.incarnation && machine.process.is_some());
        let Some(to) = host_at(&to.peer_urls).filter(|_| alive) else { return false };
        journal::trace((from, to, frame.len(), &frame[frame.len().saturating_sub(32)..]));
        let decoded = Frame::decode(frame.clone()).expect("members send sound frames");
        tracing::debug!(from, to, "{:?}", decoded.body);
        journal::consensus(|consensus| consensus.check_frame(from, &decoded, || disk(from).stored_record()));

        if with(|cluster| cluster.network.drops.as_ref().is_some_and(|drops| drops(from, &decoded))) {
            return true;
        }
        for delay in with(|cluster| cluster.network.frame_delays(from, to, lane, frame.len())).into_iter().flatten() {
            let frame = frame.clone();
            let listening = spawn_on(to, |node| async move {
                pause_for(delay).await;
                if node.engine().receive(frame).await == Err(Rejected::Malformed) {
                    journal::violate(
                        "sound frames",
                        format!("member {to} took a frame of member {from} for malformed"),
                    );
                }
            });
            if !listening && !machine(to, |machine| machine.powered_off) {
                report_closed(from, to);
            }
        }
        true
    }
}

fn host_at(urls: &[String]) -> Option<Host> {
    thread_local! {
        static URLS: Vec<String> = (0..16).map(peer_url).collect();
    }
    URLS.with(|all| hosts().find(|&host| urls.contains(&all[host])))
}

/// Tells `host` that its connection to `peer` has closed, if word can reach it.
pub(super) fn report_closed(host: Host, peer: Host) {
    if with(|cluster| cluster.network.is_open(End::Member(peer), End::Member(host))) {
        let peer = machine(peer, |machine| machine.member_id);
        spawn_on(host, |node| async move {
            pause_for(Duration::from_millis(1)).await;
            node.engine().handle_link_lost(peer);
        });
    }
}
