//! The store's section for Consul's API: its keys, sessions, catalog and tokens.
//!
//! All that one command changes gets one index, and a command that changes nothing gets none. Nothing is kept, and no
//! time counts, until the first command of this section.

#[cfg(feature = "member")]
pub mod api;
pub mod catalog;
mod checks;
mod image;
mod indexes;
mod keys;
mod naming;
pub(crate) mod outcome;
pub(crate) mod refusal;
mod registration;
mod registry;
mod rights;
mod sessions;
#[cfg(test)]
#[cfg(feature = "member")]
mod tests;
mod tokens;
mod usage;
mod view;
pub mod waiting;

use std::collections::BTreeSet;

pub use self::checks::OUTPUT_BYTES_MAX;
use self::image::{ConsulImage, ConsulLoader};
pub use self::keys::{KEY_BYTES_MAX, KeyResult, OperationFailure, TxnOutcome, VALUE_BYTES_MAX};
pub use self::outcome::Outcome;
pub use self::refusal::Refusal;
pub use self::registration::{MEMBERS_SERVICE, NODE_CHECK, NODE_MAINTENANCE, NODE_TTL, SERVICE_MAINTENANCE_PREFIX};
pub use self::rights::{KEYS_PREFIX, NODES_PREFIX, Rights};
pub use self::view::View;
use crate::auth::Auth;
use crate::command::Response;
use crate::error::StoreError;
use crate::keys::REVISION_MAX;
use crate::proto::consul::command::Kind;
use crate::proto::consul::{Command, Scope, TimerKey, timer_key};
use crate::proto::store::{ClockStep, Identity};
use crate::section::{Context, Image, Loader, Recovery, Section, StepNeeded, number_after_skip};
use crate::timers::Timers;

/// The cluster version that has this section.
const SINCE_VERSION: u32 = 2;
/// What a row takes in memory beside its encoded size, roughly.
const ROW_MEMORY_BYTES: u64 = 256;
/// No timer runs for longer than ten years, so that no deadline overflows.
const TIMER_MS_MAX: u64 = 10 * 365 * 24 * 3_600_000;

/// The state behind Consul's API, with its timers on the replicated clock.
#[derive(Default)]
pub struct Consul {
    view: View,
    timers: Timers<TimerKey>,
    /// The scopes that the last command has changed.
    changed: Vec<Scope>,
    /// The keys of the registry that the current command may have to write.
    outdated_records: BTreeSet<String>,
}

impl Consul {
    pub fn view(&self) -> &View {
        &self.view
    }

    /// The scopes that the last command has changed. Some may be named twice.
    pub fn changed_scopes(&self) -> &[Scope] {
        &self.changed
    }

    /// The index of what the current command changes.
    fn next_index(&self) -> u64 {
        self.view.indexes.latest() + 1
    }

    fn note_change(&mut self, scope: Scope) {
        self.view.indexes.record(scope.clone(), self.next_index());
        self.changed.push(scope);
    }

    pub(crate) fn begin_command(&mut self) {
        self.changed.clear();
    }

    pub(crate) fn finish_command(&mut self) {
        if !self.changed.is_empty() {
            self.view.indexes.advance();
        }
    }

    fn start_timer(&mut self, key: TimerKey, duration_ms: u64) {
        self.timers.start(key, duration_ms.min(TIMER_MS_MAX));
    }

    fn run(&mut self, command: &Command, auth: &Auth, caller: &Identity) -> Result<Outcome, Refusal> {
        let rights = self.view.rights(auth, &command.token_digest, caller)?;
        let kind = command.kind.as_ref().ok_or_else(|| Refusal::bad("unknown command"))?;
        self.view.check_rights(kind, &rights)?;
        self.view.has_begun = true;
        match kind {
            Kind::Begin(_) => {}
            Kind::Txn(txn) => return Ok(Outcome::Txn(self.txn(&txn.operations))),
            Kind::CreateSession(session) => return self.create_session(session, &rights),
            Kind::RenewSession(id) => return self.renew_session(id),
            Kind::DestroySession(id) => self.end_session(id),
            Kind::Register(register) => self.register(register)?,
            Kind::Deregister(deregister) => self.deregister(deregister)?,
            Kind::UpdateCheck(update) => self.update_check(update)?,
            Kind::Report(report) => self.take_report(report)?,
            Kind::AddToken(token) => self.add_token(token, auth)?,
            Kind::RevokeToken(id) => self.revoke_token(id)?,
        }
        Ok(Outcome::Done)
    }
}

impl Section for Consul {
    type Command<'a> = (&'a Command, &'a Auth, &'a Identity);

    fn apply(&mut self, (command, auth, caller): Self::Command<'_>, _: Context) -> Result<Response, StoreError> {
        Ok(Response::Consul(self.run(command, auth, caller)))
    }

    fn since_version(&self) -> u32 {
        SINCE_VERSION
    }

    fn plan_step(&self, step: &mut ClockStep, context: Context) -> StepNeeded {
        step.consul_renewals_seen = self.timers.renewals();
        if context.is_corrupt { StepNeeded::No } else { self.timers.step_needed() }
    }

    /// Time stands still under CORRUPT, which refuses renewals.
    fn pass_time(&mut self, step: &ClockStep, context: Context) {
        if !self.view.has_begun || context.is_corrupt {
            return;
        }
        for key in self.timers.step(step.elapsed_ms, step.consul_renewals_seen) {
            // An earlier expiry of this step may have stopped the timer, or started it afresh.
            if self.timers.get(&key).is_none_or(|timer| timer.deadline_ms == 0) {
                continue;
            }
            self.timers.cancel(&key);
            match key.kind() {
                timer_key::Kind::Session => self.end_session(&key.id),
                timer_key::Kind::LockDelay => {}
                timer_key::Kind::CheckTtl => self.expire_check(&key),
                timer_key::Kind::CheckOutput => self.publish_output(&key),
                timer_key::Kind::CheckCritical => self.remove_failed(&key),
            }
        }
    }

    fn size_bytes(&self) -> u64 {
        self.view.usage().bytes
    }

    fn memory_bytes(&self) -> u64 {
        let usage = self.view.usage();
        usage.bytes + usage.rows * ROW_MEMORY_BYTES
    }

    /// Skips even if the section has not begun, since it may have begun in the lost writes.
    fn recover(&mut self, recovery: Recovery) -> Result<(), StoreError> {
        if let Recovery::Skip { wall_clock_ms } = recovery {
            let index = number_after_skip(self.next_index() as i64, wall_clock_ms, REVISION_MAX.0);
            self.view.indexes.skip_to(index as u64);
        }
        Ok(())
    }

    fn freeze(&self) -> Box<dyn Image> {
        Box::new(ConsulImage::of(self))
    }

    fn loader(&mut self) -> Box<dyn Loader + '_> {
        Box::new(ConsulLoader::new(self))
    }
}

impl Command {
    /// Whether the command can add to the state. What keeps sessions and checks alive counts as adding nothing.
    pub fn grows(&self) -> bool {
        match &self.kind {
            Some(Kind::Txn(txn)) => txn.operations.iter().any(|operation| operation.stores()),
            Some(Kind::CreateSession(_) | Kind::Register(_)) => true,
            _ => false,
        }
    }

    /// Whether the command keeps something alive, and so must not wait behind other writes.
    pub fn is_renewal(&self) -> bool {
        matches!(self.kind, Some(Kind::RenewSession(_) | Kind::UpdateCheck(_) | Kind::Report(_)))
    }

    /// Whether the command touches only a few rows.
    pub fn is_quick(&self) -> bool {
        match &self.kind {
            Some(Kind::Txn(txn)) => txn.operations.iter().all(|operation| !operation.covers_tree()),
            kind => matches!(kind, Some(Kind::RenewSession(_))),
        }
    }
}
