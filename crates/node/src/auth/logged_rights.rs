//! Checks permissions against the auth changes in the log, for a member that has not applied its log yet.

use prost::Message;
use quorate_log::LogIndex;
use quorate_log::storage::damage::Damage;
use quorate_rt::Runtime;
use quorate_state::Store;
use quorate_state::auth::Privilege;
use quorate_state::error::ApiError;
use quorate_state::proto::store::command::Action;
use quorate_state::proto::store::{Command, Identity};

use crate::member::Member;

/// Caches the users and roles that result from the auth changes in the unapplied log.
#[derive(Default)]
pub struct LoggedRights(tokio::sync::Mutex<Option<Replayed>>);

/// The users and roles as they will be once the log is applied up to `end`.
struct Replayed {
    store: Store,
    end: LogIndex,
}

impl LoggedRights {
    /// Checks that `identity` has `rank` according to the auth changes in the log. A member that has just started
    /// applies nothing beyond its snapshot until it hears from a leader. Once the member is ready, this always passes.
    pub async fn check_privilege<R: Runtime>(
        &self,
        member: &Member<R>,
        identity: &Identity,
        rank: Privilege,
    ) -> Result<(), ApiError> {
        if member.engine().status().get().ready {
            return Ok(());
        }
        let (engine, mut kept) = (member.engine(), self.0.lock().await);
        let applied_end = engine.applied().last.map_or(LogIndex(0), |last| last.index() + 1);
        let Replayed { mut store, end } = match kept.take().filter(|kept| kept.end >= applied_end) {
            Some(kept) => kept,
            None => Replayed { store: member.read(|store| Ok(store.with_auth_alone())).await?, end: applied_end },
        };
        let (commands, end) = engine.logged_commands(end);
        let replayed = R::blocking(move || {
            for encoded in commands {
                let command = Command::decode(encoded?).unwrap_or_default();
                if matches!(command.action, Some(Action::Auth(_))) {
                    store.apply(&command, false).ok();
                }
            }
            Ok::<_, Damage>(store)
        });
        let store = member.verdict(replayed.await)?;
        kept.insert(Replayed { store, end }).store.access(identity)?.check_privilege(rank)
    }
}
