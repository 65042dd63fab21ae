//! The bootstrap service in any server of etcd's v3 API, with the keys that etcd 3.6 uses.

use prost::Message;
use quorate_host::runtime::Tokio;
use quorate_log::bootstrap::founder_list::{Founder, FounderList};
use quorate_remote::{Client, Error, RetryPolicy};
use quorate_state::keys::requests::{created_at, one_key, with_prefix, write};
use quorate_state::methods::{Method, RANGE, TXN};
use quorate_state::proto::etcd::TxnRequest;
use quorate_state::proto::mvcc::KeyValue;
use quorate_state::{LeaseId, Revision};
use tonic::Code;

use super::{BootstrapService, LookupError};

/// A client for a bootstrap service with etcd's v3 API.
pub struct V3Service {
    client: Client<Tokio>,
    prefix: String,
}

impl V3Service {
    pub fn new(client: Client<Tokio>, token: &str) -> Self {
        Self { client, prefix: format!("/_etcd/registry/{}", token.trim_matches('/')) }
    }

    async fn call<In: Message, Out: Message + Default>(
        &self,
        method: Method<In, Out>,
        request: In,
    ) -> Result<Out, LookupError> {
        let outcome = self.client.call(RetryPolicy::ForOneRound, self.client.settings().timeout, method, request).await;
        outcome.map_err(|error| {
            let Error::Refused { code, .. } = error else { return LookupError::Temporary(error.to_string()) };
            match Code::from(code) {
                Code::PermissionDenied | Code::Unimplemented => LookupError::Permanent(error.to_string()),
                Code::InvalidArgument => LookupError::Permanent(format!("{error}; check --discovery-user")),
                _ => LookupError::Temporary(error.to_string()),
            }
        })
    }
}

impl BootstrapService for V3Service {
    async fn list(&mut self) -> Result<FounderList, LookupError> {
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        let size = one_key(format!("{}/_config/size", self.prefix).into());
        let size = self.call(RANGE, size).await?.kvs.pop().map(|kv| text(&kv.value));
        let folder = format!("{}/members/", self.prefix);
        let members = with_prefix(folder.clone());
        let registration = |kv: &KeyValue| {
            let id = text(kv.key.get(folder.len()..).unwrap_or_default());
            (kv.create_revision as u64, Founder { id, value: text(&kv.value) })
        };
        Ok(FounderList { size, entries: self.call(RANGE, members).await?.kvs.iter().map(registration).collect() })
    }

    async fn register(&mut self, own: &Founder) -> Result<(), LookupError> {
        let key = bytes::Bytes::from(format!("{}/members/{}", self.prefix, own.id));
        let (absent, success) =
            (created_at(key.clone(), Revision(0)), vec![write(key, Some(own.value.clone().into()), LeaseId(0))]);
        self.call(TXN, TxnRequest { compare: vec![absent], success, failure: Vec::new() }).await.map(drop)
    }
}
