//! Checks the membership changes in the committed log, and what clients were told about them.

use std::collections::BTreeSet;
use std::time::Duration;

use quorate_log::MemberId;
use quorate_log::proto::raft::Membership;
use quorate_state::proto::etcd::Member;

use super::{Violation, violation};
use crate::workload::{Answer, Call, History, Operation};

const CHECKER: &str = "membership";

/// The membership checker, with every membership in the committed log.
#[derive(Default)]
pub struct Members {
    pub current: Membership,
    pub removed: BTreeSet<MemberId>,
    /// Every membership so far, with the time when it was first applied.
    pub past: Vec<(Membership, Duration)>,
    /// Set if the next change comes from `--force-new-cluster`, which may change several members at once.
    pub forced: bool,
}

impl Members {
    pub fn handle_applied(&mut self, new: &Membership, now: Duration) -> Result<(), (&'static str, String)> {
        let old = std::mem::replace(&mut self.current, new.clone());
        self.past.push((new.clone(), now));
        self.removed.extend(old.members.iter().map(|member| member.id()).filter(|&id| new.member(id).is_none()));
        let ids: BTreeSet<_> = old.members.iter().chain(&new.members).map(|member| member.id()).collect();
        let problem = if ids.iter().filter(|&&id| old.member(id) != new.member(id)).count() > 1
            && !std::mem::take(&mut self.forced)
        {
            "several members changed at once"
        } else if new.voters().any(|id| old.member(id).is_none()) {
            "a voter was never a learner"
        } else if new.members.iter().any(|member| self.removed.contains(&member.id())) {
            "a removed member came back"
        } else {
            return Ok(());
        };
        Err((CHECKER, format!("{problem}: {old:x?} became {new:x?}")))
    }

    /// Checks that each acknowledged change and each linearizable list matches a membership in force during the call.
    pub fn judge(&self, history: &History) -> Result<(), Violation> {
        for (at, operation) in history.operations.iter().enumerate() {
            let first = self.past.partition_point(|&(_, since)| since < operation.began).saturating_sub(1);
            let mut in_force = self.past[first..].iter().take_while(|&&(_, since)| since <= operation.ended);
            if shows_in(operation, &self.current).is_some()
                && !in_force.any(|(then, _)| shows_in(operation, then) == Some(true))
            {
                return violation(CHECKER, history, &[at], "no membership of that time fits the answer".to_owned());
            }
        }
        Ok(())
    }
}

/// Whether `membership` matches the operation's response. `None` if the operation says nothing about members.
fn shows_in(operation: &Operation, membership: &Membership) -> Option<bool> {
    Some(match (&operation.call, operation.result.as_ref().ok()?) {
        (_, Answer::Add(added)) => membership.member(MemberId(added.member.as_ref()?.id)).is_some(),
        (Call::Remove(request), _) => membership.member(MemberId(request.id)).is_none(),
        (Call::Promote(request), _) => membership.member(MemberId(request.id)).is_some_and(|member| !member.learner),
        (Call::Update(request), _) => {
            membership.member(MemberId(request.id)).is_some_and(|member| member.peer_urls == request.peer_ur_ls)
        }
        (Call::Members(request), Answer::Members(list)) if request.linearizable => {
            let listed =
                list.members.iter().map(|Member { id, peer_ur_ls, is_learner, .. }| (id, peer_ur_ls, is_learner));
            listed.eq(membership.members.iter().map(|member| (&member.id, &member.peer_urls, &member.learner)))
        }
        _ => return None,
    })
}
