//! The comparison of members' data. Checksums catch disk faults; this catches the effects of bugs and bad memory.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{join, join_all};
use prost::Message;
use quorate_engine::fault::Fault;
use quorate_log::{MemberId, Term};
use quorate_rt::Runtime;
use quorate_state::Revision;
use quorate_state::cluster::comparison::{Verdict, judge};
use quorate_state::error::ApiError;
use quorate_state::keys::View;
use quorate_state::proto::etcd::alarm_request::AlarmAction;
use quorate_state::proto::etcd::{AlarmRequest, AlarmType};
use quorate_state::proto::store::command::Action;
use quorate_state::proto::store::{HashAnswer, HashQuery, MemberDiffers, PeerQuery, peer_query};
use tracing::{error, info};

use crate::member::Member;
use crate::member::proposer::Proposer;

/// The slowest rate at which a member is expected to hash its data. It sets the time limit for an answer.
const HASHED_BYTES_PER_SECOND_MIN: u64 = 10 << 20;
/// As in etcd, the alarm names no member when there is no majority to go by.
const UNKNOWN_MEMBER: MemberId = MemberId(0);
/// The pause between comparisons is at least this many times as long as the leader's last hash took.
const REST_FACTOR: u32 = 50;
/// How many comparisons in a row must be undecided before CORRUPT stops all members. One more member's answer may yet
/// settle it.
const UNDECIDED_ROUNDS: u32 = 3;

/// Compares the members' data, and repairs this member if its own differs.
#[derive(Clone)]
pub struct Comparison<R: Runtime> {
    pub(crate) member: Arc<Member<R>>,
    pub(crate) proposer: Arc<Proposer<R>>,
    /// A random id that distinguishes this start of the member from its other starts.
    pub(crate) process_id: u64,
}

impl<R: Runtime> Comparison<R> {
    /// Waits until this member is found to differ, then transfers leadership and fails, which starts a repair. The data
    /// must go, since the member could lead and pass it on in a snapshot.
    pub(crate) async fn repair_if_found_to_differ(self) -> Result<(), Fault> {
        let id = self.member.engine().id();
        self.member.suspects.wait_until(|suspects| suspects.processes.get(&id) == Some(&self.process_id)).await;
        self.member.engine().transfer_leadership().await;
        Err(Fault::Diverged("data"))
    }

    /// While this member leads, compares the members every `interval`, and also soon after any member starts, since
    /// that member's data has just been loaded from disk.
    pub(crate) async fn run(self, interval: Duration) -> Result<(), Fault> {
        let (engine, soon) = (self.member.engine(), interval.min(5 * self.member.engine().config().timing.election));
        let (mut last, mut rest, mut starts, mut undecided) = (R::now(), Duration::ZERO, None, 0);
        loop {
            R::sleep(soon).await;
            let has_news = undecided > 0 || starts != Some(engine.starts_applied());
            let is_due = R::now() >= last + rest && (has_news || R::now() >= last + interval);
            // Before cluster version 2, a member that differs could be stopped only together with all others.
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

    pub(crate) async fn hash_for_leader(&self, query: HashQuery) -> Option<HashAnswer> {
        self.member.catch_up(false).await.ok()?;
        self.hash_of(self.member.read(|store| Ok(store.view().clone())).await.ok()?, query).await
    }

    async fn hash_of(&self, view: View, query: HashQuery) -> Option<HashAnswer> {
        let marked = self.member.engine().read(|state| state.take_marked(query.mark)).await.ok()??;
        let releaser = self.member.engine().page_releaser();
        let (keys, marked_hash) = R::blocking(move || {
            (view.hash_noting_reads(Revision(query.revision), releaser), marked.hash(query.cluster_version))
        })
        .await;
        self.member.engine().release_pages().await;
        let (key_hash, compacted) = match self.member.verdict(keys) {
            Ok(keys) => (keys.hash, keys.compact_revision),
            // This member has applied all that the leader had, so a missing revision means that its data differs.
            Err(ApiError::FutureRevision) => (0, query.compacted),
            Err(_) => return None,
        };
        Some(HashAnswer { key_hash, compacted, marked_hash: marked_hash.ok()?, process: self.process_id })
    }

    /// Collects the members' hashes. Members that do not answer, or have compacted meanwhile, are left out this round.
    async fn collect_hashes(&self, term: Term) -> Option<Round> {
        let engine = self.member.engine();
        let membership = engine.applied().membership.filter(|membership| membership.members.len() > 1)?;
        // Only keys have history, so a mark in the log has all members freeze the other sections at the same point.
        let mark = R::random();
        self.proposer.propose_as_leader(term, Action::ComparisonMark(mark)).await.then_some(())?;
        let (view, size_bytes) = self.member.read(|store| Ok((store.view().clone(), store.size_bytes()))).await.ok()?;
        let (revision, compacted) = (view.revision(), view.compacted());
        let query =
            HashQuery { revision: revision.0, mark, compacted: compacted.0, cluster_version: engine.cluster_version() };
        let asked = PeerQuery { kind: Some(peer_query::Kind::Hash(query)) };
        let time_limit =
            engine.config().timing.request() + Duration::from_secs(size_bytes / HASHED_BYTES_PER_SECOND_MIN);
        let peers = membership.members.iter().map(|member| member.id()).filter(|&id| id != engine.id());
        let theirs = join_all(peers.map(async |peer| {
            let answer = engine.ask(peer, asked.encode_to_vec().into(), time_limit).await?;
            Some((peer, HashAnswer::decode(answer).ok().filter(|answer| compacted == answer.compacted)?))
        }));
        let began = R::now();
        let (theirs, (own, took)) = join(theirs, async { (self.hash_of(view, query).await, R::now() - began) }).await;
        let answers = theirs.into_iter().flatten().chain([(engine.id(), own?)]).collect();
        Some(Round { revision, answers, voters: membership.voters().collect(), took })
    }

    async fn act_on(&self, term: Term, verdict: Verdict, Round { revision, answers, .. }: &Round) {
        let alarm_for_all = |action: AlarmAction| {
            let alarm =
                AlarmRequest { action: action.into(), member_id: UNKNOWN_MEMBER.0, alarm: AlarmType::Corrupt.into() };
            self.proposer.propose_as_leader(term, Action::Alarm(alarm))
        };
        let all_are_stopped = self.member.read(|store| Ok(store.alarms().stops_all())).await == Ok(true);
        match verdict {
            Verdict::Agreed => info!(revision = revision.0, members = answers.len(), "the members' data agrees"),
            Verdict::Undecided if all_are_stopped => {}
            Verdict::Undecided => {
                error!(
                    revision = revision.0,
                    "the members' data differs and no majority agrees, so CORRUPT stops all: {answers:x?}"
                );
                alarm_for_all(AlarmAction::Activate).await;
            }
            Verdict::Differing(members) => {
                let named = join_all(members.into_iter().map(|member| {
                    error!(
                        revision = revision.0,
                        "the data of {member:x} differs, so CORRUPT is raised for it: {answers:x?}"
                    );
                    let differs = MemberDiffers { member: member.0, process: answers[&member].process };
                    self.proposer.propose_as_leader(term, Action::MemberDiffers(differs))
                }));
                // Propose all at once: a leader that is named transfers its leadership, and can then propose no more.
                join(named, async { all_are_stopped && alarm_for_all(AlarmAction::Deactivate).await }).await;
            }
        }
    }
}

struct Round {
    revision: Revision,
    answers: BTreeMap<MemberId, HashAnswer>,
    voters: Vec<MemberId>,
    /// How long the leader's own hash took.
    took: Duration,
}

impl Round {
    fn verdict(&self) -> Verdict {
        let hashes = self.answers.iter().map(|(&id, answer)| (id, (answer.key_hash, answer.marked_hash)));
        judge(&Vec::from_iter(hashes), &self.voters)
    }
}
