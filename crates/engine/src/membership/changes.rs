//! Membership changes: any member forwards one to the leader, which makes it if the rules allow.

use quorate_log::MemberId;
use quorate_log::membership::changes::{Change, MemberHealth};
use quorate_log::proto::peer::{ChangeRefusal, Done, MemberChange, reply, request};
use quorate_log::proto::raft::LogId;
use quorate_rt::task::{unless, within};
use quorate_rt::{Lane, Runtime};
use tracing::info;

use crate::fault::Fault;
use crate::machine::StateMachine;
use crate::{Engine, Unavailable};

/// A learner that lags by more than this would hold up commits if it had a vote.
const LAG_BYTES_MAX: u64 = 4 << 20;

impl<R: Runtime, M: StateMachine> Engine<R, M> {
    /// Changes the membership. Resolves once this member has applied the change, which takes effect at most once.
    pub async fn change_members(&self, change: Change) -> Result<Result<(), ChangeRefusal>, Unavailable> {
        let halt = &self.shared.halt;
        let changed = within::<R, _>(self.shared.config.timing.request(), self.retry_change(&change));
        match unless(halt.requested(), changed).await {
            Some(Some(Ok(verdict))) => Ok(verdict),
            _ if change == Change::Remove(self.id().0) && self.is_removed() => Ok(Ok(())),
            Some(failed) => failed.unwrap_or(Err(Unavailable::Timeout)),
            None => Err(Unavailable::Stopped),
        }
    }

    pub fn is_removed(&self) -> bool {
        matches!(self.shared.halt.reason(), Some(Err(Fault::Removed)))
    }

    async fn retry_change(&self, change: &Change) -> Result<Result<(), ChangeRefusal>, Unavailable> {
        // `in_doubt` is the base membership of an attempt whose outcome is unknown.
        let (mut in_doubt, mut was_absent) = (None, false);
        loop {
            self.linearize().await?;
            let applied = self.applied();
            let base = applied.membership_id;
            let made = applied.membership.is_some_and(|membership| change.is_applied_in(&membership));
            // Even an attempt that was refused may have taken effect, if its frame was delivered twice.
            if made && was_absent {
                return Ok(Ok(()));
            } else if in_doubt.is_some_and(|tried_on| tried_on != base) {
                // The change may have been made and then undone.
                return if made { Ok(Ok(())) } else { Err(Unavailable::Timeout) };
            }
            was_absent |= !made;
            let asked = MemberChange { base, change: Some(change.clone()) };
            let reply = match self.shared.status.wait_for(|status| status.leader).await {
                leader if leader == self.id() => self.answer_member_change(asked).await,
                leader => self.shared.ask(leader, Lane::Control, request::Kind::MemberChange(asked)).await.ok(),
            };
            match reply {
                Some(reply::Kind::Done(_)) => return self.linearize().await.map(Ok).or(Err(Unavailable::Timeout)),
                Some(reply::Kind::ChangeRefusal(refusal)) => match ChangeRefusal::try_from(refusal) {
                    Ok(refusal) if refusal != ChangeRefusal::Busy && in_doubt.is_none() => return Ok(Err(refusal)),
                    _ => {}
                },
                _ => in_doubt = Some(base),
            }
            R::sleep(self.shared.config.timing.heartbeat / 2).await;
        }
    }

    /// Makes a membership change as the leader. Returns `None` if it may or may not take effect.
    pub(crate) async fn answer_member_change(&self, asked: MemberChange) -> Option<reply::Kind> {
        let made =
            within::<R, _>(self.shared.config.timing.request(), self.make(asked.base?, &asked.change?)).await??;
        Some(made.map_or_else(|refusal| reply::Kind::ChangeRefusal(refusal.into()), |()| reply::Kind::Done(Done {})))
    }

    async fn make(&self, base: LogId, change: &Change) -> Option<Result<(), ChangeRefusal>> {
        let applied = self.applied();
        if matches!(change, Change::Add(member) if applied.removed.contains(&member.id)) {
            return None;
        }
        let current =
            applied.membership.filter(|_| applied.membership_id == Some(base) && self.leading_term().is_some());
        let rules = self.shared.config.member_rules;
        let new = match current
            .ok_or(ChangeRefusal::Busy)
            .and_then(|old| change.applied_to(&old, rules, &self.member_health()))
        {
            Ok(new) => new,
            Err(refusal) => return Some(Err(refusal)),
        };
        if new.member(self.id()).is_none() {
            // A leader leaves its own removal to its successor, so the cluster is never led by a non-member or left
            // waiting for an election.
            // A new leader first lets other changes through. Otherwise two members that are both to be removed would
            // pass the leadership back and forth, and nothing would commit.
            if R::now() >= *self.shared.leading_since.lock() + 5 * self.shared.config.timing.heartbeat {
                self.transfer_leadership().await;
            }
            return Some(Err(ChangeRefusal::Busy));
        }
        let appended = self.raft.append_membership(base, change, new).await;
        if appended == Some(Ok(())) {
            info!("changed the members: {change:x?}");
        }
        appended
    }

    /// Which members are healthy, and which have caught up enough to be promoted. A learner also needs its profile in
    /// the log. That has its folder id, without which a later leader might not notice that it was wiped.
    pub(crate) fn member_health(&self) -> MemberHealth {
        let recently = R::now().saturating_sub(self.shared.config.timing.election);
        let able = self.shared.peers.responsive_since(recently).into_iter().chain([self.id()]).collect();
        let (applied, matched) = (self.applied(), self.matched());
        let log = self.shared.storage.wal.log();
        let needed = [applied.membership_id, log.purged()].into_iter().flatten().map(|id| id.index()).max();
        let has_caught_up = |id: &MemberId| {
            matched.get(id).is_some_and(|&index| Some(index) >= needed && log.bytes_from(index + 1) <= LAG_BYTES_MAX)
        };
        MemberHealth {
            able,
            caught_up: applied.profiles.iter().map(|profile| profile.id()).filter(has_caught_up).collect(),
        }
    }

    /// Promotes the learners that were added as voters, whichever leader added them.
    pub(crate) async fn run_promotions(self) -> Result<(), Fault> {
        let shared = &self.shared;
        loop {
            shared.status.wait_until(|status| status.leader == Some(shared.id)).await;
            let applied = self.applied();
            let members = applied.membership.into_iter().flat_map(|membership| membership.members);
            for member in members.filter(|member| member.learner && member.to_promote) {
                let promotion = MemberChange { base: applied.membership_id, change: Some(Change::Promote(member.id)) };
                self.answer_member_change(promotion).await;
            }
            R::sleep(2 * shared.config.timing.heartbeat).await;
        }
    }
}
