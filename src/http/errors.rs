//! A gRPC status as JSON. The fields of every etcd release are there, since clients read one set or another.

use http::StatusCode;
use quorate_host::listener::Response;
use serde_json::json;
use tonic::{Code, Status};

use crate::http::reply;

pub fn http_status(code: Code) -> StatusCode {
    match code {
        Code::Ok => StatusCode::OK,
        Code::InvalidArgument | Code::FailedPrecondition | Code::OutOfRange => StatusCode::BAD_REQUEST,
        Code::Unauthenticated => StatusCode::UNAUTHORIZED,
        Code::PermissionDenied => StatusCode::FORBIDDEN,
        Code::NotFound => StatusCode::NOT_FOUND,
        Code::Cancelled => StatusCode::REQUEST_TIMEOUT,
        Code::AlreadyExists | Code::Aborted => StatusCode::CONFLICT,
        Code::ResourceExhausted => StatusCode::TOO_MANY_REQUESTS,
        Code::Unknown | Code::Internal | Code::DataLoss => StatusCode::INTERNAL_SERVER_ERROR,
        Code::Unimplemented => StatusCode::NOT_IMPLEMENTED,
        Code::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
        Code::DeadlineExceeded => StatusCode::GATEWAY_TIMEOUT,
    }
}

pub fn response(status: Status) -> Response {
    let (code, message) = (status.code(), status.message());
    reply::json(http_status(code), &json!({ "code": code as i32, "message": message, "error": message }))
}

/// Formats the last line of a stream that failed.
pub fn line(status: &Status) -> String {
    let (code, http) = (status.code() as i32, http_status(status.code()));
    let error = json!({
        "code": code,
        "message": status.message(),
        "grpc_code": code,
        "http_code": http.as_u16(),
        "http_status": http.canonical_reason(),
    });
    format!("{{\"error\":{error}}}\n")
}
