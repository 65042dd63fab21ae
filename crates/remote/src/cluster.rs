//! Fetches the overview of a cluster that may have no quorum. Each server is tried once.

use std::time::Duration;

use bytes::Bytes;
use futures_util::future::join_all;
use quorate_log::url::Url;
use quorate_rt::Runtime;
use quorate_rt::task::within;
use quorate_state::cluster::diagnosis;
use quorate_state::methods::{OVERVIEW, STATUS};
use quorate_state::proto::etcd::ResponseHeader;
use quorate_state::proto::own::OverviewResponse;

use crate::Client;
use crate::link::Failure;

impl<R: Runtime> Client<R> {
    /// Asks all servers at once, since they may belong to different clusters. The error says why none answered.
    pub async fn overview(&self, time_limit: Duration) -> Result<OverviewResponse, String> {
        let (servers, mut answers, mut failed_endpoints, mut failures) =
            (self.servers(), Vec::new(), Vec::new(), Vec::new());
        let asked = servers.iter().map(|server| within::<R, _>(time_limit, self.overview_from(server)));
        for (server, outcome) in servers.iter().zip(join_all(asked).await) {
            match outcome {
                Some(Ok(overview)) => answers.push((server.to_string(), overview)),
                Some(Err((failure, header))) => {
                    failures.push(format!("{server}: {failure}"));
                    failed_endpoints
                        .push((server.to_string(), OverviewResponse { header, ..OverviewResponse::default() }));
                }
                None => failures.push(format!("{server}: it does not answer")),
            }
        }
        diagnosis::combine(&answers, &failed_endpoints).ok_or_else(|| failures.join("; "))
    }

    /// Asks one server for its overview. If it refuses, as etcd does, its Status header may still name its cluster.
    async fn overview_from(&self, server: &Url) -> Result<OverviewResponse, (Failure, Option<ResponseHeader>)> {
        let route = self.route_to(server).await.map_err(|failure| (failure, None))?;
        match route.call(&OVERVIEW, Bytes::new()).await {
            Err(refusal @ Failure::Status { .. }) => {
                Err((refusal, route.call(&STATUS, Bytes::new()).await.ok().and_then(|status| status.header)))
            }
            outcome => outcome.map_err(|failure| (failure, None)),
        }
    }
}
