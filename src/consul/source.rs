//! The running Consul that an import reads.

use std::sync::Arc;
use std::time::Duration;

use http::header::{CONNECTION, HOST};
use http::{HeaderValue, Request};
use quorate_host::grpc::root_cause;
use quorate_host::net::dial;
use quorate_host::tls::Connector;
use quorate_log::url::Url;
use quorate_remote::Error;
use quorate_remote::consul::import::Server;
use quorate_state::proto::consul::{Header, HttpRequest, HttpResponse};
use tower::BoxError;

use super::port::TOKEN;
use super::web;

const ANSWER_BYTES_MAX: usize = 256 << 20;
const TIMEOUT: Duration = Duration::from_secs(60);

pub struct Source {
    pub url: Url,
    pub token: Option<String>,
    pub tls: Arc<Connector>,
}

impl Source {
    async fn exchange(
        &self,
        HttpRequest { method, path, query, body, as_caller, .. }: HttpRequest,
    ) -> Result<HttpResponse, BoxError> {
        let mut request = Request::builder().method(&*method).uri(format!("{path}?{query}"));
        if let Some(token) = self.token.as_ref().filter(|_| as_caller) {
            request = request.header(TOKEN, HeaderValue::try_from(token).map_err(|_| "the token is not one line")?);
        }
        let request = request.header(HOST, dial::authority(&self.url)).header(CONNECTION, "close").body(body)?;
        let socket = web::connect(&self.url, &self.tls, "", &["http/1.1"]).await?;
        let (head, body) = web::exchange(socket, request, ANSWER_BYTES_MAX).await?.into_parts();
        if body.len() > ANSWER_BYTES_MAX {
            return Err(format!("its answer to {path} is over {} MiB", ANSWER_BYTES_MAX >> 20).into());
        }
        let headers = head.headers.iter().map(|(name, value)| Header {
            name: name.to_string(),
            value: String::from_utf8_lossy(value.as_bytes()).into_owned(),
        });
        let (status, headers) = (head.status.as_u16().into(), headers.collect());
        Ok(HttpResponse { status, body: body.into(), headers, ..HttpResponse::default() })
    }
}

impl Server for Source {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, Error> {
        let outcome = tokio::time::timeout(TIMEOUT, self.exchange(request)).await;
        let outcome = outcome.unwrap_or_else(|_| Err(format!("no answer within {TIMEOUT:?}").into()));
        outcome.map_err(|error| Error::Unavailable(format!("cannot read {}: {}", self.url, root_cause(&*error))))
    }
}
