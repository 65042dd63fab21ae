//! A whole member inside another program, set up by the same flags as the binary.

#![warn(missing_docs)]

use std::ffi::OsString;
use std::sync::Arc;

use bytes::Bytes;
use clap::{Args, Command, FromArgMatches};
use futures_util::FutureExt;

use super::Error;
use crate::flags;
use crate::flags::{Notes, ServerFlags};
use crate::http::embedder_routes::EmbedderRoute;
use crate::server::Server;

/// The settings of a [`Member`].
#[derive(Clone, Debug)]
#[must_use]
pub struct MemberBuilder {
    flags: Vec<OsString>,
    routes: Vec<EmbedderRoute>,
}

/// A member of a Quorate cluster that runs on its own threads, and serves all that the binary does. It stops when it is
/// dropped.
///
/// It installs no signal handler and no logger, and reads no `ETCD_*` variable. It logs through `tracing`.
pub struct Member(Server);

impl Member {
    /// Returns a builder for a member with these flags of the `quorate` binary, such as `--data-dir=/var/lib/app`. The
    /// logging flags have no effect.
    pub fn builder(flags: impl IntoIterator<Item: Into<OsString>>) -> MemberBuilder {
        MemberBuilder { flags: flags.into_iter().map(Into::into).collect(), routes: Vec::new() }
    }

    /// Resolves once the member has caught up with a leader and serves clients, or with the error that stopped it.
    pub async fn ready(&self) -> Result<(), Error> {
        self.0.serving().await.map_err(Error::Stopped)
    }

    /// Asks the member to transfer its leadership, finish the requests in flight, and stop. Any thread may call this.
    pub fn stop(&self) {
        self.0.stop();
    }

    /// Resolves once the member has stopped and freed its ports and data folder, with any error that stopped it.
    pub async fn stopped(&self) -> Result<(), Error> {
        self.0.stopped().await.map_err(Error::stopped)
    }
}

impl MemberBuilder {
    /// Serves `path` and all paths below it with `handler` on the client ports. Their TLS and their checks of `Origin`
    /// and `Host` apply, but no login is required. The longest path that matches wins.
    ///
    /// `handler` runs on a thread that serves other clients too, so it must not block. A request's body is limited to
    /// `--max-request-bytes`.
    pub fn route<F>(
        mut self,
        path: impl Into<String>,
        handler: impl Fn(http::Request<Bytes>) -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = http::Response<Bytes>> + Send + 'static,
    {
        self.routes
            .push(EmbedderRoute { path: path.into(), handler: Arc::new(move |request| handler(request).boxed()) });
        self
    }

    /// Starts the member. It waits for any bootstrap through the `--discovery*` flags, but not for a quorum.
    pub async fn start(self) -> Result<Member, Error> {
        for EmbedderRoute { path, .. } in &self.routes {
            if !path.starts_with('/') || crate::http::is_reserved(path) {
                return Err(Error::Invalid(format!(
                    "the route {path:?} does not begin with a slash, or is the member's own"
                )));
            }
        }
        let (mut notes, invalid) = (Notes::default(), |problem: &dyn ToString| Error::Invalid(problem.to_string()));
        let words = flags::gather_given(self.flags, &mut notes).map_err(Error::Invalid)?;
        let command =
            ServerFlags::augment_args(Command::new("quorate")).mut_args(flags::allow_value).no_binary_name(true);
        let flags = command.try_get_matches_from(words).and_then(|matches| ServerFlags::from_arg_matches(&matches));
        let flags = flags.map_err(|bad| invalid(&bad.to_string().lines().next().unwrap_or_default()))?;
        let (mut config, pending_bootstrap) = flags.into_config(&mut notes).map_err(|bad| invalid(&bad))?;
        notes.log();
        if let Some(pending_bootstrap) = pending_bootstrap {
            pending_bootstrap
                .settle(&mut config)
                .await
                .map_err(|problem| Error::Stopped(format!("bootstrap: {problem}")))?;
        }
        config.network.http.embedder_routes = self.routes;
        crate::member::start(config).map(Member).map_err(Error::stopped)
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        self.stop();
    }
}

impl std::fmt::Debug for Member {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Member").finish_non_exhaustive()
    }
}
