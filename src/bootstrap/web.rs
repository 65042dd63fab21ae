//! HTTP/1.1 requests, each on a connection of its own, and through a proxy if there is one.

use std::error::Error;
use std::str::FromStr;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use http::header::{CONTENT_TYPE, HOST, PROXY_AUTHORIZATION};
use http::request::Builder;
use http::{Method, Request, Response, StatusCode, Uri};
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use quorate_host::grpc::root_cause;
use quorate_host::tls::Connector;
use quorate_rt::Socket;
use tokio::net::TcpStream;

use super::LookupError;

const ANSWER_BYTES_MAX: usize = 1 << 20;

type Failure = Box<dyn Error + Send + Sync>;

/// An http or https URL. Its path and its login may be secrets, so errors show neither.
pub struct WebAddress {
    pub tls: bool,
    /// The host. An IPv6 address keeps its brackets.
    host: String,
    port: u16,
    /// The path, with no trailing slash.
    path: String,
    /// The URL's credentials, as `name:password`.
    pub login: Option<Vec<u8>>,
}

impl FromStr for WebAddress {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, &'static str> {
        let bad = "it is not a URL of the form http[s]://host[:port][/path]";
        let uri: Uri = text.trim().parse().map_err(|_| bad)?;
        let authority = uri.authority().filter(|authority| !authority.host().is_empty()).ok_or(bad)?;
        let (tls, usual_port) = match (uri.scheme_str(), uri.query()) {
            (Some("http"), None) => (false, 80),
            (Some("https"), None) => (true, 443),
            _ => return Err(bad),
        };
        let has_port = !authority.as_str().ends_with(authority.host());
        let port = if has_port { authority.port_u16().ok_or(bad)? } else { usual_port };
        let login = authority.as_str().rsplit_once('@').map(|(login, _)| unescape(login).ok_or(bad)).transpose()?;
        Ok(Self { tls, host: authority.host().to_owned(), port, path: uri.path().trim_end_matches('/').into(), login })
    }
}

fn unescape(text: &str) -> Option<Vec<u8>> {
    let mut parts = text.split('%');
    let mut bytes = parts.next()?.as_bytes().to_vec();
    for part in parts {
        let (digits, rest) = part.split_at_checked(2)?;
        bytes.push(u8::from_str_radix(digits, 16).ok()?);
        bytes.extend(rest.as_bytes());
    }
    Some(bytes)
}

impl WebAddress {
    fn host_name(&self) -> &str {
        self.host.trim_matches(['[', ']'])
    }

    fn authority(&self) -> String {
        format!("{}:{}", self.host, self.port)
    }

    async fn secure(&self, socket: Socket, tls: &Arc<Connector>) -> Result<Socket, Failure> {
        Ok(if self.tls { tls.connect_for(&["http/1.1"], self.host_name(), socket).await? } else { socket })
    }

    async fn connect(&self, tls: &Arc<Connector>) -> Result<Socket, Failure> {
        self.secure(Box::new(TcpStream::connect((self.host_name(), self.port)).await?), tls).await
    }

    fn as_proxy_for(&self, request: Builder) -> Builder {
        match &self.login {
            Some(login) => request.header(PROXY_AUTHORIZATION, format!("Basic {}", BASE64_STANDARD.encode(login))),
            None => request,
        }
    }
}

/// An HTTP client for one base URL.
pub struct Web {
    pub base: WebAddress,
    pub proxy: Option<WebAddress>,
    pub tls: Arc<Connector>,
}

impl Web {
    /// Sends a request for `path`, which is appended to the base URL's path.
    pub(super) async fn request(
        &self,
        method: Method,
        path: &str,
        form: String,
    ) -> Result<(StatusCode, Bytes), LookupError> {
        self.exchange(method, path, form).await.map_err(|failure| {
            let through = self.proxy.as_ref().map(|proxy| format!(" through {}", proxy.authority()));
            let cause = root_cause(&*failure);
            LookupError::Temporary(format!(
                "cannot reach {}{}: {cause}",
                self.base.authority(),
                through.unwrap_or_default()
            ))
        })
    }

    async fn exchange(&self, method: Method, path: &str, form: String) -> Result<(StatusCode, Bytes), Failure> {
        let (host, path) = (self.base.authority(), format!("{}{path}", self.base.path));
        let path = if path.is_empty() { "/" } else { &path };
        let request = Request::builder().method(method).header(HOST, &host);
        let request = request.header(CONTENT_TYPE, "application/x-www-form-urlencoded");
        let (socket, request) = match &self.proxy {
            None => (self.base.connect(&self.tls).await?, request.uri(path)),
            Some(proxy) if self.base.tls => (self.tunnel(proxy).await?, request.uri(path)),
            Some(proxy) => {
                (proxy.connect(&self.tls).await?, proxy.as_proxy_for(request.uri(format!("http://{host}{path}"))))
            }
        };
        let (head, body) = send(socket, request.body(form.into())?).await?.into_parts();
        Ok((head.status, Limited::new(body, ANSWER_BYTES_MAX).collect().await?.to_bytes()))
    }

    async fn tunnel(&self, proxy: &WebAddress) -> Result<Socket, Failure> {
        let request = Request::connect(self.base.authority()).header(HOST, self.base.authority());
        let response =
            send(proxy.connect(&self.tls).await?, proxy.as_proxy_for(request).body(Full::default())?).await?;
        if !response.status().is_success() {
            return Err(format!("the proxy answered {}", response.status()).into());
        }
        self.base.secure(Box::new(TokioIo::new(hyper::upgrade::on(response).await?)), &self.tls).await
    }
}

async fn send(socket: Socket, request: Request<Full<Bytes>>) -> Result<Response<Incoming>, Failure> {
    let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(socket)).await?;
    // The task ends when the response has been read or dropped.
    tokio::spawn(connection.with_upgrades());
    Ok(sender.send_request(request).await?)
}
