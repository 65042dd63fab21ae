//! `quorate put`, `get`, `del` and `watch`. They print what etcdctl prints.

use std::ffi::OsString;
use std::io::{self, IsTerminal, Read, Write};
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use clap::Args;
use futures_util::stream;
use tonic::{Code, Status};

use super::{Failure, process};
use crate::adapters::grpc::client::Connection;
use crate::adapters::grpc::{describe, methods};
use crate::adapters::tls::{Connecting, Connector, KeyPair, Trust};
use crate::adapters::url::{BadUrl, Url};
use crate::core::key_range::prefix_end;
use crate::core::proto::etcd::watch_request::RequestUnion;
use crate::core::proto::etcd::{DeleteRangeRequest, PutRequest, RangeRequest, WatchCreateRequest, WatchRequest};
use crate::core::proto::mvcc::KeyValue;
use crate::engine::task::unless;

const RECONNECT_PAUSE: Duration = Duration::from_millis(250);

#[derive(Args)]
struct Endpoints {
    /// The members to try, in order
    #[arg(long, value_name = "URLS", env = "QUORATE_ENDPOINTS", value_delimiter = ',', value_parser = endpoint)]
    #[arg(default_value = "127.0.0.1:2379")]
    endpoints: Vec<Endpoint>,
    /// The CAs that vouch for the members [default: the system's]
    #[arg(long, value_name = "FILE", env = "QUORATE_CACERT")]
    cacert: Option<PathBuf>,
    /// The certificate to show
    #[arg(long, value_name = "FILE", env = "QUORATE_CERT", requires = "key_file")]
    cert: Option<PathBuf>,
    /// Its private key
    #[arg(long = "key", value_name = "FILE", env = "QUORATE_KEY", requires = "cert")]
    key_file: Option<PathBuf>,
    /// Believe any member's certificate
    #[arg(long, conflicts_with = "cacert")]
    insecure_skip_tls_verify: bool,
}

#[derive(Args)]
struct Keys {
    key: OsString,
    /// Every key that begins with KEY
    #[arg(long)]
    prefix: bool,
}

#[derive(Args)]
pub struct Put {
    key: OsString,
    /// Read from standard input if left out
    #[arg(allow_negative_numbers = true)]
    value: Option<OsString>,
    #[command(flatten)]
    endpoints: Endpoints,
}

#[derive(Args)]
pub struct Get {
    #[command(flatten)]
    keys: Keys,
    /// Read the keys as they were at this revision
    #[arg(long, value_name = "REVISION")]
    rev: Option<i64>,
    /// Leave out the values
    #[arg(long)]
    keys_only: bool,
    /// Leave out the keys
    #[arg(long, conflicts_with = "keys_only")]
    print_value_only: bool,
    #[command(flatten)]
    endpoints: Endpoints,
}

#[derive(Args)]
pub struct Del {
    #[command(flatten)]
    keys: Keys,
    #[command(flatten)]
    endpoints: Endpoints,
}

#[derive(Args)]
pub struct Watch {
    #[command(flatten)]
    keys: Keys,
    /// Begin with the changes of this revision
    #[arg(long, value_name = "REVISION")]
    rev: Option<i64>,
    #[command(flatten)]
    endpoints: Endpoints,
}

#[derive(Clone)]
struct Endpoint {
    url: Url,
    has_scheme: bool,
}

fn endpoint(text: &str) -> Result<Endpoint, BadUrl> {
    let has_scheme = text.contains("://");
    Ok(Endpoint { url: if has_scheme { text.parse() } else { format!("http://{}", text.trim()).parse() }?, has_scheme })
}

fn failed(status: Status) -> Failure {
    describe(&status).into()
}

impl Endpoints {
    fn connector(&self) -> Result<Arc<Connector>, Failure> {
        let identity =
            self.cert.clone().zip(self.key_file.clone()).map(|(cert_file, key_file)| KeyPair { cert_file, key_file });
        let fallback = if self.insecure_skip_tls_verify { Trust::Anyone } else { Trust::SystemCas };
        let trust = self.cacert.clone().map_or(fallback, Trust::CaFile);
        Ok(Connector::new(Connecting { identity, trust, ..Connecting::default() })?)
    }

    async fn connect(&self) -> Result<Connection, Failure> {
        let wants_tls = self.cacert.is_some() || self.cert.is_some() || self.insecure_skip_tls_verify;
        let (connector, mut failures) = (self.connector()?, Vec::new());
        for Endpoint { url, has_scheme } in &self.endpoints {
            if wants_tls && *has_scheme && !url.tls {
                return Err(format!("{url} has no TLS, so the TLS flags would have no effect; use https").into());
            }
            let url = Url { tls: url.tls || wants_tls, ..url.clone() };
            match Connection::open_with(&url, &connector).await {
                Ok(connection) => return Ok(connection.needing_leader()),
                Err(status) => failures.push(format!("{url}: {}", describe(&status))),
            }
        }
        Err(format!("cannot reach {}; start a cluster with `quorate dev`, or give --endpoints", failures.join(", "))
            .into())
    }
}

impl Keys {
    fn range(&self) -> (Bytes, Bytes) {
        let key = self.key.clone().into_vec();
        match self.prefix {
            true if key.is_empty() => (vec![0].into(), vec![0].into()),
            true => (key.clone().into(), prefix_end(&key).into()),
            false => (key.into(), Bytes::new()),
        }
    }
}

impl Put {
    pub async fn run(self) -> Result<(), Failure> {
        let mut value = self.value.clone().unwrap_or_default().into_vec();
        if self.value.is_none() {
            io::stdin().read_to_end(&mut value)?;
        }
        let request = PutRequest { key: self.key.into_vec().into(), value: value.into(), ..PutRequest::default() };
        self.endpoints.connect().await?.call(methods::PUT, request).await.map_err(failed)?;
        Ok(print_line(b"OK")?)
    }
}

impl Get {
    pub async fn run(self) -> Result<(), Failure> {
        let ((key, range_end), revision) = (self.keys.range(), self.rev.unwrap_or(0));
        let request = RangeRequest { key, range_end, revision, keys_only: self.keys_only, ..RangeRequest::default() };
        for kv in self.endpoints.connect().await?.call(methods::RANGE, request).await.map_err(failed)?.kvs {
            if !self.print_value_only {
                print_line(&kv.key)?;
            }
            print_line(&kv.value)?;
        }
        Ok(())
    }
}

impl Del {
    pub async fn run(self) -> Result<(), Failure> {
        let (key, range_end) = self.keys.range();
        let request = DeleteRangeRequest { key, range_end, prev_kv: false };
        let response = self.endpoints.connect().await?.call(methods::DELETE_RANGE, request).await.map_err(failed)?;
        Ok(print_line(response.deleted.to_string().as_bytes())?)
    }
}

impl Watch {
    pub async fn run(self) -> Result<(), Failure> {
        unless(process::stop_signal()?, self.follow()).await.unwrap_or(Ok(()))
    }

    /// When its member goes away, it goes on from the next revision with whichever answers.
    async fn follow(mut self) -> Result<(), Failure> {
        let mut connection = self.endpoints.connect().await?;
        loop {
            let status = self.print_events(&connection).await?;
            if !matches!(status.code(), Code::Unavailable | Code::Unknown | Code::Cancelled | Code::Internal) {
                return Err(failed(status));
            }
            eprintln!("quorate: {}; reconnecting", describe(&status));
            self.endpoints.endpoints.rotate_left(1);
            connection = loop {
                tokio::time::sleep(RECONNECT_PAUSE).await;
                if let Ok(connection) = self.endpoints.connect().await {
                    break connection;
                }
            };
        }
    }

    /// Returns the status that ended the stream.
    async fn print_events(&mut self, connection: &Connection) -> Result<Status, Failure> {
        let ((key, range_end), start_revision) = (self.keys.range(), self.rev.unwrap_or(0));
        let create = WatchCreateRequest { key, range_end, start_revision, ..WatchCreateRequest::default() };
        let request = WatchRequest { request_union: Some(RequestUnion::CreateRequest(create)) };
        let mut responses = match connection.stream(methods::WATCH, stream::iter([request])).await {
            Ok(responses) => responses,
            Err(status) => return Ok(status),
        };
        loop {
            let response = match responses.message().await {
                Ok(Some(response)) => response,
                Ok(None) => return Ok(Status::unavailable("the server ended the stream")),
                Err(status) => return Ok(status),
            };
            if response.compact_revision > 0 {
                return Err(format!("history before revision {} is compacted", response.compact_revision).into());
            } else if response.canceled {
                return Err(response.cancel_reason.escape_debug().to_string().into());
            } else if response.created && start_revision == 0 {
                self.rev = response.header.map(|header| header.revision + 1);
            }
            for event in response.events {
                print_line(event.r#type().as_str_name().as_bytes())?;
                let KeyValue { key, value, mod_revision, .. } = event.kv.unwrap_or_default();
                print_line(&key).and_then(|()| print_line(&value))?;
                self.rev = Some(mod_revision + 1);
            }
        }
    }
}

/// A pipe gets the exact bytes. A terminal gets text, so that a stored value cannot drive it.
fn print_line(bytes: &[u8]) -> io::Result<()> {
    let mut out = io::stdout().lock();
    if out.is_terminal() { out.write_all(as_text(bytes).as_bytes()) } else { out.write_all(bytes) }?;
    out.write_all(b"\n")
}

fn as_text(bytes: &[u8]) -> String {
    let mut text = String::new();
    for chunk in bytes.utf8_chunks() {
        for character in chunk.valid().chars() {
            if character.is_control() && !matches!(character, '\n' | '\t') {
                text.extend(character.escape_default());
            } else {
                text.push(character);
            }
        }
        text.extend(chunk.invalid().escape_ascii().map(char::from));
    }
    text
}

#[cfg(test)]
mod tests {
    #[test]
    fn control_bytes_never_reach_a_terminal() {
        assert_eq!(super::as_text(b"caf\xc3\xa9\n\x1b[2J\xff"), "café\n\\u{1b}[2J\\xff");
    }
}
