//! Checks what the Lock and Election services told their clients against the true history of the keys.

use std::time::Duration;

use bytes::Bytes;
use quorate_state::error::ApiError;
use quorate_state::proto::election::LeaderKey;
use quorate_state::proto::mvcc::KeyValue;

use crate::Revision;
use crate::check::applied_changes::AppliedChanges;

pub const CHECKER: &str = "one holder";
pub const NAME: &str = "mutex";

#[derive(Clone, Debug)]
pub struct Hold {
    pub key: Bytes,
    pub granted_at: Revision,
    /// The value that the contender gave, which is empty for a lock.
    pub value: Bytes,
    /// The time from the grant until the holder began to unlock. `None` if its lease was short enough to expire sooner.
    pub held: Option<(Duration, Duration)>,
    pub released_at: Option<Revision>,
}

#[derive(Clone, Debug)]
pub struct Proclamation {
    pub leader: LeaderKey,
    pub value: Bytes,
    pub outcome: Result<Revision, ApiError>,
}

/// Who a client was told leads the election.
#[derive(Clone, Debug)]
pub struct Sighting {
    pub revision: Revision,
    pub leader: Option<KeyValue>,
    /// The revision of the stream's previous response, unless the stream may have skipped changes since.
    pub since: Option<Revision>,
}

#[derive(Clone, Default)]
pub struct Record {
    pub holds: Vec<Hold>,
    pub proclamations: Vec<Proclamation>,
    pub sightings: Vec<Sighting>,
    /// A leader, and the revision at which the resignation of its earlier term on the same lease was answered.
    pub late_resignations: Vec<(LeaderKey, Revision)>,
}

pub fn judge(record: &Record, applied_changes: &AppliedChanges) -> Result<(), String> {
    let head_at = |revision| {
        let queue = applied_changes.range(&format!("{NAME}/").into(), format!("{NAME}0").as_bytes(), revision);
        queue.into_iter().min_by_key(|kv| kv.create_revision)
    };
    for hold in &record.holds {
        // If a short lease has expired, late copies of the grant and the campaign may have begun another term.
        let is_same_term = |kv: &KeyValue| hold.held.is_some() || kv.create_revision <= hold.granted_at;
        if head_at(hold.granted_at).is_none_or(|head| (&head.key, &head.value) != (&hold.key, &hold.value)) {
            return Err(format!("out of turn: {hold:?}"));
        } else if hold
            .released_at
            .and_then(|revision| applied_changes.get(&hold.key, revision))
            .is_some_and(is_same_term)
        {
            return Err(format!("not released: {hold:?}"));
        }
    }
    let is_deposed = |(leader, at): &&(LeaderKey, Revision)| applied_changes.get(&leader.key, *at).is_none();
    if let Some((leader, _)) = record.late_resignations.iter().find(is_deposed) {
        return Err(format!("the resignation of an earlier term has deposed {leader:?}"));
    }
    let mut held = Vec::from_iter(record.holds.iter().filter_map(|hold| Some((hold.held?, &hold.key))));
    held.sort();
    if let Some(pair) = held.windows(2).find(|pair| pair[1].0.0 < pair[0].0.1) {
        return Err(format!("two holders: {pair:?}"));
    }
    let is_false = |Proclamation { leader, value, outcome }: &&Proclamation| {
        let written = applied_changes.versions(&leader.key).iter().find(|kv| kv.value == value);
        written.is_some_and(|kv| (kv.create_revision, kv.lease) != (leader.rev, leader.lease))
            || match outcome {
                Ok(revision) => written.is_none_or(|kv| kv.mod_revision != *revision),
                Err(ApiError::NotElected) => {
                    written.is_some()
                        || applied_changes
                            .get(&leader.key, Revision::MAX)
                            .is_some_and(|kv| kv.create_revision == leader.rev)
                }
                Err(_) => false,
            }
    };
    if let Some(proclamation) = record.proclamations.iter().find(is_false) {
        return Err(format!("the keys contradict {proclamation:?}"));
    }
    for seen in &record.sightings {
        let Some((since, earlier)) = seen.since.and_then(|since| Some((since, head_at(since)?))) else { continue };
        let is_between = |kv: &&KeyValue| {
            kv.create_revision == earlier.create_revision && (since + 1..seen.revision).contains(&kv.mod_revision)
        };
        if let Some(missed) = applied_changes.versions(&earlier.key).iter().find(is_between) {
            return Err(format!("an observer missed {missed:?} before {seen:?}"));
        } else if seen.leader.as_ref() == Some(&earlier) {
            return Err(format!("an observer was told twice of {seen:?}"));
        }
    }
    match record.sightings.iter().find(|seen| head_at(seen.revision) != seen.leader) {
        Some(seen) => Err(format!("{:?} led, not {seen:?}", head_at(seen.revision))),
        None => Ok(()),
    }
}
