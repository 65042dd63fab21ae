//! `--feature-gates`, with the gates of etcd 3.7.

use std::collections::BTreeMap;
use std::str::FromStr;

use super::{Notes, values};

const COMPACT_HASH_CHECK: &str = "CompactHashCheck";
/// `AllAlpha` and `AllBeta` each set all gates of their stage that are not named individually.
const ALL_ALPHA: &str = "AllAlpha";
const ALL_BETA: &str = "AllBeta";
const NO_BBOLT: &str = "there is no bbolt file to tune or defragment";
const LEASE_QUEUE: &str = "leases always have a queue of their own";
const LEASE_TIME: &str = "lease time is always replicated";

const NO_MEANING: [(&str, &str); 8] = [
    ("FastLeaseKeepAlive", LEASE_QUEUE),
    ("InitialCorruptCheck", "stored data is always checked against checksums, and members are always compared"),
    ("LeaseCheckpoint", LEASE_TIME),
    ("LeaseCheckpointPersist", LEASE_TIME),
    ("PriorityRequest", LEASE_QUEUE),
    ("SetMemberLocalAddr", "the system chooses the address that connections to peers come from"),
    ("StopGRPCServiceOnDefrag", NO_BBOLT),
    ("TxnModeWriteWithSharedBuffer", NO_BBOLT),
];

#[derive(Clone, Default)]
pub struct FeatureGates(BTreeMap<&'static str, bool>);

impl FromStr for FeatureGates {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let known = || [ALL_ALPHA, ALL_BETA, COMPACT_HASH_CHECK].into_iter().chain(NO_MEANING.map(|(gate, _)| gate));
        let parse = |item: &str| {
            let (name, value) =
                item.split_once('=').ok_or_else(|| format!("{item:?} is not Gate=true or Gate=false"))?;
            let unknown = || format!("{name:?} is no gate; choose from {}", known().collect::<Vec<_>>().join(", "));
            let gate = known().find(|gate| *gate == name.trim()).ok_or_else(unknown)?;
            Ok((gate, values::switch(value).map_err(|problem| format!("{gate}: {problem}"))?))
        };
        text.split(',').map(str::trim).filter(|item| !item.is_empty()).map(parse).collect::<Result<_, _>>().map(Self)
    }
}

impl FeatureGates {
    pub fn compact_hash_check(&self) -> bool {
        self.0.get(COMPACT_HASH_CHECK).or(self.0.get(ALL_ALPHA)) == Some(&true)
    }

    pub fn note_those_without_meaning(&self, notes: &mut Notes) {
        for (gate, reason) in NO_MEANING.iter().filter(|(gate, _)| self.0.contains_key(gate)) {
            notes.inform(format!("the gate {gate} has no meaning here: {reason}"));
        }
    }
}
