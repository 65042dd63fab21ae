//! A gRPC proxy with its ports.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{join, select};
use tracing::info;

use super::ServerError;
use super::client::Client;
use crate::adapters::grpc::proxy::Front;
use crate::adapters::http::{self, Surface};
use crate::adapters::listener::{Arrival, Budget, Listeners, Port, Tuning};
use crate::adapters::tls::{Accepting, Acceptor};
use crate::adapters::url::Url;
use crate::adapters::workers::Workers;
use crate::core::budgets::Budgets;
use crate::engine::task::unless;
use crate::remote::proxy::{self, Proxy};

/// For the calls under way, and for withdrawing.
const STOP_PATIENCE: Duration = Duration::from_secs(5);

pub struct ProxyConfig {
    pub url: Url,
    pub metrics_url: Option<Url>,
    pub tls: Option<Accepting>,
    pub tuning: Tuning,
    pub request_bytes_max: usize,
    pub budgets: Budgets,
    pub pprof: bool,
    pub client: Client,
    pub proxy: proxy::Config,
    pub registration: Option<ProxyRegistration>,
}

pub struct ProxyRegistration {
    /// Unlike the one that callers go through, it may have a login.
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
    let front = Front::new(proxy.clone(), config.request_bytes_max, config.budgets);
    let settings = Arc::new(http::Settings { pprof: config.pprof, ..http::Settings::default() });
    for (ports, listeners, metrics_only) in [(&ports, &clients, false), (&metrics_ports, &monitors, true)] {
        for port in ports {
            let (front, settings) = (front.clone(), settings.clone());
            listeners.serve(port, move |Arrival { tls, loopback, connection }, request| {
                http::proxy::handle(
                    front.clone(),
                    settings.clone(),
                    Surface { tls, loopback, metrics_only },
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
    let impatience = async {
        let failed = select(Box::pin(clients.failed()), Box::pin(monitors.failed()));
        broken = unless(stop, failed).await.map(|failure| failure.factor_first().0);
        proxy.stop();
        tokio::time::sleep(STOP_PATIENCE).await;
    };
    unless(impatience, join(proxy_registration, served)).await;
    broken.map_or(Ok(()), |failure| Err(failure.into()))
}
