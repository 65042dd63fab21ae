//! Keeps a stream open to every member, over which that member can ask for logs.

use std::collections::BTreeMap;

use futures_util::{StreamExt, TryStreamExt, stream};
use prost::Message;
use quorate_log::url::Url;
use quorate_rt::Runtime;
use quorate_state::methods;
use quorate_state::proto::own::{LogOrder, LogPiece};
use tokio::sync::mpsc;
use tracing::debug;

use super::Agent;
use crate::calls::decode;
use crate::link::Failure;
use crate::{Backoff, OwnedTask};

impl<R: Runtime> Agent<R> {
    pub(super) async fn serve_logs(&self) {
        // Until the host is registered, its name may belong to another agent.
        self.shared.published.wait_until(|published| published.has_registered).await;
        let (mut backoff, mut streams) = (Backoff::default(), BTreeMap::new());
        loop {
            backoff.wait::<R>().await;
            self.client.reach().await.ok();
            let servers = BTreeMap::from_iter(self.client.servers().into_iter().map(|url| (url.to_string(), url)));
            streams.retain(|server, _| servers.contains_key(server));
            for (name, url) in servers {
                streams.entry(name).or_insert_with(|| OwnedTask::spawn::<R>(self.clone().keep_log_stream(url)));
            }
        }
    }

    async fn keep_log_stream(self, server: Url) {
        let mut backoff = Backoff::default();
        loop {
            backoff.wait::<R>().await;
            self.serve_log_stream(&server)
                .await
                .unwrap_or_else(|failure| debug!("{server} cannot ask for logs: {failure}"));
        }
    }

    async fn serve_log_stream(&self, server: &Url) -> Result<(), Failure> {
        let (pieces, mut queue) = mpsc::channel(1);
        let greeting = LogPiece { host: self.shared.name.to_string(), ..LogPiece::default() };
        let all = stream::iter([greeting]).chain(stream::poll_fn(move |context| queue.poll_recv(context)));
        let route = self.client.route().await?.to(server.clone());
        let mut orders = route.open(methods::AGENT_STREAM.path, all.map(|piece| piece.encode_to_vec().into()).boxed());
        while let Some(order) = orders.try_next().await? {
            let (order, machine): (LogOrder, _) = (decode(order)?, self.shared.machine.clone());
            if !order.service.is_empty() {
                pieces.send(R::blocking(move || machine.read_log(&order)).await).await.ok();
            }
        }
        Ok(())
    }
}
