//! Builds responses.

use bytes::Bytes;
use serde::Serialize;

use crate::consul::Refusal;
use crate::proto::consul::HttpResponse;
use crate::proto::consul::http_response::Content;

pub fn text(status: u16, body: impl Into<Bytes>) -> HttpResponse {
    HttpResponse { status: status.into(), content: Content::Text.into(), body: body.into(), ..HttpResponse::default() }
}

pub fn empty(status: u16) -> HttpResponse {
    text(status, Bytes::new())
}

pub fn json(body: &impl Serialize) -> HttpResponse {
    let body = serde_json::to_vec(body).expect("a response has only plain fields").into();
    HttpResponse { status: 200, content: Content::Json.into(), body, ..HttpResponse::default() }
}

/// A JSON array, which is refused as soon as it passes `bytes_max`.
pub fn list<T: Serialize>(items: impl IntoIterator<Item = T>, bytes_max: usize) -> Result<HttpResponse, Refusal> {
    let mut body = vec![b'['];
    for item in items {
        body.extend((body.len() > 1).then_some(b','));
        serde_json::to_writer(&mut body, &item).expect("a response has only plain fields");
        check_size(body.len(), bytes_max)?;
    }
    body.push(b']');
    Ok(HttpResponse { status: 200, content: Content::Json.into(), body: body.into(), ..HttpResponse::default() })
}

/// A JSON object, which is refused as soon as it passes `bytes_max`.
pub fn object<'a, T: Serialize>(
    fields: impl IntoIterator<Item = (&'a str, T)>,
    bytes_max: usize,
) -> Result<HttpResponse, Refusal> {
    let mut body = vec![b'{'];
    for (name, value) in fields {
        body.extend((body.len() > 1).then_some(b','));
        serde_json::to_writer(&mut body, name).expect("a name is a string");
        body.push(b':');
        serde_json::to_writer(&mut body, &value).expect("a response has only plain fields");
        check_size(body.len(), bytes_max)?;
    }
    body.push(b'}');
    Ok(HttpResponse { status: 200, content: Content::Json.into(), body: body.into(), ..HttpResponse::default() })
}

pub fn check_size(bytes: usize, bytes_max: usize) -> Result<(), Refusal> {
    let refusal = || Refusal::too_large(format!("the answer would exceed {bytes_max} bytes; ask for less at a time"));
    (bytes <= bytes_max).then_some(()).ok_or_else(refusal)
}

impl From<Refusal> for HttpResponse {
    fn from(refusal: Refusal) -> Self {
        text(refusal.status, refusal.text)
    }
}
