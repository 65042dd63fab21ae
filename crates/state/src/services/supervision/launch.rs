//! What an agent stores about an instance, and how that becomes the exact arguments and variables of its command.

use core::net::IpAddr;
use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::services::keys::PlacementId;
use crate::services::records::{Host, Placement, Record};
use crate::services::spec::Spec;
use crate::services::variables::{VARIABLES, expand, substitute};

/// What an agent stores about an instance, so that it can take the instance over after its own restart.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct InstanceRecord {
    #[serde(rename = "place")]
    pub placement_id: PlacementId,
    pub placement: Placement,
    pub spec: Arc<Spec>,
    pub port: u16,
    pub crashes: u32,
    pub is_paused: bool,
    /// The host's address and datacenter, as given to the process when it started.
    pub started_at: Option<(IpAddr, String)>,
    /// How long the instance last took to become healthy.
    pub start_ms: Option<u64>,
    /// Whether the process has been in the registry, so that clients may still know its address.
    #[serde(default)]
    pub was_listed: bool,
}

impl Record for InstanceRecord {}

/// A command that is ready to run, with all variables expanded.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Launch {
    /// The program, then its arguments.
    pub words: Vec<String>,
    pub variables: BTreeMap<String, String>,
    pub folder: Option<String>,
}

impl InstanceRecord {
    pub fn launch(&self, command: &[String], host: &Host) -> Launch {
        let fill_in = |text| self.fill_in(text, host);
        let mut variables = self.variables(host);
        variables.extend(self.spec.env.iter().map(|(name, text)| (name.clone(), fill_in(text))));
        let value = |name: &str| Some(variables.get(name)?.as_str());
        let words = command.iter().map(|word| expand(word, value).unwrap_or_else(|_| word.clone())).collect();
        Launch { words, variables, folder: self.spec.folder.as_deref().map(fill_in) }
    }

    fn variables(&self, host: &Host) -> BTreeMap<String, String> {
        let PlacementId { service, id, token, host: host_name } = &self.placement_id;
        let values: [&dyn ToString; VARIABLES.len()] =
            [&self.port, id, &self.placement.instances, service, token, host_name, &host.address, &host.datacenter];
        VARIABLES.map(str::to_owned).into_iter().zip(values.map(ToString::to_string)).collect()
    }

    /// Expands text that is not a command. Only the agent's variables expand, since other dollars may be in a password.
    pub fn fill_in(&self, text: &str, host: &Host) -> String {
        substitute(text, &self.variables(host))
    }

    pub fn has_outdated_location(&self, host: &Host) -> bool {
        self.started_at.as_ref().is_some_and(|(address, name)| (address, name) != (&host.address, &host.datacenter))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_braces_expand_and_only_once() {
        let value = |name: &str| (name == "A").then_some("${A}");
        let words = ["x${A}y${A}", "$$", "$${A}", "$$${A}", "$A $", "é"].map(|word| expand(word, value).unwrap());
        assert_eq!(words, ["x${A}y${A}", "$", "${A}", "$${A}", "$A $", "é"]);
        assert!(["${B}", "${A", "${}"].iter().all(|word| expand(word, value).is_err()));
    }

    #[test]
    fn outside_a_command_every_other_dollar_stays() {
        let variables = [("PORT".to_owned(), "80".to_owned())].into();
        let texts =
            [":${PORT}/${PORT}", "pa$$word ${OTHER} ${PORT", "$${PORT}"].map(|text| substitute(text, &variables));
        assert_eq!(texts, [":80/80", "pa$$word ${OTHER} ${PORT", "${PORT}"]);
    }
}
