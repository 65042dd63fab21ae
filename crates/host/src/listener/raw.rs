//! Accepts connections and passes them on unread, with no TLS or protocol detection.

use std::sync::Arc;

use quorate_rt::Socket;
use tokio::sync::Semaphore;
use tracing::warn;

use super::{ACCEPT_PAUSE, ListenError, Port, is_permanent_accept_error};

impl Port {
    /// Passes each connection to `serve`, and resolves only if the port fails permanently.
    /// At `connections_max`, new connections wait in the system's listen backlog.
    pub async fn serve_raw<F>(&self, connections_max: usize, serve: impl Fn(Socket) -> F) -> ListenError
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let failure = |error| ListenError { url: self.url.clone(), error };
        let (accepting, permits) = match self.register() {
            Ok(accepting) => (accepting, Arc::new(Semaphore::new(connections_max))),
            Err(error) => return failure(error),
        };
        loop {
            let permit = permits.clone().acquire_owned().await.expect("the semaphore is never closed");
            match accepting.accept().await.and_then(|accepted| accepted.socket.register()) {
                Ok(socket) => {
                    let served = serve(socket);
                    tokio::spawn(async move {
                        served.await;
                        drop(permit);
                    });
                }
                Err(error) if is_permanent_accept_error(&error) => return failure(error),
                Err(error) => {
                    warn!("cannot accept a connection at {}: {error}", self.url.location);
                    tokio::time::sleep(ACCEPT_PAUSE).await;
                }
            }
        }
    }
}
