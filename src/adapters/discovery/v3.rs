//! A registry in any server of the v3 API, with the keys that etcd 3.6 uses.

use std::time::Duration;

use prost::Message;
use tonic::Code;

use super::{Registry, Setback, within};
use crate::adapters::grpc::client::Connection;
use crate::adapters::grpc::describe;
use crate::adapters::grpc::methods::{Method, RANGE, TXN};
use crate::adapters::grpc::servers::{NoConnection, Servers};
use crate::core::discovery::registry::{Listing, Registration};
use crate::core::proto::etcd::TxnRequest;
use crate::core::proto::mvcc::KeyValue;
use crate::core::requests::{created_at, one_key, with_prefix, write};

pub struct V3Registry {
    servers: Servers,
    prefix: String,
    request_timeout: Duration,
    connection: Option<Connection>,
}

impl V3Registry {
    pub fn new(servers: Servers, token: &str, request_timeout: Duration) -> Self {
        let prefix = format!("/_etcd/registry/{}", token.trim_matches('/'));
        Self { servers, prefix, request_timeout, connection: None }
    }

    /// After a failure the next call goes to the next server, and logs in again.
    async fn call<In, Out>(&mut self, method: Method<In, Out>, request: In) -> Result<Out, Setback>
    where
        In: Message + 'static,
        Out: Message + Default + 'static,
    {
        let connection = match self.connection.take() {
            Some(connection) => connection,
            None => self.connect().await?,
        };
        let response = within(self.request_timeout, connection.call(method, request)).await?;
        let response = response.map_err(|status| match status.code() {
            Code::PermissionDenied | Code::Unimplemented => Setback::Final(describe(&status)),
            Code::InvalidArgument if self.servers.login.is_none() => {
                Setback::Final(format!("{}; check --discovery-user", describe(&status)))
            }
            _ => Setback::Passing(describe(&status)),
        })?;
        self.connection = Some(connection);
        Ok(response)
    }

    async fn connect(&mut self) -> Result<Connection, Setback> {
        let each = self.request_timeout + self.servers.dial_timeout.unwrap_or_default();
        let connected = within(each.saturating_mul(self.servers.urls.len() as u32), self.servers.connect()).await;
        self.servers.urls.rotate_left(1);
        connected?.map_err(|failure| match failure {
            NoConnection::Unreachable(_) => Setback::Passing(failure.to_string()),
            NoConnection::Refused(_) => Setback::Final(failure.to_string()),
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
