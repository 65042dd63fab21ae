//! Reads and writes keys in pages, each of which is one transaction.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::server::{Server, Side};
use crate::Error;

/// The most operations that every release of Consul takes in a transaction.
const PAGE_OPERATIONS_MAX: usize = 64;
/// A page is smaller than this, unless it is one operation.
const PAGE_BYTES: usize = 256 << 10;

/// What is copied of a key.
#[derive(Clone, PartialEq, Eq)]
pub(super) struct Content {
    /// In base64.
    value: String,
    flags: u64,
}

#[derive(Default)]
pub(super) struct Keys {
    pub contents: BTreeMap<String, Content>,
    /// The session that holds each locked key.
    pub holders: BTreeMap<String, String>,
    /// The keys that were listed, and then could not be read.
    pub missing: Vec<String>,
}

/// The operation that writes a key. Without `replaces`, it fails if the key exists.
pub(super) fn write(key: &str, Content { value, flags }: &Content, replaces: bool) -> Value {
    json!({ "KV": { "Verb": if replaces { "set" } else { "cas" }, "Key": key, "Value": value, "Flags": flags, "Index": 0 } })
}

pub(super) fn delete(key: &str) -> Value {
    json!({ "KV": { "Verb": "delete", "Key": key } })
}

fn pages(operations: impl Iterator<Item = Value>) -> impl Iterator<Item = Vec<Value>> {
    let mut operations = operations.map(|operation| (operation.to_string().len(), operation)).peekable();
    std::iter::from_fn(move || {
        let (mut bytes, first) = operations.next()?;
        let mut page = vec![first];
        while page.len() < PAGE_OPERATIONS_MAX
            && let Some((more, operation)) = operations.next_if(|(more, _)| bytes + more < PAGE_BYTES)
        {
            bytes += more;
            page.push(operation);
        }
        Some(page)
    })
}

pub(super) fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().to_owned()
}

impl<S: Server> Side<'_, S> {
    pub(super) async fn key_names(&self) -> Result<Vec<String>, Error> {
        let (_, names) = self.request("GET", "/v1/kv/?keys", None, &[404]).await?;
        Ok(names.as_array().into_iter().flatten().map(text).collect())
    }

    /// Reads these keys, and calls `progress` with the number that are done.
    pub(super) async fn read_keys(&self, names: &[String], progress: impl Fn(usize)) -> Result<Keys, Error> {
        let mut keys = Keys::default();
        for page in pages(names.iter().map(|name| json!({ "KV": { "Verb": "get", "Key": name } }))) {
            self.read_page(page, &mut keys).await?;
            progress(keys.contents.len());
        }
        Ok(keys)
    }

    async fn read_page(&self, mut page: Vec<Value>, keys: &mut Keys) -> Result<(), Error> {
        while !page.is_empty() {
            let (_, answer) = self.request("PUT", "/v1/txn", Some(page.clone().into()), &[409]).await?;
            for result in answer["Results"].as_array().into_iter().flatten().map(|result| &result["KV"]) {
                let (key, session) = (text(&result["Key"]), text(&result["Session"]));
                keys.holders.extend((!session.is_empty()).then(|| (key.clone(), session)));
                let flags = result["Flags"].as_u64().unwrap_or_default();
                keys.contents.insert(key, Content { value: text(&result["Value"]), flags });
            }
            // One key that has gone fails the whole page, so the others are read again.
            let errors = answer["Errors"].as_array().into_iter().flatten();
            let failed =
                Vec::from_iter(errors.filter_map(|error| page.get(error["OpIndex"].as_u64()? as usize).cloned()));
            let (gone, others): (Vec<_>, _) =
                page.into_iter().partition(|get| failed.is_empty() || failed.contains(get));
            let gone = gone.iter().map(|get| text(&get["KV"]["Key"]));
            keys.missing.extend(gone.filter(|key| !keys.contents.contains_key(key)));
            page = others;
        }
        Ok(())
    }

    /// Carries out the operations, and calls `progress` with the number that are done.
    pub(super) async fn write_keys(
        &self,
        operations: impl Iterator<Item = Value>,
        progress: impl Fn(usize),
    ) -> Result<(), Error> {
        let mut done = 0;
        for page in pages(operations) {
            done += page.len();
            self.put("/v1/txn", page.into()).await?;
            progress(done);
        }
        Ok(())
    }
}
