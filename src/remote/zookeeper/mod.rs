//! A client of ZooKeeper's protocol, for ZooKeeper and Quorate alike.

mod connection;
pub mod import;
pub mod mesos;

use std::sync::Arc;
use std::time::Duration;

pub use self::connection::{Answer, Connection, Incoming, Loss};
use super::Error;
use crate::core::chance::Chance;
use crate::core::url::Url;
use crate::core::znode::ensemble::Ensemble;
use crate::core::znode::wire::{Hello, Request};
use crate::core::znode::{Code, acl, path};
use crate::engine::env::{Io, Runtime, Socket};
use crate::engine::task::within;

pub const TIMEOUT_DEFAULT: Duration = Duration::from_secs(10);

/// The way to servers. `adapters` provides it in production, and the simulator in tests.
pub trait Dial: Send + Sync {
    fn dial(self: Arc<Self>, server: Url) -> Io<'static, Socket>;
}

#[derive(Clone)]
pub struct Client {
    pub ensemble: Ensemble,
    pub dial: Arc<dyn Dial>,
    /// The session timeout to ask for.
    pub timeout: Duration,
}

impl Client {
    /// Tries each server once for a new session. Its reads show all that was written before the call.
    pub async fn connect<R: Runtime>(&self) -> Result<Connection<R>, Error> {
        let (mut servers, mut faults) = (self.ensemble.servers.clone(), Vec::new());
        (|| R::random()).shuffle(&mut servers);
        for server in servers {
            let (place, patience) = (server.place.clone(), self.timeout / 3);
            match within::<R, _>(patience, self.connect_to(server)).await.unwrap_or(Err(Loss::Silent(patience))) {
                Ok(connection) => return Ok(connection),
                Err(loss) => faults.push(format!("{place}: {loss}")),
            }
        }
        Err(Error::Unavailable(format!("no ZooKeeper server answers ({})", faults.join("; "))))
    }

    async fn connect_to<R: Runtime>(&self, server: Url) -> Result<Connection<R>, Loss> {
        let timeout_ms = self.timeout.as_millis().try_into().unwrap_or(i32::MAX);
        let hello =
            Hello { timeout_ms, password: vec![0; 16].into(), accepts_read_only: Some(false), ..Hello::default() };
        let mut connection = Connection::open(self.dial.clone().dial(server).await?, &hello).await?;
        let logins = self.ensemble.logins.iter();
        let logins = logins.map(|login| Request::Auth { scheme: acl::DIGEST.to_owned(), secret: login.clone().into() });
        for request in logins.chain([Request::Sync(path::ROOT.to_owned())]) {
            connection.call(&request).await?.outcome.map_err(Loss::Refused)?;
        }
        Ok(connection)
    }
}

impl From<Loss> for Error {
    fn from(loss: Loss) -> Self {
        Self::Unavailable(format!("the connection to ZooKeeper is lost: {loss}"))
    }
}

fn unreadable(path: &str, code: Code) -> Error {
    Error::Invalid(format!("cannot read {path:?}: {code}"))
}
