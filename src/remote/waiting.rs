//! Waits for a service to reach a state, through outages.

use std::time::Duration;

use super::{Client, Error, Repeat};
use crate::core::methods;
use crate::core::proto::own::{ServiceStatus, WaitRequest, WaitResponse};
use crate::engine::env::Runtime;

/// One call lasts at most this long, so that a dead member is left in time.
const SLICE: Duration = Duration::from_secs(10);
const ANSWER_ALLOWANCE: Duration = Duration::from_secs(2);

pub enum Waited {
    Reached(ServiceStatus),
    /// The time is up, and this is how the service stood.
    Short(ServiceStatus),
    /// The time is up, and this is why the cluster did not say.
    Unanswered(String),
}

impl<R: Runtime> Client<R> {
    pub async fn wait_for_service(&self, name: &str, state: &str, timeout: Option<Duration>) -> Result<Waited, Error> {
        let deadline = R::now().saturating_add(timeout.unwrap_or(Duration::MAX));
        let mut waited = Waited::Unanswered("the cluster did not answer".to_owned());
        while let Some(left) = deadline.checked_sub(R::now()).filter(|left| !left.is_zero()) {
            let slice = left.min(SLICE);
            let request =
                WaitRequest { name: name.to_owned(), state: state.to_owned(), timeout_seconds: slice.as_secs_f64() };
            waited = match self.call(Repeat::Freely, slice + ANSWER_ALLOWANCE, methods::WAIT, request).await {
                Ok(WaitResponse { reached: true, service, .. }) => {
                    return Ok(Waited::Reached(service.unwrap_or_default()));
                }
                Ok(WaitResponse { service, .. }) => Waited::Short(service.unwrap_or_default()),
                Err(Error::Unavailable(cause)) => Waited::Unanswered(cause),
                Err(error) => return Err(error),
            };
        }
        Ok(waited)
    }
}
