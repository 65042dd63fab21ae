//! Consul and Quorate side by side: each request goes to both, and their answers have to be equal.

use std::collections::{BTreeMap, BTreeSet};

use futures_util::future::join;
use serde_json::Value;

use super::allowances::{self, Answer};
use super::generate::{OWN_NODE, Request, either};
use super::indexes::Indexes;
use crate::consul::RealConsul;
use crate::support::cluster::Cluster;
use crate::support::http::Reply;
use crate::support::ports::Port;

/// A Consul server and a Quorate member. In every array of two, Consul comes first.
pub struct ServerPair {
    consul: RealConsul,
    quorate: Cluster,
    /// A port on which nothing listens.
    pub closed_port: Port,
    /// The two ids of each session.
    sessions: Vec<[String; 2]>,
    indexes: Indexes,
    pub requests: usize,
    /// How often each route has given each kind of answer.
    pub seen: BTreeMap<String, usize>,
    /// The names of the differences that have come up.
    pub allowed: BTreeSet<&'static str>,
}

impl ServerPair {
    pub async fn start() -> Self {
        // With this snapshot count, Quorate restarts from a snapshot and a log.
        let quorate = Cluster::start_with_consul(1, &["--datacenter=dc1", "--snapshot-count=300"]);
        let (consul, quorate) = join(RealConsul::start(OWN_NODE, "dc1"), quorate).await;
        let (sessions, indexes, requests, seen, allowed) = Default::default();
        Self { consul, quorate, closed_port: Port::reserve(), sessions, indexes, requests, seen, allowed }
    }

    pub async fn restart_quorate(&mut self) {
        self.quorate.kill_all().await;
        self.quorate.start_all().await;
        self.quorate[0].consul().await_node(OWN_NODE).await;
    }

    pub async fn replies(&mut self, request: &Request) -> [Reply; 2] {
        self.requests += 1;
        let ([consul_line, consul_body], [line, body]) = (request.for_side(0), request.for_side(1));
        let (consul, quorate) = (self.consul.api(), self.quorate[0].consul());
        join(consul.request(&consul_line, &consul_body), quorate.request(&line, &body)).await.into()
    }

    /// Sends the request to both servers, and returns both answers without comparing them.
    pub async fn ask(&mut self, request: &Request) -> [Answer; 2] {
        let [consul, mut quorate] = self.replies(request).await;
        for [theirs, ours] in &self.sessions {
            if quorate.text.contains(ours) {
                quorate.text = quorate.text.replace(ours, theirs);
            }
        }
        [consul, quorate].map(|reply| Answer::of(&reply))
    }

    /// Sends the request to both servers, asserts that they agree, and returns their answers as they came.
    pub async fn call(&mut self, request: &Request) -> [Answer; 2] {
        let answers = self.ask(request).await;
        self.assert_agree(request, &answers);
        answers
    }

    /// Returns the new session's id, as made by [`either`], unless both servers refuse it.
    pub async fn create_session(&mut self, request: &Request) -> Option<String> {
        let mut answers = self.ask(request).await;
        let ids = answers.each_ref().map(|answer| answer.body["ID"].as_str().map(str::to_owned));
        let [Some(consul), Some(quorate)] = ids else {
            self.assert_agree(request, &answers);
            return None;
        };
        answers[1].body["ID"] = consul.as_str().into();
        self.assert_agree(request, &answers);
        self.sessions.push([consul.clone(), quorate.clone()]);
        Some(either(consul, quorate))
    }

    fn assert_agree(&mut self, request: &Request, answers: &[Answer; 2]) {
        if let Err(difference) = self.compare(request, answers.clone()) {
            let [consul, quorate] = answers;
            panic!(
                "at request {}: {difference}\nrequest: {request:?}\n consul: {consul}\nquorate: {quorate}",
                self.requests
            );
        }
        let route = request.path.split('?').next().unwrap().split('/');
        let route = Vec::from_iter(route.take(if request.path.starts_with("kv/") { 1 } else { 2 })).join("/");
        let Answer { status, body, .. } = &answers[1];
        let kind = match body {
            _ if *status != 200 => status.to_string(),
            Value::Bool(outcome) => outcome.to_string(),
            _ if matches!(&*body.to_string(), "null" | "[]" | "{}" | r#""""#) => "empty".to_owned(),
            _ => "data".to_owned(),
        };
        *self.seen.entry(format!("{} {route}: {kind}", request.method)).or_default() += 1;
    }

    fn compare(&mut self, request: &Request, mut answers: [Answer; 2]) -> Result<(), String> {
        if let [Answer { index: Some(theirs), .. }, Answer { index: Some(ours), body, .. }] = &answers
            && !self.indexes.note_read(&request.path, [*theirs, *ours], body)?
        {
            let allowance = allowances::for_moved_index(request, &answers[0]);
            self.allowed.insert(allowance.ok_or("only one X-Consul-Index has moved since the last read")?);
        }
        answers.iter_mut().for_each(|answer| answer.sort_unordered(request));
        self.allowed.extend(allowances::apply(request, &mut answers));
        let [mut consul, mut quorate] = answers;
        self.indexes.take_from(&mut consul.body, &mut quorate.body)?;
        if (consul.status, consul.index.is_some(), consul.is_json)
            != (quorate.status, quorate.index.is_some(), quorate.is_json)
        {
            return Err("the statuses or the headers differ".to_owned());
        }
        first_difference(&consul.body, &quorate.body)
            .map_or(Ok(()), |place| Err(format!("the bodies differ at {place}")))
    }
}

fn first_difference(consul: &Value, quorate: &Value) -> Option<String> {
    let inner = match (consul, quorate) {
        _ if consul == quorate => return None,
        (Value::Array(theirs), Value::Array(ours)) if theirs.len() == ours.len() => {
            (0..ours.len()).find_map(|at| Some(format!("[{at}]{}", first_difference(&theirs[at], &ours[at])?)))
        }
        (Value::Object(theirs), Value::Object(ours)) => theirs
            .keys()
            .chain(ours.keys())
            .find_map(|name| Some(format!(".{name}{}", first_difference(&consul[name], &quorate[name])?))),
        _ => None,
    };
    inner.or_else(|| Some(format!(": {consul} against {quorate}")))
}
