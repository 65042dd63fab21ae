//! Finds a member for each of a gateway's connections.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use quorate_log::url::Url;
use quorate_rt::task::within;
use quorate_rt::{Dial, Runtime, Socket};
use quorate_state::gateway::Endpoints;
use tracing::{info, warn};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);

/// Opens connections to members for a TCP gateway, and tracks which members are up.
pub struct Gateway {
    endpoints: Mutex<Endpoints>,
    dial: Arc<dyn Dial>,
}

impl Gateway {
    pub fn new(endpoints: Endpoints, dial: Arc<dyn Dial>) -> Self {
        Self { endpoints: Mutex::new(endpoints), dial }
    }

    /// Connects to a member, trying each at most once.
    pub async fn connect<R: Runtime>(&self) -> Option<Socket> {
        let mut tried = Vec::new();
        loop {
            let (number, url, is_trusted) = {
                let mut endpoints = self.endpoints.lock();
                let number = endpoints.choose(&tried, R::now(), R::random)?;
                (number, endpoints.url(number).clone(), endpoints.is_up(number))
            };
            // A client's own TLS passes through untouched, so the certificate is checked on another connection.
            let checked = if url.tls && !is_trusted { self.open::<R>(url.clone()).await.map(drop) } else { Ok(()) };
            let outcome = match checked {
                Ok(()) => self.open::<R>(Url { tls: false, ..url.clone() }).await,
                Err(error) => Err(error),
            };
            if self.endpoints.lock().handle_outcome(number, outcome.is_ok(), R::now()) {
                match &outcome {
                    Ok(_) => info!("{} is back", url.location),
                    Err(error) => warn!("cannot use {}: {error}", url.location),
                }
            }
            match outcome {
                Ok(socket) => return Some(socket),
                Err(_) => tried.push(number),
            }
        }
    }

    async fn open<R: Runtime>(&self, url: Url) -> io::Result<Socket> {
        within::<R, _>(CONNECT_TIMEOUT, self.dial.clone().dial(url)).await.ok_or(io::ErrorKind::TimedOut)?
    }
}
