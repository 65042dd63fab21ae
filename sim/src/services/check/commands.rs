//! Checks that each command of the operator which succeeded has stored just what it asked for. The other checkers take
//! the stored records for the operator's wishes.

use quorate_state::proto::own::{ControlRequest, DrainRequest, SetLockRequest};
use quorate_state::services::records::{Service, TargetState};

use super::history::{History, Keys};
use super::{ExpectedService, Problem};
use crate::Revision;

/// The program of the specs that are sent in a dry run, and in no other way.
pub const DRY_RUN_COMMAND: &str = "dry run";

#[derive(Clone, Debug)]
pub enum Command {
    Apply { wanted: Vec<ExpectedService>, prunes: bool },
    Control(ControlRequest),
    Drain(DrainRequest),
    SetLock(SetLockRequest),
}

/// A command that succeeded.
#[derive(Clone, Debug)]
pub struct Done {
    pub command: Command,
    pub revision: Revision,
    /// Whether the response says that a service was created, updated or removed.
    pub has_changed: bool,
}

fn service<'a>(keys: &'a Keys, name: &str) -> Option<&'a Service> {
    keys.services.get(name)?.as_deref()
}

pub(super) fn is_not_stored(done: &Done, history: &History) -> Problem {
    let at = |revision| &history.states[history.states.partition_point(|keys| keys.revision <= revision) - 1];
    let (before, after) = (at(done.revision - Revision::from(done.has_changed)), at(done.revision));
    let is_stored = match &done.command {
        Command::Apply { wanted, prunes } => {
            let others = |keys: &Keys| keys.services.keys().any(|name| wanted.iter().all(|it| it.service != &**name));
            wanted.iter().all(|wanted| is_applied(wanted, before, after))
                && (*prunes || others(before) == others(after))
                // A service that was created between the plan and its commit is not pruned.
                && (!prunes || !others(after) || done.has_changed)
        }
        Command::Control(request) if request.action == "remove" => !after.services.contains_key(&request.name[..]),
        Command::Control(request) => service(before, &request.name)
            .is_some_and(|old| service(after, &request.name) == Some(&controlled(old.clone(), request))),
        Command::Drain(request) => after.drains.contains(&request.name[..]) != request.undrain,
        Command::SetLock(request) => after.is_locked != request.unlock,
    };
    (!is_stored).then(|| (after.known_at, format!("{done:?} has left {:?}", after.services)))
}

/// Whether the spec is stored, and a service that was there has kept its state.
fn is_applied(wanted: &ExpectedService, before: &Keys, after: &Keys) -> bool {
    service(after, wanted.service).is_some_and(|new| {
        let is_kept = |old: &Service| (old.desired, old.restarts) == (new.desired, new.restarts);
        (new.spec.command == [&wanted.command[..]] && i64::from(new.spec.instances) == wanted.instances)
            && service(before, wanted.service).is_none_or(is_kept)
    })
}

fn controlled(mut service: Service, request: &ControlRequest) -> Service {
    match (&request.action[..], request.instances) {
        ("stop", _) => service.desired = TargetState::Stop,
        ("pause", _) => service.desired = TargetState::Pause,
        ("restart", _) => (service.desired, service.restarts) = (TargetState::Run, service.restarts + 1),
        (_, Some(count)) => service.spec.instances = count,
        _ => service.desired = TargetState::Run,
    }
    service
}

pub(super) fn dry_run_is_stored(history: &History) -> Problem {
    let has_it = |keys: &&Keys| keys.services.values().flatten().any(|it| it.spec.command == [DRY_RUN_COMMAND]);
    history.states.iter().find(has_it).map(|keys| (keys.known_at, "a dry run has stored its spec".to_owned()))
}
