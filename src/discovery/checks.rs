//! HTTP and TCP health checks of an instance.

use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::header::HOST;
use http::{Request, Uri};
use http_body_util::Empty;
use hyper_util::rt::TokioIo;
use quorate_host::grpc::root_cause;
use quorate_host::net::dial;
use quorate_host::tls::Connector;
use quorate_log::url::Url;
use quorate_state::discovery::registry::{BadInput, names};
use tower::BoxError;

/// An HTTP or TCP health check.
#[derive(Clone)]
pub struct Check {
    server: Url,
    /// The path to request over HTTP. With `None`, the check passes once a TCP connection is made.
    path: Option<Uri>,
    tls: Arc<Connector>,
}

/// Parses an HTTP check from an `http` or `https` URL.
impl FromStr for Check {
    type Err = BadInput;

    fn from_str(text: &str) -> Result<Self, BadInput> {
        let bad = |reason: String| BadInput::new("URL", text, reason);
        let (scheme, rest) = text.trim().split_once("://").ok_or_else(|| bad("it has no scheme".to_owned()))?;
        let (tls, usual_port) = match scheme.to_ascii_lowercase().as_str() {
            "http" => (false, 80),
            "https" => (true, 443),
            _ => return Err(bad(format!("its scheme {scheme:?} is neither http nor https"))),
        };
        let (authority, path) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
        let has_port = authority.contains(':') && !authority.ends_with(']');
        let check = Self::tcp(&if has_port { authority.to_owned() } else { format!("{authority}:{usual_port}") })?;
        let path = format!("/{}", path.strip_prefix('/').unwrap_or(path)).parse();
        let path = path.map_err(|error| bad(format!("its path will not do: {error}")))?;
        Ok(Self { server: Url { tls, ..check.server }, path: Some(path), ..check })
    }
}

impl Check {
    pub fn tcp(address: &str) -> Result<Self, BadInput> {
        let (port, host) = (names::address(address)?.1, address.rsplit_once(':').unwrap_or_default().0);
        Ok(Self { server: Url::http(host, port), path: None, tls: Arc::default() })
    }

    /// Runs the check once. The error is the reason why it failed.
    pub async fn run(&self, timeout: Duration) -> Result<(), String> {
        match tokio::time::timeout(timeout, self.ask()).await {
            Ok(outcome) => outcome.map_err(|error| root_cause(&*error)),
            Err(_) => Err(format!("no answer within {timeout:?}")),
        }
    }

    async fn ask(&self) -> Result<(), BoxError> {
        let mut socket = dial::plain(&self.server).await?;
        let Some(path) = &self.path else { return Ok(()) };
        if self.server.tls {
            socket = self.tls.connect_for(&["http/1.1"], self.server.host_name(), socket).await?;
        }
        let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(socket)).await?;
        // The task ends when the response is dropped.
        tokio::spawn(connection);
        let request = Request::get(path).header(HOST, self.server.location.to_string()).body(Empty::<Bytes>::new())?;
        match sender.send_request(request).await?.status() {
            status if status.is_success() || status.is_redirection() => Ok(()),
            status => Err(format!("it answered {status}").into()),
        }
    }
}
