//! The bootstrap service behind a `--discovery` URL: a directory in etcd's v2 API.

use std::time::Duration;

use http::{Method, StatusCode};
use quorate_log::bootstrap::founder_list::{Founder, FounderList};
use serde::Deserialize;

use super::{BootstrapService, LookupError, Web, within};

const KEY_NOT_FOUND: u32 = 100;
const KEY_EXISTS: u32 = 105;

/// A client for a bootstrap service with etcd's v2 API.
pub struct V2Service {
    pub web: Web,
    pub request_timeout: Duration,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Answer {
    node: Option<Node>,
    error_code: Option<u32>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Node {
    key: String,
    value: Option<String>,
    created_index: u64,
    nodes: Vec<Node>,
}

impl V2Service {
    /// Sends a request, and returns the node in the answer. Returns `None` if the error code is `expected`.
    async fn ask(&self, method: Method, path: &str, form: String, expected: u32) -> Result<Option<Node>, LookupError> {
        let (status, body) = within(self.request_timeout, self.web.request(method, path, form)).await??;
        let problem = format!("the answer is {status}: {:?}", String::from_utf8_lossy(&body[..body.len().min(200)]));
        match serde_json::from_slice(&body) {
            Ok(Answer { node: Some(node), .. }) if status.is_success() => Ok(Some(node)),
            Ok(Answer { error_code: Some(code), .. }) if code == expected => Ok(None),
            _ if status.is_server_error() || status == StatusCode::TOO_MANY_REQUESTS => {
                Err(LookupError::Temporary(problem))
            }
            _ => Err(LookupError::Permanent(format!("{problem}; check that --discovery names a folder in a v2 API"))),
        }
    }
}

impl BootstrapService for V2Service {
    async fn list(&mut self) -> Result<FounderList, LookupError> {
        let size = self.ask(Method::GET, "/_config/size", String::new(), KEY_NOT_FOUND).await?;
        let folder = self.ask(Method::GET, "", String::new(), KEY_NOT_FOUND).await?.unwrap_or_default();
        let registration = |node: Node| {
            let id = node.key.rsplit('/').next()?.to_owned();
            Some((node.created_index, Founder { id, value: node.value? }))
        };
        let entries = folder.nodes.into_iter().filter_map(registration).collect();
        Ok(FounderList { size: size.and_then(|node| node.value), entries })
    }

    async fn register(&mut self, own: &Founder) -> Result<(), LookupError> {
        let escaped: String = own.value.bytes().map(|byte| format!("%{byte:02X}")).collect();
        let path = format!("/{}?prevExist=false", own.id);
        self.ask(Method::PUT, &path, format!("value={escaped}"), KEY_EXISTS).await.map(drop)
    }
}
