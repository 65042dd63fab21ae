//! Carries frames between members over gRPC: one long stream for each peer and lane.

mod peer_server;

use std::collections::BTreeMap;
use std::error::Error;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use bytes::Bytes;
use futures_util::StreamExt;
use http::uri::PathAndQuery;
use parking_lot::Mutex;
use quorate_engine::Engine;
use quorate_engine::machine::StateMachine;
use quorate_log::MemberId;
use quorate_log::proto::peer::{Done, Packet};
use quorate_log::proto::raft::MemberInfo;
use quorate_log::url::Url;
use quorate_rt::{Lane, Transport};
use tokio::sync::mpsc;
use tonic::Status;
use tonic::transport::{Channel, Endpoint};
use tracing::warn;

pub use self::peer_server::{PeerServer, handle};
use crate::grpc::codec::Codec;
use crate::grpc::describe;
use crate::net::dial;
use crate::runtime::Tokio;
use crate::tls::Connector;

const DELIVER: &str = "/quorate.peer.Peer/Deliver";
pub const FRAME_BYTES_MAX: usize = 256 << 20;
/// The limit on a peer connection's streams. A member opens only one, and each can have a whole frame buffered.
pub const STREAMS_PER_CONNECTION_MAX: u32 = 4;
const RECONNECT_PAUSE: Duration = Duration::from_millis(25);
pub const PING_INTERVAL: Duration = Duration::from_secs(2);
/// The default wait for the answer to a ping.
pub const SILENCE_MAX: Duration = Duration::from_secs(5);

/// How this member connects to others.
#[derive(Clone)]
pub struct PeerDialer {
    pub tls: Arc<Connector>,
    pub silence_max: Duration,
}

impl PeerDialer {
    pub async fn connect(&self, url: &str) -> Result<Channel, Status> {
        let url = url.parse::<Url>().map_err(|bad| Status::invalid_argument(bad.to_string()))?;
        let tune =
            |endpoint: Endpoint| endpoint.http2_keep_alive_interval(PING_INTERVAL).keep_alive_timeout(self.silence_max);
        dial::channel(&url, &self.tls, tune).await.map_err(unreachable)
    }
}

fn unreachable(error: tonic::transport::Error) -> Status {
    Status::from_error(error.into())
}

struct Outgoing {
    peer_urls: Vec<String>,
    frames: mpsc::UnboundedSender<Bytes>,
    queued_bytes: Arc<AtomicUsize>,
}

/// The transport between members, which holds the outgoing stream to each peer on each lane.
pub struct PeerStreams {
    runtime: tokio::runtime::Handle,
    dialing: PeerDialer,
    outgoing: Mutex<BTreeMap<(MemberId, Lane), Outgoing>>,
    lost: mpsc::UnboundedSender<LostLink>,
    /// The limit on each stream's queue. Further frames are dropped, and the engine sends them again.
    queue_bytes_max: usize,
}

/// Reports broken streams to the engine.
pub struct LostLinks(mpsc::UnboundedReceiver<LostLink>);

struct LostLink {
    peer: MemberId,
    /// Whether each of the peer's URLs has refused the last connection to it.
    is_refused: bool,
}

impl PeerStreams {
    pub fn new(dialing: PeerDialer) -> (Arc<Self>, LostLinks) {
        let (lost, links) = mpsc::unbounded_channel();
        let queue_bytes_max = crate::memory::budgets().replication_bytes();
        (
            Arc::new(Self {
                runtime: tokio::runtime::Handle::current(),
                dialing,
                outgoing: Mutex::default(),
                lost,
                queue_bytes_max,
            }),
            LostLinks(links),
        )
    }

    fn open(&self, member: &MemberInfo, lane: Lane) -> Outgoing {
        let (frames, queue) = mpsc::unbounded_channel();
        let queued_bytes = Arc::<AtomicUsize>::default();
        let queue = Queue { frames: Arc::new(Mutex::new(queue)), bytes: queued_bytes.clone() };
        self.runtime.spawn(keep_streaming(self.dialing.clone(), member.clone(), lane, queue, self.lost.clone()));
        Outgoing { peer_urls: member.peer_urls.clone(), frames, queued_bytes }
    }
}

impl LostLinks {
    pub async fn report_to<M: StateMachine>(mut self, engine: Engine<Tokio, M>) {
        while let Some(LostLink { peer, is_refused }) = self.0.recv().await {
            if is_refused {
                engine.note_link_refused(peer);
            }
            engine.note_send_failure(peer);
            engine.handle_link_lost(peer);
        }
    }
}

impl Transport for PeerStreams {
    fn send(&self, to: &MemberInfo, lane: Lane, frame: Bytes) -> bool {
        let mut all = self.outgoing.lock();
        let outgoing = all.entry((to.id(), lane)).or_insert_with(|| self.open(to, lane));
        if outgoing.peer_urls != to.peer_urls {
            *outgoing = self.open(to, lane);
        }
        if outgoing.queued_bytes.load(Ordering::Relaxed) >= self.queue_bytes_max {
            return false;
        }
        outgoing.queued_bytes.fetch_add(frame.len(), Ordering::Relaxed);
        outgoing.frames.send(frame).is_ok()
    }
}

/// The frames that wait for one peer and lane. It is shared, because each successive stream must own a handle to it.
#[derive(Clone)]
struct Queue {
    frames: Arc<Mutex<mpsc::UnboundedReceiver<Bytes>>>,
    bytes: Arc<AtomicUsize>,
}

impl Queue {
    fn taken(&self, frame: Bytes) -> Packet {
        self.bytes.fetch_sub(frame.len(), Ordering::Relaxed);
        Packet { frame }
    }

    fn packets(self) -> impl futures_util::Stream<Item = Packet> + Unpin {
        futures_util::stream::poll_fn(move |context| {
            self.frames.lock().poll_recv(context).map(|frame| frame.map(|frame| self.taken(frame)))
        })
    }

    fn clear(&self) {
        while let Ok(frame) = self.frames.lock().try_recv() {
            self.taken(frame);
        }
    }
}

/// Connects whenever there is something to send, trying the peer's URLs in turn.
async fn keep_streaming(
    dialing: PeerDialer,
    member: MemberInfo,
    lane: Lane,
    queue: Queue,
    lost: mpsc::UnboundedSender<LostLink>,
) {
    let (mut last_complaint, mut refusals) = (String::new(), 0);
    for url in member.peer_urls.iter().cycle() {
        let Some(first) = queue.clone().packets().next().await else { return };
        // Dropping `_current` stops this stream from reading the queue, in case its connection lingers.
        let (_current, superseded) = tokio::sync::oneshot::channel::<()>();
        let packets = futures_util::stream::iter([first]).chain(queue.clone().packets()).take_until(superseded);
        let ended = stream_to(&dialing, url, packets).await;
        refusals = if ended.as_ref().is_err_and(is_connection_refused) { refusals + 1 } else { 0 };
        if let Err(status) = ended {
            let complaint = describe(&status);
            if lane == Lane::Control && complaint != last_complaint {
                warn!("cannot reach member {:x} at {url}: {complaint}", member.id());
            }
            last_complaint = complaint;
        }
        queue.clear();
        lost.send(LostLink { peer: member.id(), is_refused: refusals >= member.peer_urls.len() }).ok();
        tokio::time::sleep(RECONNECT_PAUSE).await;
    }
}

fn is_connection_refused(status: &Status) -> bool {
    let mut causes = std::iter::successors(status.source(), |&cause| cause.source());
    causes.any(|cause| cause.downcast_ref().is_some_and(|it: &io::Error| it.kind() == io::ErrorKind::ConnectionRefused))
}

async fn stream_to(
    dialing: &PeerDialer,
    url: &str,
    packets: impl futures_util::Stream<Item = Packet> + Send + 'static,
) -> Result<(), Status> {
    let mut client = tonic::client::Grpc::new(dialing.connect(url).await?);
    client.ready().await.map_err(unreachable)?;
    let (path, codec) = (PathAndQuery::from_static(DELIVER), Codec::<Packet, Done>::default());
    client.client_streaming(tonic::Request::new(packets), path, codec).await.map(drop)
}
