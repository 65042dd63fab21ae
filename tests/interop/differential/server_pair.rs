//! etcd and Quorate side by side: each request goes to both, and their answers have to be equal.

use std::collections::BTreeMap;
use std::fmt::Debug;

use futures_util::future::join;
use quorate_state::methods::Method;

use super::answers::{Answer, Outcome, outcome};
use crate::peer;
use crate::support::cluster::Member;
use crate::support::connection::Connection;
use crate::support::logins::CHEAP_HASHES;
use crate::support::wait::in_time;

const SHOWN_CHARACTERS_MAX: usize = 6000;

/// An etcd server and a Quorate member. In every array of two, etcd comes first.
pub struct ServerPair {
    pub members: [Member; 2],
    pub clients: [Connection; 2],
    pub requests: usize,
    /// How often each kind of request, answer and error has come up.
    pub seen: BTreeMap<String, usize>,
}

pub async fn both<T, U>([etcd, quorate]: [T; 2], act: impl AsyncFn(T) -> U) -> [U; 2] {
    join(act(etcd), act(quorate)).await.into()
}

impl ServerPair {
    pub async fn start() -> Self {
        // With this snapshot count, both restart from a snapshot and a log. etcd only stops cleanly, so need not sync.
        let mut etcd = Member::sole(&["--snapshot-count=700", "--unsafe-no-fsync", "--log-level=error", CHEAP_HASHES]);
        etcd.program = peer("etcd");
        let mut members = [etcd, Member::sole(&["--snapshot-count=700", CHEAP_HASHES])];
        members.iter_mut().for_each(|member| _ = member.start());
        let clients = both(members.each_ref(), Member::client).await;
        Self { members, clients, requests: 0, seen: BTreeMap::new() }
    }

    pub async fn restart(&mut self) {
        let [etcd, quorate] = &mut self.members;
        etcd.process().signal(libc::SIGTERM);
        join(etcd.process().exit(), quorate.kill()).await;
        self.members.iter_mut().for_each(|member| _ = member.start());
        self.clients = both(self.members.each_ref(), Member::client).await;
    }

    pub fn note(&mut self, kind: &str) {
        *self.seen.entry(kind.to_owned()).or_default() += 1;
    }

    pub fn note_if(&mut self, condition: bool, kind: &str) {
        if condition {
            self.note(kind);
        }
    }

    pub fn agreed<T: PartialEq + Debug>(&self, request: &impl Debug, [etcd, quorate]: [T; 2]) -> T {
        let show = |value: &dyn Debug| format!("{:.SHOWN_CHARACTERS_MAX$}", format!("{value:?}"));
        assert!(
            etcd == quorate,
            "the answers to request {} differ\nrequest: {}\n   etcd: {}\nquorate: {}",
            self.requests,
            show(request),
            show(&etcd),
            show(&quorate),
        );
        etcd
    }

    /// Sends the request to both servers, and returns both outcomes without comparing them.
    pub async fn ask<In, Out>(&mut self, method: Method<In, Out>, request: &In) -> [Outcome<Out>; 2]
    where
        In: prost::Message + Clone + 'static,
        Out: Answer,
    {
        self.requests += 1;
        let call = async |client: &Connection| outcome(client.call(Method::at(method.path), request.clone()).await);
        in_time(method.path, both(self.clients.each_ref(), call)).await
    }

    /// Sends the request to both servers, and asserts that they agree. Returns `None` if both refuse it.
    pub async fn call<In, Out>(&mut self, method: Method<In, Out>, request: In) -> Option<Out>
    where
        In: prost::Message + Clone + Debug + 'static,
        Out: Answer,
    {
        let name = method.path.rsplit('/').next().unwrap();
        let outcomes = self.ask(method, &request).await;
        let outcome = self.agreed(&request, outcomes);
        self.note(outcome.as_ref().map_or_else(|(_, message)| message.split(" (").next().unwrap(), |_| name));
        outcome.ok()
    }
}
