//! Checks what the detector of Mesos masters reported.

use std::time::Duration;

use bytes::Bytes;

use super::model::{Moment, Timeline};
use super::tree::parent_of;
use super::{LATENESS_MAX, Record, Verdict, ensure};
use crate::leases::check::LeaseBounds;
use crate::zookeeper::ELECTION;

/// The time allowed for a detector to find a member and read from it, once faults have ended.
const DETECTION_MAX: Duration = Duration::from_secs(5);

/// Checks that the detector reports only lists of masters that existed, in order, and finally the latest.
pub fn check_observations(record: &Record, timeline: &Timeline, bounds: &LeaseBounds) -> Verdict {
    let masters = |moment: &Moment| -> Vec<Bytes> {
        moment
            .tree
            .iter()
            .filter(|(path, _)| parent_of(path) == ELECTION)
            .flat_map(|(_, node)| node.data.clone())
            .collect()
    };
    let mut rest = &timeline.moments[..];
    for (at, seen) in record.observations.iter().filter_map(|(at, seen)| Some((*at, seen.as_ref()?))) {
        let found = rest.iter().take_while(|moment| moment.at <= at).position(|moment| masters(moment) == *seen);
        ensure(found.is_some(), "masters detected", at, || {
            format!("the detector reported {seen:?}, which was not so")
        })?;
        rest = &rest[found.unwrap_or(0)..];
    }
    let Some((_, until)) =
        bounds.fault_free.filter(|&(from, until)| !record.connections.is_empty() && from + DETECTION_MAX < until)
    else {
        return Ok(());
    };
    let last = record.observations.iter().rfind(|(at, _)| *at <= until).and_then(|(_, seen)| seen.as_ref());
    let recent = timeline.moments.iter().rposition(|moment| moment.at + LATENESS_MAX < until).unwrap_or(0);
    ensure(
        timeline.moments[recent..].iter().any(|moment| Some(&masters(moment)) == last),
        "masters detected",
        until,
        || format!("once the faults had ended, the detector still reported {last:?}"),
    )
}
