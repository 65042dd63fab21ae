//! How a member calls a linked cluster.

use std::time::Duration;

use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::future::join_all;
use futures_util::stream::{self, BoxStream};
use prost::Message;
use quorate_log::url::Url;
use quorate_rt::Runtime;
use quorate_rt::task::within;
use quorate_state::datacenters::links::NO_LINK;
use quorate_state::methods::END_LINK;
use quorate_state::proto::own::{Link, LinkLogin};

/// How long the other cluster may take to send something that is due.
pub(super) const SILENCE_MAX: Duration = Duration::from_secs(5);
pub(super) const SILENCE: &str = "no answer in time";
const PROBLEM_CHARACTERS_MAX: usize = 300;

/// The encoded responses of a call. An error is the server's message, or says why the call broke.
pub type LinkResponses = BoxStream<'static, Result<Bytes, String>>;

/// Carries gRPC calls to the client ports of other clusters.
pub trait LinkTransport: std::fmt::Debug + Send + Sync {
    /// Makes a call with the link's TLS settings. It begins when first polled, and is cancelled when dropped.
    fn call(&self, link: &Link, server: &Url, path: &'static str, requests: BoxStream<'static, Bytes>)
    -> LinkResponses;
}

/// Words a failure for logs and terminals. Part of it may come from the other cluster.
pub(super) fn problem_with(server: &Url, failure: &str) -> String {
    let text = failure.chars().take(PROBLEM_CHARACTERS_MAX).map(|each| if each.is_control() { ' ' } else { each });
    format!("{server}: {}", String::from_iter(text))
}

/// Asks the other cluster to end the link that `login` is for. It succeeds if the cluster has no such link afterwards.
pub(super) async fn end_link<R: Runtime>(
    transport: &dyn LinkTransport,
    link: &Link,
    login: LinkLogin,
) -> Result<(), String> {
    let request = Bytes::from(login.encode_to_vec());
    let attempts = link.servers().into_iter().map(|server| {
        let mut responses = transport.call(link, &server, END_LINK.path, stream::iter([request.clone()]).boxed());
        async move {
            match within::<R, _>(SILENCE_MAX, responses.next()).await.flatten() {
                Some(Err(failure)) if failure != NO_LINK.to_string() => Err(problem_with(&server, &failure)),
                Some(_) => Ok(()),
                None => Err(problem_with(&server, SILENCE)),
            }
        }
    });
    let outcomes = join_all(attempts).await;
    if outcomes.contains(&Ok(())) {
        return Ok(());
    }
    Err(Vec::from_iter(outcomes.into_iter().filter_map(Result::err)).join("; "))
}
