//! Counts the rare paths that can only be detected afterwards, from the records of a run.

use quorate_remote::zookeeper::Incoming;

use crate::check::applied_changes::AppliedChanges;
use crate::check::members::Members;
use crate::consul::record::is_own_record;
use crate::journal::{Coverage, Path};
use crate::workload::{Answer, Failure, History};

pub fn count_member_paths(history: &History, members: &Members, coverage: &mut Coverage) {
    for operation in &history.operations {
        let path = match &operation.result {
            Ok(Answer::Add(_)) => Path::MemberAdded,
            Ok(Answer::Update(_)) => Path::MemberMoved,
            Ok(Answer::Promote(_)) => Path::PromotedOnRequest,
            Ok(Answer::MoveLeader(_)) => Path::LeaderMoved,
            Err(Failure::Refused(reason)) if reason.ends_with("space exceeded") => Path::RefusedUnderAlarm,
            _ => continue,
        };
        *coverage.entry(path).or_default() += 1;
    }
    let members = members.past.iter().flat_map(|(membership, _)| &membership.members);
    let promoted: std::collections::BTreeSet<_> =
        members.filter(|member| member.to_promote && !member.learner).map(|member| member.id()).collect();
    coverage.extend((!promoted.is_empty()).then_some((Path::PromotedByLeader, promoted.len() as u64)));
}

pub fn count_znode_paths(
    record: &crate::zookeeper::check::Record,
    timeline: &crate::zookeeper::check::model::Timeline,
    coverage: &mut Coverage,
) {
    let sessions: std::collections::BTreeSet<_> =
        record.connections.iter().map(|connection| connection.session).collect();
    let replays = record
        .connections
        .iter()
        .filter(|connection| matches!(connection.heard.first(), Some((_, Incoming::Event(_)))));
    let leaders = record.observations.iter().filter(|(_, masters)| masters.as_ref().is_some_and(|all| !all.is_empty()));
    coverage.extend([
        (Path::SessionMoved, (record.connections.len() - sessions.len()) as u64),
        (Path::SessionExpired, record.told_expired.len() as u64),
        (Path::WriteOutOfOrder, timeline.writes_out_of_order),
        (Path::MissedEventReplayed, replays.count() as u64),
        (Path::ZnodeReaped, timeline.nodes_reaped),
        (Path::MasterDetected, leaders.count() as u64),
    ]);
}

pub fn count_client_paths(history: &History, applied_changes: &AppliedChanges, coverage: &mut Coverage) {
    let responses = || history.watches.iter().flat_map(|session| &session.responses).map(|(_, response)| response);
    let kvs = || applied_changes.changes().flat_map(|(_, change)| &change.kvs);
    let values: std::collections::BTreeSet<_> = kvs().map(|kv| &kv.value).collect();
    let failed =
        |test: fn(&Failure) -> bool| history.operations.iter().filter(move |op| op.result.as_ref().is_err_and(test));
    let unknown = failed(|failure| matches!(failure, Failure::Unknown(_)));
    let revocations =
        history.operations.iter().filter(|op| matches!(op.call, crate::workload::Call::Revoke(_))).count();
    let leases_ended =
        kvs().filter(|kv| kv.version == 0 && kv.key.starts_with(b"l/") && !kv.key.ends_with(b"spare")).count();
    let created = || kvs().filter(|kv| kv.version == 1).map(|kv| &kv.key);
    let entries = || created().filter(|key| key.starts_with(b"/quorate/registry/") && !is_own_record(key));
    let is_reverted = |value: &[u8]| String::from_utf8_lossy(value).contains(r#""rejected":{"#);
    let counts = [
        (
            Path::VersionReverted,
            kvs().filter(|kv| kv.key.starts_with(b"/quorate/rollouts/") && is_reverted(&kv.value)).count(),
        ),
        (Path::RegisteredAgain, entries().count() - entries().collect::<std::collections::BTreeSet<_>>().len()),
        (
            Path::WatchResumed,
            history.watches.iter().filter(|session| session.resumed && session.responses.len() > 1).count(),
        ),
        (Path::WatchCompacted, responses().filter(|response| response.compact_revision > 0).count()),
        (
            Path::WatchLostRights,
            responses().filter(|response| !response.created && !response.cancel_reason.is_empty()).count(),
        ),
        (Path::WatchFragment, responses().filter(|response| response.fragment).count()),
        (
            Path::UnknownOutcomeApplied,
            unknown.filter_map(|op| op.call.value_written()).filter(|v| values.contains(v)).count(),
        ),
        (
            Path::Overloaded,
            failed(|failure| *failure == Failure::Refused("etcdserver: too many requests".into())).count(),
        ),
        (Path::LeaseExpired, leases_ended.saturating_sub(revocations)),
    ];
    coverage.extend(counts.into_iter().filter(|&(_, count)| count > 0).map(|(path, count)| (path, count as u64)));
}
