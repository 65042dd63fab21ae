//! Checks the results of `service wait` against the specs that were applied and the processes that ran.

use std::time::Duration;

use quorate_state::proto::mvcc::KeyValue;

use super::{Problem, Process, json};
use crate::check::applied_changes::AppliedChanges;

/// The true time that the specs' `min_healthy` takes on the fastest clock.
const MIN_HEALTHY: Duration = Duration::from_millis(270);

/// The result of one `service wait`.
#[derive(Clone, Debug)]
pub struct Verdict {
    pub service: &'static str,
    pub asked: Duration,
    pub answered: Duration,
    /// The fencing tokens of the instances that the wait reported, or the reason why it failed.
    pub outcome: Result<Vec<i64>, String>,
}

/// The versions of `key` that were not yet known to have been replaced at `time`.
fn since<'a>(applied_changes: &'a AppliedChanges, key: &str, time: Duration) -> &'a [KeyValue] {
    let versions = applied_changes.versions(key.as_bytes());
    let is_known = |kv: &KeyValue| applied_changes.change(kv.mod_revision).is_some_and(|change| change.known_at < time);
    &versions[versions.iter().rposition(is_known).unwrap_or(0)..]
}

pub fn judge(verdict: &Verdict, processes: &[Process], applied_changes: &AppliedChanges) -> Problem {
    let specs = Vec::from_iter(
        since(applied_changes, &format!("/quorate/services/{}", verdict.service), verdict.asked).iter().map(json),
    );
    let is_true = match &verdict.outcome {
        Ok(tokens) => specs.iter().any(|record| {
            let has_proven_itself = |id: i64| {
                processes.iter().any(|each| {
                    let is_it = (&each.service[..], each.id) == (verdict.service, id) && tokens.contains(&each.token);
                    let is_well = !each.command.starts_with("sick")
                        && each.began + MIN_HEALTHY <= each.ends.min(verdict.answered);
                    is_it && is_well && record["spec"]["command"][0] == each.command
                })
            };
            record["desired"] == "run" && (0..record["spec"]["instances"].as_i64().unwrap_or(0)).all(has_proven_itself)
        }),
        Err(reason) if reason.contains("has been reverted") => {
            let rollouts = since(applied_changes, &format!("/quorate/rollouts/{}", verdict.service), verdict.asked)
                .iter()
                .map(json);
            let mut rejected = rollouts.map(|rollout| rollout["rejected"]["edition"]["spec"]["command"].clone());
            rejected
                .any(|command| !command.is_null() && specs.iter().any(|record| record["spec"]["command"] == command))
        }
        // Any other failure requires that the spec was replaced, removed or made invalid.
        Err(_) => specs.len() > 1 || specs.iter().all(|record| record["spec"].is_null()),
    };
    (!is_true).then(|| (verdict.answered, format!("{verdict:?} fits none of {specs:?}")))
}
