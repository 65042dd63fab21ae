//! Waits for a service to reach a state, through outages.

use std::time::Duration;

use quorate_rt::Runtime;
use quorate_state::methods;
use quorate_state::proto::own::{ServiceStatus, WaitRequest, WaitResponse};

use crate::{Client, Error, RETRY_INTERVAL, RetryPolicy};

/// The longest that one call waits, so that the client moves on from a dead member in time.
const SLICE: Duration = Duration::from_secs(10);
const FIRST_SLICE: Duration = Duration::from_millis(1);
const ANSWER_ALLOWANCE: Duration = Duration::from_secs(2);

pub enum WaitOutcome {
    Reached(ServiceStatus),
    /// The state will never be reached. Holds the reason.
    Failed(String),
    /// The timeout expired first. Holds the service's last status.
    TimedOut(ServiceStatus),
    /// The timeout expired while the cluster was not answering. Holds the cause.
    Unanswered(String),
}

impl<R: Runtime> Client<R> {
    /// Waits for a service to reach a state, on the version that it first sees. Calls `progress` every few seconds.
    pub async fn wait_for_service(
        &self,
        mut request: WaitRequest,
        timeout: Option<Duration>,
        mut progress: impl FnMut(&ServiceStatus),
    ) -> Result<WaitOutcome, Error> {
        let deadline = R::now().saturating_add(timeout.unwrap_or(Duration::MAX));
        let mut waited = WaitOutcome::Unanswered("the cluster did not answer".to_owned());
        while let Some(left) = deadline.checked_sub(R::now()).filter(|left| !left.is_zero()) {
            // The first call returns at once, so that the version is known before a member can fail.
            let (slice, is_first) = (left.min(SLICE), !matches!(waited, WaitOutcome::TimedOut(_)));
            request.timeout_seconds = if is_first { FIRST_SLICE } else { slice }.as_secs_f64();
            waited = match self
                .call(RetryPolicy::Idempotent, slice + ANSWER_ALLOWANCE, methods::WAIT, request.clone())
                .await
            {
                Ok(WaitResponse { reached: true, service, .. }) => {
                    return Ok(WaitOutcome::Reached(service.unwrap_or_default()));
                }
                Ok(WaitResponse { failure, .. }) if !failure.is_empty() => return Ok(WaitOutcome::Failed(failure)),
                Ok(WaitResponse { service, .. }) => {
                    let service = service.unwrap_or_default();
                    request.version.clone_from(&service.applied_version);
                    if !is_first {
                        progress(&service);
                    }
                    WaitOutcome::TimedOut(service)
                }
                Err(Error::Unavailable(cause)) => {
                    R::sleep(RETRY_INTERVAL.min(deadline.saturating_sub(R::now()))).await;
                    WaitOutcome::Unanswered(cause)
                }
                Err(error) => return Err(error),
            };
        }
        Ok(waited)
    }
}
