//! What one member knows of how old its copies are.
//!
//! Ages are not replicated. The leader learns them from the other cluster, and the other members from the leader, each
//! counting on its own monotonic clock from when it asked. So an age is never too low, whatever the wall clocks say and
//! however long the cluster had no leader.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use super::links::StoredLink;
use super::{UP_AGE_MAX, copy};
use crate::Revision;
use crate::error::StoreError;
use crate::keys::View;
use crate::proto::own::link_status::State;
use crate::proto::own::{Link, LinkReport, LinkReports, LinkStatus};

/// A link's round trip is the least of this many, since waiting in a queue only ever adds to one.
const ROUND_TRIPS_KEPT: usize = 8;

#[derive(Default)]
struct Contact {
    /// From this revision on, the copy has every change that was acknowledged before this time.
    confirmed: Option<(Duration, Revision)>,
    round_trips: VecDeque<Duration>,
    problem: String,
}

impl Contact {
    fn age(&self, now: Duration) -> Option<Duration> {
        self.confirmed.map(|(at, _)| now.saturating_sub(at))
    }

    fn round_trip_micros(&self) -> Option<u64> {
        self.round_trips.iter().min().map(|least| least.as_micros() as u64)
    }
}

/// The last contact of each link, by id.
#[derive(Default)]
pub struct Contacts(BTreeMap<i64, Contact>);

impl Contacts {
    /// Notes that the copy at `revision` has all that was acknowledged before `asked_at`.
    pub fn handle_confirmation(&mut self, id: i64, asked_at: Duration, revision: Revision) {
        let contact = self.0.entry(id).or_default();
        contact.confirmed = contact.confirmed.max(Some((asked_at, revision)));
        contact.problem.clear();
    }

    pub fn handle_round_trip(&mut self, id: i64, round_trip: Duration) {
        let kept = &mut self.0.entry(id).or_default().round_trips;
        kept.truncate(ROUND_TRIPS_KEPT - 1);
        kept.push_front(round_trip);
    }

    pub fn handle_problem(&mut self, id: i64, problem: String) {
        self.0.entry(id).or_default().problem = problem;
    }

    /// Forgets the links that have ended.
    pub fn keep_only(&mut self, links: &[StoredLink]) {
        self.0.retain(|id, _| links.iter().any(|stored| stored.link.id == *id));
    }

    pub fn reports(&self, now: Duration) -> LinkReports {
        let report = |(&id, contact): (&i64, &Contact)| LinkReport {
            id,
            age_micros: contact.age(now).map(|age| age.as_nanos().div_ceil(1000) as u64),
            revision: contact.confirmed.map_or(0, |(_, revision)| revision.0),
            round_trip_micros: contact.round_trip_micros(),
            problem: contact.problem.clone(),
        };
        LinkReports { reports: self.0.iter().map(report).collect() }
    }

    /// Takes the leader's answer to a query that was sent at `asked_at`. This member has applied `applied`.
    pub fn handle_reports(&mut self, reports: LinkReports, asked_at: Duration, applied: Revision) {
        for LinkReport { id, age_micros, revision, round_trip_micros, problem } in reports.reports {
            if let Some(at) = age_micros.and_then(|age| asked_at.checked_sub(Duration::from_micros(age)))
                && Revision(revision) <= applied
            {
                self.handle_confirmation(id, at, Revision(revision));
            }
            self.handle_problem(id, problem);
            if let Some(micros) = round_trip_micros {
                self.0.entry(id).or_default().round_trips = [Duration::from_micros(micros)].into();
            }
        }
    }

    /// The status of the copy in `view`, which has to be the member's latest.
    pub fn status(&self, view: &View, link: &Link, now: Duration) -> Result<LinkStatus, StoreError> {
        let contact = self.0.get(&link.id);
        let age = contact.and_then(|contact| contact.age(now));
        let state = match age.filter(|&age| age <= Duration::from_secs(link.stale_max_seconds.into())) {
            Some(_) if !copy::is_whole(view, link)? => State::Unavailable,
            Some(age) if age <= UP_AGE_MAX => State::Up,
            Some(_) => State::Stale,
            None => State::Unavailable,
        };
        Ok(LinkStatus {
            id: link.id,
            datacenters: link.datacenters.clone(),
            state: state.into(),
            age_ms: age.map(|age| age.as_nanos().div_ceil(1_000_000) as u64),
            round_trip_micros: contact.and_then(Contact::round_trip_micros),
            stale_max_seconds: link.stale_max_seconds,
            endpoints: link.endpoints.iter().chain(&link.learnt_endpoints).cloned().collect(),
            problem: contact.filter(|_| state != State::Up).map(|contact| contact.problem.clone()).unwrap_or_default(),
        })
    }

    /// The status of each link, the nearest first. Those that cannot be used come last.
    pub fn statuses(&self, view: &View, now: Duration) -> Result<Vec<LinkStatus>, StoreError> {
        let statuses = super::links::all(view)?.into_iter().map(|stored| self.status(view, &stored.link, now));
        let mut statuses = statuses.collect::<Result<Vec<_>, _>>()?;
        statuses.sort_by_cached_key(|status| {
            let round_trip = status.round_trip_micros.unwrap_or(u64::MAX);
            (status.state() == State::Unavailable, round_trip, status.datacenters.clone())
        });
        Ok(statuses)
    }
}

impl LinkStatus {
    /// The copy's age, or why lookups in it fail.
    pub fn usable_age(&self) -> Result<Duration, String> {
        let cause = if self.problem.is_empty() { String::new() } else { format!(": {}", self.problem) };
        match self.age_ms.filter(|_| self.state() != State::Unavailable) {
            Some(age_ms) => Ok(Duration::from_millis(age_ms)),
            None => Err(format!(
                "the link to {} is down, and there is no recent copy of its registry{cause}",
                self.datacenters.join(",")
            )),
        }
    }
}
