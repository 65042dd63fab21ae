//! Gives a cluster drawn ailments, often right at their thresholds, and expects exactly one finding for each.

use quorate_state::cluster::diagnosis::{findings, with_roles_and_lag};
use quorate_state::proto::etcd::{AlarmMember, AlarmType};
use quorate_state::proto::own::finding::Severity::{self, Critical, Warning};
use quorate_state::proto::own::member_overview::Role;
use quorate_state::proto::own::{Certificate, Finding, Member, OverviewResponse, Vitals};

use crate::check::expect::require;
use crate::dice::Dice;

const DAY: i64 = 24 * 3600;
const COMMITTED: u64 = 9000;

/// A cluster that is being drawn.
struct Cluster<'a> {
    dice: &'a mut Dice,
    has_quorum: bool,
    leader: Option<u64>,
    /// The findings that are due, each with a part of its problem and a part of its remedy.
    due: Vec<(Severity, String, String)>,
}

struct Drawn {
    member: Member,
    label: String,
    vitals: Option<Vitals>,
    role: Role,
    lag: Option<u64>,
}

pub fn check(dice: &mut Dice) -> Result<(), String> {
    let ids = 0xa1..0xa2 + dice.within(0..5);
    let leader = dice.percent(70).then(|| dice.within(ids.clone()));
    let mut cluster = Cluster { has_quorum: leader.is_some() && dice.percent(70), dice, leader, due: Vec::new() };
    let mut all = Vec::from_iter(ids.map(|id| cluster.draw_member(id)));
    let matched = Vec::from_iter(all.iter().filter_map(|each| Some((each.member.id, COMMITTED - each.lag?))));
    let leading = all.iter_mut().filter(|each| each.role == Role::Leader).flat_map(|each| &mut each.vitals);
    leading.for_each(|vitals| vitals.matched.extend(matched.clone()));

    let members = with_roles_and_lag(all.iter().map(|each| (each.member.clone(), each.vitals.clone())).collect());
    let roles = Vec::from_iter(all.iter().map(|each| (each.role, each.lag)));
    require!(members.iter().map(|each| (each.role(), each.lag)).eq(roles.clone()), "{members:?} are not {roles:?}");
    let mut overview = OverviewResponse { members, has_quorum: cluster.has_quorum, ..OverviewResponse::default() };
    cluster.expect_quorum(&all);
    cluster.draw_alarms(&all, &mut overview);
    let mut releases = all.iter().flat_map(|each| &each.vitals).map(|vitals| (&vitals.release, vitals.protocol));
    if releases.next().is_some_and(|first| releases.any(|other| other != first)) {
        cluster.expect(Warning, "different releases".to_owned(), "Finish the upgrade");
    }

    let found = findings(&overview);
    let is_found = |(severity, problem, remedy): &(Severity, String, String)| {
        let is_it =
            |it: &Finding| it.severity() == *severity && it.problem.contains(problem) && it.remedy.contains(remedy);
        found.iter().any(is_it)
    };
    let is_right = found.len() == cluster.due.len() && cluster.due.iter().all(is_found);
    require!(is_right && found.iter().rev().is_sorted_by_key(|it| it.severity), "{found:?} is not {:?}", cluster.due);
    Ok(())
}

impl Cluster<'_> {
    fn expect(&mut self, severity: Severity, problem: String, remedy: &str) {
        self.due.push((severity, problem, remedy.to_owned()));
    }

    /// Expects a finding whose remedy goes through the log.
    fn expect_write(&mut self, severity: Severity, problem: String, remedy: &str) {
        self.expect(severity, problem, if self.has_quorum { remedy } else { "Bring back a quorum first" });
    }

    fn draw_member(&mut self, id: u64) -> Drawn {
        let (is_learner, has_started) = (Some(id) != self.leader && self.dice.percent(20), self.dice.percent(70));
        let following = if is_learner { Role::Learner } else { Role::Follower };
        let role = match self.dice.pick(&[Role::Unreachable, Role::Repairing, Role::Leaderless, following, following]) {
            _ if Some(id) == self.leader => Role::Leader,
            role => role,
        };
        let name = if has_started { format!("m{id}") } else { String::new() };
        let label = if has_started { name.clone() } else { format!("{id:x}") };
        let is_lag_known = self.leader.is_some() && (role != Role::Unreachable || self.dice.percent(50));
        let lag = is_lag_known.then(|| self.dice.pick(&[0, 999, 1000]));
        match role {
            Role::Unreachable => {
                let remedy = if has_started || is_learner { "member remove" } else { "It has never been" };
                let remedy = if self.has_quorum { remedy } else { "peer URL. Keep its folder" };
                self.expect(Warning, format!("Member {label} does not answer"), remedy);
            }
            Role::Repairing => {
                let remedy = if self.has_quorum { "Wait" } else { "what it lacks" };
                self.expect(Warning, format!("Member {label} is in repair"), remedy)
            }
            Role::Leaderless if is_lag_known => {
                self.expect(Warning, format!("Member {label} does not hear"), "network")
            }
            _ if lag == Some(1000) => self.expect(Warning, format!("Member {label} lags 1000 entries"), "shrink"),
            _ => {}
        }
        let vitals = (role != Role::Unreachable).then(|| Vitals {
            // A deposed leader may still believe that it leads.
            leader: match role {
                Role::Leaderless => self.dice.pick(&[0, self.leader.map_or(0, |_| id)]),
                _ => self.leader.unwrap_or(1),
            },
            term: if role == Role::Leaderless { 4 } else { 5 },
            is_repairing: role == Role::Repairing,
            applied: COMMITTED - lag.unwrap_or(0),
            ..self.draw_vitals(&label)
        });
        Drawn { member: Member { id, name, is_learner, ..Member::default() }, label, vitals, role, lag }
    }

    fn draw_vitals(&mut self, label: &str) -> Vitals {
        let mut vitals = Vitals {
            committed: COMMITTED,
            release: if self.dice.percent(8) { "2" } else { "1" }.to_owned(),
            protocol: self.dice.percent(8).into(),
            size_bytes: self.dice.pick(&[100, 100, 799, 799, 800]),
            quota_bytes: self.dice.pick(&[1000, 2000]),
            disk_sets_quota: self.dice.percent(15),
            sync_micros: self.dice.pick(&[900, 100_000, 100_001]),
            store_fills_memory: self.dice.percent(15),
            ..Vitals::default()
        };
        if vitals.sync_micros > 100_000 {
            self.expect(Warning, format!("Member {label} has a slow disk: a sync takes 100 ms"), "--wal-dir");
        }
        if vitals.store_fills_memory {
            self.expect_write(Critical, format!("fills the memory of member {label}"), "Delete keys");
        }
        if self.dice.percent(15) {
            vitals.diverged_folders.push("diverged-1".to_owned());
            self.expect(Warning, format!("Member {label} had data that differed"), "Delete that folder");
        }
        let (seconds_left, due) = self.dice.pick(&[
            (-1, Some((Critical, "has expired"))),
            (0, Some((Warning, "expires within a day"))),
            (DAY - 1, Some((Warning, "expires within a day"))),
            (30 * DAY - 1, Some((Warning, "expires in 29 days"))),
            (30 * DAY, None),
        ]);
        vitals.certificates.push(Certificate { file: "a.pem".to_owned(), seconds_left });
        if let Some((severity, state)) = due {
            self.expect(severity, format!("Member {label}'s certificate \"a.pem\" {state}"), "Replace the file");
        }
        vitals
    }

    fn expect_quorum(&mut self, all: &[Drawn]) {
        let voters = || all.iter().filter(|each| !each.member.is_learner);
        let count = |role| voters().filter(|each| each.role == role).count();
        let (total, repairing) = (voters().count(), count(Role::Repairing));
        let (able, needed) = (total - repairing - count(Role::Unreachable), (total + 1).div_ceil(2));
        let in_repair = format!("{needed} of {total} voters are needed, {able} can vote, and {repairing} in repair");
        let (problem, remedy) = match repairing {
            _ if self.has_quorum => return,
            _ if able >= needed => ("enough voters run".to_owned(), "An election"),
            0 => {
                (format!("{able} of {total} voters can be reached from here, and {needed} are"), "reconnect the others")
            }
            _ => (in_repair, if repairing == total { "restore a backup" } else { "--allow-stale" }),
        };
        self.expect(Critical, format!("There is no quorum: {problem}"), remedy);
    }

    fn draw_alarms(&mut self, all: &[Drawn], overview: &mut OverviewResponse) {
        let mut raise =
            |alarm: AlarmType, member_id| overview.alarms.push(AlarmMember { member_id, alarm: alarm.into() });
        let vitals = || all.iter().flat_map(|each| &each.vitals);
        let short = all.iter().find(|each| each.vitals.iter().any(|vitals| vitals.disk_sets_quota));
        let remedy = short.map_or("--quota-backend-bytes".to_owned(), |each| format!("the disk of {}", each.label));
        if self.dice.percent(25) {
            raise(AlarmType::Nospace, 1);
            self.expect_write(Critical, "NOSPACE".to_owned(), &remedy);
        } else if vitals().any(|each| each.size_bytes == 800) && vitals().any(|each| each.quota_bytes == 1000) {
            self.expect_write(Warning, "takes 800B of a quota of 1000B".to_owned(), &remedy);
        }
        if self.dice.percent(30) {
            let named = all.get(self.dice.below(all.len() + 1));
            let (id, label) = named.map_or((0xff, "ff"), |each| (each.member.id, &each.label));
            raise(AlarmType::Corrupt, id);
            overview.corrupt_stops_all = self.dice.percent(30);
            let whom =
                if overview.corrupt_stops_all { "is raised for all".to_owned() } else { format!("names {label},") };
            self.expect_write(Critical, format!("CORRUPT {whom}"), "alarm disarm");
        }
    }
}
