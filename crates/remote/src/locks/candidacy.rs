//! Runs a job only while leading.

use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::select_all;
use quorate_rt::Runtime;
use quorate_rt::signal::Signal;
use quorate_rt::task::{unless, within};
use quorate_state::Revision;
use tracing::{info, warn};

use super::tenure::Tenure;
use crate::{Client, Error};

/// The TTL divided by this is the grace period between asking a job to stop and killing it.
const GRACE_PER_TTL: u32 = 5;
const RESIGNING_TIMEOUT: Duration = Duration::from_secs(5);

/// Work that runs until a deadline on the runtime's clock, and is killed then even if its owner has frozen or died.
/// Dropping it kills it too.
pub trait Job: Send {
    type Exit: Send;

    fn set_deadline(&mut self, deadline: Duration);
    fn ask_to_stop(&mut self);
    /// Resolves when the whole job has ended. The future may be dropped, and the method called again.
    fn ended(&mut self) -> impl Future<Output = Self::Exit> + Send;
}

/// The election to campaign in, with the candidate's value and the TTL of its lease.
pub struct Candidacy {
    pub name: String,
    pub value: Bytes,
    pub ttl: Duration,
}

impl<R: Runtime> Client<R> {
    /// Runs a job while leading, and campaigns again whenever leadership is lost. Returns when the job ends by itself,
    /// or after `stop` is set. `start` is given the fencing token and the first deadline.
    pub async fn run_as_leader<J: Job, E: From<Error>>(
        &self,
        candidacy: &Candidacy,
        stop: &Signal<bool>,
        mut start: impl FnMut(Revision, Duration) -> Result<J, E>,
    ) -> Result<Option<J::Exit>, E> {
        loop {
            let campaign = self.campaign(&candidacy.name, candidacy.value.clone(), candidacy.ttl);
            let Some(tenure) = unless(stop.wait_until(|&stop| stop), campaign).await.transpose()? else {
                return Ok(None);
            };
            info!("leading {:?} with token {}", candidacy.name, tenure.token);
            let outcome = match start(tenure.token, tenure.lease.safety.until()) {
                Ok(job) => Ok(supervise(&tenure, job, stop).await),
                Err(failure) => Err(failure),
            };
            if matches!(outcome, Ok(None)) && !stop.get() {
                warn!("no longer sure to lead {:?}, so the command has been stopped; standing again", candidacy.name);
                continue;
            }
            let resigned = within::<R, _>(RESIGNING_TIMEOUT, tenure.resign()).await;
            if let Err(error) = resigned.unwrap_or_else(|| Err(Error::Unavailable("no answer in time".to_owned()))) {
                warn!("cannot resign, so the next leader has to wait for the TTL: {error}");
            }
            return outcome;
        }
    }
}

enum TermEnd<Exit> {
    Doubt,
    Stop,
    Ended(Exit),
    Renewed(Duration),
}

/// Moves the job's deadline with each lease renewal, until the job ends. Returns its exit if it ended by itself.
async fn supervise<R: Runtime, J: Job>(tenure: &Tenure<R>, mut job: J, stop: &Signal<bool>) -> Option<J::Exit> {
    let (safety, grace) = (&tenure.lease.safety, tenure.lease.ttl / GRACE_PER_TTL);
    let mut deadline = safety.until();
    loop {
        let turns = [
            unless(tenure.lost(), safety.running_out::<R>(grace)).map(|_| TermEnd::Doubt).boxed(),
            stop.wait_until(|&stop| stop).map(|()| TermEnd::Stop).boxed(),
            job.ended().map(TermEnd::Ended).boxed(),
            safety.moved_from(deadline).map(TermEnd::Renewed).boxed(),
        ];
        let (turn, ..) = select_all(turns).await;
        match turn {
            TermEnd::Doubt | TermEnd::Stop => break,
            // An exit past the deadline means that the job was killed while this task was frozen.
            TermEnd::Ended(exit) => return (R::now() < deadline).then_some(exit),
            TermEnd::Renewed(_) if R::now() >= deadline => break,
            TermEnd::Renewed(until) => deadline = until,
        }
        job.set_deadline(deadline);
    }
    job.ask_to_stop();
    // Once the key is gone another candidate may already lead, so kill the job at once.
    if unless(job.ended(), tenure.lost()).await.is_some() {
        job.set_deadline(Duration::ZERO);
        job.ended().await;
    }
    None
}
