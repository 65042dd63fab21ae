//! Runs the production gRPC proxy in front of the simulated members.

use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::ready;
use prost::Message;
use quorate_remote::link::CallMetadata;
use quorate_remote::proxy::{Config, Proxy};
use quorate_remote::{Client, Settings};
use quorate_state::methods;
use quorate_state::proto::etcd::WatchResponse;

use super::link::{SimLink, client_url};
use super::{hosts, with};
use crate::env::runtime::{Sim, dice};
use crate::journal::{self, Path};
use crate::workload::ProxyWatch;

pub fn start() -> ProxyWatch {
    let mut servers = Vec::from_iter(hosts().map(client_url));
    dice(|dice| dice.shuffle(&mut servers));
    let settings = Settings { timeout: Duration::from_secs(3), learns_members: false, ..Settings::default() };
    let client = Client::<Sim>::new(Arc::new(SimLink), servers, settings).expect("there are hosts");
    let proxy =
        Proxy::new(client, Config { watch_limits: with(|cluster| cluster.setup.node.watch), ..Config::default() });
    Arc::new(move |requests| {
        let head = CallMetadata { path: methods::WATCH.path, token: None, needs_leader: dice(|dice| dice.percent(30)) };
        let responses = proxy.call(head, requests.map(|request| request.encode_to_vec().into()).boxed());
        let proxy = proxy.clone();
        let decoded = responses.scan((), move |(), response| {
            let stats = proxy.stats();
            (stats.watches > stats.parked + stats.feeds).then(|| journal::reach(Path::WatchesShared));
            (stats.parked > 0).then(|| journal::reach(Path::WatchParked));
            ready(response.ok().map(|bytes| WatchResponse::decode(bytes).expect("the proxy sends sound messages")))
        });
        decoded.boxed()
    })
}
