//! Records a call's metrics as its bytes pass, with a few atomic additions and no lock.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Instant;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use http::HeaderMap;
use http_body::Frame;
use http_body_util::BodyExt;
use quorate_host::listener::Response;
use quorate_node::cluster::meters::CallMeter;
use tonic::body::Body;
use tonic::{Code, Status};

use super::call::Request;

/// Serves a streaming call, and records its bytes and final status.
pub(crate) fn measure<F: Future<Output = Response> + Send + 'static>(
    mut call: OpenCall,
    request: Request,
    serve: impl FnOnce(Request) -> F,
) -> BoxFuture<'static, Response> {
    let meter = call.meter.clone();
    let count = move |frame: Frame<Bytes>| {
        meter.received_bytes.add(frame.data_ref().map_or(0, Bytes::len) as u64);
        frame
    };
    let responding = serve(request.map(|body| Body::new(body.map_frame(count))));
    let measured = responding.map(|response| {
        call.end_by(response.headers());
        if call.ended { response } else { response.map(|body| Body::new(Measured { body, call })) }
    });
    measured.boxed()
}

/// Records the metrics of one call in flight.
pub(crate) struct OpenCall {
    meter: Arc<CallMeter>,
    began: Instant,
    ended: bool,
}

impl OpenCall {
    pub fn begin(meter: Arc<CallMeter>) -> Self {
        meter.started.add(1);
        Self { meter, began: Instant::now(), ended: false }
    }

    pub fn received(&self, bytes: usize) {
        self.meter.received_bytes.add(bytes as u64);
    }

    pub fn sent(&self, bytes: usize) {
        self.meter.sent_bytes.add(bytes as u64);
    }

    fn end_by(&mut self, headers: &HeaderMap) {
        if let Some(code) = headers.get(Status::GRPC_STATUS) {
            self.end(Code::from_bytes(code.as_bytes()));
        }
    }

    pub fn end(&mut self, code: Code) {
        if !std::mem::replace(&mut self.ended, true) {
            self.meter.handled[code as usize].add(1);
            self.meter.handling_times.record(self.began.elapsed());
        }
    }
}

/// A call that is dropped without a status counts as cancelled, since its client has left.
impl Drop for OpenCall {
    fn drop(&mut self) {
        self.end(Code::Cancelled);
    }
}

struct Measured {
    body: Body,
    call: OpenCall,
}

impl http_body::Body for Measured {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        let polled = ready!(Pin::new(&mut self.body).poll_frame(context));
        if let Some(Ok(frame)) = &polled {
            frame.data_ref().inspect(|data| self.call.sent(data.len()));
            frame.trailers_ref().inspect(|trailers| self.call.end_by(trailers));
        }
        Poll::Ready(polled)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }
}
