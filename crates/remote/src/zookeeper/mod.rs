//! A client of ZooKeeper's protocol, for ZooKeeper and Quorate alike.

mod connection;
pub mod import;
pub mod mesos;

use std::sync::Arc;
use std::time::Duration;

use quorate_log::url::Url;
use quorate_rt::task::within;
use quorate_rt::{Dial, Runtime};
use quorate_state::random::RandomSource;
use quorate_state::zookeeper::ensemble::Ensemble;
use quorate_state::zookeeper::wire::{Hello, Request};
use quorate_state::zookeeper::{Code, acl, path};

pub use self::connection::{Answer, Connection, ConnectionError, Incoming};
use crate::Error;

pub const TIMEOUT_DEFAULT: Duration = Duration::from_secs(10);

/// The settings with which to open sessions on a ZooKeeper ensemble.
#[derive(Clone)]
pub struct Client {
    pub ensemble: Ensemble,
    pub dial: Arc<dyn Dial>,
    /// The session timeout to ask for.
    pub timeout: Duration,
}

impl Client {
    /// Opens a new session, trying each server once. It syncs, so reads show everything written before this call.
    pub async fn connect<R: Runtime>(&self) -> Result<Connection<R>, Error> {
        let (mut servers, mut faults) = (self.ensemble.servers.clone(), Vec::new());
        (|| R::random()).shuffle(&mut servers);
        for server in servers {
            let (place, time_limit) = (server.location.clone(), self.timeout / 3);
            match within::<R, _>(time_limit, self.connect_to(server))
                .await
                .unwrap_or(Err(ConnectionError::Silent(time_limit)))
            {
                Ok(connection) => return Ok(connection),
                Err(loss) => faults.push(format!("{place}: {loss}")),
            }
        }
        Err(Error::Unavailable(format!("no ZooKeeper server answers ({})", faults.join("; "))))
    }

    async fn connect_to<R: Runtime>(&self, server: Url) -> Result<Connection<R>, ConnectionError> {
        let timeout_ms = self.timeout.as_millis().try_into().unwrap_or(i32::MAX);
        let hello =
            Hello { timeout_ms, password: vec![0; 16].into(), accepts_read_only: Some(false), ..Hello::default() };
        let mut connection = Connection::open(self.dial.clone().dial(server).await?, &hello).await?;
        let logins = self.ensemble.logins.iter();
        let logins = logins.map(|login| Request::Auth { scheme: acl::DIGEST.to_owned(), secret: login.clone().into() });
        for request in logins.chain([Request::Sync(path::ROOT.to_owned())]) {
            connection.call(&request).await?.outcome.map_err(ConnectionError::Refused)?;
        }
        Ok(connection)
    }
}

impl From<ConnectionError> for Error {
    fn from(loss: ConnectionError) -> Self {
        Self::Unavailable(format!("the connection to ZooKeeper is lost: {loss}"))
    }
}

fn unreadable(path: &str, code: Code) -> Error {
    Error::Invalid(format!("cannot read {path:?}: {code}"))
}
