//! Per-call options, such as compression, that follow from the method and metadata. Members and proxies share them.

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use http::{HeaderMap, HeaderName, HeaderValue};
use quorate_host::listener::{OpenEnded, Response};
use quorate_node::cluster::meters::CallMeter;
use quorate_state::error::ApiError;
use tonic::{Code, Status};

use super::call::Request;
use super::catalog::{CallKind, Listing};
use super::gzip::Gzip;

const API_VERSION: HeaderName = HeaderName::from_static("client-api-version");
const ENCODING: HeaderName = HeaderName::from_static("grpc-encoding");
const ACCEPT_ENCODING: HeaderName = HeaderName::from_static("grpc-accept-encoding");
const GZIP: &str = "gzip";

/// The etcd release that changed the code of a learner's refusal. etcd's Go client retries on another member only if it
/// gets the code of its own release. A watch or a renewal still resumes only after `Unavailable`.
const LEARNER_CODE_CHANGED: (usize, usize) = (3, 6);

/// A request extension which says that the request came in gzip, so that its response may be compressed too.
#[derive(Clone, Copy)]
pub(crate) struct Gzipped;

/// The changes to make to a call's response.
pub(crate) struct CallOptions {
    gzip: Option<Gzip>,
    has_new_learner_code: bool,
    is_open_ended: bool,
}

impl CallOptions {
    /// Reads the options from `request`, and decompresses its body. `method` is `None` for the health service.
    pub fn take(
        request: &mut Request,
        method: Option<(&Listing, &CallMeter)>,
        gzip: impl FnOnce() -> Gzip,
    ) -> Result<Self, Status> {
        let version = api_version(request.headers())?;
        method.inspect(|(_, meter)| meter.count_api_version(version));
        let is_duplex = method.is_some_and(|(listing, _)| listing.shape == CallKind::Duplex);
        if is_duplex {
            *request.body_mut() = quorate_host::grpc::allow_idle_between_messages(std::mem::take(request.body_mut()));
        }
        let gzip = match request.headers_mut().remove(ENCODING) {
            Some(name) if name == GZIP => Some(gzip()),
            Some(name) if name != "identity" && !name.is_empty() => {
                return Err(Status::unimplemented(format!(
                    "grpc: Decompressor is not installed for grpc-encoding {name:?}"
                )));
            }
            _ => None,
        };
        if let Some(gzip) = gzip.clone() {
            request.extensions_mut().insert(Gzipped);
            *request.body_mut() = gzip.inflating(std::mem::take(request.body_mut()));
        }
        Ok(Self {
            gzip: gzip.filter(|_| takes_gzip(request.headers())),
            has_new_learner_code: !is_duplex && version >= Some(LEARNER_CODE_CHANGED),
            is_open_ended: method.is_some_and(|(listing, _)| listing.is_open_ended()),
        })
    }

    pub fn apply(self, response: BoxFuture<'static, Response>) -> BoxFuture<'static, Response> {
        if self.gzip.is_none() && !self.has_new_learner_code && !self.is_open_ended {
            return response;
        }
        response.map(|response| self.shape(response)).boxed()
    }

    fn shape(self, mut response: Response) -> Response {
        if let Some(refusal) = Status::from_header_map(response.headers()) {
            let is_learners = refusal.message() == ApiError::NotForLearner.to_string();
            if is_learners && self.has_new_learner_code {
                return Status::new(Code::FailedPrecondition, refusal.message()).into_http();
            }
            return response;
        }
        if self.is_open_ended {
            response.extensions_mut().insert(OpenEnded);
        }
        let Some(gzip) = self.gzip else { return response };
        response.headers_mut().insert(ENCODING, HeaderValue::from_static(GZIP));
        response.map(|body| gzip.deflating(body))
    }
}

/// Parses the major and minor number of the client's API version, if it gives them.
fn api_version(headers: &HeaderMap) -> Result<Option<(usize, usize)>, Status> {
    let Some(value) = headers.get(API_VERSION) else { return Ok(None) };
    let text = std::str::from_utf8(value.as_bytes());
    let text = text.map_err(|_| Status::invalid_argument("etcdserver: invalid client api version"))?;
    let mut numbers = text.split('.').map_while(|number| number.parse().ok());
    Ok(numbers.next().zip(numbers.next()))
}

/// Whether to compress responses to a client that sends gzip, as etcd does. Older clients list no accepted encodings.
fn takes_gzip(headers: &HeaderMap) -> bool {
    let lists_it = |list: &HeaderValue| list.to_str().is_ok_and(|list| list.split(',').any(|name| name.trim() == GZIP));
    !headers.contains_key(ACCEPT_ENCODING) || headers.get_all(ACCEPT_ENCODING).iter().any(lists_it)
}
