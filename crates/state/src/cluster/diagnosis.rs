//! Diagnoses a cluster from its members' status reports: what is wrong, and what to do about it.

use std::cmp::Reverse;

use crate::proto::etcd::AlarmType;
use crate::proto::own::finding::Severity;
use crate::proto::own::member_overview::Role;
use crate::proto::own::{Finding, Member, MemberOverview, OverviewResponse, Vitals};
use crate::units::show_size;

/// The lag that gets a warning. It is more entries than are in flight at any load.
const LAG_ENTRIES_MAX: u64 = 1000;
/// A log sync that takes longer than this gets a warning. It is the default heartbeat interval.
const SYNC_MICROS_MAX: u64 = 100_000;
const QUOTA_PERCENT_MAX: u64 = 80;
const DAY_SECONDS: i64 = 24 * 3600;
const CERTIFICATE_DAYS_MIN: i64 = 30;
const CANNOT_REBUILD: &str = "This member cannot rebuild its damaged files";

impl Member {
    /// The member's name for messages, or its id in hex if it has never started and so has no name.
    pub fn label(&self) -> String {
        if self.name.is_empty() { format!("{:x}", self.id) } else { self.name.escape_debug().to_string() }
    }
}

fn finding(severity: Severity, problem: String, remedy: &str) -> Finding {
    Finding { severity: severity.into(), problem, remedy: remedy.to_owned() }
}

/// Works out each member's role and lag. A member has no vitals if it did not answer.
pub fn with_roles_and_lag(members: Vec<(Member, Option<Vitals>)>) -> Vec<MemberOverview> {
    let leaders = members.iter().filter_map(|(member, vitals)| vitals.clone().filter(|own| own.leader == member.id));
    let leader = leaders.max_by_key(|vitals| vitals.term);
    let overview = |(member, vitals): (Member, Option<Vitals>)| {
        let role = match &vitals {
            None => Role::Unreachable,
            Some(own) if own.is_repairing => Role::Repairing,
            Some(own) if Some(own) == leader.as_ref() => Role::Leader,
            Some(own) if own.leader == 0 || own.leader == member.id => Role::Leaderless,
            Some(_) if member.is_learner => Role::Learner,
            Some(_) => Role::Follower,
        };
        let lag = leader.as_ref().and_then(|leader| {
            let reached = vitals.as_ref().map(|own| own.applied).or(leader.matched.get(&member.id).copied())?;
            Some(leader.committed.saturating_sub(reached))
        });
        MemberOverview { member: Some(member), role: role.into(), lag, vitals }
    };
    members.into_iter().map(overview).collect()
}

/// The problems that an overview shows, with their remedies, the most severe first.
pub fn findings(overview: &OverviewResponse) -> Vec<Finding> {
    let mut findings = Vec::from_iter((!overview.has_quorum).then(|| no_quorum(&overview.members)));
    let is_raised = |kind| overview.alarms.iter().any(|alarm| alarm.alarm() == kind);
    if is_raised(AlarmType::Corrupt) {
        findings.push(corruption(overview));
    }
    let vitals = || overview.members.iter().flat_map(|member| &member.vitals);
    let free_space = &match overview
        .members
        .iter()
        .find(|each| each.vitals.as_ref().is_some_and(|own| own.disk_sets_quota))
    {
        Some(short) => format!(
            "Delete data and compact with `etcdctl compact`, or free or enlarge the disk of {}, which sets the quota.",
            short.member.clone().unwrap_or_default().label()
        ),
        None => "Delete data, compact with `etcdctl compact`, or raise --quota-backend-bytes.".to_owned(),
    };
    if is_raised(AlarmType::Nospace) {
        let problem = "The alarm NOSPACE is raised, so nothing can be added.".to_owned();
        findings.push(finding(
            Severity::Critical,
            problem,
            &format!("{free_space} If it stays, run `etcdctl alarm disarm`."),
        ));
    } else if let Some((size, quota)) =
        vitals().map(|own| own.size_bytes).max().zip(vitals().map(|own| own.quota_bytes).min())
        && size >= quota / 100 * QUOTA_PERCENT_MAX
    {
        let problem = format!("The data takes {} of a quota of {}.", show_size(size), show_size(quota));
        findings.push(finding(Severity::Warning, problem, free_space));
    }
    findings.extend(overview.members.iter().flat_map(|member| findings_of(member, overview.has_quorum)));
    // Alarms, compactions and deletions all go through the log, so remedies that use them need a quorum.
    let needs_quorum = |each: &&mut Finding| ["`etcdctl ", "Delete keys"].iter().any(|step| each.remedy.contains(step));
    for finding in findings.iter_mut().filter(needs_quorum).filter(|_| !overview.has_quorum) {
        finding.remedy = "Bring back a quorum first. Then ask again.".to_owned();
    }
    if vitals().zip(vitals().skip(1)).any(|(one, next)| (&one.release, one.protocol) != (&next.release, next.protocol))
    {
        let remedy = "Finish the upgrade, one member at a time.";
        findings.push(finding(Severity::Warning, "The members run different releases.".to_owned(), remedy));
    }
    findings.sort_by_key(|finding| Reverse(finding.severity));
    findings
}

/// Picks one of several endpoints' overviews: the first with a quorum, or else the first that lists members. If the
/// endpoints are in different clusters, that becomes its only finding.
///
/// Each overview comes with its endpoint. `failed_endpoints` are the endpoints whose call failed, and have at most a header.
pub fn combine(
    answers: &[(String, OverviewResponse)],
    failed_endpoints: &[(String, OverviewResponse)],
) -> Option<OverviewResponse> {
    let overviews = answers.iter().map(|(_, overview)| overview);
    let chosen = overviews.min_by_key(|overview| (!overview.has_quorum, overview.members.is_empty()))?.clone();
    let id = |overview: &OverviewResponse| overview.header.unwrap_or_default().cluster_id;
    let known = || answers.iter().chain(failed_endpoints).filter(|(_, overview)| id(overview) != 0);
    let differ = |one: &OverviewResponse, other: &OverviewResponse| {
        id(one) != id(other) || (one.first_term != other.first_term && one.first_term.min(other.first_term) > 0)
    };
    if !known().any(|(_, one)| known().any(|(_, other)| differ(one, other))) {
        return Some(with_stuck_repairs(chosen, answers));
    }
    let describe = |(endpoint, overview): &(String, OverviewResponse)| {
        let restore =
            if overview.first_term > 0 { format!(", restored in term {}", overview.first_term) } else { String::new() };
        let keys = overview.members.iter().flat_map(|member| &member.vitals).map(|vitals| vitals.keys).max();
        let keys = keys.map(|keys| format!(", with {keys} keys")).unwrap_or_default();
        format!("{endpoint} is in {:x}{restore}{keys}", id(overview))
    };
    let problem =
        format!("The endpoints are in different clusters: {}.", Vec::from_iter(known().map(describe)).join("; "));
    let remedy = "Check --endpoints. If they are right, find the cluster that has your data, and stop the members of \
                  the other. Delete no folder before that.";
    // Drop the other findings: what one cluster advises about a member could destroy the other cluster.
    Some(OverviewResponse { findings: vec![finding(Severity::Critical, problem, remedy)], ..chosen })
}

/// Adds each endpoint that cannot rebuild its files to the findings, since only that member knows the reason.
fn with_stuck_repairs(mut chosen: OverviewResponse, answers: &[(String, OverviewResponse)]) -> OverviewResponse {
    chosen.findings.retain(|each| !each.problem.starts_with(CANNOT_REBUILD));
    for (endpoint, overview) in answers {
        chosen.findings.extend(overview.findings.iter().filter_map(|each| {
            let reason = each.problem.strip_prefix(CANNOT_REBUILD)?;
            let problem = format!("The member at {endpoint} cannot rebuild its damaged files{reason}");
            Some(Finding { problem, ..each.clone() })
        }));
    }
    chosen.findings.sort_by_key(|finding| Reverse(finding.severity));
    chosen
}

/// The finding for a member that reports nothing, because it has not heard from a leader since its start.
pub fn not_caught_up() -> Finding {
    let problem =
        "This member has not caught up with a leader since it started, so it shows no members and no figures.";
    finding(Severity::Warning, problem.to_owned(), "That alone is no sign of lost data. Keep its folder.")
}

/// The finding for a member that reports nothing, because it cannot rebuild its damaged files.
pub fn cannot_rebuild(obstacle: &str) -> Finding {
    let problem = format!("{CANNOT_REBUILD}: {obstacle}.");
    finding(Severity::Critical, problem, "Keep its folder, which may hold the last copy of something else.")
}

fn corruption(overview: &OverviewResponse) -> Finding {
    if overview.corrupt_stops_all {
        let remedy = "Start any member that is down, so that a majority can agree. Otherwise replace the members that \
                      differ, then run `etcdctl alarm disarm`.";
        return finding(
            Severity::Critical,
            "The alarm CORRUPT is raised for all, so nothing is served.".to_owned(),
            remedy,
        );
    }
    let label = |id| {
        let mut members = overview.members.iter().flat_map(|each| &each.member);
        members.find(|member| member.id == id).map_or_else(|| format!("{id:x}"), Member::label)
    };
    let named = overview.alarms.iter().filter(|alarm| alarm.alarm() == AlarmType::Corrupt);
    let named = Vec::from_iter(named.map(|alarm| label(alarm.member_id))).join(", ");
    let problem =
        format!("The alarm CORRUPT names {named}, whose data differed from the others'. Only the others serve.");
    let remedy = "It fetches the others' data by itself. Check its host's memory, then run `etcdctl alarm disarm`.";
    finding(Severity::Critical, problem, remedy)
}

fn no_quorum(members: &[MemberOverview]) -> Finding {
    let voters: Vec<_> = members.iter().filter(|each| each.member.as_ref().is_some_and(|it| !it.is_learner)).collect();
    let able = voters.iter().filter(|each| !matches!(each.role(), Role::Unreachable | Role::Repairing)).count();
    let (count, needed) = (voters.len(), voters.len() / 2 + 1);
    let problem =
        format!("There is no quorum: {able} of {count} voters can be reached from here, and {needed} are needed.");
    if able >= needed {
        let remedy = "An election may be under way. If this lasts, check the members' disks, logs and peer ports.";
        return finding(
            Severity::Critical,
            "There is no quorum: enough voters run, but no leader answers.".to_owned(),
            remedy,
        );
    }
    let repairing = voters.iter().filter(|each| each.role() == Role::Repairing).count();
    if repairing > 0 {
        let problem = format!(
            "There is no quorum: {needed} of {count} voters are needed, {able} can vote, and {repairing} in repair cannot."
        );
        let remedy = if repairing == count {
            "Each member's log says what it lacks. If no member has that, restore a backup."
        } else {
            "Start any member that is down. The log of a member in repair says what it lacks. If no member has that, \
             use --force-new-cluster or `quorate snapshot save --allow-stale` on a member that is not in repair."
        };
        return finding(Severity::Critical, problem, remedy);
    }
    let remedy = "Start or reconnect the others. If they are lost for good, start one survivor with \
                  --force-new-cluster (if its last start had that flag, start it once without), \
                  or use `quorate snapshot restore`.";
    finding(Severity::Critical, problem, remedy)
}

fn findings_of(overview: &MemberOverview, has_quorum: bool) -> Vec<Finding> {
    let (name, mut findings) = (overview.member.clone().unwrap_or_default().label(), Vec::new());
    let mut warn = |problem, remedy| findings.push(finding(Severity::Warning, problem, remedy));
    let is_unstarted_voter =
        overview.member.as_ref().is_some_and(|member| member.name.is_empty() && !member.is_learner);
    for folder in overview.vitals.iter().flat_map(|vitals| &vitals.diverged_folders) {
        warn(
            format!("Member {name} had data that differed from the cluster's, and has kept it in {folder:?}."),
            "It may hold acknowledged writes that the cluster has lost. Delete that folder once you need it no more.",
        );
    }
    match (overview.role(), overview.lag) {
        // Without a quorum, the member may have the only copy of the data, so do not advise removing it.
        (Role::Unreachable, _) if !has_quorum => {
            warn(
                format!("Member {name} does not answer."),
                "Start it, or check its log and its peer URL. Keep its folder.",
            );
        }
        (Role::Unreachable, _) if is_unstarted_voter => warn(
            format!("Member {name} does not answer."),
            "It has never been in this cluster. Start it, and keep its folder: if the others were started on empty \
             ones by mistake, it has the only data.",
        ),
        (Role::Unreachable, _) => warn(
            format!("Member {name} does not answer."),
            "Start it. If it runs, check its peer URL, and its log and the leader's for a refusal. \
             If it is gone for good, run `etcdctl member remove`.",
        ),
        (Role::Repairing, _) => warn(
            format!("Member {name} is in repair, and cannot vote until it has caught up with a leader."),
            if has_quorum {
                "Its log says why. Wait for it, and stop no other member meanwhile."
            } else {
                "Its log says what it lacks. Keep its folder."
            },
        ),
        (Role::Leaderless, Some(_)) => {
            warn(
                format!("Member {name} does not hear the leader."),
                "Check the network between the two, in both directions.",
            );
        }
        (_, Some(lag @ LAG_ENTRIES_MAX..)) => warn(
            format!("Member {name} lags {lag} entries behind the leader."),
            "If that does not shrink, check its disk, its processor and its network.",
        ),
        _ => {}
    }
    let Some(vitals) = &overview.vitals else { return findings };
    if vitals.sync_micros > SYNC_MICROS_MAX {
        let problem = format!("Member {name} has a slow disk: a sync takes {} ms.", vitals.sync_micros / 1000);
        warn(problem, "Move other work off that disk, or give the log a faster one with --wal-dir.");
    }
    if vitals.store_fills_memory {
        let problem = format!("The store fills the memory of member {name}, so it takes no new data.");
        findings.push(finding(Severity::Critical, problem, "Delete keys and compact, or give it more memory."));
    }
    for certificate in vitals.certificates.iter().filter(|each| each.seconds_left < CERTIFICATE_DAYS_MIN * DAY_SECONDS)
    {
        let (severity, state) = match certificate.seconds_left {
            ..0 => (Severity::Critical, "has expired".to_owned()),
            0..DAY_SECONDS => (Severity::Warning, "expires within a day".to_owned()),
            left => (Severity::Warning, format!("expires in {} days", left / DAY_SECONDS)),
        };
        let problem = format!("Member {name}'s certificate {:?} {state}.", certificate.file);
        findings.push(finding(severity, problem, "Replace the file and its key. The member needs no restart."));
    }
    findings
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::proto::etcd::AlarmMember;
    use crate::proto::own::Certificate;

    /// The problems found in a cluster of three where member 1 leads, after `change` is made to member 3's vitals.
    fn problems(change: impl FnOnce(&mut Option<Vitals>)) -> Vec<String> {
        let sound = Vitals { leader: 1, committed: 5000, applied: 5000, quota_bytes: 1000, ..Vitals::default() };
        let leading = Vitals { matched: [(3, 4000)].into(), ..sound.clone() };
        let mut vitals = [Some(leading), Some(sound.clone()), Some(sound)];
        change(&mut vitals[2]);
        let members = with_roles_and_lag(
            (1..).zip(vitals).map(|(id, vitals)| (Member { id, ..Member::default() }, vitals)).collect(),
        );
        let overview = OverviewResponse { has_quorum: true, members, ..OverviewResponse::default() };
        findings(&overview).into_iter().map(|finding| finding.problem).collect()
    }

    #[test]
    fn without_a_quorum_nothing_is_advised_that_needs_one() {
        let full = Vitals { size_bytes: 900, quota_bytes: 1000, store_fills_memory: true, ..Vitals::default() };
        let member = |id| Member { id, name: format!("m{id}"), ..Member::default() };
        let members = with_roles_and_lag(vec![(member(1), Some(full)), (member(2), None), (member(3), None)]);
        let alarms =
            [AlarmType::Nospace, AlarmType::Corrupt].map(|alarm| AlarmMember { member_id: 1, alarm: alarm.into() });
        let all = findings(&OverviewResponse { members, alarms: alarms.into(), ..OverviewResponse::default() });
        assert!(
            all.len() == 6
                && all.iter().all(|each| !each.remedy.contains("etcdctl") && !each.remedy.contains("compact"))
        );
    }

    #[test]
    fn each_ailment_is_named_once() {
        assert_eq!(problems(|_| {}), [""; 0]);
        assert_eq!(problems(|vitals| *vitals = None), ["Member 3 does not answer."]);
        let expiring =
            |own: &mut Vitals| own.certificates.push(Certificate { file: "a.pem".into(), seconds_left: 700_000 });
        type SetProblem = fn(&mut Vitals);
        let cases: [(SetProblem, &str); 7] = [
            (|own| own.store_fills_memory = true, "The store fills the memory of member 3, so it takes no new data."),
            (|own| own.applied = 3000, "Member 3 lags 2000 entries behind the leader."),
            (|own| own.leader = 0, "Member 3 does not hear the leader."),
            (|own| own.sync_micros = 250_000, "Member 3 has a slow disk: a sync takes 250 ms."),
            (|own| own.size_bytes = 800, "The data takes 800B of a quota of 1000B."),
            (|own| own.release = "9".into(), "The members run different releases."),
            (expiring, "Member 3's certificate \"a.pem\" expires in 8 days."),
        ];
        for (change, problem) in cases {
            assert_eq!(problems(|vitals| vitals.iter_mut().for_each(change)), [problem]);
        }
    }
}
