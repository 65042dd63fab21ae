//! What a request says about who sent it.

use std::sync::Arc;

use crate::node::{Caller, Secret};

/// A listener adds this to the requests of a connection whose client certificate it has verified.
#[derive(Clone)]
pub struct CommonName(pub Arc<str>);

/// What a verified client certificate says, if there is one.
#[derive(Default)]
pub struct Certified {
    /// Only where it stands for a user.
    pub common_name: Option<CommonName>,
    pub subject: Option<String>,
}

pub fn caller_of<B>(request: &http::Request<B>) -> Caller {
    let header = |name| request.headers().get(name).map(|value| String::from_utf8_lossy(value.as_bytes()));
    let token = header("token").or_else(|| header("authorization"));
    Caller {
        needs_leader: header("hasleader").is_some_and(|value| value == "true"),
        token: token.map(|token| Secret(token.strip_prefix("Bearer ").unwrap_or(&token).to_owned())),
        common_name: request.extensions().get::<CommonName>().map(|name| name.0.clone()),
    }
}
