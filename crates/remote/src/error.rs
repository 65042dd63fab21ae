//! How a call ends, and whether it may be made again.

use quorate_state::discovery::registry::BadInput;
use quorate_state::error::{ApiError, Code};

use crate::link::Failure;

/// Why an operation of the client failed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A name, an address or a setting is wrong. The text says which.
    #[error("{0}")]
    Invalid(String),
    /// No member answered in time. Nothing took effect.
    #[error("{0}")]
    Unavailable(String),
    /// A write was sent, and may or may not take effect. It has not been repeated.
    #[error("the write may or may not have taken effect: {0}")]
    OutcomeUnknown(String),
    /// The cluster refused the request.
    #[error("{}", crate::link::printable(.message))]
    #[non_exhaustive]
    Refused {
        /// gRPC's status code.
        code: i32,
        /// The error message, in etcd's wording.
        message: String,
    },
    /// A watch's next events are gone. Read the keys again, and watch from there.
    #[error("history before revision {oldest} is compacted")]
    #[non_exhaustive]
    Compacted {
        /// The first revision that can be watched.
        oldest: i64,
    },
    /// The lock or the leadership is no longer held.
    #[error("the lock or the leadership has been lost")]
    Lost,
}

impl From<BadInput> for Error {
    fn from(bad: BadInput) -> Self {
        Self::Invalid(bad.to_string())
    }
}

impl Error {
    pub(crate) fn is(&self, refusal: ApiError) -> bool {
        matches!(self, Self::Refused { message, .. } if *message == refusal.to_string())
    }

    pub(crate) fn is_transient(&self) -> bool {
        matches!(self, Self::Unavailable(_) | Self::OutcomeUnknown(_))
    }
}

/// What a failure says about whether the call took effect, and whether to retry it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FailureKind {
    /// The call had no effect, and may be retried on another server.
    NotApplied,
    /// The call had no effect, and may succeed with a new auth token.
    LogIn,
    InDoubt,
    Refused,
}

/// The prefix of a proxy's error message when it has reached no member, so that the call had no effect.
pub const NOT_PASSED_ON: &str = "quorate: the proxy has sent nothing: ";
const CANCELLED: i32 = 1;
const DEADLINE_EXCEEDED: i32 = 4;
const INTERNAL: i32 = 13;
const STALE_RIGHTS: &str = "etcdserver: revision of auth store is old";

impl Failure {
    pub fn verdict(&self) -> FailureKind {
        let (code, message) = match self {
            Self::NotSent(_) => return FailureKind::NotApplied,
            Self::Broken(_) => return FailureKind::InDoubt,
            Self::Status { code, message } => (*code, message),
        };
        let is_any = |refusals: &[ApiError]| refusals.iter().any(|refusal| *message == refusal.to_string());
        if is_any(&[ApiError::NoLeader, ApiError::NotForLearner, ApiError::TooManyRequests])
            || message.starts_with(NOT_PASSED_ON)
        {
            FailureKind::NotApplied
        } else if is_any(&[ApiError::InvalidToken, ApiError::UserEmpty]) || message == STALE_RIGHTS {
            FailureKind::LogIn
        } else if is_any(&[ApiError::NoPasswordUser, ApiError::PasswordTooLong]) {
            FailureKind::Refused
        } else if [CANCELLED, Code::Unknown as i32, DEADLINE_EXCEEDED, INTERNAL, Code::Unavailable as i32]
            .contains(&code)
        {
            FailureKind::InDoubt
        } else {
            FailureKind::Refused
        }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        match error {
            Error::Refused { code, message } => Self::Status { code, message },
            error => Self::NotSent(error.to_string()),
        }
    }
}

impl From<ApiError> for Failure {
    fn from(refusal: ApiError) -> Self {
        Self::Status { code: refusal.code() as i32, message: refusal.to_string() }
    }
}
