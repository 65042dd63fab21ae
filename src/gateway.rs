//! Runs the TCP gateway on its port.

use std::sync::Arc;

use quorate_host::listener::{Budget, Port};
use quorate_host::runtime::Tokio;
use quorate_host::tls::{ClientTlsSettings, Connector};
use quorate_log::url::Url;
use quorate_remote::gateway::Gateway;
use quorate_rt::task::unless;
use quorate_state::gateway::Endpoints;
use tracing::info;

use crate::server::ServerError;

pub struct GatewayConfig {
    pub url: Url,
    pub endpoints: Endpoints,
    /// The TLS settings for the endpoints whose certificates are checked.
    pub tls: ClientTlsSettings,
}

/// Serves until `stop` resolves, whether or not the cluster can be reached.
pub async fn serve(config: GatewayConfig, on_ready: impl FnOnce(), stop: impl Future) -> Result<(), ServerError> {
    let gateway = Arc::new(Gateway::new(config.endpoints, Connector::new(config.tls)?));
    let ports = Port::bind_all(std::slice::from_ref(&config.url), false)?;
    // Each connection takes two descriptors.
    let served = ports[0].serve_raw(Budget::of_this_process()?.clients / 2, |mut client| {
        let gateway = gateway.clone();
        async move {
            if let Some(mut member) = gateway.connect::<Tokio>().await {
                tokio::io::copy_bidirectional(&mut client, &mut member).await.ok();
            }
        }
    });
    info!("ready to pass on connections at {}", config.url.location);
    on_ready();
    unless(stop, served).await.map_or(Ok(()), |failure| Err(failure.into()))
}
