//! Streams a backup from a frozen store, piece by piece as the client reads it. It needs no disk space on the member.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::{Stream, TryStreamExt};
use quorate_log::MemberId;
use quorate_log::proto::raft::{LogId, SnapshotMeta};
use quorate_log::storage::damage::Damage;
use quorate_log::storage::snapshot::{Frozen, SnapshotWriter};
use quorate_log::versions::format_for;
use quorate_rt::Runtime;
use quorate_rt::reservation::Reservations;
use quorate_rt::task::unless;
use quorate_state::Store;
use quorate_state::auth::Privilege;
use quorate_state::backup::inspection::{UnusableFolder, replay};
use quorate_state::backup::seal::{BackupTrailer, DIGEST_BYTES};
use quorate_state::error::{ApiError, Code};
use quorate_state::proto::etcd::{AlarmType, AuthenticateRequest, ResponseHeader, SnapshotRequest, SnapshotResponse};
use quorate_state::proto::own::{StaleSnapshotRequest, StaleSnapshotResponse};
use quorate_state::proto::store::Identity;
use quorate_state::store::ImageWriter;

use crate::ETCD_VERSION;
use crate::auth::LOGIN_BYTES_MAX;
use crate::auth::logins::Logins;
use crate::member::{Caller, Member};

const PIECE_BYTES: usize = 256 << 10;
const NO_QUORUM: &str = "this member has no quorum, so its backup could be stale; \
                         save from another, or use `quorate snapshot save --allow-stale`";

/// Encodes a frozen store as a backup file, one piece at a time.
pub struct Backup {
    /// The frozen store that is being encoded, or `None` once all of it is written.
    image: Option<ImageWriter>,
    writer: SnapshotWriter,
    seal: BackupTrailer,
    /// Encoded bytes not yet returned. One large value can exceed a piece, and clients limit the size of a message.
    unsent: Bytes,
    digest: Option<Bytes>,
    expected_bytes: u64,
}

impl Backup {
    /// Starts a backup of `store`. It uses the format of the cluster version, so that any release that a member can be
    /// downgraded to can restore it.
    pub fn of(store: &Store, cluster_version: u32) -> Self {
        let (writer, (seal, unsent, digest)) = (SnapshotWriter::new(format_for(cluster_version)), Default::default());
        Self { image: Some(store.freeze()), writer, seal, unsent, digest, expected_bytes: store.size_bytes() }
    }

    /// Returns the next piece, or `None` at the end. As in etcd, the digest is a separate last piece.
    pub fn next_piece(&mut self) -> Result<Option<Bytes>, Damage> {
        if self.unsent.is_empty() {
            self.write_more()?;
        }
        if self.unsent.is_empty() {
            return Ok(self.digest.take());
        }
        let piece = self.unsent.split_to(self.unsent.len().min(PIECE_BYTES));
        self.expected_bytes = self.expected_bytes.saturating_sub(piece.len() as u64);
        Ok(Some(piece))
    }

    /// The number of bytes still to come, without the digest. It is an estimate until the end is near.
    pub fn remaining_bytes(&self) -> u64 {
        self.image.as_ref().map_or(0, |_| self.expected_bytes.max(1)).max(self.unsent.len() as u64)
    }

    fn write_more(&mut self) -> Result<(), Damage> {
        let Some(image) = &mut self.image else { return Ok(()) };
        let mut more = true;
        while more && self.writer.buffered_bytes() < PIECE_BYTES {
            more = image.write_more(&mut self.writer)?;
        }
        if !more {
            // The metadata is empty, since a restore begins a new log with new members.
            self.writer.finish(SnapshotMeta::default());
        }
        self.unsent = self.writer.take();
        self.seal.update(&self.unsent);
        if !more {
            let mut end = std::mem::take(&mut self.seal).finish();
            self.digest = Some(end.split_off(end.len() - DIGEST_BYTES));
            (self.image, self.unsent) = (None, [&self.unsent[..], &end].concat().into());
        }
        Ok(())
    }
}

/// Why a member cannot be the source of a backup.
#[derive(Debug, thiserror::Error)]
pub enum BadSource {
    #[error("the alarm CORRUPT names this member; save from another")]
    Corrupt,
    #[error("this member has never had any of its cluster's data; save from another")]
    Empty,
}

/// Checks that `member`, whose log ends with `last`, is fit to be the source of even a stale backup.
pub fn check_source(store: &Store, member: MemberId, last: Option<LogId>) -> Result<(), BadSource> {
    if is_corrupt(store, member) {
        return Err(BadSource::Corrupt);
    }
    // Entries above term zero come only from a leader. A restored member has none, but its store is not blank.
    let is_blank = store.size_bytes() == Store::default().size_bytes() && !store.auth().is_enabled();
    if last.is_none_or(|last| last.term() == 0) && is_blank { Err(BadSource::Empty) } else { Ok(()) }
}

fn is_corrupt(store: &Store, member: MemberId) -> bool {
    store.alarms().list(AlarmType::Corrupt).iter().any(|alarm| alarm.marks_corrupt(member))
}

/// Streams backups.
#[derive(Clone)]
pub struct BackupService<R: Runtime> {
    pub(crate) member: Arc<Member<R>>,
    pub(crate) logins: Arc<Logins<R>>,
    pub(crate) reservations: Reservations,
    pub(crate) request_bytes_max: usize,
    /// Held while the log is replayed for a stale backup.
    pub(crate) replaying: Arc<tokio::sync::Mutex<()>>,
}

impl<R: Runtime> BackupService<R> {
    /// Streams a backup that holds every write acknowledged before the call, or fails if that cannot be confirmed.
    pub async fn snapshot(
        &self,
        caller: &Caller,
        _: SnapshotRequest,
    ) -> Result<impl Stream<Item = Result<SnapshotResponse, ApiError>> + Send + use<R>, ApiError> {
        self.member.admit_even_on_learner(caller)?;
        let confirmed = async {
            let identity = self.logins.identify(caller).await?.identity;
            self.member.catch_up(false).await.map(|()| identity)
        };
        let identity =
            match unless(self.member.engine().status().wait_until(|status| status.leaderless), confirmed).await {
                // Not `Unavailable`, which etcdctl would retry for ever.
                None | Some(Err(ApiError::Timeout)) => {
                    return Err(ApiError::explained(Code::FailedPrecondition, NO_QUORUM));
                }
                Some(identity) => identity?,
            };
        let (id, version) = (self.member.engine().id(), self.member.engine().cluster_version());
        let freeze =
            |store: &Store| (!is_corrupt(store, id)).then(|| (store.view().header(), Backup::of(store, version)));
        let (header, backup) =
            self.logins.read_as(&identity, Privilege::Root, freeze).await?.ok_or(ApiError::Corrupt)?;
        self.pieces_of(caller, header, backup)
    }

    /// Streams a backup without a quorum. The member cannot tell which of its last entries were acknowledged, and has
    /// applied none after a restart. So it replays the whole log into a new store.
    ///
    /// The caller has to be root in both states: the applied one may be old, and the log may end in a change of rights
    /// that is never committed.
    pub async fn stale_snapshot(
        &self,
        caller: &Caller,
        request: StaleSnapshotRequest,
    ) -> Result<impl Stream<Item = Result<StaleSnapshotResponse, ApiError>> + Send + use<R>, ApiError> {
        let engine = self.member.engine();
        // Limit the size first: an unauthenticated request may wait long in a queue.
        if request.login.as_ref().is_some_and(|login| login.name.len() + login.password.len() > LOGIN_BYTES_MAX) {
            return Err(ApiError::AuthFailed);
        }
        let mut identity = self.logins.identify(caller).await?.identity;
        if let Some(login) = &request.login {
            identity = self.log_in_to(self.member.read(|store| Ok(Password::of(store, login))).await?, login).await?;
        }
        self.member.read(|store| Ok(store.access(&identity)?.check_privilege(Privilege::Root)?)).await?;
        let guard = self.replaying.clone().lock_owned().await;
        if engine.has_lost_its_files() {
            return Err(ApiError::Unavailable("this member is in the middle of a repair, and lacks data"));
        }
        let (snapshot, entries, last) = engine.stored();
        // The closure holds the lock, because it keeps running even if the caller is cancelled.
        let (store, _guard) = R::blocking(move || (replay(snapshot.as_ref(), &entries), guard)).await;
        let store = match store {
            Ok(store) => store,
            Err(UnusableFolder::Damaged(damage)) => self.member.verdict(Err(damage))?,
            Err(unfit) => return Err(ApiError::explained(Code::FailedPrecondition, unfit)),
        };
        if let Some(login) = &request.login {
            identity = self.log_in_to(Password::of(&store, login), login).await?;
        }
        store.access(&identity)?.check_privilege(Privilege::Root)?;
        check_source(&store, engine.id(), last).map_err(|bad| ApiError::explained(Code::FailedPrecondition, bad))?;
        let LogId { term: last_term, index: last_index } = last.unwrap_or_default();
        let version = engine.cluster_version();
        let (header, backup) = R::blocking(move || (store.view().header(), Backup::of(&store, version))).await;
        let pieces = self.pieces_of(caller, header, backup)?;
        Ok(pieces.map_ok(move |piece| StaleSnapshotResponse { piece: Some(piece), last_term, last_index }))
    }

    async fn log_in_to(&self, password: Option<Password>, login: &AuthenticateRequest) -> Result<Identity, ApiError> {
        let Some(Password { hash, auth_revision }) = password else { return Ok(Identity::default()) };
        self.logins.passwords.verify::<R>(login.password.clone(), hash).await?;
        Ok(Identity::by_token(login.name.clone(), auth_revision))
    }

    fn pieces_of(
        &self,
        caller: &Caller,
        header: Option<ResponseHeader>,
        backup: Backup,
    ) -> Result<impl Stream<Item = Result<SnapshotResponse, ApiError>> + Send + use<R>, ApiError> {
        let header = self.member.complete_header(header);
        // One read can be as long as a value, and is held a second time while it is sent. The cap ensures that no
        // setting leaves an idle member without memory for a backup.
        let bytes = (2 * self.request_bytes_max).min(self.reservations.unsent_bytes_max / 4);
        let usage = caller.connection.as_ref().map(|connection| &connection.usage);
        let reservation = self.reservations.reserve_to_send(bytes, usage)?;
        let engine = self.member.engine();
        Ok(futures_util::stream::try_unfold(
            (self.clone(), backup, engine.pace(), engine.page_releaser(), reservation),
            move |(service, mut backup, mut pace, mut note_read, reservation)| async move {
                let began = R::now();
                let reading = R::blocking(move || {
                    let blob = backup.next_piece();
                    blob.iter().flatten().for_each(|blob| note_read(blob.len()));
                    (blob, backup, note_read)
                });
                let (blob, backup, note_read) = reading.await;
                let Some(blob) = service.member.verdict(blob)? else { return Ok(None) };
                pace.pause_after_step::<R>(began, blob.len()).await;
                let (remaining_bytes, version) = (backup.remaining_bytes(), ETCD_VERSION.to_owned());
                let response = SnapshotResponse { header, remaining_bytes, blob, version };
                Ok(Some((response, (service, backup, pace, note_read, reservation))))
            },
        ))
    }
}

/// The password hash and auth revision that a login is checked against.
struct Password {
    hash: Option<Vec<u8>>,
    auth_revision: u64,
}

impl Password {
    /// Looks up the user that `login` names. Returns `None` while auth is off.
    fn of(store: &Store, login: &AuthenticateRequest) -> Option<Self> {
        let auth = Some(store.auth()).filter(|auth| auth.is_enabled())?;
        let hash = auth.user(&login.name).ok().and_then(|user| user.password_hash.clone());
        Some(Self { hash, auth_revision: auth.revision() })
    }
}
