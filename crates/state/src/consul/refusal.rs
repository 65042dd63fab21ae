//! Why a request of Consul's API is refused. Clients match some of the statuses and texts.

use crate::error::{ApiError, Code};

/// The HTTP status and the text of a refusal.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{text}")]
pub struct Refusal {
    pub status: u16,
    pub text: String,
}

impl Refusal {
    pub fn new(status: u16, text: impl Into<String>) -> Self {
        Self { status, text: text.into() }
    }

    pub fn bad(text: impl Into<String>) -> Self {
        Self::new(400, text)
    }

    pub fn denied() -> Self {
        Self::new(403, "Permission denied")
    }

    pub fn not_found(text: impl Into<String>) -> Self {
        Self::new(404, text)
    }

    pub fn too_large(text: impl Into<String>) -> Self {
        Self::new(413, text)
    }

    /// Consul answers many of a client's mistakes with 500.
    pub fn failed(text: impl Into<String>) -> Self {
        Self::new(500, text)
    }
}

impl From<ApiError> for Refusal {
    fn from(error: ApiError) -> Self {
        let text = error.to_string().replacen("etcdserver: ", "quorate: ", 1);
        match error {
            ApiError::NoLeader => Self::failed("No cluster leader"),
            ApiError::UserEmpty | ApiError::InvalidToken | ApiError::PermissionDenied => Self::denied(),
            ApiError::RequestTooLarge => Self::too_large(text),
            ApiError::TooManyRequests => Self::new(429, text),
            ApiError::NeedsClusterVersion(version) => Self::failed(format!(
                "quorate: Consul's API needs cluster version {version}; upgrade every member, and see that each has started since"
            )),
            _ => Self::failed(text),
        }
    }
}

impl From<Refusal> for ApiError {
    fn from(Refusal { status, text }: Refusal) -> Self {
        match status {
            403 => Self::PermissionDenied,
            404 => Self::explained(Code::NotFound, text),
            _ => Self::explained(Code::InvalidArgument, text),
        }
    }
}
