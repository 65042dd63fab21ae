//! A request's body that can be sent again from its start.

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http_body::Frame;
use parking_lot::Mutex;
use tonic::Status;
use tonic::body::Body;

/// The most bytes kept for a replay: a little more than gRPC's usual limit on a message.
const KEPT_BYTES_MAX: usize = 5 << 20;

struct RecordedBody {
    source: Body,
    /// All that has been read from `source`, or `None` once that is too much or no longer needed.
    kept: Option<VecDeque<Bytes>>,
    kept_bytes: usize,
    /// The number of replays so far. Only the latest may read further from `source`.
    replays: u64,
}

/// Records a request body, so that it can be replayed. The latest replay continues after this is dropped.
pub struct Recording(Arc<Mutex<RecordedBody>>);

impl Recording {
    pub fn of(source: Body) -> Self {
        Self(Arc::new(Mutex::new(RecordedBody { source, kept: Some(VecDeque::new()), kept_bytes: 0, replays: 0 })))
    }

    pub fn replay(&self) -> Option<Body> {
        let mut recorded = self.0.lock();
        recorded.replays += 1;
        Some(Body::new(Replay { backlog: recorded.kept.clone()?, number: recorded.replays, recorded: self.0.clone() }))
    }
}

impl Drop for Recording {
    fn drop(&mut self) {
        self.0.lock().kept = None;
    }
}

struct Replay {
    recorded: Arc<Mutex<RecordedBody>>,
    backlog: VecDeque<Bytes>,
    number: u64,
}

impl http_body::Body for Replay {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        if let Some(data) = self.backlog.pop_front() {
            return Poll::Ready(Some(Ok(Frame::data(data))));
        }
        let recorded = &mut *self.recorded.lock();
        if recorded.replays != self.number {
            return Poll::Ready(Some(Err(Status::cancelled("the call has moved to another server"))));
        }
        let frame = ready!(Pin::new(&mut recorded.source).poll_frame(context));
        match frame.as_ref().map(|frame| frame.as_ref().ok().and_then(Frame::data_ref)) {
            Some(Some(data)) if recorded.kept_bytes + data.len() <= KEPT_BYTES_MAX => {
                recorded.kept_bytes += data.len();
                recorded.kept.iter_mut().for_each(|kept| kept.push_back(data.clone()));
            }
            Some(_) => recorded.kept = None,
            None => recorded.source = Body::empty(),
        }
        Poll::Ready(frame)
    }
}

#[cfg(test)]
mod tests {
    use http_body_util::{BodyExt, StreamBody};

    use super::*;

    fn recording(chunks: Vec<Bytes>) -> Recording {
        let frames = chunks.into_iter().map(|chunk| Ok::<_, Status>(Frame::data(chunk)));
        Recording::of(Body::new(StreamBody::new(futures_util::stream::iter(frames))))
    }

    #[tokio::test]
    async fn a_replay_is_whole_and_the_one_before_it_takes_nothing_more() {
        let recording = recording(vec!["a".into(), "b".into(), "c".into()]);
        let mut first = recording.replay().unwrap();
        first.frame().await.unwrap().unwrap();
        let second = recording.replay().unwrap();
        assert!(first.frame().await.unwrap().is_err());
        drop(recording);
        assert_eq!(second.collect().await.unwrap().to_bytes(), "abc");
    }

    #[tokio::test]
    async fn what_was_too_large_to_keep_is_never_replayed_in_part() {
        let recording = recording(vec!["a".into(), vec![0; KEPT_BYTES_MAX].into()]);
        assert_eq!(recording.replay().unwrap().collect().await.unwrap().to_bytes().len(), KEPT_BYTES_MAX + 1);
        assert!(recording.replay().is_none());
    }
}
