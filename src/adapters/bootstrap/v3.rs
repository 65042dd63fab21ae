//! A registry in any server of the v3 API, with the keys that etcd 3.6 uses.

use prost::Message;
use tonic::Code;

use super::{Registry, Setback};
use crate::adapters::runtime::Tokio;
use crate::core::bootstrap::registry::{Listing, Registration};
use crate::core::methods::{Method, RANGE, TXN};
use crate::core::proto::etcd::TxnRequest;
use crate::core::proto::mvcc::KeyValue;
use crate::core::requests::{created_at, one_key, with_prefix, write};
use crate::remote::{Client, Error, Repeat};

pub struct V3Registry {
    client: Client<Tokio>,
    prefix: String,
}

impl V3Registry {
    pub fn new(client: Client<Tokio>, token: &str) -> Self {
        Self { client, prefix: format!("/_etcd/registry/{}", token.trim_matches('/')) }
    }

    async fn call<In: Message, Out: Message + Default>(
        &self,
        method: Method<In, Out>,
        request: In,
    ) -> Result<Out, Setback> {
        let outcome = self.client.call(Repeat::ForOneRound, self.client.settings().timeout, method, request).await;
        outcome.map_err(|error| {
            let Error::Refused { code, .. } = error else { return Setback::Passing(error.to_string()) };
            match Code::from(code) {
                Code::PermissionDenied | Code::Unimplemented => Setback::Final(error.to_string()),
                Code::InvalidArgument => Setback::Final(format!("{error}; check --discovery-user")),
                _ => Setback::Passing(error.to_string()),
            }
        })
    }
}

impl Registry for V3Registry {
    async fn list(&mut self) -> Result<Listing, Setback> {
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        let size = one_key(format!("{}/_config/size", self.prefix).into());
        let size = self.call(RANGE, size).await?.kvs.pop().map(|kv| text(&kv.value));
        let folder = format!("{}/members/", self.prefix);
        let members = with_prefix(folder.clone());
        let registration = |kv: &KeyValue| {
            let id = text(kv.key.get(folder.len()..).unwrap_or_default());
            (kv.create_revision as u64, Registration { id, value: text(&kv.value) })
        };
        Ok(Listing { size, registrations: self.call(RANGE, members).await?.kvs.iter().map(registration).collect() })
    }

    async fn register(&mut self, own: &Registration) -> Result<(), Setback> {
        let key = bytes::Bytes::from(format!("{}/members/{}", self.prefix, own.id));
        let (absent, success) = (created_at(key.clone(), 0), vec![write(key, Some(own.value.clone().into()), 0)]);
        self.call(TXN, TxnRequest { compare: vec![absent], success, failure: Vec::new() }).await.map(drop)
    }
}
