//! Serves HTTP/2 directly with h2. hyper can neither end a response that has stalled, nor turn off h2's limit on small
//! frames, which a client with many leases runs into.

mod authority;
mod frames;
pub(super) mod inbox;
mod reply;
mod windows;

use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use h2::server::{Builder, Connection};
use h2::{Ping, PingPong, Reason, RecvStream};
use quorate_rt::reservation::UNCOUNTED_BYTES;
use quorate_rt::task::unless;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};

use self::frames::Filtered;
use self::inbox::{Inbox, InboxWriter};
use self::windows::{CONNECTION_WINDOW_BYTES, Pauses, STREAM_WINDOW_BYTES, Windows};
use super::bodies::{Chunk, RequestBody, Source};
use super::throttle::Throttle;
use super::{Link, Request, Response};

pub(super) const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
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
        let (mut draining, mut windows) = (pin!(listeners.drain_begun().fuse()), Windows::new());
        loop {
            let accepting = std::future::poll_fn(|context| {
                let accepted = connection.poll_accept(context);
                if accepted.is_pending() {
                    windows.adjust(&mut connection, context);
                }
                accepted
            });
            let Some(accepted) = unless(&mut draining, accepting).await else {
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
            let (mut head, stream) = request.into_parts();
            let (source, writer) = open_body(stream, &windows.pauses, &mut head.extensions);
            let (body, is_head) = (RequestBody::new(source, tuning.stall_timeout), head.method == http::Method::HEAD);
            let (response, link) = (handle(Request::from_parts(head, body)), link.clone());
            tokio::spawn(async move {
                let (_reservation, mut replying) =
                    (reservation, pin!(reply::send(&link, response, responder, is_head)));
                std::future::poll_fn(|context| {
                    writer.iter().for_each(|writer| writer.fill(context));
                    replying.as_mut().poll(context)
                })
                .await
            });
        }
    };
    unless(silence, serving).await.unwrap_or(Ok(()))
}

/// Most bodies are short and come with their headers, and need no inbox.
fn open_body(
    mut stream: RecvStream,
    pauses: &Pauses,
    extensions: &mut http::Extensions,
) -> (Source, Option<InboxWriter>) {
    let first = match stream.poll_data(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(Some(Ok(data))) => data,
        _ => Bytes::new(),
    };
    if (1..=UNCOUNTED_BYTES).contains(&first.len()) && stream.is_end_stream() {
        stream.flow_control().release_capacity(first.len()).ok();
        return (Source::Whole(Some(first)), None);
    }
    let (inbox, writer, window) = Inbox::of(stream, first, pauses.clone());
    extensions.insert(window);
    (Source::Http2(inbox), Some(writer))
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
