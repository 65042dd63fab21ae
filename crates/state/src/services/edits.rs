//! Turns users' changes to services into transactions, guarded by the revisions of the records that they replace.

use std::collections::BTreeMap;

use super::keys::{Key, SERVICES};
use super::records::{Record, Service, TargetState};
use super::remarks::remarks;
use super::spec::{Spec, check_count};
use super::{keys, status};
use crate::discovery::registry::names;
use crate::error::{ApiError, Code, StoreError};
use crate::keys::View;
use crate::keys::requests::{modified_at, one_key, with_prefix, write};
use crate::proto::etcd::TxnRequest;
use crate::proto::mvcc::KeyValue;
#[cfg(feature = "member")]
use crate::proto::own::SpecFile;
use crate::proto::own::{Change, ControlRequest};
use crate::{LeaseId, Revision};

/// A planned change to services: the transaction to commit, and what it does to each service.
#[derive(Default)]
pub struct Edit {
    pub txn: TxnRequest,
    pub changes: Vec<Change>,
}

pub fn invalid(cause: impl ToString) -> ApiError {
    ApiError::explained(Code::InvalidArgument, cause)
}

pub fn unknown(name: &str) -> ApiError {
    ApiError::explained(Code::NotFound, format!("unknown service {name:?}"))
}

/// Parses spec files, and returns the specs by service name. One bad file fails the whole set.
#[cfg(feature = "member")]
pub fn read_specs(files: &[SpecFile], cluster_version: u32) -> Result<BTreeMap<String, Spec>, ApiError> {
    let (mut specs, mut sources) = (BTreeMap::new(), BTreeMap::new());
    for SpecFile { file, text } in files {
        let file = if file.is_empty() { "spec" } else { file };
        let mut spec = super::read_spec(file, text).map_err(invalid)?;
        if cluster_version < 2 {
            spec.fit_to_version_one().map_err(|flaw| invalid(format!("{}: {flaw}", file.escape_debug())))?;
        }
        if let Some(other) = sources.insert(spec.name.clone(), file) {
            return Err(invalid(format!("both {other:?} and {file:?} are the service {}", spec.name)));
        }
        specs.insert(spec.name.clone(), spec);
    }
    Ok(specs)
}

fn stored(view: &View, name: &str) -> Result<Option<KeyValue>, StoreError> {
    names::service(name).map_err(invalid)?;
    Ok(view.range(&one_key(keys::named(SERVICES, name)))?.kvs.pop())
}

impl Edit {
    pub fn apply(view: &View, specs: &BTreeMap<String, Spec>, prunes: bool) -> Result<Self, StoreError> {
        if prunes && specs.is_empty() {
            return Err(invalid("there is no spec, so pruning would remove every service; remove them by name").into());
        }
        let mut edit = Self::default();
        for (name, spec) in specs {
            let old = stored(view, name)?;
            let readable = old.as_ref().and_then(|kv| Service::decode_as(name, &kv.value).ok());
            let (desired, restarts) = match readable {
                Some(service) => (service.desired, service.restarts),
                None => (
                    status::rollout(view, name)?
                        .filter(|_| old.is_some())
                        .map_or(TargetState::Run, |last| last.desired),
                    0,
                ),
            };
            let service = Service { desired, restarts, spec: spec.clone() };
            let (mut notes, edition) = (remarks(spec), service.edition());
            let rejection = status::rollout(view, name)?.and_then(|rollout| rollout.rejected);
            notes.extend(rejection.filter(|rejected| old.is_some() && rejected.edition == edition).map(|rejected| {
                format!(
                    "this version has been reverted, and only `service restart` tries it again: {}",
                    rejected.reason
                )
            }));
            edit.set(name, old, Some(service)).notes = notes;
        }
        for kv in if prunes { view.range(&with_prefix(SERVICES))?.kvs } else { Vec::new() } {
            match Key::read(&kv.key.clone()) {
                Some(Key::Service(name)) if !specs.contains_key(name) => _ = edit.set(name, Some(kv), None),
                _ => {}
            }
        }
        Ok(edit)
    }

    pub fn control(
        view: &View,
        ControlRequest { name, action, instances }: &ControlRequest,
    ) -> Result<Self, StoreError> {
        let (mut edit, old) = (Self::default(), stored(view, name)?);
        if action == "remove" {
            edit.set(name, old, None);
            return match status::count_placed(view, name)? {
                0 => Ok(edit),
                1 => Err(refusal(format!("{name} has 1 instance running; stop it first"))),
                count => Err(refusal(format!("{name} has {count} instances running; stop it first"))),
            };
        }
        let decoded = Service::decode_as(name, &old.as_ref().ok_or_else(|| unknown(name))?.value);
        let mut service =
            decoded.map_err(|reason| refusal(format!("{name} is invalid, so apply its spec again: {reason}")))?;
        match (action.as_str(), *instances) {
            ("start", None) => service.desired = TargetState::Run,
            ("stop", None) => service.desired = TargetState::Stop,
            ("pause", None) => service.desired = TargetState::Pause,
            ("restart", None) => {
                (service.desired, service.restarts) = (TargetState::Run, service.restarts.wrapping_add(1))
            }
            ("scale", Some(count)) => service.spec.instances = check_count(count).map(|()| count).map_err(invalid)?,
            _ => {
                return Err(
                    invalid("the action is start, stop, pause, restart, remove, or scale with instances").into()
                );
            }
        }
        edit.set(name, old, Some(service));
        Ok(edit)
    }

    fn set(&mut self, name: &str, old: Option<KeyValue>, new: Option<Service>) -> &mut Change {
        let (key, value) = (keys::named(SERVICES, name), new.as_ref().map(Record::encode));
        let change = match (&old, &value) {
            (None, None) => "absent",
            (None, Some(_)) => "created",
            (Some(_), None) => "removed",
            (Some(old), Some(value)) if old.value == value => "unchanged",
            (Some(_), Some(_)) => "updated",
        };
        if old.as_ref().map(|kv| &kv.value) != value.as_ref() {
            self.txn.compare.push(modified_at(key.clone(), old.map_or(Revision(0), |kv| kv.mod_revision())));
            self.txn.success.push(write(key, value, LeaseId(0)));
        }
        let version = new.map(|service| service.spec.id(service.restarts)).unwrap_or_default();
        self.changes.push_mut(Change { name: name.to_owned(), change: change.to_owned(), version, notes: Vec::new() })
    }
}

pub(super) fn refusal(cause: String) -> StoreError {
    ApiError::explained(Code::FailedPrecondition, cause).into()
}
