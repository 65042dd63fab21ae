//! A request's query string, and the options that all reads take from it.

use std::time::Duration;

use crate::consul::Refusal;
use crate::units;

const WAIT_DEFAULT: Duration = Duration::from_secs(300);
const WAIT_MAX: Duration = Duration::from_secs(600);

/// The parameters of a query, in their order.
pub struct Query(Vec<(String, String)>);

/// What a blocking query waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Blocking {
    /// The query is answered once its scope's index exceeds this.
    pub index: u64,
    pub wait: Duration,
}

impl Query {
    pub fn parse(query: &str) -> Self {
        Self(form_urlencoded::parse(query.as_bytes()).into_owned().collect())
    }

    pub fn all<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a str> {
        self.0.iter().filter(move |(given, _)| given == name).map(|(_, value)| value.as_str())
    }

    /// The first value of a parameter, which may be empty.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.iter().find(|(given, _)| given == name).map(|(_, value)| value.as_str())
    }

    /// The first value of a parameter, unless that is empty.
    pub fn filled(&self, name: &str) -> Option<&str> {
        self.get(name).filter(|value| !value.is_empty())
    }

    /// Most switches count by their presence, so `?recurse=false` recurses.
    pub fn has(&self, name: &str) -> bool {
        self.get(name).is_some()
    }

    /// Whether the member may answer from its own state, without asking a quorum.
    pub fn allows_stale(&self) -> Result<bool, Refusal> {
        if self.has("stale") && self.has("consistent") {
            return Err(Refusal::bad("Cannot specify ?stale with ?consistent, conflicting semantics."));
        }
        Ok(self.has("stale"))
    }

    pub fn blocking(&self) -> Result<Option<Blocking>, Refusal> {
        let wait =
            self.filled("wait").map(units::duration).transpose().map_err(|_| Refusal::bad("Invalid wait time"))?;
        let wait = wait.filter(|wait| !wait.is_zero()).unwrap_or(WAIT_DEFAULT).min(WAIT_MAX);
        let index = self.filled("index").map(str::parse).transpose().map_err(|_| Refusal::bad("Invalid index"))?;
        // The `ContentHash` of /v1/agent/service/ID is an index too.
        let index = index.or_else(|| u64::from_str_radix(self.get("hash")?, 16).ok());
        Ok(index.filter(|&index| index > 0).map(|index| Blocking { index, wait }))
    }
}

/// Reads true or false in the ways that Go writes them.
pub fn parse_flag(text: &str) -> Option<bool> {
    match text {
        "1" | "t" | "T" | "true" | "True" | "TRUE" => Some(true),
        "0" | "f" | "F" | "false" | "False" | "FALSE" => Some(false),
        _ => None,
    }
}
