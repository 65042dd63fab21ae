//! `quorate put`, `get`, `del` and `watch`. They print what etcdctl prints.

use std::ffi::OsString;
use std::io::{self, Read};
use std::os::unix::ffi::{OsStrExt, OsStringExt};

use clap::Args;
use quorate::client;
use quorate::client::{Event, KeyValue, Query};
use quorate::flags::Failure;
use quorate_rt::task::unless;
use serde_json::{Value, json};

use super::connection::endpoints::Endpoints;
use super::output::{Output, with_bytes};
use super::process;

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
    output: Output,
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
    output: Output,
    #[command(flatten)]
    endpoints: Endpoints,
}

#[derive(Args)]
pub struct Del {
    #[command(flatten)]
    keys: Keys,
    #[command(flatten)]
    output: Output,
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
    output: Output,
    #[command(flatten)]
    endpoints: Endpoints,
}

impl Keys {
    fn range(&self) -> client::Keys {
        if self.prefix { client::Keys::prefix(self.key.as_bytes()) } else { self.key.as_bytes().into() }
    }
}

fn describe(KeyValue { key, value, create_revision, mod_revision, version, lease, .. }: &KeyValue) -> Value {
    // The lease id is in hex, as etcdctl takes it, since it has more digits than many JSON parsers keep.
    let lease = (*lease != 0).then(|| format!("{lease:x}"));
    let numbers =
        json!({ "create_revision": create_revision, "mod_revision": mod_revision, "version": version, "lease": lease });
    with_bytes(numbers, [("key", key), ("value", value)])
}

impl Put {
    pub async fn run(self) -> Result<(), Failure> {
        let mut value = self.value.clone().unwrap_or_default().into_vec();
        if self.value.is_none() {
            io::stdin().read_to_end(&mut value)?;
        }
        let revision = self.endpoints.client().await?.put(self.key.as_bytes(), value).await?;
        Ok(self.output.print(|| json!({ "revision": revision }), ["OK"])?)
    }
}

impl Get {
    pub async fn run(self) -> Result<(), Failure> {
        let query = Query::new(self.keys.range()).at(self.rev.unwrap_or(0));
        let found = self.endpoints.client().await?.list(if self.keys_only { query.keys_only() } else { query }).await?;
        let lines = found.kvs.iter().flat_map(|kv| [&kv.key, &kv.value].into_iter().skip(self.print_value_only.into()));
        let json = || json!({ "revision": found.revision, "kvs": Value::from_iter(found.kvs.iter().map(describe)) });
        Ok(self.output.print(json, lines)?)
    }
}

impl Del {
    pub async fn run(self) -> Result<(), Failure> {
        let deleted = self.endpoints.client().await?.delete(self.keys.range()).await?;
        Ok(self.output.print(|| json!({ "deleted": deleted }), [deleted.to_string()])?)
    }
}

impl Watch {
    pub async fn run(self) -> Result<(), Failure> {
        unless(process::stop_signal()?, self.follow()).await.unwrap_or(Ok(()))
    }

    async fn follow(self) -> Result<(), Failure> {
        let mut watch = self.endpoints.client().await?.watch_from(self.keys.range(), self.rev.unwrap_or(0)).await?;
        loop {
            for Event { kv, deleted, .. } in watch.next().await? {
                let kind = if deleted { "DELETE" } else { "PUT" };
                self.output
                    .print(|| json!({ "type": kind, "kv": describe(&kv) }), [kind.as_bytes(), &kv.key, &kv.value])?;
            }
        }
    }
}
