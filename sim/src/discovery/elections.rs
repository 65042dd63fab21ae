//! Election contenders that run a job while they lead, and detectors that follow the leader.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join;
use quorate_remote::locks::candidacy::{Candidacy, Job};
use quorate_remote::locks::detector::Detector;
use quorate_remote::{Error, RETRY_INTERVAL};
use quorate_rt::Runtime;
use quorate_rt::signal::Signal;

use super::check::{DetectorLog, ELECTION, Term};
use super::{Shared, record};
use crate::cluster::program_link::ProgramLink;
use crate::env::runtime::{Sim, dice, elapsed, pause_for};
use crate::journal::{self, Path};

/// A leader's job. Its `Term` in the record holds its end time, so the job ends on time even if nothing polls it.
struct FakeJob<'a> {
    program_link: &'a ProgramLink,
    ttl: Duration,
    term: usize,
    /// When the job would end if it had no deadline.
    finishes: Duration,
}

impl<'a> FakeJob<'a> {
    fn start(program_link: &'a ProgramLink, ttl: Duration, token: i64, deadline: Duration, lasts: Duration) -> Self {
        let term = record(|record| {
            record.terms.push(Term { token, began: elapsed(), ends: Duration::MAX });
            record.terms.len() - 1
        });
        let mut job = Self { program_link, ttl, term, finishes: elapsed().saturating_add(lasts) };
        job.set_deadline(deadline);
        job
    }

    fn ends(&self) -> Duration {
        record(|record| record.terms[self.term].ends)
    }

    fn end_at(&self, time: Duration) {
        if self.ends() > elapsed() {
            record(|record| record.terms[self.term].ends = time.min(self.finishes));
        }
    }
}

impl Drop for FakeJob<'_> {
    fn drop(&mut self) {
        // The term is missing if the run was cut short, since the record has been taken by then.
        record(|record| record.terms.get_mut(self.term).map(|term| term.ends = term.ends.min(elapsed())));
    }
}

impl Job for FakeJob<'_> {
    type Exit = ();

    fn set_deadline(&mut self, deadline: Duration) {
        let promised = self.program_link.lease_asked_at() + self.ttl;
        if deadline > promised {
            journal::violate("safe time", format!("a leader counts on its lease until {deadline:?}, not {promised:?}"));
        }
        self.end_at(elapsed() + deadline.saturating_sub(Sim::now()));
    }

    /// Half of the jobs ignore the request to stop.
    fn ask_to_stop(&mut self) {
        journal::reach(Path::DeposedInDoubt);
        if dice(|dice| dice.percent(50)) {
            self.finishes = elapsed();
            self.end_at(elapsed());
        }
    }

    async fn ended(&mut self) {
        pause_for(self.ends().saturating_sub(elapsed())).await;
    }
}

pub async fn contend(shared: Arc<Shared>, number: usize) {
    let (program_link, never) = (ProgramLink::open(&shared.faults_ended), Signal::default());
    let ttl = Duration::from_secs(dice(|dice| dice.within(2..5)));
    let candidacy = Candidacy { name: ELECTION.to_owned(), value: format!("contender {number}").into(), ttl };
    let start = |quorate_state::Revision(token), deadline| {
        // Some jobs run long enough to outlast a failure of the program's link.
        let longest_ms = dice(|dice| dice.pick(&[3000, 3000, 15_000]));
        let lasts = if shared.faults_ended.get() { Duration::MAX } else { dice(|dice| dice.millis(1..longest_ms)) };
        Ok::<_, Error>(FakeJob::start(&program_link, ttl, token, deadline, lasts))
    };
    loop {
        program_link.client.run_as_leader(&candidacy, &never, start).await.ok();
        pause_for(dice(|dice| dice.around(RETRY_INTERVAL))).await;
    }
}

pub async fn detect(shared: Arc<Shared>) {
    let program_link = ProgramLink::open(&shared.faults_ended);
    let detector = Detector::new(&program_link.client, ELECTION).expect("the name is sound");
    join(listen(&detector, false), listen(&detector, true)).await;
}

async fn listen(detector: &Detector<Sim>, wants_all: bool) {
    let slot = record(|record| {
        record.listeners.push(DetectorLog { wants_all, told: Vec::new() });
        record.listeners.len() - 1
    });
    let mut listener = detector.listen(wants_all);
    while let Some(standing) = listener.next().await {
        let tokens = standing.contenders().iter().map(|contender| (contender.token, contender.value.clone())).collect();
        record(|record| record.listeners[slot].told.push(tokens));
        if detector.standing().await.is_err() {
            journal::reach(Path::DetectorLostWatch);
        }
        if dice(|dice| dice.percent(10)) {
            pause_for(dice(|dice| dice.millis(0..2000))).await;
        }
    }
}
