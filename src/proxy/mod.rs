//! Runs the gRPC proxy on its ports.

pub mod grpc;
pub mod http;
mod metrics;

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{join, select};
use quorate_host::listener::{Budget, ConnectionInfo, ListenerSettings, Listeners, Port};
use quorate_host::tls::{Acceptor, ServerTlsSettings};
use quorate_host::workers::Workers;
use quorate_log::memory::budgets::Budgets;
use quorate_log::url::Url;
use quorate_remote::proxy;
use quorate_remote::proxy::Proxy;
use quorate_rt::task::unless;
use tracing::info;

use self::grpc::ProxyServer;
use crate::client::Client;
use crate::http::{ListenerKind, Settings};
use crate::server::ServerError;

/// How long a stopping proxy waits for calls in flight, and for withdrawing its registration.
const STOP_TIMEOUT: Duration = Duration::from_secs(5);

pub struct ProxyConfig {
    pub url: Url,
    pub metrics_url: Option<Url>,
    pub tls: Option<ServerTlsSettings>,
    pub tuning: ListenerSettings,
    pub request_bytes_max: usize,
    pub budgets: Budgets,
    pub pprof: bool,
    pub client: Client,
    pub proxy: proxy::Config,
    pub registration: Option<ProxyRegistration>,
}

/// The settings with which a proxy registers itself under `--resolver-prefix`.
pub struct ProxyRegistration {
    /// The client that registers the proxy. Unlike the client that forwards calls, it may have a login.
    pub client: Client,
    pub prefix: String,
    pub ttl: Duration,
}

/// Serves until `stop` resolves, whether or not the cluster can be reached.
pub async fn serve(config: ProxyConfig, on_ready: impl FnOnce(), stop: impl Future) -> Result<(), ServerError> {
    let (ports, metrics_ports) = (
        Port::bind_all(std::slice::from_ref(&config.url), false)?,
        Port::bind_all(config.metrics_url.as_slice(), false)?,
    );
    let (budget, workers) = (Budget::of_this_process()?, Workers::start()?);
    let tls = config.tls.map(Acceptor::new).transpose()?;
    tls.iter().try_for_each(|acceptor| acceptor.load().map(drop))?;
    let [clients, monitors] =
        [budget.clients, budget.metrics].map(|cap| Listeners::new(config.tuning, tls.clone(), cap, workers.spawner()));
    let proxy = Proxy::new(config.client.into_remote(), config.proxy);
    let proxy_server = ProxyServer::new(proxy.clone(), config.request_bytes_max, config.budgets);
    let settings = Arc::new(Settings { pprof: config.pprof, ..Settings::default() });
    for (ports, listeners, metrics_only) in [(&ports, &clients, false), (&metrics_ports, &monitors, true)] {
        for port in ports {
            let (proxy_server, settings) = (proxy_server.clone(), settings.clone());
            listeners.serve(port, move |ConnectionInfo { tls, loopback, connection }, request| {
                http::handle(
                    proxy_server.clone(),
                    settings.clone(),
                    ListenerKind { tls, loopback, metrics_only },
                    connection.usage.clone(),
                    request,
                )
            })?;
        }
    }
    info!("ready to pass on client requests at {}", config.url);
    on_ready();

    let proxy_registration = async {
        if let Some(ProxyRegistration { client, prefix, ttl }) = config.registration {
            proxy.register_proxy(&client.into_remote(), &prefix, ttl).await;
        }
    };
    let served = async {
        proxy.stopping().await;
        clients.drain().await;
    };
    let mut broken = None;
    let stop_deadline = async {
        let failed = select(Box::pin(clients.failed()), Box::pin(monitors.failed()));
        broken = unless(stop, failed).await.map(|failure| failure.factor_first().0);
        proxy.stop();
        tokio::time::sleep(STOP_TIMEOUT).await;
    };
    unless(stop_deadline, join(proxy_registration, served)).await;
    broken.map_or(Ok(()), |failure| Err(failure.into()))
}
