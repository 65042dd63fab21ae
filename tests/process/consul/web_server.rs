//! A web server for probes to ask.

use std::convert::Infallible;
use std::sync::Arc;

use bytes::Bytes;
use http::{Request, Response};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use tokio::net::TcpListener;

use crate::support::ports::Port;

/// Serves `answer` until the test ends.
pub async fn serve(answer: impl Fn(Request<Bytes>) -> Response<String> + Send + Sync + 'static) -> Port {
    let (port, answer) = (Port::reserve(), Arc::new(answer));
    let listener = TcpListener::bind(port.address()).await.unwrap();
    let service = hyper::service::service_fn(move |request: Request<Incoming>| {
        let (answer, (head, body)) = (answer.clone(), request.into_parts());
        async move {
            let request = Request::from_parts(head, body.collect().await.unwrap_or_default().to_bytes());
            Ok::<_, Infallible>(answer(request).map(Full::<Bytes>::from))
        }
    });
    tokio::spawn(async move {
        while let Ok((socket, _)) = listener.accept().await {
            tokio::spawn(
                hyper::server::conn::http1::Builder::new().serve_connection(TokioIo::new(socket), service.clone()),
            );
        }
    });
    port
}

pub fn reply(status: u16, body: impl Into<String>) -> Response<String> {
    Response::builder().status(status).body(body.into()).unwrap()
}
