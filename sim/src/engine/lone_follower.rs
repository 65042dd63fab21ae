//! A lone member whose leader a scenario plays, so that it decides what is logged and what is committed.

use std::time::Duration;

use futures_util::FutureExt;
use prost::Message;
use quorate_log::peers::keys::PairKey;
use quorate_log::proto::peer::frame::Body;
use quorate_log::proto::peer::{Append, Done, Frame, Request, reply, request};
use quorate_log::proto::raft::entry::Payload;
use quorate_log::proto::raft::{Batch, Entry, LogId, Vote};
use quorate_rt::Disk;

use super::Verdict;
use super::control::{self, ms, record_of, roles, timing, until};
use super::lone_member::{LoneMember, heading};
use super::machine::{Command, SizedState};
use crate::check::expect::same;
use crate::env::Host;
use crate::env::disk::SimDisk;
use crate::env::network::reply_in;
use crate::env::runtime::pause_for;
use crate::faults::kinds::CrashKind;
use crate::{cluster, journal};

/// A follower and its leader, both down.
#[derive(Clone, Copy)]
pub struct Pair {
    pub host: Host,
    pub leader: Host,
}

pub struct LoneFollower {
    pub member: LoneMember,
    pub disk: SimDisk,
    pub pair: Pair,
    pub vote: Vote,
    /// The last entry that the member has logged.
    pub last: LogId,
    /// The heading of the last append. It and the key are kept, since deriving them for each frame is slow.
    heading: Frame,
    key: PairKey,
}

impl Pair {
    /// Takes every member down, once all have synced the whole log.
    pub async fn from_cluster() -> Verdict<Self> {
        pause_for(timing().election + ms(200)).await;
        let (leader, followers) = roles()?;
        cluster::hosts().for_each(|host| control::take_down(host, CrashKind::PowerCut));
        Ok(Self { host: followers[0], leader })
    }

    /// Starts the follower on a copy of its disk.
    pub async fn start(self) -> Verdict<LoneFollower> {
        let disk = cluster::disk(self.host).copy();
        disk.condition(|condition| condition.has_log_volume = cluster::disk(self.host).has_separate_wal_volume());
        self.start_on(disk).await
    }

    pub async fn start_on(self, disk: SimDisk) -> Verdict<LoneFollower> {
        let member = LoneMember::start_on(self.host, &disk).await?;
        let (vote, last) =
            (record_of(self.host).vote.unwrap_or_default(), member.engine.stored().2.unwrap_or_default());
        // Each copy goes on with a log of its own.
        journal::with(|journal| journal.consensus.applied.truncate(last.index as usize + 1));
        let (own, leaders) = disk.stored_key().zip(cluster::disk(self.leader).stored_key()).ok_or("a key is lost")?;
        let (heading, key) = (heading(self.leader, self.host), leaders.pair_with(own.public()).ok_or("a key is weak")?);
        Ok(LoneFollower { member, disk, pair: self, vote, last, heading, key })
    }
}

impl LoneFollower {
    pub fn state<T>(&self, read: impl FnOnce(&SizedState) -> T) -> T {
        self.member.engine.read(read).now_or_never().and_then(Result::ok).expect("it is sound")
    }

    /// An append that continues the member's log with an entry for each command.
    pub fn append_of(&self, commands: &[Command], is_committed: bool) -> Append {
        let entries = Vec::from_iter(commands.iter().zip(self.last.index + 1..).map(|(command, index)| {
            let batch = Batch { commands: vec![command.encode_to_vec().into()], ..Batch::default() };
            Entry { term: self.vote.term, index, payload: Some(Payload::Batch(batch.encode_to_vec().into())) }
        }));
        let committed = is_committed.then(|| entries.last().map_or(self.last, Entry::id));
        Append { vote: Some(self.vote), previous: Some(self.last), committed, entries, ..Append::default() }
    }

    /// Sends the append, and returns whether the member logs its entries within `time_limit`, synced or not.
    pub async fn offer(&mut self, append: Append, time_limit: Duration) -> Verdict<bool> {
        let last = append.entries.last().map_or(self.last, Entry::id);
        let body = Some(Body::Request(Request { kind: Some(request::Kind::Append(append)) }));
        self.heading.call += 1;
        let mut encoded = Frame { body, ..self.heading.clone() }.encode_to_vec();
        self.key.append_proof(&mut encoded);
        self.member.receive(encoded).await.map_err(|error| error.to_string())?;
        let is_logged = || last == self.last || self.member.engine.logged_commands(last.index()).0.next().is_some();
        let is_logged = until("the entries are logged", time_limit, is_logged).await.is_ok();
        self.last = if is_logged { last } else { self.last };
        Ok(is_logged)
    }

    /// The reply to the last offer, if one has been sent since the last call.
    pub fn take_reply(&self) -> Option<Option<reply::Kind>> {
        self.member.take_sent().iter().find(|sent| sent.call == self.heading.call).map(|sent| reply_in(sent).cloned())
    }

    /// Has the commands synced, and applied too if they are committed.
    pub async fn write(&mut self, commands: &[Command], is_committed: bool) -> Verdict {
        self.take(self.append_of(commands, is_committed)).await
    }

    pub async fn take(&mut self, append: Append) -> Verdict {
        let is_committed = append.committed.is_some();
        self.offer(append, ms(500)).await?;
        let mut reply = None;
        let is_answered = || {
            reply = self.take_reply();
            reply.is_some()
        };
        until("an append is answered", ms(500), is_answered).await?;
        same("the reply to a sound append", reply.flatten(), Some(reply::Kind::Done(Done {})))?;
        let is_applied = || !is_committed || self.member.engine.applied().last == Some(self.last);
        until("the entries are applied", ms(500), is_applied).await.map(drop)
    }

    /// Stops the member, which must have had no fault.
    pub async fn stop(self) -> Verdict {
        self.disk.condition(|condition| condition.stalled = 0);
        same("the member's fault", self.member.fault().map(|fault| fault.to_string()), None)?;
        self.member.stop().await;
        Ok(())
    }
}
