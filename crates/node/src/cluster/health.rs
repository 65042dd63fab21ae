//! What it means for a member to be live, ready and healthy. No check needs a login or waits long for a quorum.

use std::sync::Arc;

use futures_util::FutureExt;
use quorate_rt::Runtime;
use quorate_rt::task::within;
use quorate_state::Store;
use quorate_state::error::ApiError;
use quorate_state::proto::etcd::AlarmType;

use crate::member::Member;

/// One check of a health probe.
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

/// The checks of `/livez`, under etcd's names. A member that fails them is restarted, which restores no quorum. So they
/// require none, not even of a member that has yet to catch up.
pub const LIVENESS: &[(&str, Check)] = &[("serializable_read", Check::Running)];

pub const READINESS: &[(&str, Check)] = &[
    ("data_corruption", Check::NoCorruption),
    ("serializable_read", Check::SerializableRead),
    ("linearizable_read", Check::LinearizableRead),
    ("non_learner", Check::NonLearner),
];

/// Why a health check failed.
#[derive(Debug, thiserror::Error)]
pub enum Unhealthy {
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

/// Answers the health probes.
#[derive(Clone)]
pub struct Health<R: Runtime> {
    pub(crate) member: Arc<Member<R>>,
}

impl<R: Runtime> Health<R> {
    pub async fn check(&self, check: Check) -> Result<(), Unhealthy> {
        let engine = self.member.engine();
        let unless = |fails: bool, unhealthy| if fails { Err(unhealthy) } else { Ok(()) };
        match check {
            Check::Running => Ok(self.can_read()?),
            Check::SerializableRead => {
                self.can_read()?;
                unless(!engine.status().get().ready, Unhealthy::CatchingUp)
            }
            Check::LinearizableRead => {
                unless(engine.status().get().leader.is_none(), Unhealthy::NoLeader)?;
                let caught_up = within::<R, _>(engine.config().timing.reply(), self.member.catch_up(false)).await;
                Ok(caught_up.unwrap_or(Err(ApiError::Timeout))?)
            }
            Check::NonLearner => unless(self.member.is_learner(), Unhealthy::Learner),
            Check::NoCorruption => self.check_alarm(AlarmType::Corrupt).await,
        }
    }

    /// Checks that the member can read and has no alarm except those in `excused`. A `serializable` check serves as a
    /// liveness probe, so it needs no quorum.
    pub async fn check_health(&self, serializable: bool, excused: &[AlarmType]) -> Result<(), Unhealthy> {
        for alarm in [AlarmType::Corrupt, AlarmType::Nospace].into_iter().filter(|alarm| !excused.contains(alarm)) {
            self.check_alarm(alarm).await?;
        }
        self.check(if serializable { Check::Running } else { Check::LinearizableRead }).await
    }

    /// Checks that the state is readable, without waiting. A member that is busy with a long command passes: it is
    /// alive, and a restart would only make it apply the command again.
    fn can_read(&self) -> Result<(), ApiError> {
        self.member.read(|_| Ok(())).now_or_never().unwrap_or(Ok(()))
    }

    async fn check_alarm(&self, alarm: AlarmType) -> Result<(), Unhealthy> {
        let applies = |store: &Store| match alarm {
            AlarmType::Corrupt => store.alarms().stops(self.member.engine().id()),
            _ => store.alarms().is_raised(alarm),
        };
        if self.member.read(|store| Ok(applies(store))).await? { Err(Unhealthy::Alarm(alarm)) } else { Ok(()) }
    }
}
