//! What it means for a member to be live, ready and healthy. No check needs a login or waits long for a quorum.

use futures_util::FutureExt;

use super::{Caller, Node};
use crate::core::error::ApiError;
use crate::core::proto::etcd::AlarmType;
use crate::core::store::Store;
use crate::engine::env::Runtime;
use crate::engine::task::within;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Check {
    /// The local state can be read, however old it is.
    Running,
    /// The member would answer a serializable read now.
    SerializableRead,
    LinearizableRead,
    NonLearner,
    NoCorruption,
}

/// A member that fails these is restarted, which brings no quorum back. So they do not ask for one, not even from a
/// member that has yet to catch up. The names are etcd's.
pub const LIVENESS: &[(&str, Check)] = &[("serializable_read", Check::Running)];

pub const READINESS: &[(&str, Check)] = &[
    ("data_corruption", Check::NoCorruption),
    ("serializable_read", Check::SerializableRead),
    ("linearizable_read", Check::LinearizableRead),
    ("non_learner", Check::NonLearner),
];

#[derive(Debug, thiserror::Error)]
pub enum Ailment {
    #[error("ALARM {}", .0.as_str_name())]
    Alarm(AlarmType),
    #[error("RAFT NO LEADER")]
    NoLeader,
    #[error("the member has not caught up with a leader since it started")]
    CatchingUp,
    #[error("the member is a learner")]
    Learner,
    #[error(transparent)]
    Refused(#[from] ApiError),
}

impl<R: Runtime> Node<R> {
    pub async fn check(&self, check: Check) -> Result<(), Ailment> {
        let engine = self.engine();
        let unless = |ailing: bool, ailment| if ailing { Err(ailment) } else { Ok(()) };
        match check {
            Check::Running => Ok(self.can_read()?),
            Check::SerializableRead => {
                self.can_read()?;
                unless(!engine.status().get().ready, Ailment::CatchingUp)
            }
            Check::LinearizableRead => {
                unless(engine.status().get().leader.is_none(), Ailment::NoLeader)?;
                let caught_up = within::<R, _>(engine.config().timing.reply(), self.catch_up(false)).await;
                Ok(caught_up.unwrap_or(Err(ApiError::Timeout))?)
            }
            Check::NonLearner => unless(self.holds_learner_member_entry(), Ailment::Learner),
            Check::NoCorruption => self.check_alarm(AlarmType::Corrupt).await,
        }
    }

    /// A healthy member has no alarm but the `excused`, and can read. A `serializable` check serves as a liveness
    /// probe, so it asks for no quorum.
    pub async fn check_health(&self, serializable: bool, excused: &[AlarmType]) -> Result<(), Ailment> {
        for alarm in [AlarmType::Corrupt, AlarmType::Nospace].into_iter().filter(|alarm| !excused.contains(alarm)) {
            self.check_alarm(alarm).await?;
        }
        self.check(if serializable { Check::Running } else { Check::LinearizableRead }).await
    }

    /// Resolves once the member has begun to stop.
    pub fn stopping(&self) -> impl Future<Output = ApiError> + Send + use<R> {
        self.stream_end(&Caller::default())
    }

    pub fn holds_learner_member_entry(&self) -> bool {
        let engine = self.engine();
        engine
            .applied()
            .membership
            .is_some_and(|all| all.member_entry(engine.id()).is_some_and(|member_entry| member_entry.learner))
    }

    /// A member that is busy with a long command is alive, and a restart would only have it apply that again.
    fn can_read(&self) -> Result<(), ApiError> {
        self.read(|_| Ok(())).now_or_never().unwrap_or(Ok(()))
    }

    async fn check_alarm(&self, alarm: AlarmType) -> Result<(), Ailment> {
        let applies = |store: &Store| match alarm {
            AlarmType::Corrupt => store.alarms().stops(self.engine().id()),
            _ => store.alarms().is_raised(alarm),
        };
        if self.read(|store| Ok(applies(store))).await? { Err(Ailment::Alarm(alarm)) } else { Ok(()) }
    }
}
