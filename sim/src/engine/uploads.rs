//! Sends a member's queue of large writes more than it can take, from quick, slow and stalled clients.

use std::time::Duration;

use futures_util::future::try_join_all;
use parking_lot::Mutex;
use quorate_rt::connection::Connection;
use quorate_rt::uploads::{Upload, UploadError, UploadQueue};

use super::control::ms;
use super::{Report, Verdict, ensure_in, run_on};
use crate::check::expect::{require, same};
use crate::dice::Dice;
use crate::env::runtime::{Sim, elapsed, pause_for};
use crate::run::plan::Setup;

const BUDGET_BYTES: usize = 16 << 20;
const TURNS_BYTES: usize = BUDGET_BYTES / 16;
const ARRIVAL_TIME_MAX: Duration = ms(1000);
const SILENCE_MAX: Duration = ms(200);

#[derive(Clone, Copy)]
struct Request {
    connection: usize,
    bytes: usize,
    sent_after: Duration,
    /// How long the request takes to arrive once it may, and then to be answered.
    arrival: Duration,
    service: Duration,
    /// The time between two of its parts.
    gap: Duration,
    patience: Duration,
    /// Whether its client leaves while it waits.
    is_cancelled: bool,
}

impl Request {
    /// How long after its admission the request loses its turn, if it does.
    fn turn_lasts(&self) -> Option<Duration> {
        let is_silent = self.gap.min(self.arrival) > SILENCE_MAX;
        if is_silent { Some(SILENCE_MAX) } else { (self.arrival > ARRIVAL_TIME_MAX).then_some(ARRIVAL_TIME_MAX) }
    }
}

#[derive(Clone, Copy, Default)]
struct Progress {
    is_paused: bool,
    admitted_at: Option<Duration>,
    has_ended: bool,
}

struct Scenario {
    requests: Vec<Request>,
    progress: Mutex<Vec<Progress>>,
    queue: UploadQueue,
    connections: [Connection; 4],
}

struct Client<'a> {
    scenario: &'a Scenario,
    number: usize,
    verdict: Verdict,
}

pub fn run(dice: &mut Dice) -> Report {
    run_on(Setup::plain(1), dice, "upload turns", async |dice| {
        let (count, connections, mut sent_after) = (dice.pick(&[3, 20, 80]), dice.pick(&[1, 4]), Duration::ZERO);
        let requests = Vec::from_iter((0..count).map(|_| {
            sent_after += ms(dice.pick(&[2, 2, 30]));
            Request {
                connection: dice.below(connections),
                bytes: dice.pick(&[TURNS_BYTES / 9, TURNS_BYTES / 4, TURNS_BYTES / 2, 2 * TURNS_BYTES]),
                sent_after,
                arrival: ms(dice.pick(&[0, 5, 5, 5, 40, 900, 1100, 4000])),
                gap: ms(dice.pick(&[70, 70, 70, 600])),
                service: ms(dice.pick(&[1, 20, 20, 1500])),
                patience: ms(dice.pick(&[100, 2000, 7000])),
                is_cancelled: dice.percent(5),
            }
        }));
        let (progress, queue) = (Mutex::new(vec![Progress::default(); count]), UploadQueue::new(BUDGET_BYTES));
        let scenario = Scenario { requests, progress, queue, connections: Default::default() };
        try_join_all((0..count).map(|number| scenario.send(number))).await.map(drop)
    })
}

impl Scenario {
    async fn send(&self, number: usize) -> Verdict {
        let Request { connection, bytes, sent_after, service, patience, .. } = self.requests[number];
        pause_for(sent_after).await;
        let (mut client, began) = (Client { scenario: self, number, verdict: Ok(()) }, elapsed());
        let outcome =
            self.queue.receive::<Sim, _>(&mut client, bytes, Some(&self.connections[connection]), patience).await;
        client.verdict?;
        match &outcome {
            Ok(turn) => {
                same("a request has kept its turn", turn.is_some(), self.requests[number].turn_lasts().is_none())?
            }
            Err(UploadError::Overloaded) => {
                ensure_in("the wait for a refusal", elapsed() - began, patience..patience + ms(5))?
            }
            Err(UploadError::Failed(())) => {}
        }
        if outcome.is_ok() {
            pause_for(service).await;
        }
        self.progress.lock()[number] = Progress { has_ended: true, ..Progress::default() };
        Ok(())
    }

    /// The bytes of the requests that are in their turn, on one connection or on all.
    fn bytes_in_turn(&self, connection: Option<usize>) -> usize {
        let progress = self.progress.lock();
        let in_turn = self.requests.iter().zip(progress.iter()).filter(|(request, progress)| {
            let keeps_turn = |since| request.turn_lasts().is_none_or(|length| elapsed() < since + length);
            progress.admitted_at.is_some_and(keeps_turn) && connection.is_none_or(|only| only == request.connection)
        });
        in_turn.map(|(request, _)| request.bytes.min(TURNS_BYTES / 2)).sum()
    }

    fn admit(&self, number: usize) -> Verdict {
        self.progress.lock()[number] = Progress { admitted_at: Some(elapsed()), ..Progress::default() };
        let connection = Some(self.requests[number].connection);
        ensure_in("the bytes in their turn", self.bytes_in_turn(None), ..=TURNS_BYTES)?;
        ensure_in("a connection's bytes in their turn", self.bytes_in_turn(connection), ..=TURNS_BYTES / 2)
    }

    fn pause(&self, number: usize, start_bytes: usize) -> Verdict {
        let mut progress = self.progress.lock();
        require!(!progress[..number].iter().all(|earlier| earlier.has_ended), "a request waits for nothing");
        progress[number].is_paused = true;
        let waiting = progress.iter().filter(|progress| progress.is_paused).count();
        ensure_in("what waiting requests may send", waiting * start_bytes, BUDGET_BYTES / 8..=BUDGET_BYTES / 4)
    }
}

impl Upload for Client<'_> {
    type Error = ();

    async fn read_more(&mut self) -> Result<bool, ()> {
        let (request, progress) = (self.scenario.requests[self.number], self.scenario.progress.lock()[self.number]);
        if progress.is_paused && request.is_cancelled {
            pause_for(ms(50)).await;
            return Err(());
        } else if progress.is_paused && !request.arrival.is_zero() {
            return std::future::pending().await;
        } else if !progress.is_paused && progress.admitted_at.is_none() {
            self.resume();
        }
        let arrived_at = progress.admitted_at.unwrap_or_else(elapsed) + request.arrival;
        pause_for(arrived_at.saturating_sub(elapsed()).min(request.gap)).await;
        Ok(elapsed() < arrived_at)
    }

    fn pause(&mut self, start_bytes: usize) {
        self.verdict = self.scenario.pause(self.number, start_bytes);
    }

    fn resume(&mut self) {
        self.verdict = self.verdict.clone().and(self.scenario.admit(self.number));
    }
}
