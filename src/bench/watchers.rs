//! The watch workload, and watchers that match nothing.

use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use h2::SendStream;
use parking_lot::Mutex;
use quorate_host::grpc::framing::framed;
use quorate_rt::task::unless;
use quorate_state::methods::{PUT, WATCH};
use quorate_state::proto::etcd::watch_request::RequestUnion;
use quorate_state::proto::etcd::{WatchCreateRequest, WatchRequest, WatchResponse};
use tokio::sync::Notify;
use tokio::task::JoinSet;
use tonic::Status;

use super::connection::{BenchConnection, Responses};
use super::{BenchResults, Load};

/// An open Watch call. Its watches last until it is dropped.
pub struct WatchStream {
    _requests: SendStream<Bytes>,
    responses: Responses,
}

impl WatchStream {
    async fn open(mut connection: BenchConnection, ranges: Vec<(Bytes, Bytes)>) -> Result<Self, Status> {
        let ((response, mut requests), count) = (connection.open(WATCH).await?, ranges.len());
        for (key, range_end) in ranges {
            let create = RequestUnion::CreateRequest(WatchCreateRequest { key, range_end, ..Default::default() });
            let sent = requests.send_data(framed(&WatchRequest { request_union: Some(create) }), false);
            sent.map_err(|error| Status::unavailable(error.to_string()))?;
        }
        let mut stream = Self { _requests: requests, responses: Responses::of(response).await? };
        for _ in 0..count {
            stream.next().await?;
        }
        Ok(stream)
    }

    async fn next(&mut self) -> Result<WatchResponse, Status> {
        match self.responses.next::<WatchResponse>().await? {
            Some(response) if !response.canceled => Ok(response),
            ended => Err(Status::aborted(format!("a watch ended: {}", ended.unwrap_or_default().cancel_reason))),
        }
    }
}

impl Load {
    /// Opens `count` watchers that no write matches. Each has its own key, which sorts between the written keys.
    pub async fn open_idle_watchers(&self, count: u64) -> Result<Vec<WatchStream>, Status> {
        self.open_watchers(count, |number| ([&self.key(number)[..], b"/idle"].concat().into(), Bytes::new())).await
    }

    async fn open_watchers(
        &self,
        count: u64,
        range: impl Fn(u64) -> (Bytes, Bytes),
    ) -> Result<Vec<WatchStream>, Status> {
        let streams = (0..count).zip(&self.connections).map(|(first, connection)| {
            WatchStream::open(connection.clone(), (first..count).step_by(self.connections.len()).map(&range).collect())
        });
        futures_util::future::try_join_all(streams).await
    }
}

pub(super) async fn run(load: &Arc<Load>) -> Result<BenchResults, Status> {
    let streams = load.open_watchers(load.watchers, |_| (load.prefix.clone().into(), load.end())).await?;
    // When the put under way was sent, and how many watchers have yet to see it.
    let (round, seen_by_all) = (Arc::new(Mutex::new((Instant::now(), 0u64))), Arc::new(Notify::new()));
    let (run, mut readers) = (load.start(Some(load.length)), JoinSet::new());
    for mut stream in streams {
        let (run, round, seen_by_all) = (run.clone(), round.clone(), seen_by_all.clone());
        readers.spawn(async move {
            loop {
                for _ in stream.next().await?.events {
                    let (sent, waiting) = &mut *round.lock();
                    run.tally.end(*sent, Ok(()));
                    *waiting =
                        waiting.checked_sub(1).ok_or_else(|| Status::aborted("someone else writes these keys"))?;
                    if *waiting == 0 {
                        seen_by_all.notify_one();
                    }
                }
            }
        });
    }
    let write = async {
        let mut connection = load.connections[0].clone();
        while let Some(began) = run.tally.begin() {
            *round.lock() = (began, load.watchers);
            connection.call(PUT, &run.put(rand::random_range(0..load.keys))).await?;
            seen_by_all.notified().await;
        }
        Ok(run.tally.figures())
    };
    let mut failure = Status::internal("a watcher stopped");
    let reader_failed = async {
        if let Some(Ok(Err::<(), _>(status))) = readers.join_next().await {
            failure = status;
        }
    };
    unless(reader_failed, write).await.unwrap_or(Err(failure))
}
