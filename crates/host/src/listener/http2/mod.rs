//! Serves HTTP/2 directly with h2. hyper can neither end a response that has stalled, nor turn off h2's limit on small
//! frames, which a client with many leases runs into.

mod authority;
mod frames;
pub(super) mod inbox;
mod reply;

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use h2::server::{Builder, Connection};
use h2::{Ping, PingPong, Reason};
use quorate_rt::task::unless;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};

use self::frames::Filtered;
use self::inbox::Inbox;
use super::bodies::{Chunk, RequestBody, Source};
use super::throttle::Throttle;
use super::{Link, Request, Response};

pub(super) const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
const STREAM_WINDOW_BYTES: u32 = 4 << 20;
const CONNECTION_WINDOW_BYTES: u32 = 16 << 20;
const HEADERS_BYTES_MAX: u32 = 1 << 20;
/// A request's header bytes beyond this count against its connection's limit while the call lasts.
const USUAL_HEADERS_BYTES: usize = 16 << 10;
const CONNECTION_HEADERS_BYTES_MAX: usize = 64 << 20;
/// The overhead that HTTP/2 counts for each header, beside its name and value.
const FIELD_OVERHEAD_BYTES: usize = 32;

pub(super) async fn serve<S, F>(socket: S, link: Arc<Link>, handle: impl Fn(Request) -> F) -> Result<(), h2::Error>
where
    S: AsyncRead + AsyncWrite + Unpin,
    F: Future<Output = Response> + Send + 'static,
{
    let (listeners, throttle, tuning) = (link.listeners.clone(), link.throttle.clone(), link.listeners.0.tuning);
    let mut builder = Builder::new();
    builder
        .max_concurrent_streams(tuning.streams_max)
        .initial_window_size(STREAM_WINDOW_BYTES)
        .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
        .max_header_list_size(HEADERS_BYTES_MAX)
        // These three limits bound memory by closing the connection, and busy clients exceed them all.
        // They are off, since `Throttle` and `Inbox` bound the same memory by making the client wait.
        .max_pending_accept_reset_streams(usize::MAX)
        .max_local_error_reset_streams(None)
        .data_frame_budget(usize::MAX);
    let mut connection: Connection<_, Chunk> = builder.handshake(Filtered::new(socket, tuning.stall_timeout)).await?;
    let pings = connection.ping_pong().zip(tuning.ping_interval);
    let silence = async {
        match pings {
            Some((pings, interval)) => await_silence(pings, &throttle, interval, tuning.ping_timeout).await,
            None => std::future::pending().await,
        }
    };
    let header_budget = Arc::new(Semaphore::new(CONNECTION_HEADERS_BYTES_MAX));
    let serving = async move {
        let mut draining = pin!(listeners.drain_begun().fuse());
        loop {
            let Some(accepted) = unless(&mut draining, connection.accept()).await else {
                connection.graceful_shutdown();
                continue;
            };
            let Some((request, mut responder)) = accepted.transpose()? else { return Ok(()) };
            let excess = headers_bytes(&request).checked_sub(USUAL_HEADERS_BYTES);
            let Ok(reservation) =
                excess.map(|bytes| header_budget.clone().try_acquire_many_owned(bytes as u32)).transpose()
            else {
                responder.send_reset(Reason::REFUSED_STREAM);
                continue;
            };
            let (head, stream) = request.into_parts();
            let ((inbox, writer), is_head) = (Inbox::of(stream), head.method == http::Method::HEAD);
            let body = RequestBody::new(Source::Http2(inbox), tuning.stall_timeout);
            let (response, link) = (handle(Request::from_parts(head, body)), link.clone());
            tokio::spawn(async move {
                let (_reservation, mut replying) =
                    (reservation, pin!(reply::send(&link, response, responder, is_head)));
                std::future::poll_fn(|context| {
                    writer.fill(context);
                    replying.as_mut().poll(context)
                })
                .await
            });
        }
    };
    unless(silence, serving).await.unwrap_or(Ok(()))
}

fn headers_bytes<B>(request: &http::Request<B>) -> usize {
    let fields = request.headers().iter().map(|(name, value)| name.as_str().len() + value.len() + FIELD_OVERHEAD_BYTES);
    let target = request.uri().path_and_query().map_or(0, |target| target.as_str().len());
    target + request.uri().authority().map_or(0, |authority| authority.as_str().len()) + fields.sum::<usize>()
}

/// Returns once the client has sent nothing for `interval`, and then nothing for `time_limit` after a ping.
async fn await_silence(mut pings: PingPong, throttle: &Throttle, interval: Duration, time_limit: Duration) {
    loop {
        while let Some(rest) = interval.checked_sub(throttle.last_heard().elapsed()) {
            sleep(rest).await;
        }
        let (mut pong, mut heard) = (pin!(pings.ping(Ping::opaque())), throttle.last_heard());
        loop {
            match timeout(time_limit, &mut pong).await {
                Ok(Ok(_)) => break,
                // The client is still sending, and its answer to the ping may be queued behind other data.
                Err(_) if throttle.last_heard() > heard => heard = throttle.last_heard(),
                _ => return,
            }
        }
    }
}
