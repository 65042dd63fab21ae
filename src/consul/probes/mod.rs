//! Runs the HTTP, TCP and gRPC probes of Consul's checks.

mod grpc;
mod http;

use std::sync::Arc;

use quorate_host::grpc::root_cause;
use quorate_host::tls::{ClientTlsSettings, Connector, Trust};
use quorate_log::url::Url;
use quorate_remote::consul::{Finding, Prober};
use quorate_state::proto::consul::probe::Kind;
use quorate_state::proto::consul::{Probe, Status};
use tower::BoxError;

use super::web;

/// A check's output is cut to this size, which is Consul's.
const OUTPUT_BYTES_MAX: usize = 4 << 10;

/// Probes over the network. It shows no certificate, since whoever registers a check would then act as this node.
pub struct NetworkProber {
    verifying: Arc<Connector>,
    trusting: Arc<Connector>,
}

impl NetworkProber {
    pub fn new() -> Self {
        let trusting = Connector::new(ClientTlsSettings { trust: Trust::Anyone, ..ClientTlsSettings::default() });
        Self { verifying: Arc::default(), trusting: trusting.expect("the settings name no file") }
    }
}

impl Prober for NetworkProber {
    async fn probe(&self, probe: &Probe) -> Finding {
        let tls = if probe.tls_skip_verify { &self.trusting } else { &self.verifying };
        let (subject, outcome) = match probe.kind() {
            Kind::Http => (http::subject(probe), http::run(probe, tls).await),
            Kind::Tcp => (format!("TCP connect {}", probe.target), tcp(probe, tls).await),
            Kind::Grpc => (format!("gRPC check {}", probe.target), grpc::run(probe, tls).await),
        };
        let (status, detail) = outcome.unwrap_or_else(|error| (Status::Critical, root_cause(&*error)));
        let mut output = format!("{subject}: {detail}");
        output.truncate(output.floor_char_boundary(OUTPUT_BYTES_MAX));
        Finding { status, output }
    }
}

/// A probe's status and the end of its output, or why the probe failed.
type Outcome = Result<(Status, String), BoxError>;

/// Parses `host:port`. As in Consul, no host means this machine.
fn server(address: &str, tls: bool) -> Result<Url, BoxError> {
    let host = if address.starts_with(':') { "localhost" } else { "" };
    let url = format!("http://{host}{address}").parse().map_err(|_| "the address is not of the form host:port")?;
    Ok(Url { tls, ..url })
}

async fn tcp(probe: &Probe, tls: &Arc<Connector>) -> Outcome {
    web::connect(&server(&probe.target, probe.use_tls)?, tls, &probe.tls_server_name, &[]).await?;
    Ok((Status::Passing, "Success".to_owned()))
}
