//! How a joining member with an empty folder learns its identity: from an invitation, which is a hello message that the
//! leader keeps sending to a member that has been added.

use std::sync::Arc;

use bytes::Bytes;
use prost::Message;
use quorate_log::MemberId;
use quorate_log::proto::peer::frame::Body;
use quorate_log::proto::peer::{Frame, Introduction};
use quorate_log::proto::raft::{MemberInfo, MemberRecord};
use quorate_rt::Runtime;
use quorate_rt::signal::Signal;
use quorate_rt::task::within;
use tracing::info;

use crate::config::Config;
use crate::fault::Fault;

#[derive(Default)]
enum State {
    #[default]
    Shut,
    Open {
        others: Vec<String>,
    },
    Answered(Box<Result<MemberRecord, Fault>>),
}

/// Receives the frames that arrive before the engine has started, and waits for the leader's invitation among them.
#[derive(Clone, Default)]
pub struct JoinListener(Arc<Signal<State>>);

impl std::fmt::Debug for JoinListener {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("JoinListener")
    }
}

impl JoinListener {
    /// Resolves once the member has found its folder empty, and needs to hear from its peers.
    pub async fn opened(&self) {
        self.0.wait_until(|state| matches!(state, State::Open { .. })).await;
    }

    /// Takes a frame from a peer. Any frame but an invitation is dropped.
    pub fn offer_frame(&self, frame: Bytes) {
        self.0.modify(|state| {
            let State::Open { others } = state else { return false };
            invitation_in(frame, others).map(|answer| *state = State::Answered(Box::new(answer))).is_some()
        });
    }

    /// Waits for an invitation, and returns the parts of the new member record that the cluster decides.
    pub(crate) async fn wait<R: Runtime>(&self, others: &[String], config: &Config) -> Result<MemberRecord, Fault> {
        let own_urls = config.peer_urls.join(",");
        info!("waiting for the cluster's leader to call at {own_urls}");
        self.set(State::Open { others: others.to_vec() });
        let answer =
            self.0.wait_for(|state| if let State::Answered(answer) = state { Some((**answer).clone()) } else { None });
        let answer = within::<R, _>(config.timing.invitation(), answer).await;
        self.set(State::Shut);
        answer.unwrap_or(Err(Fault::NotInvited(own_urls)))
    }

    fn set(&self, new: State) {
        self.0.modify(|state| {
            *state = new;
            true
        });
    }
}

fn invitation_in(frame: Bytes, others: &[String]) -> Option<Result<MemberRecord, Fault>> {
    let frame = Frame::decode(frame).ok().filter(|frame| frame.is_compatible() && frame.is_well_formed())?;
    // Only the leader can invite: another member may still think that this address belongs to a removed member.
    let Some(Body::Hello(mut hello)) = frame.body.filter(|body| matches!(body, Body::Hello(hello) if hello.leads))
    else {
        return None;
    };
    let membership = hello.membership.filter(|membership| membership.member(MemberId(frame.to)).is_some())?;
    let is_named =
        |member: &MemberInfo| member.id != frame.to && member.peer_urls.iter().any(|url| others.contains(url));
    if !others.is_empty() && !membership.members.iter().any(is_named) {
        return None;
    }
    if hello.peer_folders.contains_key(&frame.to) {
        return Some(Err(Fault::Wiped(frame.from)));
    }
    hello.peer_folders.insert(frame.from, frame.folder_id);
    let Introduction { key, mut peer_keys, cluster_version, .. } = frame.introduction.unwrap_or_default();
    peer_keys.extend(key.map(|key| (frame.from, key)));
    Some(Ok(MemberRecord {
        cluster_id: frame.cluster_id,
        member_id: frame.to,
        membership: Some(membership),
        membership_index: hello.membership_index,
        peer_folders: hello.peer_folders,
        peer_keys,
        cluster_version,
        peer_states: hello.progress.unwrap_or_default().peer_states,
        machine: hello.machine,
        ..MemberRecord::default()
    }))
}
