//! The network between the clusters, and from their operator to them. It carries calls as TCP does: a message that
//! cannot cross waits, and holds up those behind it.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::stream::{self, BoxStream};
use futures_util::{FutureExt, StreamExt, TryStreamExt};
use quorate_log::url::Url;
use quorate_node::Caller;
use quorate_node::datacenters::{LinkResponses, LinkTransport};
use quorate_remote::link::{CallMetadata, Failure, Link, Responses};
use quorate_remote::{Client, Settings};
use quorate_rt::task::unless;
use quorate_state::proto::own;
use tokio::sync::mpsc;

use super::hosts::{self, HOSTS, Site, client_url};
use crate::cluster::link::serve;
use crate::env::runtime::{Sim, dice, pause_for};

const RETRANSMIT_INTERVAL: Duration = Duration::from_millis(200);

#[derive(Default)]
pub struct Network {
    pub latency: Duration,
    /// The directions in which nothing arrives.
    pub blocked: BTreeSet<(Site, Site)>,
}

thread_local! {
    static NETWORK: RefCell<Network> = RefCell::default();
}

pub fn with<T>(action: impl FnOnce(&mut Network) -> T) -> T {
    NETWORK.with_borrow_mut(action)
}

async fn cross(from: Site, to: Site) {
    let latency = if from == to { Duration::from_millis(1) } else { with(|network| network.latency) };
    pause_for(dice(|dice| dice.around(latency))).await;
    while with(|network| network.blocked.contains(&(from, to))) {
        pause_for(RETRANSMIT_INTERVAL).await;
    }
}

/// The transport of a member or a client at this site.
#[derive(Clone, Copy, Debug)]
pub struct SiteTransport(pub Site);

impl SiteTransport {
    fn open(self, server: &Url, path: &'static str, requests: BoxStream<'static, Bytes>) -> Responses {
        let host = (1..HOSTS).find(|&host| client_url(host) == *server).expect("links know only of hosts");
        let (here, there) = (self.0, Site::of(host));
        let call = async move {
            cross(here, there).await;
            if hosts::node(host).is_none() {
                cross(there, here).await;
                return stream::iter([Err(Failure::NotSent("connection refused".to_owned()))]).boxed();
            }
            let requests = requests.then(move |request| cross(here, there).map(|()| request)).boxed();
            // The channel models the flow-control window. `None` marks the normal end of the call.
            let (window, arrivals) = mpsc::channel(16);
            drop(hosts::run_on(host, |node| async move {
                let forward = async {
                    let served =
                        serve(&node, &Caller { needs_leader: true, ..Caller::default() }, path, requests).await;
                    let mut responses = served.unwrap_or_else(|refusal| stream::iter([Err(refusal)]).boxed());
                    while let Some(response) = responses.next().await {
                        cross(there, here).await;
                        window.send(Some(response.map_err(Failure::from))).await.ok()?;
                    }
                    window.send(None).await.ok()
                };
                unless(window.closed(), forward).await;
            }));
            let responses = stream::try_unfold(arrivals, |mut arrivals| async move {
                let arrival = arrivals.recv().await.ok_or_else(|| Failure::Broken("connection reset".to_owned()))?;
                Ok::<_, Failure>(arrival.transpose()?.map(|response| (response, arrivals)))
            });
            responses.boxed()
        };
        call.flatten_stream().boxed()
    }
}

impl Link for SiteTransport {
    fn call(&self, server: &Url, head: CallMetadata, requests: BoxStream<'static, Bytes>) -> Responses {
        self.open(server, head.path, requests)
    }
}

impl LinkTransport for SiteTransport {
    fn call(
        &self,
        _: &own::Link,
        server: &Url,
        path: &'static str,
        requests: BoxStream<'static, Bytes>,
    ) -> LinkResponses {
        self.open(server, path, requests).map_err(|failure| failure.to_string()).boxed()
    }
}

/// A client of the site's cluster, at that site.
pub fn client(site: Site) -> Client<Sim> {
    let urls = site.hosts().map(client_url).collect();
    Client::new(Arc::new(SiteTransport(site)), urls, Settings::default()).expect("a site has hosts")
}
