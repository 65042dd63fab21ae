//! Connects the production client to the simulated members.

use std::time::Duration;

use bytes::Bytes;
use futures_util::stream::{self, BoxStream};
use futures_util::{FutureExt, Stream, StreamExt, TryStreamExt};
use prost::Message;
use quorate_log::url::Url;
use quorate_node::{Caller, Node, Secret};
use quorate_remote::link::{CallMetadata, Failure, Link, Responses};
use quorate_rt::task::unless;
use quorate_state::error::ApiError;
use quorate_state::methods::each_method;
use tokio::sync::mpsc;

use super::{hosts, machine, spawn_on, with};
use crate::env::Host;
use crate::env::network::End;
use crate::env::runtime::{Sim, pause_for};
use crate::run::usage;
use crate::workload::Login;

/// How long it takes the keepalive to notice a silent server.
const KEEPALIVE: Duration = Duration::from_secs(2);

pub fn client_url(host: Host) -> Url {
    Url::http(format!("host{host}"), 2379)
}

/// The production client's transport over the simulated network.
pub struct SimLink;

impl Link for SimLink {
    fn call(&self, server: &Url, head: CallMetadata, requests: BoxStream<'static, Bytes>) -> Responses {
        let host = hosts().find(|&host| client_url(host) == *server).expect("clients know only of hosts");
        open(host, head, requests).flatten_stream().boxed()
    }
}

/// Waits for one message to cross the network. A lost message breaks its connection once the keepalive times out.
async fn cross(from: End, to: End) -> Result<(), Failure> {
    let delay = with(|cluster| cluster.network.client_delay(from, to));
    pause_for(delay.unwrap_or(KEEPALIVE)).await;
    delay.map(drop).ok_or_else(silence)
}

fn silence() -> Failure {
    Failure::Broken("the keepalive timed out".to_owned())
}

async fn await_keepalive_timeout(host: Host) {
    let (there, here) = (End::Member(host), End::Clients);
    let answers = || {
        with(|cluster| cluster.network.is_open(here, there) && cluster.network.is_open(there, here))
            && machine(host, |machine| machine.pauses == 0 && !machine.powered_off)
    };
    loop {
        let answered = answers();
        pause_for(KEEPALIVE / 2).await;
        if !answered && !answers() {
            return;
        }
    }
}

async fn open(host: Host, head: CallMetadata, requests: BoxStream<'static, Bytes>) -> Responses {
    let (there, here) = (End::Member(host), End::Clients);
    if let Err(lost) = cross(here, there).await {
        return stream::iter([Err(lost)]).boxed();
    }
    // The channel models the connection's flow-control window. `None` marks the normal end of the call.
    let (window, arrivals) = mpsc::channel(2);
    let is_up = spawn_on(host, |node| async move {
        let caller = Caller {
            needs_leader: head.needs_leader,
            token: head.token.map(|token| Secret(token.to_string())),
            common_name: Some(Login::ROOT.user().into()),
            connection: None,
        };
        let forward = async {
            let served = serve(&node, &caller, head.path, requests).await;
            let mut responses = served.unwrap_or_else(|refusal| stream::iter([Err(refusal)]).boxed());
            while let Some(response) = responses.next().await {
                window.send(Some(response.inspect_err(usage::note_error).map_err(Failure::from))).await.ok()?;
            }
            window.send(None).await.ok()
        };
        unless(window.closed(), forward).await;
    });
    if !is_up {
        return stream::iter([Err(Failure::NotSent("connection refused".to_owned()))]).boxed();
    }
    let responses = stream::try_unfold(arrivals, move |mut arrivals| async move {
        let arrival = unless(await_keepalive_timeout(host), arrivals.recv()).await.ok_or_else(silence)?;
        if arrival.is_none() && machine(host, |machine| machine.powered_off) {
            pause_for(KEEPALIVE).await;
        }
        let Some(response) = arrival.ok_or_else(|| Failure::Broken("connection reset".to_owned()))? else {
            return Ok(None);
        };
        cross(there, here).await?;
        Ok(Some((response?, arrivals)))
    });
    responses.boxed()
}

type Served = BoxStream<'static, Result<Bytes, ApiError>>;

fn decoded<M: Message + Default>(requests: BoxStream<'static, Bytes>) -> impl Stream<Item = M> + Unpin {
    requests.map(|bytes| M::decode(bytes).expect("clients send sound messages"))
}

/// Encodes responses as they leave, so that a later bit flip in the member's mapped files cannot change them.
fn encoded<M: Message>(responses: impl Stream<Item = Result<M, ApiError>> + Send + 'static) -> Served {
    responses.map_ok(|response| response.encode_to_vec().into()).boxed()
}

pub(crate) async fn serve(
    node: &Node<Sim>,
    caller: &Caller,
    path: &str,
    requests: BoxStream<'static, Bytes>,
) -> Result<Served, ApiError> {
    macro_rules! handle {
        (unary kv.range_to_send) => { handle!(unary kv.range) };
        (duplex watches.watch_to_send) => { handle!(duplex watches.watch) };
        (unary $service:ident.$function:ident) => {{
            let request = decoded(requests).next().await.ok_or(ApiError::Stopped)?;
            Ok(encoded(stream::iter([Ok(node.$service.$function(caller, request).await?)])))
        }};
        (replies $service:ident.$function:ident) => {
            Ok(encoded(node.$service.$function(caller, decoded(requests).next().await.ok_or(ApiError::Stopped)?).await?))
        };
        (duplex $service:ident.$function:ident) => { Ok(encoded(node.$service.$function(caller, decoded(requests)).await?)) };
    }
    macro_rules! dispatch {
        ($($shape:ident $name:ident $path:literal $service:ident.$function:ident($request:ty) -> $response:ty;)*) => {
            match path {
                $($path => async move { handle!($shape $service.$function) }.boxed().await,)*
                _ => Err(ApiError::Unsupported("no such method")),
            }
        };
    }
    each_method!(dispatch)
}
