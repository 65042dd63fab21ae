//! Checks that members, whatever snapshots they have loaded, and their backups hold the same state as a store that has
//! only ever applied the log. The hash covers every section, with its counters.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::time::Duration;

use prost::Message;
use quorate_log::LogIndex;
use quorate_log::proto::raft::entry::Payload;
use quorate_log::proto::raft::{Batch, Entry};
use quorate_state::Store;
use quorate_state::proto::store::Command;

use super::Violation;

pub const CHECKER: &str = "state hash";

/// The hash of some copy of the state.
pub struct Sample {
    pub checker: &'static str,
    pub source: String,
    pub at: Duration,
    /// The copy has to be the state after one of these entries.
    pub indexes: RangeInclusive<LogIndex>,
    pub hash: u32,
}

pub fn judge(samples: &[Sample], log: &[(Entry, Duration)]) -> Result<(), Violation> {
    let wanted = samples.iter().flat_map(|sample| sample.indexes.start().0..=sample.indexes.end().0);
    let (mut hashes, mut store) = (BTreeMap::from_iter(wanted.map(|index| (LogIndex(index), None))), Store::default());
    for (entry, _) in log.iter().take_while(|_| !samples.is_empty()) {
        if let Some(Payload::Batch(batch)) = &entry.payload {
            for command in Batch::decode(batch.clone()).expect("members propose sound batches").commands {
                store.apply(&Command::decode(command).expect("and sound commands"), false).ok();
                drop(store.take_znode_updates());
            }
        }
        hashes.entry(entry.index()).and_modify(|hash| *hash = store.hash().ok());
    }
    let is_true = |sample: &&Sample| hashes.range(sample.indexes.clone()).any(|(_, hash)| *hash == Some(sample.hash));
    let Some(Sample { checker, source, at, indexes, .. }) = samples.iter().find(|sample| !is_true(sample)) else {
        return Ok(());
    };
    let message = format!("{source} does not hold the state that the log gives at the entries {indexes:?}");
    Err(Violation { checker, message, at: *at, operations: Vec::new() })
}
