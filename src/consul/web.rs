//! HTTP/1.1 requests for probes and the import, each on a connection of its own.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::{Either, select};
use http::{Request, Response};
use http_body_util::{BodyExt, Full};
use hyper_util::rt::TokioIo;
use quorate_host::net::dial;
use quorate_host::tls::Connector;
use quorate_log::url::Url;
use quorate_rt::Socket;
use tower::BoxError;

/// Connects to `server`. With TLS, it asks for `protocol`, and the certificate has to be for `tls_name` if that is not
/// empty.
pub async fn connect(
    server: &Url,
    tls: &Arc<Connector>,
    tls_name: &str,
    protocol: &[&str],
) -> Result<Socket, BoxError> {
    let socket = dial::plain(server).await?;
    let name = if tls_name.is_empty() { server.host_name() } else { tls_name };
    Ok(if server.tls { tls.connect_for(protocol, name, socket).await? } else { socket })
}

/// Sends a request, and reads the response until its body ends or exceeds `bytes_max`. Dropping the future closes the
/// socket.
pub async fn exchange(
    socket: Socket,
    request: Request<Bytes>,
    bytes_max: usize,
) -> Result<Response<Vec<u8>>, BoxError> {
    let mut builder = hyper::client::conn::http1::Builder::new();
    let (mut sender, connection) = builder.title_case_headers(true).handshake(TokioIo::new(socket)).await?;
    let reading = Box::pin(async move {
        let ((head, mut body), mut bytes) =
            (sender.send_request(request.map(Full::new)).await?.into_parts(), Vec::new());
        while bytes.len() <= bytes_max
            && let Some(frame) = body.frame().await
        {
            bytes.extend_from_slice(&frame?.into_data().unwrap_or_default());
        }
        Ok(Response::from_parts(head, bytes))
    });
    match select(reading, connection).await {
        Either::Left((response, _)) => response,
        // What the connection has read, or why it failed, is waiting for the reader.
        Either::Right((_, reading)) => reading.await,
    }
}
