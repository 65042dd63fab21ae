//! Tests the assumptions about openraft on one real member of three, whose peers the test plays.
//! The election timeout is an hour, so no leader lease expires.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use prost::Message;
use quorate_host::disk::DataFolder;
use quorate_host::runtime::Tokio;
use quorate_log::MemberId;
use quorate_log::membership::InitialCluster;
use quorate_log::peers::keys::SecretKey;
use quorate_log::proto::peer::frame::Body;
use quorate_log::proto::peer::{Append, Done, Frame, Reply, RequestVote, RequestVoteReply, reply, request};
use quorate_log::proto::raft::{Entry, LogId, MemberInfo, Vote};
use quorate_rt::{Lane, Transport};
use tempfile::TempDir;
use tokio::sync::mpsc;

use super::NOBODY;
use crate::config::{Bootstrap, Config};
use crate::halt::Halt;
use crate::raft::Raft;
use crate::raft::tests::Stateless;
use crate::shared::Shared;
use crate::storage::Storage;

struct Outbox(mpsc::UnboundedSender<Frame>);

impl Transport for Outbox {
    fn send(&self, _: &MemberInfo, _: Lane, frame: Bytes) -> bool {
        self.0.send(Frame::decode(frame).unwrap()).is_ok()
    }
}

struct Member {
    raft: Raft<Tokio, Stateless>,
    shared: Arc<Shared<Tokio, Stateless>>,
    sent: mpsc::UnboundedReceiver<Frame>,
    peers: [MemberId; 2],
    _folder: TempDir,
}

impl Drop for Member {
    fn drop(&mut self) {
        self.shared.halt.request(Ok(()));
    }
}

impl Member {
    async fn start() -> Self {
        let url = |name: &str| format!("http://{name}.invalid:2380");
        let cluster = InitialCluster::new("token", ["a", "b", "c"].map(|name| (name.to_owned(), url(name)))).unwrap();
        let [own, b, c] = ["a", "b", "c"].map(|name| cluster.member(name).unwrap());
        let mut config = Config::new("a".to_owned(), vec![url("a")], Bootstrap::found(&cluster, own));
        config.timing.election = Duration::from_secs(3600);
        let (folder, halt, (outbox, sent)) = (TempDir::new().unwrap(), Halt::default(), mpsc::unbounded_channel());
        let disk = Arc::new(DataFolder::open(folder.path()).unwrap());
        let (storage, _) = Storage::open::<Tokio, Stateless>(disk, &config, &halt).await.unwrap();
        let secret = SecretKey::from_random([1; 4]);
        let shared = Arc::new(Shared::new(config, storage, secret, Arc::new(Outbox(outbox)), Stateless, halt));
        Self {
            raft: Raft::start(shared.clone()).await.unwrap(),
            shared,
            sent,
            peers: [b.id(), c.id()],
            _folder: folder,
        }
    }

    /// The next request, and a function that answers it.
    async fn next_request(&mut self) -> (request::Kind, impl FnOnce(reply::Kind) + use<>) {
        let (Frame { to, call, body, .. }, shared) = (self.sent.recv().await.unwrap(), self.shared.clone());
        let Some(Body::Request(request)) = body else { panic!("{body:?} is no request") };
        (request.kind.unwrap(), move |kind| shared.peers.handle_reply(MemberId(to), call, Reply { kind: Some(kind) }))
    }

    /// Wins an election, and acknowledges appends until its first entry is committed. Returns the append that says so.
    async fn lead(&mut self) -> Append {
        self.raft.campaign(false).await;
        loop {
            match self.next_request().await {
                (request::Kind::RequestVote(RequestVote { vote, .. }), answer) => {
                    answer(reply::Kind::RequestVoteReply(RequestVoteReply { vote, last: None, granted: true }));
                }
                (request::Kind::Append(append), _) if append.committed.is_some_and(|id| id.term() > 0) => {
                    return append;
                }
                (_, answer) => answer(reply::Kind::Done(Done {})),
            }
        }
    }

    async fn follow(&self, leader: Vote) {
        let reply = self.raft.answer_append(Append { vote: Some(leader), ..Append::default() }).await;
        assert_eq!(reply, Some(reply::Kind::Done(Done {})));
    }

    async fn vote_and_role(&self) -> (Vote, bool) {
        let read = self.raft.inner.with_raft_state(|state| (*state.vote_ref(), state.server_state.is_leader()));
        let (vote, is_leader) = read.await.unwrap();
        (super::Convert::from_raft(vote), is_leader)
    }

    async fn grants(&self, vote: Vote, is_transfer: bool) -> bool {
        let last = self.shared.storage.wal.log().last();
        let reply = self
            .raft
            .answer_vote_request(RequestVote { vote: Some(vote), last, is_transfer, ..RequestVote::default() })
            .await;
        matches!(reply, Some(reply::Kind::RequestVoteReply(RequestVoteReply { granted: true, .. })))
    }
}

#[tokio::test]
async fn a_vote_for_nobody_ends_a_term_that_a_quorum_still_supports() {
    let mut member = Member::start().await;
    let term = member.lead().await.vote.unwrap().term();
    assert!(member.vote_and_role().await.1);
    member.raft.step_down(term).await;
    assert_eq!(member.vote_and_role().await, (Vote { term: term.0 + 1, member: NOBODY.0, won: false }, false));
}

#[tokio::test]
async fn a_vote_for_nobody_disturbs_no_successor_whichever_comes_first() {
    for steps_down_first in [true, false] {
        let mut member = Member::start().await;
        let term = member.lead().await.vote.unwrap().term();
        let successor = Vote { term: term.0 + 1, member: member.peers[0].0, won: true };
        if steps_down_first {
            member.raft.step_down(term).await;
        }
        member.follow(successor).await;
        member.raft.step_down(term).await;
        assert_eq!(member.vote_and_role().await, (successor, false));
    }
}

#[tokio::test]
async fn a_forged_transfer_starts_an_election_within_the_lease_and_with_no_pre_vote() {
    let mut member = Member::start().await;
    let leader = Vote { term: 5, member: member.peers[0].0, won: true };
    member.follow(leader).await;
    member.raft.campaign_at_once(leader).await;
    let (request::Kind::RequestVote(vote_request), _) = member.next_request().await else {
        panic!("it sent no request for a vote")
    };
    assert_eq!((vote_request.vote.unwrap().term, vote_request.pre_vote, vote_request.is_transfer), (6, false, true));
}

#[tokio::test]
async fn only_the_vote_request_of_a_transfer_is_granted_within_the_lease() {
    let member = Member::start().await;
    member.follow(Vote { term: 5, member: member.peers[0].0, won: true }).await;
    let candidate = Vote { term: 6, member: member.peers[1].0, won: false };
    assert_eq!([member.grants(candidate, false).await, member.grants(candidate, true).await], [false, true]);
}

#[tokio::test]
async fn the_watermark_covers_a_commit_index_before_a_follower_can_learn_it() {
    let mut member = Member::start().await;
    // Nothing is applied while the state is being read, so only the append can have raised the watermark.
    let shared = member.shared.clone();
    let reading = std::future::poll_fn(|context| shared.machine.poll_read(context)).await.unwrap();
    let committed = member.lead().await.committed.unwrap();
    assert_eq!(shared.commit_watermark.get(), committed.index());
    drop(reading);
}

#[tokio::test]
async fn a_leader_that_restarts_does_not_resume_its_term() {
    let mut member = Member::start().await;
    let won = member.lead().await.vote.unwrap();
    member.raft.shut_down().await;
    assert_eq!(member.shared.storage.identity.record().vote, Some(won));
    member.raft = Raft::start(member.shared.clone()).await.unwrap();
    assert!(!member.vote_and_role().await.1);
}

#[tokio::test]
async fn an_append_that_conflicts_cuts_off_only_the_entries_of_terms_after_a_snapshots() {
    let member = Member::start().await;
    let (wal, [deposed, leader]) = (&member.shared.storage.wal, member.peers.map(|peer| peer.0));
    let ids = [(2, 1), (4, 2), (5, 3)].map(|(term, index)| LogId { term, index });
    let entries = ids.map(|id| Entry { term: id.term, index: id.index, payload: None }).into();
    let vote = Some(Vote { term: 5, member: deposed, won: true });
    let previous = wal.log().last();
    member.raft.answer_append(Append { vote, previous, entries, ..Append::default() }).await;
    assert_eq!(wal.log().last(), Some(ids[2]));

    let (leader, snapshot) = (Vote { term: 6, member: leader, won: true }, LogId { term: 3, index: 9 });
    member.raft.truncate_later_terms(leader, snapshot, wal).await;
    assert_eq!(wal.log().last(), Some(ids[0]));
}

/// Regression: a sole founder that read its voters too early did not wait for a grown cluster to refuse it.
#[tokio::test]
async fn the_voters_are_known_once_a_request_has_been_answered() {
    let member = Member::start().await;
    member.raft.await_first_metrics().await;
    assert_eq!(member.raft.voters().len(), 3);
}
