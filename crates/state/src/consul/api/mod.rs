//! Consul's HTTP API as a pure function: [`plan`] reads a request, and says what a member has to do to answer it.

mod agent;
mod catalog;
mod filter;
mod health;
mod json;
mod keys;
mod query;
mod reply;
mod sessions;
mod status;
mod txn;
mod unserved;

use percent_encoding::percent_decode_str;

pub use self::query::{Blocking, Query};
pub use self::sessions::uuid;
use super::{Outcome, Refusal, Rights, View};
use crate::proto::consul::command::Kind;
use crate::proto::consul::{Header, HttpRequest, HttpResponse, Node, Scope};

/// The largest body of any request. It leaves room for a transaction with the largest value in base64.
pub const BODY_BYTES_MAX: usize = 1 << 20;
/// The largest path and query, together.
const URL_BYTES_MAX: usize = 32 << 10;

/// A member of the cluster, as Consul's API shows it.
pub struct Server {
    pub name: String,
    pub datacenter: String,
    /// The host and the port of its peer URL.
    pub host: String,
    pub port: u16,
    pub is_voter: bool,
    pub is_leader: bool,
}

/// What answers depend on beside the section.
pub trait Surroundings {
    /// The node that took the request: an agent, or the member itself.
    fn node(&self) -> &Node;
    /// The datacenter that the request is for. The member has checked that it serves the request for it.
    fn datacenter(&self) -> &str;
    /// All datacenters that `?dc=` may name, the nearest first.
    fn datacenters(&self) -> Vec<String>;
    fn servers(&self) -> Vec<Server>;
    fn random(&self) -> u64;
    /// The largest body that a response may have.
    fn response_bytes_max(&self) -> usize;
}

/// Makes the response to a read.
pub type Render = Box<dyn Fn(&View, &Rights) -> Result<HttpResponse, Refusal> + Send + Sync>;
/// Makes the response to a command that was not refused.
pub type Respond = Box<dyn FnOnce(Outcome) -> Result<HttpResponse, Refusal> + Send>;

/// What a member does to answer a request.
pub enum Plan {
    /// The answer needs nothing of the section. With auth on it still needs a token.
    Answer(HttpResponse),
    /// A read of `scope`. With `has_index`, the response carries the scope's index, and the request may block.
    Read { scope: Scope, has_index: bool, render: Render },
    /// A command. The section checks the rights to it.
    Write(Box<Kind>, Respond),
}

impl Plan {
    fn read(
        scope: Scope,
        render: impl Fn(&View, &Rights) -> Result<HttpResponse, Refusal> + Send + Sync + 'static,
    ) -> Self {
        Self::Read { scope, has_index: true, render: Box::new(render) }
    }

    fn read_without_index(
        scope: Scope,
        render: impl Fn(&View, &Rights) -> Result<HttpResponse, Refusal> + Send + Sync + 'static,
    ) -> Self {
        Self::Read { scope, has_index: false, render: Box::new(render) }
    }

    fn write(command: Kind, respond: impl FnOnce(Outcome) -> Result<HttpResponse, Refusal> + Send + 'static) -> Self {
        Self::Write(Box::new(command), Box::new(respond))
    }
}

/// A request that is being planned.
struct Call<'a> {
    request: &'a HttpRequest,
    query: &'a Query,
    surroundings: &'a dyn Surroundings,
}

impl Call<'_> {
    /// Refuses any method but these.
    fn allow(&self, methods: &[&str]) -> Result<(), Refusal> {
        let method = &self.request.method;
        let refusal = || Refusal::new(405, format!("method {} not allowed", method.escape_debug()));
        methods.contains(&method.as_str()).then_some(()).ok_or_else(refusal)
    }
}

/// Reads the query of a request, unless the request is too large.
pub fn query_of(request: &HttpRequest) -> Result<Query, Refusal> {
    if request.path.len() + request.query.len() > URL_BYTES_MAX {
        Err(Refusal::new(414, format!("a URL has at most {URL_BYTES_MAX} bytes")))
    } else if request.body.len() > BODY_BYTES_MAX {
        Err(Refusal::too_large(format!("Request body too large, max size: {BODY_BYTES_MAX} bytes")))
    } else {
        Ok(Query::parse(&request.query))
    }
}

pub fn plan(request: &HttpRequest, query: &Query, surroundings: &dyn Surroundings) -> Result<Plan, Refusal> {
    if let Some(redirect) = redirect_to_clean_path(request) {
        return Ok(Plan::Answer(redirect));
    }
    let path = percent_decode_str(&request.path).decode_utf8().map_err(|_| Refusal::bad("the path is not UTF-8"))?;
    let call = &Call { request, query, surroundings };
    if let Some(key) = path.strip_prefix("/v1/kv/") {
        return keys::plan(call, key);
    }
    let path =
        path.strip_prefix("/v1/").ok_or_else(|| Refusal::not_found("the paths of Consul's API begin with /v1/"))?;
    match &Vec::from_iter(path.split('/'))[..] {
        ["kv"] => Ok(Plan::Answer(redirect(request, "/v1/kv/".to_owned()))),
        ["txn"] => txn::plan(call),
        ["session", rest @ ..] => sessions::plan(call, rest),
        ["agent", rest @ ..] => agent::plan(call, rest),
        ["catalog", rest @ ..] => catalog::plan(call, rest),
        ["health", rest @ ..] => health::plan(call, rest),
        ["status", rest @ ..] => status::plan(call, rest),
        path => unserved::plan(call, path),
    }
}

/// Redirects a path with `//`, `.` or `..`, as Go's servers do. Vault and Patroni send such paths if their prefix has a
/// slash too many.
fn redirect_to_clean_path(request: &HttpRequest) -> Option<HttpResponse> {
    let path = request.path.strip_prefix('/')?;
    if !path.contains("//") && !path.starts_with('/') && !path.split('/').any(|part| matches!(part, "." | "..")) {
        return None;
    }
    let mut parts = Vec::new();
    for part in path.split('/') {
        match part {
            "" | "." => {}
            ".." => _ = parts.pop(),
            _ => parts.push(part),
        }
    }
    // A browser takes `/\host` for another host.
    let clean = parts.join("/").replace('\\', "%5C");
    Some(redirect(request, format!("/{clean}{}", if path.ends_with('/') && !clean.is_empty() { "/" } else { "" })))
}

fn redirect(request: &HttpRequest, path: String) -> HttpResponse {
    let value = if request.query.is_empty() { path } else { format!("{path}?{}", request.query) };
    HttpResponse { headers: vec![Header { name: "location".to_owned(), value }], ..reply::empty(301) }
}
