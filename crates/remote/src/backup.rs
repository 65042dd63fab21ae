//! Asks one server for a backup.

use bytes::Bytes;
use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryStreamExt};
use prost::Message;
use quorate_log::url::Url;
use quorate_log::{LogIndex, MemberId, Term};
use quorate_rt::Runtime;
use quorate_state::error::{ApiError, Code};
use quorate_state::methods::{ALARM, SNAPSHOT, STALE_SNAPSHOT};
use quorate_state::proto::etcd::{AlarmMember, SnapshotResponse};
use quorate_state::proto::own::{StaleSnapshotRequest, StaleSnapshotResponse};

use crate::calls::decode;
use crate::link::Failure;
use crate::{Client, FailureKind, Route};

/// A backup that is being streamed from a server.
pub struct BackupStream {
    /// For a stale backup, the term and index of the last entry in the server's log. Zeros if the server does not say.
    pub last_entry: (Term, LogIndex),
    pub stream: BoxStream<'static, Result<SnapshotResponse, Failure>>,
}

impl Failure {
    pub fn may_lack_quorum(&self) -> bool {
        matches!(self, Self::Status { .. }) && matches!(self.verdict(), FailureKind::NotApplied | FailureKind::InDoubt)
    }
}

impl Route {
    pub async fn backup(&self) -> Result<BackupStream, Failure> {
        let mut pieces = self.open(SNAPSHOT.path, stream::iter([Bytes::new()]).boxed());
        let first = pieces.try_next().await?;
        let stream = stream::iter(first.map(Ok)).chain(pieces).map(|piece| decode(piece?)).boxed();
        Ok(BackupStream { last_entry: (Term(0), LogIndex(0)), stream })
    }
}

impl<R: Runtime> Client<R> {
    /// A route to `server`, once it is known to be up to date. etcd backs up whatever state it has, so this first lists
    /// the alarms, which needs a quorum and makes the server catch up.
    pub async fn route_if_current(&self, server: &Url) -> Result<Route, Failure> {
        let route = self.route_to(server).await?;
        match route.call(&ALARM, Bytes::new()).await {
            Ok(listing) => {
                let member = listing.header.unwrap_or_default().member_id;
                let is_corrupt = listing.alarms.iter().any(|alarm: &AlarmMember| alarm.marks_corrupt(MemberId(member)));
                if is_corrupt { Err(ApiError::Corrupt.into()) } else { Ok(route) }
            }
            // A Quorate learner checks for itself that it is up to date, and an etcd learner gives no backup.
            Err(Failure::Status { message, .. }) if message.ends_with("not supported for learner") => Ok(route),
            Err(failure) => Err(failure),
        }
    }

    /// Backs up a server that may have no quorum. The password goes with the call, since logging in needs a quorum.
    pub async fn stale_backup(&self, server: &Url) -> Result<BackupStream, Failure> {
        let request = StaleSnapshotRequest { login: self.settings().login.clone() }.encode_to_vec();
        let responses = self.anonymous_route(server).open(STALE_SNAPSHOT.path, stream::iter([request.into()]).boxed());
        let mut responses = responses.map(|response| decode::<StaleSnapshotResponse>(response?));
        match responses.try_next().await {
            Ok(first) => {
                let last_entry = first
                    .as_ref()
                    .map_or((Term(0), LogIndex(0)), |first| (Term(first.last_term), LogIndex(first.last_index)));
                let stream = stream::iter(first.map(Ok)).chain(responses).map_ok(|each| each.piece.unwrap_or_default());
                Ok(BackupStream { last_entry, stream: stream.boxed() })
            }
            // etcd has only the ordinary Snapshot call, which needs no quorum there.
            Err(Failure::Status { code, .. }) if code == Code::Unimplemented as i32 => {
                self.route_to(server).await?.backup().await
            }
            Err(failure) => Err(failure),
        }
    }
}
