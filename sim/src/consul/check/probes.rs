//! Checks that nodes report only what their probes have found.

use quorate_state::proto::consul::command::Kind;
use quorate_state::proto::consul::{CheckResult, Status};
use quorate_state::proto::store::command::Action;

use super::{PROBES, Verdict, ensure};
use crate::check::model::Replay;
use crate::consul::record::Record;

pub fn check(record: &Record, replay: &Replay) -> Verdict {
    let was_found = |result: &CheckResult| match result.output.parse::<usize>() {
        Ok(at) => record.findings.get(at) == result.probe.clone().map(|probe| (probe.target, result.status())).as_ref(),
        // The probe has timed out.
        Err(_) => result.status() == Status::Critical,
    };
    for logged in &replay.commands {
        if let Action::Consul(command) = &logged.action
            && let Some(Kind::Report(report)) = &command.kind
        {
            ensure(report.results.iter().all(was_found), PROBES, logged.at, || {
                format!("no probe has found {report:?}")
            })?;
        }
    }
    Ok(())
}
