//! The rights by which a member answers before it has applied its log.

use prost::Message;

use crate::core::LogIndex;
use crate::core::damage::Damage;
use crate::core::error::ApiError;
use crate::core::proto::store::{Command, Identity, command::Action};
use crate::core::store::Store;
use crate::core::store::auth::Rank;
use crate::engine::env::Runtime;
use crate::node::Node;

/// The users and roles as they will be once the log is applied up to `end`.
pub struct LoggedRights {
    store: Store,
    end: LogIndex,
}

impl<R: Runtime> Node<R> {
    /// A member that has just started applies nothing beyond its snapshot until it hears from a leader. What it answers
    /// meanwhile has to go by the changes of auth in its log.
    pub(in crate::node) async fn check_rank_by_log(&self, identity: &Identity, rank: Rank) -> Result<(), ApiError> {
        if self.engine().status().get().ready {
            return Ok(());
        }
        let (engine, mut kept) = (self.engine(), self.0.logged_rights.lock().await);
        let applied_end = engine.applied().last.map_or(0, |last| last.index + 1);
        let LoggedRights { mut store, end } = match kept.take().filter(|kept| kept.end >= applied_end) {
            Some(kept) => kept,
            None => LoggedRights { store: self.read(|store| Ok(store.with_auth_alone())).await?, end: applied_end },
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
        let store = self.verdict(replayed.await)?;
        kept.insert(LoggedRights { store, end }).store.access(identity)?.check_rank(rank)
    }
}
