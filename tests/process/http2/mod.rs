//! Tests members and proxies with clients that use HTTP/2 and gRPC in ways that Quorate's own client does not.

mod authority;
mod frames;
mod guards;
mod gzip;
mod stalls;
mod uploads;
mod versions;

use bytes::Bytes;
use h2::client::{ResponseFuture, SendRequest};
use h2::{RecvStream, SendStream};
use prost::Message;
use tokio::net::TcpStream;
use tonic::{Code, Status};

use crate::support::cluster::Member;
use crate::support::proxy::spawn_proxy;
use crate::support::wait::in_time;

/// A member and a proxy in front of it, both with these flags.
async fn member_and_proxy(flags: &[&str]) -> [Member; 2] {
    let member = Member::start_sole(flags).await;
    let proxy = spawn_proxy(&[&member], flags);
    proxy.client().await;
    [member, proxy]
}

fn framed(message: &impl Message) -> Bytes {
    with_prefix(0, &message.encode_to_vec())
}

fn with_prefix(compressed: u8, message: &[u8]) -> Bytes {
    [&[compressed][..], &(message.len() as u32).to_be_bytes(), message].concat().into()
}

/// One connection, on which the test chooses the metadata, the frames and when to read.
struct Client(SendRequest<Bytes>);

impl Client {
    async fn of(server: &Member) -> Self {
        let mut settings = h2::client::Builder::new();
        settings.initial_connection_window_size(i32::MAX as u32).max_local_error_reset_streams(None);
        let socket = TcpStream::connect(server.client_port.address()).await.unwrap();
        socket.set_nodelay(true).unwrap();
        let (streams, connection) = settings.handshake(socket).await.unwrap();
        tokio::spawn(connection);
        Self(streams)
    }

    async fn open(&self, path: &str, metadata: &[(&str, &[u8])]) -> (ResponseFuture, SendStream<Bytes>) {
        let head = http::Request::post(format!("http://localhost{path}")).header("content-type", "application/grpc");
        let head = metadata.iter().fold(head, |head, &(name, value)| head.header(name, value));
        self.0.clone().ready().await.unwrap().send_request(head.body(()).unwrap(), false).unwrap()
    }

    async fn call(&self, path: &str, metadata: &[(&str, &[u8])], body: Bytes) -> Replies {
        let (response, mut requests) = self.open(path, metadata).await;
        requests.send_data(body, true).unwrap();
        Replies::of(response).await
    }
}

struct Replies {
    headers: http::HeaderMap,
    body: RecvStream,
    unread: Vec<u8>,
}

impl Replies {
    async fn of(response: ResponseFuture) -> Self {
        let (head, body) = in_time("headers", response).await.unwrap().into_parts();
        Self { headers: head.headers, body, unread: Vec::new() }
    }

    /// Reads one data frame. Returns false if the body has ended.
    async fn read_frame(&mut self) -> bool {
        let Some(data) = in_time("data", self.body.data()).await.transpose().unwrap() else { return false };
        self.body.flow_control().release_capacity(data.len()).unwrap();
        self.unread.extend_from_slice(&data);
        true
    }

    /// Reads the next message. Returns whether it is compressed, and its bytes.
    async fn next_raw(&mut self) -> Result<(bool, Vec<u8>), Status> {
        loop {
            if let Some((&[compressed, length @ ..], rest)) = self.unread.split_first_chunk::<5>()
                && let Some(message) = rest.get(..u32::from_be_bytes(length) as usize).map(<[u8]>::to_vec)
            {
                self.unread.drain(..5 + message.len());
                return Ok((compressed == 1, message));
            } else if !self.read_frame().await {
                let trailers = self.body.trailers().await.unwrap();
                return Err(Status::from_header_map(trailers.as_ref().unwrap_or(&self.headers)).expect("a status"));
            }
        }
    }

    async fn next<M: Message + Default>(&mut self) -> M {
        M::decode(&self.next_raw().await.unwrap().1[..]).unwrap()
    }

    /// Reads the rest of the response, and returns its gRPC status.
    async fn status(mut self) -> (Code, String) {
        loop {
            if let Err(status) = self.next_raw().await {
                return (status.code(), status.message().to_owned());
            }
        }
    }
}
