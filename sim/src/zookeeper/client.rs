//! A ZooKeeper client that pipelines requests, restores its watches, and moves its session from member to member.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{OptionFuture, join};
use quorate_node::zookeeper::ClientInfo;
use quorate_remote::zookeeper::{Connection, ConnectionError, Incoming};
use quorate_rt::task::within;
use quorate_state::proto::znode::Principal;
use quorate_state::zookeeper::Code;
use quorate_state::zookeeper::wire::{Hello, Read, Request, watch};

use super::check::ConnectionRecord;
use super::check::requests::is_malformed;
use super::grammar::{Grammar, log_in};
use super::identities::Login;
use super::record;
use super::session::Session;
use super::socket::dial;
use crate::cluster::program_link::FaultsEnded;
use crate::cluster::{self, hosts, machine};
use crate::env::Host;
use crate::env::runtime::{Sim, dice, elapsed, pause_for};

pub const BUSY_REST_MS_MAX: u64 = 700;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(1);

/// A client's session timeout, share of writes, pace and identity.
#[derive(Clone, Copy)]
pub struct Behavior {
    pub timeout_ms: i32,
    pub write_percent: u64,
    /// The longest pause between two bursts of requests, until faults have ended.
    pub rest_ms_max: u64,
    pub address: Option<&'static str>,
    /// The subject of the client's certificate.
    pub subject: Option<&'static str>,
    /// The login that the client sends on every connection.
    pub login: Option<Login>,
}

struct Client {
    behavior: Behavior,
    grammar: Grammar,
    session: Session,
    /// Whether the client has sent a malformed request on its latest connection.
    has_misbehaved: Arc<AtomicBool>,
    faults_ended: FaultsEnded,
}

/// Runs one client. Once faults have ended, it syncs one last time and abandons its session.
pub async fn run(number: usize, behavior: Behavior, faults_ended: FaultsEnded) {
    let (grammar, session) = (Grammar::new(number, behavior.write_percent), Session::default());
    let mut client = Client { behavior, grammar, session, has_misbehaved: Arc::default(), faults_ended };
    let mut late_write = None;
    loop {
        let (connection, _) = join(client.connect(), OptionFuture::from(late_write.take())).await;
        if let Some((mut connection, number)) = connection {
            let is_last = client.faults_ended.get();
            let outcome = client.run_connection(&mut connection, number).await;
            record(|record| record.connections[number].ended = Some(elapsed()));
            match outcome {
                Ok(()) if is_last => return,
                Err(ConnectionError::Malformed(fault)) => {
                    record(|record| record.connections[number].unreadable_frame = Some((elapsed(), fault)))
                }
                Err(ConnectionError::Closed) if behavior.write_percent > 0 && dice(|dice| dice.percent(50)) => {
                    let seen = client.session.hello.last_zxid_seen;
                    let request = dice(|dice| client.grammar.request(dice, seen));
                    late_write = (!is_malformed(&request)).then(|| send_late(connection, number, request));
                }
                _ => {}
            }
        }
        let is_fault_phase = !client.faults_ended.get();
        if is_fault_phase && client.session.hello.session != 0 && dice(|dice| dice.percent(5)) {
            client.try_wrong_password().await;
        }
        // Sometimes stay disconnected until about when the session expires.
        pause_for(dice(
            |dice| if is_fault_phase && dice.percent(8) { dice.millis(1000..3500) } else { dice.millis(1..150) },
        ))
        .await;
    }
}

/// Sends a request on a connection that the client has left, as if the network had held it back. It arrives about when
/// the session is resumed elsewhere.
async fn send_late(mut connection: Connection<Sim>, number: usize, request: Request) {
    let latency = cluster::with(|cluster| cluster.network.latency);
    pause_for(dice(|dice| dice.around(3 * latency))).await;
    connection.send(&request);
    record(|record| record.connections[number].sent.push((elapsed(), request)));
    while let Some(Ok(_)) = connection.next().now_or_never() {}
    record(|record| record.connections[number].ended = Some(elapsed()));
}

fn any_host() -> Host {
    let count = hosts().len();
    dice(|dice| dice.below(count))
}

impl Client {
    /// Returns `None` if the member does not answer in time.
    async fn open(&mut self, host: Host, hello: Hello) -> Option<Result<Connection<Sim>, ConnectionError>> {
        let address = self.behavior.address.map(|ip| SocketAddr::new(ip.parse().expect("it is an address"), 1));
        let subject = self.behavior.subject.map(str::to_owned);
        self.has_misbehaved = Arc::default();
        let dialing = dial(host, ClientInfo { address, subject, ..ClientInfo::default() }, self.has_misbehaved.clone());
        within::<Sim, _>(HANDSHAKE_TIMEOUT, async { Connection::open(dialing.await?, &hello).await }).await
    }

    /// Returns the connection, and the number of its record.
    async fn connect(&mut self) -> Option<(Connection<Sim>, usize)> {
        let (host, began) = (any_host(), elapsed());
        self.session.hello.timeout_ms = self.behavior.timeout_ms;
        match self.open(host, self.session.hello.clone()).await? {
            Ok(connection) => {
                let (hello, welcome) = (&mut self.session.hello, connection.welcome());
                (hello.session, hello.password) = (welcome.session, welcome.password.clone());
                let by_address = self.behavior.address.map(|ip| Principal::new("ip", ip));
                let by_subject = self.behavior.subject.map(|subject| Principal::new("x509", subject));
                let started = ConnectionRecord {
                    session: hello.session,
                    timeout: Duration::from_millis(welcome.timeout_ms as u64),
                    principals: by_address.into_iter().chain(by_subject).collect(),
                    super_digest: machine(host, |machine| machine.node_config.zookeeper.super_digest.clone()),
                    began,
                    connected_at: elapsed(),
                    ..ConnectionRecord::default()
                };
                record(|record| record.connections.push(started));
                Some((connection, record(|record| record.connections.len() - 1)))
            }
            Err(ConnectionError::Refused(Code::SESSION_EXPIRED)) => {
                record(|record| record.told_expired.push((self.session.hello.session, elapsed())));
                self.session.forget();
                None
            }
            Err(_) => None,
        }
    }

    async fn try_wrong_password(&mut self) {
        let hello = Hello { password: vec![0; 16].into(), ..self.session.hello.clone() };
        if let Some(Ok(_)) = self.open(any_host(), hello).await {
            record(|record| record.resumed_without_password.push((self.session.hello.session, elapsed())));
        }
    }

    fn first_requests(&self, is_last: bool) -> Vec<Request> {
        let mut requests = vec![self.session.old_watches().into()];
        requests.extend(self.behavior.login.map(log_in));
        dice(|dice| dice.shuffle(&mut requests));
        // A client that seldom sends requests learns of changes through a recursive watch on the root.
        let everything = Read::AddWatch { path: "/".to_owned(), mode: watch::MODE_RECURSIVE };
        requests.extend((self.behavior.rest_ms_max > BUSY_REST_MS_MAX).then(|| everything.into()));
        requests.extend(is_last.then(|| Request::Sync("/".to_owned())));
        requests
    }

    async fn run_connection(&mut self, connection: &mut Connection<Sim>, number: usize) -> Result<(), ConnectionError> {
        let is_last = self.faults_ended.get();
        let (mut unanswered, mut burst) = (VecDeque::new(), self.first_requests(is_last));
        loop {
            for request in burst {
                self.has_misbehaved.fetch_or(is_malformed(&request), Ordering::Relaxed);
                connection.send(&request);
                record(|record| record.connections[number].sent.push((elapsed(), request.clone())));
                unanswered.push_back(request);
            }
            let rest_ms_max = if is_last { BUSY_REST_MS_MAX } else { self.behavior.rest_ms_max };
            let rest_until =
                elapsed() + dice(|dice| if dice.percent(25) { dice.millis(0..5) } else { dice.millis(0..rest_ms_max) });
            while let Some(incoming) = within::<Sim, _>(rest_until.saturating_sub(elapsed()), connection.next()).await {
                let incoming = incoming?;
                record(|record| record.connections[number].heard.push((elapsed(), incoming.clone())));
                match incoming {
                    Incoming::Event(event) => self.session.handle_event(&event),
                    Incoming::Answer(answer) => {
                        self.session.handle_answer(&unanswered.pop_front().expect("it was asked"), &answer);
                        answer.outcome.iter().for_each(|reply| self.grammar.learn(reply));
                    }
                }
            }
            burst = Vec::new();
            if self.session.hello.session == 0 || (unanswered.is_empty() && is_last) {
                return Ok(());
            } else if !is_last && (self.faults_ended.get() || dice(|dice| dice.percent(4))) {
                return Err(ConnectionError::Closed);
            } else if !is_last && unanswered.len() < 20 && !unanswered.contains(&Request::CloseSession) {
                let seen = self.session.hello.last_zxid_seen;
                burst = dice(|dice| (0..dice.pick(&[1, 2, 6])).map(|_| self.grammar.request(dice, seen)).collect());
            }
        }
    }
}
