//! Handles a connection's first frame: a four-letter word, or a request to open or resume a session.

use std::time::Duration;

use bytes::Bytes;
use quorate_log::proposals::Priority;
use quorate_rt::Runtime;
use quorate_rt::task::{unless, within};
use quorate_state::command::Response;
use quorate_state::error::ApiError;
use quorate_state::proto::znode::command::Kind;
use quorate_state::proto::znode::{Connect, Link};
use quorate_state::zookeeper::session_renewal::SessionRenewal;
use quorate_state::zookeeper::wire::{ConnectResponse, Hello, Malformed, PASSWORD_BYTES, take_frame};
use quorate_state::zookeeper::words::{Facts, Followers, FourLetterWord, Mode};
use sha2::{Digest, Sha256};

use super::buffered_socket::BufferedSocket;
use super::{ClientInfo, CloseReason, ZooKeeperService};
use crate::member::Caller;

const HELLO_BYTES_MAX: usize = 1024;
const HELLO_TIMEOUT: Duration = Duration::from_secs(10);

enum FirstFrame {
    FourLetterWord(FourLetterWord),
    Hello(Hello),
}

/// A session that the handshake has opened or resumed on a connection.
pub struct Admitted {
    pub link: Link,
    pub session_renewal: SessionRenewal,
}

/// The `Caller` for ZooKeeper clients, which would rather try another member than wait on one that has no leader.
pub(super) fn caller_needing_leader() -> Caller {
    Caller { needs_leader: true, ..Caller::default() }
}

async fn read_first_frame(socket: &mut BufferedSocket) -> Result<Option<FirstFrame>, Malformed> {
    loop {
        if let Some(word) = FourLetterWord::parse(&socket.input) {
            return Ok(Some(FirstFrame::FourLetterWord(word)));
        } else if let Some(frame) = take_frame(&mut socket.input, HELLO_BYTES_MAX)? {
            return Hello::decode(frame).map(|hello| Some(FirstFrame::Hello(hello)));
        } else if !std::future::poll_fn(|context| socket.poll_read(context)).await {
            return Ok(None);
        }
    }
}

impl<R: Runtime> ZooKeeperService<R> {
    /// Reads and answers the first frame, and returns the session if one is admitted. If this member cannot serve, it
    /// sends no answer, so that the client tries another.
    pub(super) async fn handshake(
        &self,
        socket: &mut BufferedSocket,
        client_info: &ClientInfo,
    ) -> Result<Option<Admitted>, CloseReason> {
        let opening = unless(self.member.stopping(), within::<R, _>(HELLO_TIMEOUT, read_first_frame(socket))).await;
        let hello = match opening.flatten().transpose()?.flatten() {
            None => return Ok(None),
            Some(FirstFrame::FourLetterWord(word)) => {
                socket.send(self.answer_word(word, client_info.port).await.unwrap_or_default().into());
                return Ok(None);
            }
            Some(FirstFrame::Hello(hello)) => hello,
        };
        let outcome = unless(self.member.stream_end(&caller_needing_leader()), self.connect(&hello)).await;
        let Some((welcome, admitted)) = outcome.and_then(Result::ok).transpose()? else { return Ok(None) };
        let mut frame = Vec::new();
        welcome.encode(&mut frame);
        socket.send(frame.into());
        Ok(admitted)
    }

    /// Opens or resumes a session through the log, so that afterwards the member has all that the client has seen.
    async fn connect(
        &self,
        hello: &Hello,
    ) -> Result<Result<(ConnectResponse, Option<Admitted>), CloseReason>, ApiError> {
        self.member.admit(&caller_needing_leader())?;
        self.member.check_not_corrupt()?;
        let zxid = async || self.member.read(|store| Ok(store.znodes().zxid())).await;
        if hello.last_zxid_seen > zxid().await? {
            self.member.catch_up(false).await?;
            let (seen, own) = (hello.last_zxid_seen, zxid().await?);
            if seen > own {
                return Ok(Err(CloseReason::Ahead { seen, own }));
            }
        }
        let config = &self.config;
        let asked = Duration::from_millis(hello.timeout_ms.max(0) as u64);
        let (timeout, is_new) = (asked.max(config.timeout_min).min(config.timeout_max), hello.session == 0);
        let (session, password) = if is_new {
            let password: Bytes = (0..PASSWORD_BYTES / 8).flat_map(|_| R::random().to_le_bytes()).collect();
            (((R::random() >> 1) as i64).max(1), password)
        } else {
            (hello.session, hello.password.clone())
        };
        let (timeout_ms, password_digest) = (timeout.as_millis() as u32, Sha256::digest(&password).to_vec().into());
        let session_renewal = SessionRenewal::new(timeout, R::now());
        let connect = Kind::Connect(Connect { session, is_new, password_digest, timeout_ms });
        Ok(Ok(match self.proposer.propose_as_member(Priority::Urgent, connect.into()).await? {
            Response::SessionConnected(link) => {
                let welcome = ConnectResponse { timeout_ms: timeout_ms as i32, session, password, ..hello.refusal() };
                (welcome, Some(Admitted { link, session_renewal }))
            }
            _ => (hello.refusal(), None),
        }))
    }

    fn followers(&self) -> Followers {
        let (engine, mut followers) = (self.member.engine(), Followers::default());
        let (heard, matched) = (engine.recently_heard_peers(), engine.matched());
        for member in engine.recorded_members().iter().filter(|member| heard.contains(&member.id())) {
            if member.learner {
                followers.learners += 1;
            } else {
                followers.voters += 1;
                followers.synced += usize::from(matched.contains_key(&member.id()));
            }
        }
        followers
    }

    async fn answer_word(&self, word: FourLetterWord, port: u16) -> Result<String, ApiError> {
        let (engine, config) = (self.member.engine(), &self.config);
        let (status, members) = (engine.status().get(), engine.applied().membership.map_or(0, |all| all.members.len()));
        let mode = match status.leader.filter(|_| status.ready && self.member.admit(&caller_needing_leader()).is_ok()) {
            Some(_) if members == 1 => Some(Mode::Standalone),
            leader => leader.map(|leader| if leader == engine.id() { Mode::Leader } else { Mode::Follower }),
        };
        let followers = self.followers();
        let answer = engine.read(|state| {
            let facts = Facts {
                id: engine.id(),
                name: &engine.config().name,
                mode: mode.filter(|_| !state.store().alarms().stops(engine.id())),
                followers,
                port,
                timeout_min: config.timeout_min,
                timeout_max: config.timeout_max,
                uptime: R::now() - self.member.started,
            };
            word.answer(&facts, state.store().znodes(), &state.connection_table().clients)
        });
        Ok(answer.await?)
    }
}
