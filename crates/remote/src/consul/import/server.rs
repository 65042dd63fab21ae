//! Requests to either side of an import.

use quorate_rt::Runtime;
use quorate_state::proto::consul::{HttpRequest, HttpResponse};
use serde_json::Value;

use crate::{Client, Error};

/// The built-in policies that may read everything: `global-management` and `builtin/global-read-only`.
const POLICIES_FOR_ALL: [&str; 2] = ["00000000-0000-0000-0000-000000000001", "00000000-0000-0000-0000-000000000002"];

/// A server of Consul's API.
pub trait Server: Sync {
    /// Makes a request, with the importer's credentials if it has `as_caller`. The names of the response's headers are
    /// in lower case.
    fn call(&self, request: HttpRequest) -> impl Future<Output = Result<HttpResponse, Error>> + Send;
}

impl<R: Runtime> Server for Client<R> {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, Error> {
        self.call_consul(&request, self.settings().timeout).await
    }
}

/// One side of an import.
pub(super) struct Side<'a, S> {
    pub server: &'a S,
    /// What messages call it.
    pub name: &'static str,
    /// The parameters that every request gets.
    pub query: String,
    /// Whether an answer is accepted which says that ACLs have filtered it.
    pub allows_filtered: bool,
}

impl<S: Server> Side<'_, S> {
    /// Makes a request, and returns its status and its JSON. Any status but 200 and those in `expected` is an error.
    pub async fn request(
        &self,
        method: &str,
        target: &str,
        body: Option<Value>,
        expected: &[u32],
    ) -> Result<(u32, Value), Error> {
        let (path, query) = match target.split_once('?') {
            Some((path, query)) => (path, format!("{query}&{}", self.query)),
            None => (target, self.query.clone()),
        };
        let body = body.map(|body| body.to_string().into()).unwrap_or_default();
        let request = HttpRequest {
            method: method.to_owned(),
            path: path.to_owned(),
            query,
            body,
            as_caller: true,
            ..HttpRequest::default()
        };
        let HttpResponse { status, body, headers, .. } = self.server.call(request).await?;
        let is_filtered = headers.iter().any(|header| header.name == "x-consul-results-filtered-by-acls");
        let problem = match (status, serde_json::from_slice(&body)) {
            _ if is_filtered && !self.allows_filtered => return Err(filtered()),
            (200, Ok(json)) => return Ok((status, json)),
            (_, json) if expected.contains(&status) => return Ok((status, json.unwrap_or_default())),
            (200, Err(_)) => "something that is not JSON".to_owned(),
            _ => format!("{status}: {:?}", String::from_utf8_lossy(&body[..body.len().min(400)]).trim()),
        };
        Err(Error::Invalid(format!("{} answered {method} {path} with {problem}", self.name)))
    }

    pub async fn get(&self, target: &str) -> Result<Value, Error> {
        Ok(self.request("GET", target, None, &[]).await?.1)
    }

    pub async fn list(&self, target: &str) -> Result<Vec<Value>, Error> {
        match self.get(target).await? {
            Value::Array(items) => Ok(items),
            _ => Err(Error::Invalid(format!("{} answered GET {target} with no list", self.name))),
        }
    }

    pub async fn put(&self, target: &str, body: Value) -> Result<(), Error> {
        self.request("PUT", target, Some(body), &[]).await.map(drop)
    }

    /// Fails unless ACLs are off, or the token may read everything. Consul leaves out what a token may not read, and
    /// only its later releases say so.
    pub async fn check_sees_all(&self) -> Result<(), Error> {
        let (status, token) = self.request("GET", "/v1/acl/token/self", None, &[401, 403]).await?;
        let policies = token["Policies"].as_array().map(Vec::as_slice).unwrap_or_default();
        // Any other policy or role may deny something.
        let reads_all = !policies.is_empty()
            && policies.iter().all(|policy| POLICIES_FOR_ALL.iter().any(|id| policy["ID"] == *id))
            && token["Roles"].as_array().is_none_or(Vec::is_empty);
        // A Quorate that has auth on also says that ACLs are off, but refuses a request without a token.
        let anonymous = HttpRequest {
            method: "GET".to_owned(),
            path: "/v1/catalog/datacenters".to_owned(),
            ..HttpRequest::default()
        };
        let is_open = status == 401 && self.server.call(anonymous).await?.status == 200;
        if is_open || reads_all || self.allows_filtered { Ok(()) } else { Err(filtered()) }
    }
}

fn filtered() -> Error {
    Error::Invalid(
        "the source's ACLs may hide some of its data; set CONSUL_HTTP_TOKEN to a token whose only policy is \
         global-management or builtin/global-read-only, or give --allow-filtered"
            .to_owned(),
    )
}
