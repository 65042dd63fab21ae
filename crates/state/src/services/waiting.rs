//! What `service wait` waits for, and when it gives up.

use super::edits::invalid;
use super::status::PENDING;
use crate::error::ApiError;
use crate::proto::own::ServiceStatus;

/// The state that `service wait` waits for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Goal {
    Running,
    Stopped,
    Paused,
}

impl Goal {
    pub fn named(name: &str) -> Result<Self, ApiError> {
        match name {
            "running" | "" => Ok(Self::Running),
            "stopped" => Ok(Self::Stopped),
            "paused" => Ok(Self::Paused),
            _ => Err(invalid("the state to wait for is running, stopped or paused")),
        }
    }

    /// Whether the service has reached this goal. Fails with the reason if `version` will never run.
    pub fn is_reached(self, status: &ServiceStatus, version: &str) -> Result<bool, String> {
        let all_are = |state: &str| status.instances.iter().all(|each| each.state == PENDING || each.state == state);
        // A service that should run is not stopped or paused just because its instances have yet to be placed.
        let is_idle = status.desired != "run" || status.wanted == 0;
        match self {
            Self::Running if status.state == "removed" => Err("it has been removed".to_owned()),
            Self::Running if status.state == "invalid" => Err(status.notes.join("; ")),
            Self::Running if status.applied_version != version => Err(format!(
                "version {version} is not the one that was last applied, which is {}",
                status.applied_version
            )),
            Self::Running if !status.failure.is_empty() => Err(status.failure.clone()),
            Self::Running => Ok(status.complete),
            Self::Stopped => Ok(is_idle && all_are(PENDING)),
            Self::Paused => Ok(is_idle && all_are("paused")),
        }
    }
}
