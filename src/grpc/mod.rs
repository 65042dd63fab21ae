//! The etcd v3 API over gRPC.

pub mod client;
#[cfg(feature = "member")]
pub mod schema;
#[cfg(feature = "member")]
pub mod server;

use quorate_state::error::ApiError;
use tonic::Status;

pub fn status_of(error: impl Into<ApiError>) -> Status {
    let error = error.into();
    Status::new((error.code() as i32).into(), error.to_string())
}
