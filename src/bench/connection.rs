//! gRPC calls made directly on HTTP/2. A load generator that shares its machine with the servers has to cost less than
//! they do. With three members on the same two cores, `get` reaches 73,000 a second this way, and 48,000 through tonic's
//! channel (medians of three runs).

use std::time::Duration;

use bytes::{Buf, Bytes, BytesMut};
use h2::client::{ResponseFuture, SendRequest};
use h2::{RecvStream, SendStream};
use http::header::{CONTENT_TYPE, TE};
use http::uri::{Authority, PathAndQuery, Scheme};
use http::{HeaderMap, HeaderValue, Uri};
use prost::Message;
use prost::encoding::{WireType, encode_key, encode_varint};
use quorate_host::grpc::framing::{PREFIX_BYTES, framed, prefix};
use quorate_host::net::{dial, write_buffer};
use quorate_log::url::Url;
use quorate_state::methods::{Method, PUT};
use quorate_state::proto::etcd::{PutRequest, PutResponse};
use tokio::sync::oneshot;
use tokio::time::timeout;
use tonic::{Code, Status};

use crate::grpc::client::connection::Dialer;

const WINDOW_BYTES: u32 = 16 << 20;
const COPIED_BYTES_MAX: usize = 64 << 10;
/// The number of `PutRequest::value`.
const VALUE_FIELD: u32 = 2;
/// A call on a closed connection fails only after this long, or its client would fail a million times a second.
const CLOSED_PAUSE: Duration = Duration::from_millis(100);
const CLOSED: &str = "the server has closed the connection";

/// An HTTP/2 connection for benchmark calls. Clones share it.
#[derive(Clone)]
pub struct BenchConnection {
    streams: SendRequest<Bytes>,
    authority: Authority,
    token: Option<HeaderValue>,
}

fn broken(error: impl ToString) -> Status {
    Status::unavailable(error.to_string())
}

impl BenchConnection {
    /// Opens `count` connections, spread over `urls` in round-robin order.
    pub async fn to_each(
        urls: &[Url],
        dialer: &Dialer,
        count: usize,
        token: Option<&str>,
    ) -> Result<Vec<Self>, String> {
        let mut token = token.map(HeaderValue::from_str).transpose().map_err(|_| "the token is not plain text")?;
        token.iter_mut().for_each(|token| token.set_sensitive(true));
        let mut connections = Vec::new();
        for url in urls.iter().cycle().take(count) {
            let opening = timeout(dialer.timeout, Self::to(url, dialer, token.clone()));
            let opened = opening.await.unwrap_or_else(|elapsed| Err(broken(elapsed)));
            connections.push(opened.map_err(|status| format!("cannot reach {url}: {}", status.message()))?);
        }
        Ok(connections)
    }

    async fn to(url: &Url, dialer: &Dialer, token: Option<HeaderValue>) -> Result<Self, Status> {
        let socket = dial::connect(url.clone(), dialer.tls.clone()).await.map_err(broken)?.into_inner();
        let authority = dial::authority(url).parse().map_err(broken)?;
        let (opened, streams) = oneshot::channel();
        tokio::spawn(write_buffer::drive(socket, async |socket| {
            let mut settings = h2::client::Builder::new();
            settings.initial_window_size(WINDOW_BYTES / 4).initial_connection_window_size(WINDOW_BYTES);
            let (streams, connection) = settings.handshake(socket).await?;
            opened.send(streams).ok();
            connection.await
        }));
        Ok(Self { streams: streams.await.map_err(|_| broken("the server does not speak HTTP/2"))?, authority, token })
    }

    pub async fn call<In: Message, Out: Message + Default>(
        &mut self,
        method: Method<In, Out>,
        request: &In,
    ) -> Result<Out, Status> {
        let (response, mut requests) = self.open(method).await?;
        requests.send_data(framed(request), true).map_err(broken)?;
        only_answer(response).await
    }

    /// Sends a large value without copying it. Thousands of copies that wait, or are refused unsent, would take
    /// gigabytes and much of the servers' CPU.
    pub async fn put(&mut self, mut request: PutRequest) -> Result<PutResponse, Status> {
        if request.value.len() <= COPIED_BYTES_MAX {
            return self.call(PUT, &request).await;
        }
        let (response, mut requests) = self.open(PUT).await?;
        let value = std::mem::take(&mut request.value);
        requests.send_data(framed_up_to_value(&request, value.len()), false).map_err(broken)?;
        requests.send_data(value, true).map_err(broken)?;
        only_answer(response).await
    }

    pub async fn open<In, Out>(
        &mut self,
        method: Method<In, Out>,
    ) -> Result<(ResponseFuture, SendStream<Bytes>), Status> {
        let uri = Uri::builder().scheme(Scheme::HTTP).authority(self.authority.clone());
        let mut request = http::Request::new(());
        *request.uri_mut() = uri.path_and_query(PathAndQuery::from_static(method.path)).build().map_err(broken)?;
        *request.method_mut() = http::Method::POST;
        let headers = request.headers_mut();
        headers.insert(CONTENT_TYPE, const { HeaderValue::from_static("application/grpc") });
        headers.insert(TE, const { HeaderValue::from_static("trailers") });
        self.token.iter().for_each(|token| _ = headers.insert("token", token.clone()));
        if std::future::poll_fn(|context| self.streams.poll_ready(context)).await.is_err() {
            tokio::time::sleep(CLOSED_PAUSE).await;
            return Err(broken(CLOSED));
        }
        self.streams.send_request(request, false).map_err(broken)
    }
}

/// The start of a message that is `request` with a value of `value_bytes`, which is to follow.
fn framed_up_to_value(request: &PutRequest, value_bytes: usize) -> Bytes {
    let mut fields = request.encode_to_vec();
    encode_key(VALUE_FIELD, WireType::LengthDelimited, &mut fields);
    encode_varint(value_bytes as u64, &mut fields);
    [&prefix((fields.len() + value_bytes) as u32)[..], &fields].concat().into()
}

async fn only_answer<Out: Message + Default>(response: ResponseFuture) -> Result<Out, Status> {
    let mut responses = Responses::of(response).await?;
    let answer = responses.next().await?.ok_or_else(|| Status::internal("the server sent no response"))?;
    responses.next::<Out>().await.map(|_| answer)
}

/// Reads the response messages of one gRPC call.
pub struct Responses {
    body: RecvStream,
    chunk: Bytes,
}

fn verdict(headers: &HeaderMap) -> Result<(), Status> {
    let is_plain = headers.get(Status::GRPC_STATUS).is_none_or(|code| code == "0");
    let status = (!is_plain).then(|| Status::from_header_map(headers)).flatten();
    status.filter(|status| status.code() != Code::Ok).map_or(Ok(()), Err)
}

impl Responses {
    pub async fn of(response: ResponseFuture) -> Result<Self, Status> {
        let (head, body) = response
            .await
            .map_err(|error| broken(if error.is_go_away() { CLOSED.to_owned() } else { error.to_string() }))?
            .into_parts();
        verdict(&head.headers).map(|()| Self { body, chunk: Bytes::new() })
    }

    pub async fn next<M: Message + Default>(&mut self) -> Result<Option<M>, Status> {
        let Some(mut prefix) = self.read(PREFIX_BYTES).await? else {
            let trailers = self.body.trailers().await.map_err(broken)?;
            return verdict(&trailers.ok_or_else(|| broken("the response has no status"))?).map(|()| None);
        };
        prefix.advance(1);
        let message = self.read(prefix.get_u32() as usize).await?.ok_or_else(|| broken("the response is cut short"))?;
        M::decode(message).map(Some).map_err(|error| Status::internal(error.to_string()))
    }

    async fn read(&mut self, length: usize) -> Result<Option<Bytes>, Status> {
        let mut joined = BytesMut::new();
        while joined.len() + self.chunk.len() < length {
            if !self.chunk.is_empty() {
                joined.reserve(length - joined.len());
                joined.extend_from_slice(&self.chunk);
            }
            let Some(chunk) = self.body.data().await else { return Ok(None) };
            self.chunk = chunk.map_err(broken)?;
            self.body.flow_control().release_capacity(self.chunk.len()).map_err(broken)?;
        }
        let last = self.chunk.split_to(length - joined.len());
        if joined.is_empty() {
            return Ok(Some(last));
        }
        joined.extend_from_slice(&last);
        Ok(Some(joined.freeze()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_put_in_two_parts_has_the_same_bytes() {
        let (start, value) = (PutRequest { key: "key".into(), ..Default::default() }, Bytes::from(vec![7; 70_000]));
        let parts = [framed_up_to_value(&start, value.len()), value.clone()];
        assert_eq!(parts.concat(), framed(&PutRequest { value, ..start }));
    }
}
