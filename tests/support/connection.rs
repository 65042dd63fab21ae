//! A connection to one member, or to any server of the etcd API. It does not retry.

use std::sync::Arc;

use futures_util::Stream;
use http::uri::PathAndQuery;
use prost::Message;
use quorate_host::grpc::codec::Codec;
use quorate_host::net::dial;
use quorate_host::tls::Connector;
use quorate_log::url::Url;
use quorate_state::methods::Method;
use tonic::client::Grpc;
use tonic::metadata::{MetadataMap, MetadataValue};
use tonic::transport::Channel;
use tonic::{Request, Status, Streaming};

#[derive(Clone)]
pub struct Connection {
    grpc: Grpc<Channel>,
    metadata: MetadataMap,
}

fn unreachable(error: tonic::transport::Error) -> Status {
    let mut status = Status::unavailable(error.to_string());
    status.set_source(Arc::new(error));
    status
}

impl Connection {
    /// Connects to `url`. If the connection fails later, the next call connects again.
    pub async fn open(url: &Url) -> Result<Self, Status> {
        Self::open_with(url, &Arc::default()).await
    }

    /// Connects to `url`, and uses `tls` only if the URL asks for TLS.
    pub async fn open_with(url: &Url, tls: &Arc<Connector>) -> Result<Self, Status> {
        let channel = dial::channel(url, tls, |endpoint| endpoint).await.map_err(unreachable)?;
        Ok(Self { grpc: Grpc::new(channel).max_decoding_message_size(usize::MAX), metadata: MetadataMap::new() })
    }

    /// Makes later calls fail at once on a member that has no leader.
    pub fn needing_leader(mut self) -> Self {
        self.metadata.insert("hasleader", MetadataValue::from_static("true"));
        self
    }

    /// Makes later calls carry this auth token.
    pub fn with_token(mut self, token: &str) -> Result<Self, Status> {
        let mut token = MetadataValue::try_from(token).map_err(|_| Status::internal("the token is not plain text"))?;
        token.set_sensitive(true);
        self.metadata.insert("token", token);
        Ok(self)
    }

    pub async fn call<In, Out>(&self, method: Method<In, Out>, request: In) -> Result<Out, Status>
    where
        In: Message + 'static,
        Out: Message + Default + 'static,
    {
        let mut responses = self.stream(method, futures_util::stream::iter([request])).await?;
        let response = responses.message().await?.ok_or_else(|| Status::internal("the server sent no response"))?;
        responses.trailers().await.map(|_| response)
    }

    pub async fn stream<In, Out>(
        &self,
        method: Method<In, Out>,
        requests: impl Stream<Item = In> + Send + 'static,
    ) -> Result<Streaming<Out>, Status>
    where
        In: Message + 'static,
        Out: Message + Default + 'static,
    {
        let mut grpc = self.grpc.clone();
        grpc.ready().await.map_err(unreachable)?;
        let request = Request::from_parts(self.metadata.clone(), Default::default(), requests);
        Ok(grpc.streaming(request, PathAndQuery::from_static(method.path), Codec::default()).await?.into_inner())
    }
}
