//! Compares the members' data. Checksums catch what a disk does; this catches what a bug or bad memory has done.

use std::collections::BTreeMap;
use std::time::Duration;

use futures_util::future::{join, join_all};
use prost::Message;
use tracing::{error, info};

use super::Node;
use crate::core::comparison::{Verdict, judge};
use crate::core::error::ApiError;
use crate::core::proto::etcd::alarm_request::AlarmAction;
use crate::core::proto::etcd::{AlarmRequest, AlarmType};
use crate::core::proto::store::{AuditAnswer, AuditQuery, MemberDiffers, PeerQuery, command::Action, peer_query};
use crate::core::proto::znode::command::Kind;
use crate::core::store::{Store, View};
use crate::core::{MemberId, Term};
use crate::engine::env::Runtime;
use crate::engine::fault::Fault;

/// The slowest that a member is expected to read its data.
const HASHED_BYTES_PER_SECOND_MIN: u64 = 10 << 20;
/// As in etcd, the alarm names no member when there is no majority to go by.
const UNKNOWN_MEMBER: MemberId = 0;
/// Members rest at least this many times as long as their last hash took.
const REST_FACTOR: u32 = 50;
/// An alarm that stops all members waits for this many comparisons, in case one more member can settle it.
const UNDECIDED_ROUNDS: u32 = 3;

/// The members that CORRUPT names, where calls can see them without waiting for the state.
#[derive(Clone, Default, PartialEq)]
pub struct Suspects {
    members: Vec<MemberId>,
    /// For each member, the last of its processes that was found to differ.
    pub processes: BTreeMap<MemberId, u64>,
}

impl Suspects {
    pub fn follow(&mut self, store: &Store) {
        let named = store.alarms().list(AlarmType::Corrupt).into_iter().map(|alarm| alarm.member_id);
        // An alarm that stops all members is the store's to enforce, with etcd's error.
        self.members = named.filter(|_| !store.alarms().stops_all()).collect();
    }
}

impl<R: Runtime> Node<R> {
    /// The code makes clients try another member.
    pub(super) fn check_not_suspect(&self) -> Result<(), ApiError> {
        if self.0.suspects.borrow().members.contains(&self.engine().id()) {
            return Err(ApiError::Unavailable("the alarm CORRUPT names this member, so use another"));
        }
        Ok(())
    }

    /// A suspect still renews leases, and lets an operator log in and disarm its alarm.
    pub(super) fn check_may_answer(&self, action: &Action) -> Result<(), ApiError> {
        match action {
            Action::Alarm(_) | Action::Login(_) | Action::LeaseRenew(_) => Ok(()),
            _ => self.check_not_suspect(),
        }
    }

    /// Its data must not stay, since it could lead and pass that on in a snapshot.
    pub(super) async fn repair_if_found_to_differ(self) -> Result<(), Fault> {
        let id = self.engine().id();
        self.0.suspects.wait_until(|suspects| suspects.processes.get(&id) == Some(&self.0.process_id)).await;
        self.engine().hand_over().await;
        Err(Fault::Diverged("data"))
    }

    /// A comparison also follows soon after any member's start, when its data has come from a disk.
    pub(super) async fn run_audits(self, interval: Duration) -> Result<(), Fault> {
        let (engine, soon) = (self.engine(), interval.min(5 * self.engine().config().timing.election));
        let (mut last, mut rest, mut starts, mut undecided) = (R::now(), Duration::ZERO, None, 0);
        loop {
            R::sleep(soon).await;
            let has_news = undecided > 0 || starts != Some(engine.starts_applied());
            let is_due = R::now() >= last + rest && (has_news || R::now() >= last + interval);
            // Until version 2, a member that differs could be stopped only together with all others.
            let Some(term) = engine.leading_term().filter(|_| is_due && engine.cluster_version() >= 2) else {
                continue;
            };
            let starts_before = engine.starts_applied();
            let Some(round) = self.collect_hashes(term).await else { continue };
            (last, rest, starts) = (R::now(), round.took * REST_FACTOR, Some(starts_before));
            let verdict = round.verdict();
            undecided = if verdict == Verdict::Undecided { undecided + 1 } else { 0 };
            if undecided == 0 || undecided >= UNDECIDED_ROUNDS {
                self.act_on(term, verdict, &round).await;
            } else {
                rest = Duration::ZERO;
            }
        }
    }

    pub(super) async fn hash_for_leader(&self, peer_query: AuditQuery) -> Option<AuditAnswer> {
        self.catch_up(false).await.ok()?;
        self.hash_of(self.read(|store| Ok(store.view().clone())).await.ok()?, peer_query).await
    }

    async fn hash_of(&self, view: View, peer_query: AuditQuery) -> Option<AuditAnswer> {
        let znodes = match peer_query.znode_mark {
            0 => None,
            mark => Some(self.engine().read(|keyspace| keyspace.take_marked(mark)).await.ok()??),
        };
        let (keys, znode_hash) =
            R::blocking(move || (view.hash(peer_query.revision), znodes.map_or(0, |image| image.hash()))).await;
        self.engine().release_log_pages().await;
        let (key_hash, compacted) = match self.verdict(keys) {
            Ok(keys) => (keys.hash, keys.compact_revision),
            // It has applied all that the leader had, so it has not counted the same revisions.
            Err(ApiError::FutureRevision) => (0, peer_query.compacted),
            Err(_) => return None,
        };
        Some(AuditAnswer { key_hash, compacted, znode_hash, process: self.0.process_id })
    }

    /// Znodes have no history, so all members set theirs aside at one point of the log.
    async fn mark_znodes(&self, term: Term) -> Option<u64> {
        if self.read(|store| Ok(store.znodes().zxid())).await.ok()? == 0 {
            return Some(0);
        }
        let mark = R::random().max(1);
        self.propose_as_leader(term, Kind::AuditMark(mark).into()).await.then_some(mark)
    }

    /// Members that do not answer, or have compacted meanwhile, are left for the next time.
    async fn collect_hashes(&self, term: Term) -> Option<Round> {
        let engine = self.engine();
        let membership = engine.applied().membership.filter(|membership| membership.member_entries.len() > 1)?;
        let znode_mark = self.mark_znodes(term).await?;
        let (view, size_bytes) = self.read(|store| Ok((store.view().clone(), store.size_bytes()))).await.ok()?;
        let (revision, compacted) = (view.revision(), view.compacted());
        let peer_query = AuditQuery { revision, znode_mark, compacted };
        let asked = PeerQuery { kind: Some(peer_query::Kind::Audit(peer_query)) };
        let patience = engine.config().timing.request() + Duration::from_secs(size_bytes / HASHED_BYTES_PER_SECOND_MIN);
        let peers =
            membership.member_entries.iter().map(|member_entry| member_entry.id).filter(|&id| id != engine.id());
        let theirs = join_all(peers.map(async |peer| {
            let answer = engine.ask(peer, asked.encode_to_vec().into(), patience).await?;
            Some((peer, AuditAnswer::decode(answer).ok().filter(|answer| answer.compacted == compacted)?))
        }));
        let began = R::now();
        let (theirs, (own, took)) =
            join(theirs, async { (self.hash_of(view, peer_query).await, R::now() - began) }).await;
        let answers = theirs.into_iter().flatten().chain([(engine.id(), own?)]).collect();
        Some(Round { revision, answers, voters: membership.voters().collect(), took })
    }

    async fn act_on(&self, term: Term, verdict: Verdict, Round { revision, answers, .. }: &Round) {
        let alarm_for_all = |action: AlarmAction| {
            let alarm =
                AlarmRequest { action: action.into(), member_id: UNKNOWN_MEMBER, alarm: AlarmType::Corrupt.into() };
            self.propose_as_leader(term, Action::Alarm(alarm))
        };
        let all_are_stopped = self.read(|store| Ok(store.alarms().stops_all())).await == Ok(true);
        match verdict {
            Verdict::Agreed => info!(revision, members = answers.len(), "the members' data agrees"),
            Verdict::Undecided if all_are_stopped => {}
            Verdict::Undecided => {
                error!(
                    revision,
                    "the members' data differs and no majority agrees, so CORRUPT stops all: {answers:x?}"
                );
                alarm_for_all(AlarmAction::Activate).await;
            }
            Verdict::Differing(members) => {
                let named = join_all(members.into_iter().map(|member| {
                    error!(revision, "the data of {member:x} differs, so CORRUPT is raised for it: {answers:x?}");
                    let differs = MemberDiffers { member, process: answers[&member].process };
                    self.propose_as_leader(term, Action::MemberDiffers(differs))
                }));
                // All at once, since a leader that is named hands over, and can then propose no more.
                join(named, async { all_are_stopped && alarm_for_all(AlarmAction::Deactivate).await }).await;
            }
        }
    }
}

struct Round {
    revision: i64,
    answers: BTreeMap<MemberId, AuditAnswer>,
    voters: Vec<MemberId>,
    /// How long the leader's own hash took.
    took: Duration,
}

impl Round {
    fn verdict(&self) -> Verdict {
        let hashes = self.answers.iter().map(|(&id, answer)| (id, (answer.key_hash, answer.znode_hash)));
        judge(&Vec::from_iter(hashes), &self.voters)
    }
}
