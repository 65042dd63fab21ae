//! Checks Raft's safety properties, from the entries that members apply and the frames that they send.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use bytes::Bytes;
use quorate_log::proto::peer::frame::Body;
use quorate_log::proto::peer::{Frame, Reply, Request, reply, request};
use quorate_log::proto::raft::entry::Payload;
use quorate_log::proto::raft::{Entry, LogId, MemberRecord, Vote};
use quorate_log::{LogIndex, MemberId, Term};
use quorate_rt::Event;

use super::members::Members;
use crate::env::Host;

type Verdict = Result<(), (&'static str, String)>;

/// The state of the checkers of Raft's safety properties.
#[derive(Default)]
pub struct Consensus {
    /// Each committed entry, as the first member to apply it saw it, with the time of that apply.
    pub applied: Vec<(Entry, Duration)>,
    /// For each running member, the index that it must apply next. Absent until it applies its first entry.
    next_index: BTreeMap<Host, LogIndex>,
    leaders: BTreeMap<Term, Host>,
    /// The pre-vote requests seen, by sender and call number. Granting one is not binding, so it need not be on disk.
    pre_vote_calls: BTreeSet<(MemberId, u64)>,
    /// The hosts whose stored data has been corrupted. No other host has a reason to repair itself.
    pub corrupted: BTreeSet<Host>,
    /// The hosts whose data folder was replaced by an older copy, until their repair ends.
    pub older_copies: BTreeSet<Host>,
    /// The hosts that have rebuilt a damaged older copy, which is an older copy still.
    pub rebuilt_older_copies: BTreeSet<Host>,
    /// The hosts that have lost a file or the end of one, and have not finished a repair since.
    pub lacking_files: BTreeSet<Host>,
    /// The host whose state a scenario has made to differ from the others'.
    pub altered: Option<Host>,
    pub members: Members,
    /// The last entry of each append that has yet to be answered, by its sender and call number.
    open_appends: BTreeMap<(MemberId, u64), LogId>,
    /// The latest entry that has been acknowledged from each data folder, by the folder's id.
    pub acknowledged: BTreeMap<u64, LogId>,
    /// A checksum of the first snapshot that was taken at each entry, unless snapshots need not be equal.
    pub snapshots: Option<BTreeMap<Option<LogId>, (Host, u32)>>,
    pub last_repair: RepairTimes,
}

/// When the last repair began and finished, and when a leader was first elected after its beginning.
#[derive(Clone, Copy, Default)]
pub struct RepairTimes {
    pub began: Duration,
    pub finished: Duration,
    pub next_election: Option<Duration>,
}

impl Consensus {
    pub fn handle_start(&mut self, host: Host) {
        self.next_index.remove(&host);
    }

    pub fn observe(&mut self, host: Host, event: Event, now: Duration) -> Verdict {
        match event {
            Event::RepairBegun => self.last_repair = RepairTimes { began: now, ..RepairTimes::default() },
            Event::RepairFinished => self.last_repair.finished = now,
            Event::Leading(_) => _ = self.last_repair.next_election.get_or_insert(now),
            _ => {}
        }
        match event {
            Event::Applied(entry) => return self.check_applied(host, entry, now),
            Event::Leading(_) if self.older_copies.contains(&host) => {
                return Err(("abstention", format!("member {host} leads on an older copy of its folder")));
            }
            Event::RepairEnding => _ = (self.older_copies.remove(&host), self.lacking_files.remove(&host)),
            Event::Leading(term) => return self.check_leader(host, term),
            Event::SnapshotTaken(file) => {
                let own = (host, quorate_log::checksum(&[file.bytes()]));
                let first = self.snapshots.as_mut().map_or(own, |all| *all.entry(file.meta().last).or_insert(own));
                // A fault may have struck the new file already.
                if first.1 != own.1 && !self.corrupted.contains(&host) && !self.corrupted.contains(&first.0) {
                    return Err((
                        "equal snapshots",
                        format!("members {} and {host} differ in {}", first.0, file.name()),
                    ));
                }
            }
            Event::SnapshotInstalled(index) => _ = self.next_index.insert(host, index + 1),
            Event::RepairBegun if !self.corrupted.contains(&host) => {
                return Err((
                    "no damage without cause",
                    format!("member {host} found damage, and nothing had been corrupted"),
                ));
            }
            _ => {}
        }
        Ok(())
    }

    /// Checks a frame that `host` sends. `stored` reads the sender's member record as a power cut would leave it.
    pub fn check_frame(&mut self, host: Host, frame: &Frame, stored: impl FnOnce() -> Option<MemberRecord>) -> Verdict {
        self.check_acknowledgements(host, frame)?;
        match &frame.body {
            Some(Body::Request(request)) => match &request.kind {
                Some(request::Kind::Append(append)) => self.check_leader(host, append.vote.unwrap_or_default().term()),
                Some(request::Kind::RequestVote(vote_request)) if vote_request.pre_vote => {
                    self.pre_vote_calls.insert((frame.from(), frame.call));
                    check_vote(host, None, stored())
                }
                // A candidate may request votes before its own vote is on disk.
                Some(request::Kind::RequestVote(_)) => check_vote(host, None, stored()),
                _ => Ok(()),
            },
            Some(Body::Reply(reply)) => match &reply.kind {
                Some(reply::Kind::RequestVoteReply(result)) if result.granted && self.older_copies.contains(&host) => {
                    Err(("abstention", format!("member {host} voted on an older copy of its folder")))
                }
                Some(reply::Kind::RequestVoteReply(result)) if result.granted => {
                    let binding = !self.pre_vote_calls.contains(&(frame.to(), frame.call));
                    check_vote(host, result.vote.filter(|_| binding), stored())
                }
                _ => Ok(()),
            },
            _ => Ok(()),
        }
    }

    /// Checks that a member takes part in an election only with every committed entry that it has acknowledged.
    fn check_acknowledgements(&mut self, host: Host, frame: &Frame) -> Verdict {
        let last = match &frame.body {
            Some(Body::Request(Request { kind: Some(request::Kind::Append(append)) })) => {
                self.open_appends.extend(append.entries.last().map(|last| ((frame.from(), frame.call), last.id())));
                return Ok(());
            }
            Some(Body::Reply(Reply { kind: Some(reply::Kind::Done(_)) })) => {
                if let Some(id) = self.open_appends.remove(&(frame.to(), frame.call)) {
                    let latest = self.acknowledged.entry(frame.folder_id).or_insert(id);
                    *latest = id.max(*latest);
                }
                return Ok(());
            }
            Some(Body::Request(Request { kind: Some(request::Kind::RequestVote(asked)) })) => asked.last,
            Some(Body::Reply(Reply { kind: Some(reply::Kind::RequestVoteReply(reply)) })) if reply.granted => {
                reply.last
            }
            _ => return Ok(()),
        };
        let is_committed =
            |id: &&LogId| self.applied.get(id.index as usize).is_some_and(|(entry, _)| entry.id() == **id);
        match self.acknowledged.get(&frame.folder_id).filter(is_committed) {
            Some(&owed) if last < Some(owed) && !self.older_copies.contains(&host) => {
                Err(("kept acknowledgements", format!("member {host} acknowledged {owed:?}, and votes with {last:?}")))
            }
            _ => Ok(()),
        }
    }

    fn check_leader(&mut self, host: Host, term: Term) -> Verdict {
        match *self.leaders.entry(term).or_insert(host) {
            first if first == host => Ok(()),
            first => Err(("one leader per term", format!("members {first} and {host} both lead term {term}"))),
        }
    }

    fn check_applied(&mut self, host: Host, entry: &Entry, now: Duration) -> Verdict {
        let disagreement = |message| Err(("agreement", message));
        if let Some(next) = self.next_index.insert(host, entry.index() + 1).filter(|&next| next != entry.index()) {
            return disagreement(format!("member {host} applied entry {} in place of {next}", entry.index()));
        }
        match self.applied.get(entry.index as usize) {
            Some((first, _)) if first == entry => {}
            Some((first, _)) => {
                let (index, term, first_term) = (entry.index(), entry.term(), first.term());
                return disagreement(format!(
                    "member {host} applied another entry {index} (term {term}) than was applied before (term {first_term})"
                ));
            }
            None if entry.index as usize == self.applied.len() => {
                self.applied.push((detached(entry), now));
                if let Some(Payload::Membership(membership)) = &entry.payload {
                    return self.members.handle_applied(membership, now);
                }
            }
            None => return disagreement(format!("member {host} applied entry {} before any other", entry.index())),
        }
        Ok(())
    }
}

/// Checks that a member in repair takes no part in elections, and that a vote is on disk before it is sent.
fn check_vote(host: Host, cast: Option<Vote>, stored: Option<MemberRecord>) -> Verdict {
    let stored = stored.unwrap_or_default();
    if stored.repair != 0 {
        return Err((
            "abstention",
            format!("member {host} took part in an election while its data was being repaired"),
        ));
    }
    let kept = stored.vote.unwrap_or_default();
    match cast {
        Some(cast)
            if kept.term() < cast.term()
                || (kept.term() == cast.term() && !kept.won && kept.member() != cast.member()) =>
        {
            Err(("durable votes", format!("member {host} voted {cast:?} with only {kept:?} on its disk")))
        }
        _ => Ok(()),
    }
}

/// Copies the entry out of the member's memory-mapped file, so that a later bit flip there cannot change it.
fn detached(entry: &Entry) -> Entry {
    let mut entry = entry.clone();
    if let Some(Payload::Batch(batch)) = &mut entry.payload {
        *batch = Bytes::copy_from_slice(batch);
    }
    entry
}
