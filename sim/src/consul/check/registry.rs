//! Checks that the registry's keys list exactly the services that Consul's API has registered, with their health.

use std::collections::BTreeSet;

use quorate_state::proto::consul::Status;
use serde_json::Value;

use super::reads::states;
use super::{REGISTRY, Verdict, ensure};
use crate::check::model::{Replay, State};
use crate::consul::model::rights;
use crate::consul::record::RegistryRead;

pub fn check(RegistryRead { began, ended, kvs }: &RegistryRead, replay: &Replay) -> Verdict {
    let records = kvs.iter().filter_map(|kv| {
        let key = str::from_utf8(&kv.key[rights::REGISTRY.len()..]).ok()?;
        let record: Value = serde_json::from_slice(&kv.value).unwrap_or_default();
        record["consul"].is_object().then(|| (key.to_owned(), record["healthy"] == true))
    });
    let listed = BTreeSet::from_iter(records);
    let has_them = |state: &State| {
        let registered = state.consul.services().filter(|(_, it)| it.registry_key.is_empty() && !it.name.contains('.'));
        let owed = registered.map(|(entry, service)| {
            let (name, node) = (service.name.to_lowercase(), &entry.node);
            let key = format!("{name}/{}/consul:{}@{}", node.datacenter, service.id, node.name);
            (key, entry.status_of(&service.id) != Status::Critical)
        });
        BTreeSet::from_iter(owed) == listed
    };
    ensure(states(replay, *began, *ended).any(has_them), REGISTRY, *ended, || {
        format!("the registry has {listed:?}, which the catalog did not from {began:.3?} to {ended:.3?}")
    })
}
