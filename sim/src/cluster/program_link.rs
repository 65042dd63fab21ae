//! One client program's link to the cluster, which can lag or be cut independently of other programs' links.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream};
use quorate_log::url::Url;
use quorate_remote::link::{CallMetadata, Failure, Link, Responses};
use quorate_remote::{Client, OwnedTask, Settings};
use quorate_rt::Runtime;
use quorate_rt::signal::Signal;
use quorate_rt::task::{unless, within};
use quorate_state::methods;

use super::hosts;
use super::link::{SimLink, client_url};
use crate::env::runtime::{Sim, dice, pause_for};

/// Set once faults have ended. From then on, each program stops making changes and keeps its current state.
pub type FaultsEnded = Arc<Signal<bool>>;

/// Sleeps for a random time of about `typical_ms`. Never resolves once faults have ended.
pub async fn rest(faults_ended: &FaultsEnded, typical_ms: u64) {
    if within::<Sim, _>(dice(|dice| dice.millis(1..2 * typical_ms)), faults_ended.wait_until(|&have_ended| have_ended))
        .await
        .is_some()
    {
        std::future::pending().await
    }
}

#[derive(Clone, Copy, Default, PartialEq)]
enum State {
    #[default]
    Sound,
    /// Each response is delayed by this much, as on a link that is about to fail.
    Lagging(Duration),
    Cut,
}

#[derive(Default)]
struct LinkState {
    state: Signal<State>,
    /// When the program last sent a lease grant or renewal, by its own clock.
    lease_asked_at: Signal<Duration>,
}

/// One program's client, over a link with faults of its own.
pub struct ProgramLink {
    pub client: Client<Sim>,
    shared: Arc<LinkState>,
    _failing: OwnedTask,
}

impl ProgramLink {
    /// Opens a link that lags and fails at random, until faults have ended.
    pub fn open(faults_ended: &FaultsEnded) -> Self {
        let (mut servers, shared) = (Vec::from_iter(hosts().map(client_url)), Arc::<LinkState>::default());
        dice(|dice| dice.shuffle(&mut servers));
        let settings =
            Settings { timeout: Duration::from_secs(dice(|dice| dice.pick(&[2, 6]))), ..Settings::default() };
        let client = Client::new(Arc::new(Faulty(shared.clone())), servers, settings).expect("there are hosts");
        let failing = OwnedTask::spawn::<Sim>(fail_now_and_then(shared.clone(), faults_ended.clone()));
        Self { client, shared, _failing: failing }
    }

    pub fn lease_asked_at(&self) -> Duration {
        self.shared.lease_asked_at.get()
    }

    /// Cuts the link permanently, so that to the cluster the program appears to have died.
    pub fn cut_for_good(self) {
        self.shared.state.update(|state| *state = State::Cut);
    }
}

async fn fail_now_and_then(shared: Arc<LinkState>, faults_ended: FaultsEnded) {
    let state = &shared.state;
    let hold_state = async |trouble, longest_ms| {
        state.update(|state| *state = trouble);
        within::<Sim, _>(dice(|dice| dice.millis(1..longest_ms)), faults_ended.wait_until(|&have_ended| have_ended))
            .await;
    };
    loop {
        rest(&faults_ended, 10_000).await;
        if dice(|dice| dice.percent(50)) {
            hold_state(State::Lagging(dice(|dice| dice.millis(200..1000))), 3000).await;
        }
        hold_state(State::Cut, 5000).await;
        state.update(|state| *state = State::Sound);
    }
}

struct Faulty(Arc<LinkState>);

impl Link for Faulty {
    fn call(&self, server: &Url, head: CallMetadata, requests: BoxStream<'static, Bytes>) -> Responses {
        if self.0.state.get() == State::Cut {
            return stream::iter([Err(Failure::NotSent("the network is unreachable".to_owned()))]).boxed();
        }
        if [methods::LEASE_GRANT.path, methods::LEASE_KEEP_ALIVE.path].contains(&head.path) {
            self.0.lease_asked_at.update(|at| *at = Sim::now());
        }
        let call = (SimLink.call(server, head, requests), self.0.clone());
        let responses = stream::try_unfold(call, |(mut responses, shared)| async move {
            let arrival = async {
                let next = responses.next().await;
                if let (State::Lagging(lag), Some(_)) = (shared.state.get(), &next) {
                    pause_for(lag).await;
                }
                next
            };
            let next = unless(shared.state.wait_until(|&state| state == State::Cut), arrival).await;
            let response = next.ok_or_else(|| Failure::Broken("the network is unreachable".to_owned()))?.transpose()?;
            Ok(response.map(|response| (response, (responses, shared))))
        });
        responses.boxed()
    }
}
