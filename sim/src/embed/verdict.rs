//! Checks the replicas' outputs and reads against a single state machine that applies the committed log.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Debug;
use std::time::Duration;

use prost::Message;
use quorate_engine::machine::embedded::StateMachine;
use quorate_log::proto::raft::entry::Payload;
use quorate_log::proto::raft::{Batch, Entry};

use super::Invariant;
use super::scenario::{Observation, Record};

pub fn judge<M>(
    log: &[(Entry, Duration)],
    record: Record<M>,
    invariants: &[(String, Box<Invariant<M>>)],
) -> Result<(), String>
where
    M: StateMachine + PartialEq + Debug,
    M::Output: PartialEq + Debug,
{
    let batches = log.iter().filter_map(|(entry, at)| match &entry.payload {
        Some(Payload::Batch(batch)) => {
            Some((Batch::decode(batch.clone()).expect("replicas propose sound batches"), *at))
        }
        _ => None,
    });
    let commands = batches.flat_map(|(batch, at)| batch.commands.into_iter().map(move |command| (command, at)));
    let mut outputs: BTreeMap<_, _> =
        record.outputs.take().into_iter().map(|(number, host, output)| (number, (host, output))).collect();
    let mut observations = record.observations.take();
    observations.sort_by_key(|observation| observation.applied);
    let (mut observations, mut model, mut numbers) =
        (observations.into_iter().peekable(), M::default(), BTreeSet::new());

    for (applied, next) in (0..).zip(commands.map(Some).chain([None])) {
        if let Some((name, _)) = invariants.iter().find(|(_, holds)| !holds(&model)) {
            return Err(format!("the invariant {name:?} fails after {applied} commands, in {model:?}"));
        }
        while let Some(observation) = observations.next_if(|observation| observation.applied == applied) {
            check_observed_state(&observation, &model, next.as_ref().map(|&(_, at)| at))?;
        }
        let Some((command, _)) = next else { break };
        let (number, command) = command.split_first_chunk().expect("clients number their commands");
        let (number, expected) = (u64::from_le_bytes(*number), model.apply(command));
        if !numbers.insert(number) {
            return Err(format!("the command \"{}\" was applied twice", command.escape_ascii()));
        } else if let Some((host, output)) = outputs.remove(&number).filter(|(_, output)| *output != expected) {
            return Err(format!(
                "replica {host} answered {output:?} to \"{}\", and the same commands on a new state give {expected:?}; \
                 `apply` is not deterministic, or a snapshot has lost something",
                command.escape_ascii()
            ));
        }
    }
    outputs
        .keys()
        .next()
        .map_or(Ok(()), |number| Err(format!("command {number} was acknowledged, and is not in the log")))
}

fn check_observed_state<M>(
    observation: &Observation,
    model: &M,
    next_applied_at: Option<Duration>,
) -> Result<(), String>
where
    M: StateMachine + PartialEq + Debug,
{
    let Observation { host, asked_at, applied, snapshot } = observation;
    match M::restore(snapshot).map_err(|error| format!("`restore` refuses what `snapshot` gave: {error}"))? {
        _ if next_applied_at.is_some_and(|at| at < *asked_at) => {
            Err(format!("replica {host} gave a stale read at {asked_at:.3?}"))
        }
        state if state != *model => Err(format!(
            "after {applied} commands, replica {host}'s snapshot restores to {state:?} in place of {model:?}; \
             `apply` is not deterministic, or a snapshot has lost something"
        )),
        _ => Ok(()),
    }
}
