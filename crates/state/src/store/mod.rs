//! What the [`Store`] does for all its sections: the checks before a command, time, the quota, snapshots and recovery.

mod image;
pub mod import;
mod mapping;
mod quota;
mod recovery;
mod registry;

#[cfg(test)]
mod tests;

pub use self::image::{FrozenSections, ImageWriter};
use crate::Store;
use crate::auth::Access;
use crate::command::Response;
use crate::error::{ApiError, StoreError};
use crate::keys::{PostponedReads, ReadAllowance, View};
use crate::proto::store::{ClockStep, Command, Identity};
use crate::section::{Context, StepNeeded};
use crate::zookeeper::Update;

impl Store {
    /// Applies a command. The outcome is a pure function of the state and the command, and is all or nothing.
    ///
    /// With `has_waiting_client` false, no client waits for the response, and parts of it may be left out. After an error that
    /// reports damage, the state may be half changed, and must not be used again.
    pub fn apply(&mut self, command: &Command, has_waiting_client: bool) -> Result<Response, StoreError> {
        let action = command.action.as_ref().ok_or(ApiError::Invalid("unknown command"))?;
        self.keys.sweep_deletions();
        self.consul.begin_command();
        let (nobody, had_catalog) = (Identity::default(), self.consul.view().has_begun());
        let caller = command.caller.as_ref().unwrap_or(&nobody);
        if self.auth.is_enabled() {
            self.access(caller)?.check_action(action)?;
        }
        let is_corrupt = self.alarms.stops_all();
        if is_corrupt && !action.applies_while_corrupt() {
            return Err(ApiError::Corrupt.into());
        }
        let is_within_quota = self.check_quota(command, action)?;
        let response = self.route(action, caller, Context { has_waiting_client, is_within_quota, is_corrupt })?;
        for lease in self.leases.take_ended() {
            self.keys.delete_all(lease.keys, &mut self.leases);
        }
        self.reconcile_registry(had_catalog)?;
        self.consul.finish_command();
        self.clear_nospace_if_under_quota(command.quota_bytes);
        Ok(response.with_header(self.view().header()))
    }

    /// Changes the state exactly as [`apply`](Self::apply) does, and leaves the reads beyond the allowance for later.
    pub fn apply_within(
        &mut self,
        command: &Command,
        has_waiting_client: bool,
        allowance: &mut ReadAllowance,
    ) -> (Result<Response, StoreError>, PostponedReads) {
        self.keys.postpone_reads_beyond(*allowance);
        let outcome = self.apply(command, has_waiting_client);
        (outcome, self.keys.take_postponed(allowance))
    }

    /// The clock step that a leader would propose, with its elapsed time not yet set, and how soon a step is needed.
    pub fn plan_step(&self) -> (ClockStep, StepNeeded) {
        let context = Context { has_waiting_client: false, is_within_quota: true, is_corrupt: self.alarms.stops_all() };
        let mut step = ClockStep::default();
        let needed = self.sections().map(|section| section.plan_step(&mut step, context));
        (step, needed.into_iter().fold(StepNeeded::No, Ord::max))
    }

    pub(crate) fn pass_time(&mut self, step: &ClockStep, context: Context) -> Result<Response, StoreError> {
        self.sections_mut().into_iter().for_each(|section| section.pass_time(step, context));
        Ok(Response::Done)
    }

    /// The keys at every retained revision.
    pub fn view(&self) -> &View {
        self.keys.view()
    }

    /// The caller's rights. Fails if auth is on and the caller is not logged in.
    pub fn access(&self, identity: &Identity) -> Result<Access<'_>, ApiError> {
        self.auth.access(identity, &self.leases)
    }

    /// Takes the updates to znodes and sessions since the last call.
    pub fn take_znode_updates(&mut self) -> impl Iterator<Item = Update> + use<> {
        self.znodes.take_updates()
    }
}
