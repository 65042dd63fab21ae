//! Carries a member's calls to linked clusters over gRPC.

use std::time::Duration;

use bytes::Bytes;
use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryStreamExt};
use quorate_host::tls::Connector;
use quorate_log::url::Url;
use quorate_node::datacenters::{LinkResponses, LinkTransport};
use quorate_remote::link::{CallMetadata, Link as _};
use quorate_state::proto::own::Link;

use crate::grpc::client::connection::Dialer;
use crate::grpc::client::link::GrpcLink;

const DIAL_TIMEOUT: Duration = Duration::from_secs(4);
/// The largest message that is taken from another cluster. A member sends none half as large.
const RESPONSE_BYTES_MAX: usize = 2 << 20;

/// The transport for links. Each call has a connection of its own, which closes with it.
#[derive(Debug)]
pub struct GrpcLinkTransport;

impl LinkTransport for GrpcLinkTransport {
    fn call(
        &self,
        link: &Link,
        server: &Url,
        path: &'static str,
        requests: BoxStream<'static, Bytes>,
    ) -> LinkResponses {
        let tls = match Connector::from_pem(&link.ca_pem, &link.cert_pem, &link.key_pem) {
            Ok(tls) => tls,
            Err(flaw) => return stream::iter([Err(flaw.to_string())]).boxed(),
        };
        let grpc = GrpcLink::new(Dialer { tls, timeout: DIAL_TIMEOUT, ping: None }, Some(RESPONSE_BYTES_MAX));
        let head = CallMetadata { path, token: None, needs_leader: true };
        grpc.call(server, head, requests).map_err(|failure| failure.to_string()).boxed()
    }
}
