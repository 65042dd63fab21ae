//! Runs the production gRPC proxy in front of the simulated members.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::ready;
use futures_util::stream::{self, BoxStream};
use futures_util::{FutureExt, StreamExt};
use prost::Message;
use quorate_remote::link::CallMetadata;
use quorate_remote::proxy::{Config, Proxy};
use quorate_remote::{Client, Settings};
use quorate_state::methods;
use quorate_state::proto::etcd::watch_request::RequestUnion;
use quorate_state::proto::etcd::{WatchRequest, WatchResponse};
use quorate_state::proxy::rewrite::Rewrite;

use super::link::{SimLink, client_url};
use super::{hosts, namespace, with};
use crate::env::runtime::{Sim, dice};
use crate::journal::{self, Path};
use crate::workload::{DRAWN_PREFIX, ProxyWatch};

/// Starts a plain proxy and one with a namespace. A watch that lies within the namespace goes through the second.
pub fn start() -> ProxyWatch {
    let (plain, confined) = (new_proxy(b""), new_proxy(DRAWN_PREFIX));
    Arc::new(move |token, mut requests| {
        let (plain, confined) = (plain.clone(), confined.clone());
        let opened = async move {
            let first = requests.next().await.expect("a watch begins with a request");
            let Some(inside) = seen_from_inside(first.clone()) else {
                return watch(plain, token, stream::iter([first]).chain(requests).boxed());
            };
            let add_prefix = |mut response: WatchResponse| {
                let kvs = response.events.iter_mut().flat_map(|event| event.kv.iter_mut().chain(&mut event.prev_kv));
                kvs.for_each(namespace::add_prefix_to_key);
                response
            };
            watch(confined, token, stream::iter([inside]).chain(requests).boxed()).map(add_prefix).boxed()
        };
        opened.flatten_stream().boxed()
    })
}

fn seen_from_inside(mut request: WatchRequest) -> Option<WatchRequest> {
    let Some(RequestUnion::CreateRequest(create)) = &mut request.request_union else { return None };
    namespace::strip_span(&mut create.key, &mut create.range_end).map(|()| request)
}

fn new_proxy(namespace: &'static [u8]) -> Proxy<Sim> {
    let mut servers = Vec::from_iter(hosts().map(client_url));
    dice(|dice| dice.shuffle(&mut servers));
    let settings = Settings { timeout: Duration::from_secs(3), learns_members: false, ..Settings::default() };
    let client = Client::<Sim>::new(Arc::new(SimLink), servers, settings).expect("there are hosts");
    let rewrite = Rewrite { namespace: namespace.into(), ..Rewrite::default() };
    Proxy::new(client, Config { watch_limits: with(|cluster| cluster.setup.node.watch), rewrite, ..Config::default() })
}

fn watch(
    proxy: Proxy<Sim>,
    token: Option<Arc<str>>,
    requests: BoxStream<'static, WatchRequest>,
) -> BoxStream<'static, WatchResponse> {
    let head = CallMetadata { path: methods::WATCH.path, token, needs_leader: dice(|dice| dice.percent(30)) };
    let responses = proxy.call(head, requests.map(|request| request.encode_to_vec().into()).boxed());
    let decoded = responses.scan((), move |(), response| {
        let stats = proxy.stats();
        (stats.watches > stats.parked + stats.feeds).then(|| journal::reach(Path::WatchesShared));
        (stats.parked > 0).then(|| journal::reach(Path::WatchParked));
        ready(response.ok().map(|bytes| WatchResponse::decode(bytes).expect("the proxy sends sound messages")))
    });
    decoded.boxed()
}
