//! What an operator asks of a cluster that may have no quorum. Each server is tried once, in order.

use std::time::Duration;

use bytes::Bytes;
use futures_util::{Stream, StreamExt, TryStreamExt, stream};

use super::calls::decode;
use super::link::Failure;
use super::{Client, Error, Verdict};
use crate::core::methods::{OVERVIEW, SNAPSHOT};
use crate::core::proto::etcd::SnapshotResponse;
use crate::core::proto::own::OverviewResponse;
use crate::engine::env::Runtime;
use crate::engine::task::within;

impl<R: Runtime> Client<R> {
    /// From the first server that has a quorum, or else from the first that answers. The error says why none did.
    pub async fn overview(&self, patience: Duration) -> Result<OverviewResponse, String> {
        let (mut first, mut failures) = (None, Vec::new());
        for server in self.servers() {
            let asked = async { self.route_to(&server).await?.call(&OVERVIEW, Bytes::new()).await };
            match within::<R, _>(patience, asked).await {
                Some(Ok(overview)) if overview.has_quorum => return Ok(overview),
                Some(Ok(overview)) => _ = first.get_or_insert(overview),
                Some(Err(failure)) => failures.push(format!("{server}: {failure}")),
                None => failures.push(format!("{server}: it does not answer")),
            }
        }
        first.ok_or_else(|| failures.join("; "))
    }

    /// The pieces of a backup, from the first server that begins one.
    pub async fn backup(&self) -> Result<impl Stream<Item = Result<SnapshotResponse, Failure>> + use<R>, Error> {
        let mut failures = Vec::new();
        for server in self.servers() {
            let begun = async {
                let mut pieces =
                    self.route_to(&server).await?.open(SNAPSHOT.path, stream::iter([Bytes::new()]).boxed());
                Ok::<_, Failure>(stream::iter(pieces.try_next().await?.map(Ok)).chain(pieces))
            };
            match begun.await.map_err(|failure| (failure.verdict(), failure)) {
                Ok(pieces) => return Ok(pieces.map(|piece| decode(piece?))),
                Err((Verdict::Refused | Verdict::LogIn, Failure::Status { code, message })) => {
                    return Err(Error::Refused { code, message });
                }
                Err((_, failure)) => failures.push(format!("{server}: {failure}")),
            }
        }
        Err(Error::Unavailable(format!("cannot reach {}", failures.join(", "))))
    }
}
