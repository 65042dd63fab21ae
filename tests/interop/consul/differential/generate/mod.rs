//! Generates random requests, valid or not, over few names so that they collide.

mod agent;
mod catalog;
mod filters;
mod keys;

use std::collections::BTreeMap;
use std::fmt::Display;
use std::net::SocketAddr;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use serde_json::Value;

pub use self::agent::PROBE;

/// The node of both servers.
pub const OWN_NODE: &str = "m0";
pub const NODES: [&str; 4] = [OWN_NODE, "a1", "N2", "z.3"];

#[derive(Debug)]
pub struct Request {
    pub method: &'static str,
    /// What follows `/v1/`, with the query.
    pub path: String,
    pub body: String,
}

impl Request {
    pub fn new(method: &'static str, path: impl Display, body: impl Display) -> Self {
        Self { method, path: path.to_string(), body: body.to_string() }
    }

    pub fn get(path: impl Display) -> Self {
        Self::new("GET", path, "")
    }

    pub fn put(path: impl Display, body: impl Display) -> Self {
        Self::new("PUT", path, body)
    }

    /// The request line and the body for Consul, which is side 0, or for Quorate.
    pub fn for_side(&self, side: usize) -> [String; 2] {
        let choose =
            |(at, part): (usize, &str)| if at % 2 == 0 { part } else { part.split('|').nth(side).unwrap() }.to_owned();
        [&format!("{} /v1/{}", self.method, self.path), &self.body]
            .map(|text| text.split(['«', '»']).enumerate().map(choose).collect())
    }
}

/// A part of a request that differs between the servers, such as a session's id.
pub fn either(consul: impl Display, quorate: impl Display) -> String {
    format!("«{consul}|{quorate}»")
}

/// A JSON object of the fields that are not null.
pub fn object<const N: usize>(fields: [(&str, Value); N]) -> Value {
    fields.into_iter().filter(|(_, value)| !value.is_null()).collect()
}

pub struct Generator {
    random: StdRng,
    /// Where probes are sent. Nothing listens there, so they stay critical on both servers.
    closed_address: SocketAddr,
    /// Whether the current registration has a mistake. With two, the servers might not name the same one.
    has_erred: bool,
    /// The ids of all sessions so far, and each key's index when it was last read, as made by [`either`].
    pub sessions: Vec<String>,
    pub key_indexes: BTreeMap<&'static str, String>,
}

impl Generator {
    pub fn new(seed: u64, closed_address: SocketAddr) -> Self {
        Self {
            random: StdRng::seed_from_u64(seed),
            closed_address,
            has_erred: false,
            sessions: Vec::new(),
            key_indexes: BTreeMap::new(),
        }
    }

    pub fn below(&mut self, bound: usize) -> usize {
        self.random.random_range(0..bound)
    }

    fn one_in(&mut self, odds: usize) -> bool {
        self.below(odds) == 0
    }

    pub fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())].clone()
    }

    /// One of the choices at these odds, or else the default: null or an empty text.
    fn sometimes<T: Clone + Default>(&mut self, odds: usize, choices: &[T]) -> T {
        if self.one_in(odds) { self.pick(choices) } else { T::default() }
    }

    fn may_err(&mut self) -> bool {
        !std::mem::replace(&mut self.has_erred, true)
    }

    /// Like `sometimes`, for the one mistake of a registration.
    fn mistake<T: Clone + Default>(&mut self, odds: usize, choices: &[T]) -> T {
        if self.one_in(odds) && self.may_err() { self.pick(choices) } else { T::default() }
    }

    /// A request with a wrong method, a bad option or body, or a route that holds no data.
    pub fn odd_request(&mut self) -> Request {
        let reads =
            ["kv/a", "session/list", "catalog/nodes", "catalog/service/web", "health/state/any", "health/service/web"];
        let writes = [
            "txn",
            "session/create",
            "catalog/register",
            "catalog/deregister",
            "agent/service/register",
            "agent/check/register",
        ];
        let options =
            ["stale&consistent", "index=x", "wait=5", "dc=nowhere", "dc=dc1", "stale", "consistent", "index=0&wait=1m"];
        let without_data = [
            "status/leader",
            "status/peers",
            "catalog/datacenters",
            "acl/tokens",
            "acl/token/self",
            "connect/ca/roots",
            "agent/connect/ca/leaf/web",
            "connect/intentions",
            "discovery-chain/web",
            "query",
            "query/q/execute",
            "event/list",
            "coordinate/datacenters",
            "config/service-defaults",
            "config/service-defaults/web",
            "health/connect/web",
            "catalog/connect/web",
            "health/node/",
            "health/checks/",
            "health/service/",
            "health/state/",
            "catalog/node/",
            "catalog/service/",
            "session/info/",
            "session/node/",
            "kv/",
            "catalog/nothing",
            "agent/nothing",
            "nothing",
        ];
        match self.below(6) {
            0 => Request::new("POST", self.pick(&reads), ""),
            1 => Request::new(self.pick(&["GET", "POST", "DELETE"]), self.pick(&writes), ""),
            2 => Request::put(self.pick(&writes), self.pick(&["{", "7", r#"{"Name":1,"Node":1}"#])),
            3 => Request::get(format!("{}?{}", self.pick(&reads), self.pick(&options))),
            _ => Request::get(self.pick(&without_data)),
        }
    }
}
