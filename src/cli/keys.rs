//! `quorate put`, `get`, `del` and `watch`. They print what etcdctl prints.

use std::ffi::OsString;
use std::io::{self, IsTerminal, Read, Write};
use std::os::unix::ffi::OsStringExt;
use std::time::Duration;

use bytes::Bytes;
use clap::Args;
use futures_util::stream;
use tonic::{Code, Status};

use super::endpoints::Endpoints;
use super::{Failure, process};
use crate::adapters::grpc::client::Connection;
use crate::adapters::grpc::{describe, methods};
use crate::core::key_range::prefix_end;
use crate::core::proto::etcd::watch_request::RequestUnion;
use crate::core::proto::etcd::{DeleteRangeRequest, PutRequest, RangeRequest, WatchCreateRequest, WatchRequest};
use crate::core::proto::mvcc::KeyValue;
use crate::engine::task::unless;

const RECONNECT_PAUSE: Duration = Duration::from_millis(250);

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

fn failed(status: Status) -> Failure {
    describe(&status).into()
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
            self.endpoints.prefer_next();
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
