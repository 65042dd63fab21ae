//! The proxies that have registered under one prefix, in the form of etcd's `naming/endpoints`.

use std::collections::BTreeMap;

use bytes::Bytes;
use serde_json::{Value, json};

use crate::discovery::registry::Unreadable;
use crate::keys::key_range::prefix_end;
use crate::proto::etcd::Member;
use crate::proto::mvcc::KeyValue;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RegisteredProxy {
    pub name: String,
    pub url: String,
}

/// The key range of the proxies registered under `prefix`, as its start and end.
pub fn keys_under(prefix: &[u8]) -> (Bytes, Bytes) {
    let start = [prefix, b"/"].concat();
    (start.clone().into(), prefix_end(&start).into())
}

impl RegisteredProxy {
    pub fn key_under(&self, prefix: &[u8]) -> Bytes {
        [prefix, b"/", self.url.as_bytes()].concat().into()
    }

    pub fn value(&self) -> Bytes {
        json!({ "Op": 0, "Addr": self.url, "Metadata": json!({ "name": self.name }).to_string() }).to_string().into()
    }

    /// Parses a proxy's record. The name is optional, since the address alone is enough to reach the proxy.
    fn read(value: &[u8]) -> Result<Self, String> {
        let record: Value = serde_json::from_slice(value).map_err(|error| format!("it is no JSON: {error}"))?;
        let url = record["Addr"].as_str().filter(|url| !url.is_empty()).ok_or("it has no address")?;
        let within_text = record["Metadata"].as_str().and_then(|text| serde_json::from_str(text).ok());
        let name = within_text.as_ref().unwrap_or(&record["Metadata"])["name"].as_str().unwrap_or_default();
        Ok(Self { name: name.to_owned(), url: url.to_owned() })
    }
}

/// The registered proxies. They are stored by key, since a deletion event carries nothing else.
#[derive(Default)]
pub struct RegisteredProxies(BTreeMap<Vec<u8>, Result<RegisteredProxy, String>>);

impl RegisteredProxies {
    pub fn handle_list(&mut self, kvs: &[KeyValue]) -> Vec<Unreadable> {
        self.0.retain(|key, _| kvs.binary_search_by(|kv| kv.key[..].cmp(key)).is_ok());
        self.handle_changes(kvs)
    }

    /// Applies changed keys, and returns the records that have become unreadable.
    pub fn handle_changes(&mut self, kvs: &[KeyValue]) -> Vec<Unreadable> {
        let mut unreadable = Vec::new();
        for kv in kvs {
            let (key, before) = (kv.key.to_vec(), self.0.remove(&kv.key[..]));
            if kv.version > 0 {
                let record = RegisteredProxy::read(&kv.value);
                let news = record.clone().err().filter(|_| before.as_ref() != Some(&record));
                unreadable.extend(news.map(|reason| Unreadable { key: key.clone(), reason }));
                self.0.insert(key, record);
            }
        }
        unreadable
    }

    /// The proxies as a member list. With none registered it lists `own`, since an empty list would strand a client.
    pub fn members(&self, own: &RegisteredProxy) -> Vec<Member> {
        let mut listed: Vec<_> = self.0.values().flatten().collect();
        if listed.is_empty() {
            listed.push(own);
        }
        let member = |RegisteredProxy { name, url }| Member { name, client_ur_ls: vec![url], ..Member::default() };
        listed.into_iter().cloned().map(member).collect()
    }
}
