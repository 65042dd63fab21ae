//! Extracts the `Caller` from a request's metadata and connection.

use std::sync::Arc;

use quorate_host::tls::CommonName;
use quorate_node::{Caller, Secret};
use quorate_rt::connection::Connection;

pub fn caller_of<B>(request: &http::Request<B>, connection: Option<&Arc<Connection>>) -> Caller {
    let header = |name| request.headers().get(name).map(|value| String::from_utf8_lossy(value.as_bytes()));
    let token = header("token").or_else(|| header("authorization"));
    Caller {
        needs_leader: header("hasleader").is_some_and(|value| value == "true"),
        token: token.map(|token| Secret(token.strip_prefix("Bearer ").unwrap_or(&token).to_owned())),
        common_name: request.extensions().get::<CommonName>().map(|name| name.0.clone()),
        connection: connection.cloned(),
    }
}
