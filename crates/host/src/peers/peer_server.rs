//! Serves the peer port, on which a member receives frames.

use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use quorate_engine::machine::StateMachine;
use quorate_engine::{Engine, JoinListener, Rejected};
use quorate_log::proto::peer::{Done, Packet};
use tonic::{Status, Streaming};

use super::{DELIVER, FRAME_BYTES_MAX};
use crate::grpc::codec::Codec;
use crate::grpc::{allow_idle_between_messages, not_found};
use crate::listener::{Request, Response};
use crate::runtime::Tokio;

/// The recipient of the frames that arrive on the peer port.
pub struct PeerServer<M: StateMachine> {
    pub engine: OnceLock<Engine<Tokio, M>>,
    /// Receives the frames until the engine has started.
    pub join_listener: JoinListener,
}

impl<M: StateMachine> PeerServer<M> {
    async fn receive(&self, frame: Bytes) -> Result<(), Status> {
        let Some(engine) = self.engine.get() else {
            self.join_listener.offer_frame(frame);
            return Ok(());
        };
        match engine.receive(frame).await {
            Ok(()) | Err(Rejected::UnknownSender(_) | Rejected::Unproven(_)) => Ok(()),
            Err(rejected) => Err(Status::failed_precondition(rejected.to_string())),
        }
    }
}

/// Serves the peer port. A rejected frame ends its stream, which tells the sender why.
pub async fn handle<M: StateMachine>(peer_server: Arc<PeerServer<M>>, request: Request) -> Response {
    // Refuse browsers: a web page can post any bytes to this port, but always with an `Origin` header.
    if request.headers().contains_key(http::header::ORIGIN) {
        let mut refusal = Response::default();
        *refusal.status_mut() = http::StatusCode::FORBIDDEN;
        return refusal;
    }
    if request.uri().path() != DELIVER {
        return not_found(&request);
    }
    let deliver = tower::service_fn(|packets: tonic::Request<Streaming<Packet>>| {
        let (peer_server, mut packets) = (peer_server.clone(), packets.into_inner());
        async move {
            while let Some(Packet { frame }) = packets.message().await? {
                peer_server.receive(frame).await?;
            }
            Ok::<_, Status>(tonic::Response::new(Done {}))
        }
    });
    let grpc = tonic::server::Grpc::new(Codec::<Done, Packet>::default());
    grpc.max_decoding_message_size(FRAME_BYTES_MAX)
        .client_streaming(deliver, request.map(allow_idle_between_messages))
        .await
}
