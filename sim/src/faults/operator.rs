//! A simulated operator who changes the membership, transfers leadership and raises alarms during the fault phase.

use std::collections::BTreeSet;
use std::time::Duration;

use quorate_engine::config::Bootstrap;
use quorate_log::MemberId;
use quorate_log::proto::raft::MemberInfo;
use quorate_remote::OwnedTask;
use quorate_state::proto::etcd::alarm_request::AlarmAction;
use quorate_state::proto::etcd::*;

use crate::cluster;
use crate::cluster::member_hosts::{host_of, peer_url};
use crate::cluster::{Clients, member_hosts};
use crate::dice::Dice;
use crate::env::Host;
use crate::env::runtime::{Sim, dice, pause_for};
use crate::probes::client_of;
use crate::workload::{Call, Workload};

const MISTYPED_URL: &str = "http://hots:2380";

/// Makes random membership changes, leadership transfers and alarm calls.
#[derive(Default)]
pub struct Operator {
    /// Every member whose removal was requested. A removal that was not acknowledged may still take effect.
    asked_to_remove: BTreeSet<MemberId>,
}

pub fn alarm(action: AlarmAction) -> Call {
    Call::Alarm(alarm_request(action))
}

pub fn alarm_request(action: AlarmAction) -> AlarmRequest {
    AlarmRequest { action: action.into(), member_id: 1, alarm: AlarmType::Nospace.into() }
}

/// Keeps disarming the operator's alarm, since a call to raise it can take effect long after its client has given up.
pub fn keep_disarming(workload: Workload<Clients>) -> OwnedTask {
    OwnedTask::spawn::<Sim>(async move {
        loop {
            pause_for(Duration::from_secs(1)).await;
            client_of(&workload, cluster::leader().unwrap_or(0)).call(alarm(AlarmAction::Deactivate)).await.ok();
        }
    })
}

impl Operator {
    pub async fn work(&mut self, workload: &Workload<Clients>) {
        let mut dice = Dice::new(dice(|dice| dice.roll()));
        let rest = Duration::from_millis(dice.pick(&[100, 700, 2000]));
        loop {
            pause_for(dice.around(rest)).await;
            let members = member_hosts::membership().members;
            let call = sparing_last_founder(draw(&mut dice, &members), &members);
            let anyone = host_of(&dice.pick(&members)).unwrap_or(0);
            let asked = if matches!(call, Call::MoveLeader(_)) { cluster::leader().unwrap_or(anyone) } else { anyone };
            if let Call::Remove(request) = &call {
                self.asked_to_remove.insert(MemberId(request.id));
            }
            let raises_alarm = matches!(call, Call::Alarm(_));
            client_of(workload, asked).call(call).await.ok();
            if raises_alarm {
                pause_for(dice.millis(0..500)).await;
                client_of(workload, asked).call(alarm(AlarmAction::Deactivate)).await.ok();
            }
        }
    }

    /// Whether a removal that was requested could still take effect.
    pub fn may_yet_remove_a_member(&self) -> bool {
        member_hosts::membership().members.iter().any(|member| self.asked_to_remove.contains(&member.id()))
    }

    /// Whether `hosts` hold a quorum of each membership that could still come into force.
    pub fn is_quorum(&self, hosts: &[Host]) -> bool {
        let members = member_hosts::membership().members;
        let (learners, voters): (Vec<_>, Vec<_>) = members.iter().partition(|member| member.learner);
        let is_in = |member: &&MemberInfo| host_of(member).is_some_and(|host| hosts.contains(&host));
        // In the worst case, every learner outside `hosts` is promoted, and every requested removal inside happens.
        let outside =
            learners.iter().filter(|member| host_of(member).is_some()).chain(&voters).filter(|member| !is_in(member));
        let staying =
            voters.iter().copied().filter(is_in).filter(|member| !self.asked_to_remove.contains(&member.id()));
        let outside = outside.count();
        outside == 0 || staying.count() > outside
    }
}

/// Follows the manual: a founder that has never reached a peer is removed before the last founder that it could trust.
fn sparing_last_founder(call: Call, members: &[MemberInfo]) -> Call {
    let has_reached_a_peer = |member: &MemberInfo| {
        let host = host_of(member)?;
        let is_founder = cluster::machine(host, |machine| {
            machine.member_id == member.id()
                && !machine.wiped
                && matches!(machine.config.bootstrap, Bootstrap::Found(_))
        });
        is_founder.then(|| cluster::disk(host).stored_record().is_some_and(|record| !record.peer_folders.is_empty()))
    };
    let founder = |reached| members.iter().find(|member| has_reached_a_peer(member) == Some(reached));
    match (call, founder(true).zip(founder(false))) {
        (Call::Remove(request), Some((spared, absent))) if request.id == spared.id => {
            Call::Remove(MemberRemoveRequest { id: absent.id })
        }
        (call, _) => call,
    }
}

fn draw(dice: &mut Dice, members: &[MemberInfo]) -> Call {
    let free: Vec<Host> = cluster::hosts().filter(|&host| member_hosts::member_on(host).is_none()).collect();
    let learners: Vec<&MemberInfo> = members.iter().filter(|member| member.learner).collect();
    let member = dice.pick(members);
    let useless = members
        .iter()
        .find(|member| host_of(member).is_none_or(|host| cluster::machine(host, |machine| machine.wiped)));
    match (dice.below(20), host_of(&member)) {
        (0..6, _) if !free.is_empty() => {
            let url = if dice.percent(10) {
                dice.pick(&[MISTYPED_URL, MISTYPED_URL, "hots"]).to_owned()
            } else {
                peer_url(dice.pick(&free), 0)
            };
            Call::Add(MemberAddRequest { peer_ur_ls: vec![url], is_learner: dice.percent(30) })
        }
        (6..9, _) if !learners.is_empty() => Call::Promote(MemberPromoteRequest { id: dice.pick(&learners).id }),
        (9..13, _) if members.len() > 3 || dice.percent(40) => {
            Call::Remove(MemberRemoveRequest { id: useless.unwrap_or(&member).id })
        }
        (13..15, Some(host)) => {
            Call::Update(MemberUpdateRequest { id: member.id, peer_ur_ls: vec![peer_url(host, dice.within(0..3))] })
        }
        (15..17, _) => Call::MoveLeader(MoveLeaderRequest { target_id: member.id }),
        (17, _) => alarm(AlarmAction::Activate),
        // Slips: a member that does not exist, one that votes already, and a URL that is taken.
        (18, _) => match dice.below(3) {
            0 => Call::Promote(MemberPromoteRequest { id: member.id ^ 1 }),
            1 => Call::Promote(MemberPromoteRequest { id: member.id }),
            _ => Call::Add(MemberAddRequest { peer_ur_ls: member.peer_urls, is_learner: true }),
        },
        _ => Call::Members(MemberListRequest { linearizable: true }),
    }
}
