//! Checks that a status shows true figures, names the members that are in trouble, and gives only usable advice.

use std::collections::BTreeSet;
use std::time::Duration;

use quorate_log::proto::raft::Membership;
use quorate_state::proto::own::member_overview::Role;
use quorate_state::proto::own::{MemberOverview, OverviewResponse, Vitals};

use crate::check::Violation;
use crate::check::applied_changes::AppliedChanges;
use crate::check::model::{Replay, State};

pub const CHECKER: &str = "true status";

pub struct Report {
    /// When the answer came.
    pub at: Duration,
    pub overview: OverviewResponse,
    /// The members that had no process during the whole call.
    pub down_throughout: Vec<u64>,
}

pub fn judge(reports: &[Report], applied_changes: &AppliedChanges, replay: &Replay) -> Result<(), Violation> {
    // A member that has not caught up lists no members, and claims nothing.
    for report in reports.iter().filter(|report| !report.overview.members.is_empty()) {
        let has_been = |vitals: &Vitals| {
            let is_it = |state: &State| {
                (state.revision, state.leases.len() as u64, state.size_bytes)
                    == (vitals.revision, vitals.leases, vitals.size_bytes)
            };
            replay.states_during(Duration::ZERO, report.at).iter().any(is_it)
                && applied_changes.range(&vec![0].into(), &[0], vitals.revision).len() as u64 == vitals.keys
        };
        check_report(report, has_been).map_err(|problem| {
            let message = format!("{problem}: {:?}", report.overview);
            Violation { checker: CHECKER, message, at: report.at, operations: Vec::new() }
        })?;
    }
    Ok(())
}

fn check_report(report: &Report, has_been: impl Fn(&Vitals) -> bool) -> Result<(), &'static str> {
    let Report { overview: overview @ OverviewResponse { has_quorum, findings, members, .. }, .. } = report;
    let ensure = |holds: bool, problem| holds.then_some(()).ok_or(problem);
    let says = |start: &str| findings.iter().any(|finding| finding.problem.starts_with(start));
    ensure(says("There is no quorum") != *has_quorum, "the findings are wrong about the quorum")?;
    ensure(says("The alarm NOSPACE") != overview.alarms.is_empty(), "the findings are wrong about NOSPACE")?;
    let needs_quorum = findings.iter().any(|finding| finding.remedy.contains("etcdctl"));
    ensure(*has_quorum || !needs_quorum, "a remedy needs the quorum that is missing")?;
    ensure(findings.is_sorted_by(|one, next| one.severity >= next.severity), "the worst finding is not the first")?;
    for each in members {
        let (name, is_down) = (name_of(each), report.down_throughout.contains(&id_of(each)));
        ensure(!is_down || each.role() == Role::Unreachable, "a member that is down is shown as up")?;
        ensure(each.vitals.iter().all(&has_been), "a member's figures are those of no state")?;
        let is_repairing = each.vitals.as_ref().map(|vitals| vitals.is_repairing);
        let named = [" does not answer", " is in repair"].map(|trouble| says(&format!("Member {name}{trouble}")));
        ensure(named == [is_repairing.is_none(), is_repairing == Some(true)], "the findings are wrong about a member")?;
    }
    Ok(())
}

/// Checks the status of a cluster in which the members `serving` and all services are healthy.
pub fn shows_health(overview: &OverviewResponse, membership: &Membership, serving: &[u64]) -> Result<(), String> {
    let listed = BTreeSet::from_iter(overview.members.iter().map(id_of));
    let healthy = || overview.members.iter().filter(|each| serving.contains(&id_of(each)));
    let is_false_alarm = |problem: &str| {
        // The time of a sync is an average, in which a stall lingers.
        (healthy().any(|each| problem.starts_with(&format!("Member {} ", name_of(each))))
            && !problem.contains("slow disk"))
            || [" is down, with ", " is short, with "].iter().any(|outage| problem.contains(outage))
    };
    let is_healthy = overview.has_quorum
        && listed == membership.members.iter().map(|member| member.id).collect()
        && healthy().filter(|each| each.role() == Role::Leader).count() == 1
        && healthy().all(|each| matches!(each.role(), Role::Leader | Role::Follower) && each.lag.is_some())
        && !overview.findings.iter().any(|finding| is_false_alarm(&finding.problem));
    if is_healthy { Ok(()) } else { Err(format!("{overview:?}")) }
}

fn id_of(each: &MemberOverview) -> u64 {
    each.member.as_ref().map_or(0, |member| member.id)
}

fn name_of(each: &MemberOverview) -> String {
    let name = each.member.as_ref().map(|member| member.name.clone()).filter(|name| !name.is_empty());
    name.unwrap_or_else(|| format!("{:x}", id_of(each)))
}
