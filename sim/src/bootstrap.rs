//! The bootstrap scenario: candidates use a bootstrap service that loses messages, while they are killed and restarted.

use std::cell::RefCell;
use std::time::Duration;

use futures_util::future::join_all;
use quorate_log::MemberId;
use quorate_log::bootstrap::Members;
use quorate_log::bootstrap::founder_list::{Founder, FounderList};
use quorate_log::bootstrap::search::LookupError;
use quorate_remote::bootstrap::{BootstrapService, find_founders};
use quorate_rt::task::within;

use crate::env::runtime::{Sim, dice, elapsed, pause_for};
use crate::journal::{self, Path};
use crate::run::plan::{Plan, Setup};
use crate::run::{Outcome, simulate};

const FAULTS_END: Duration = Duration::from_secs(5);
/// The time limit for the bootstrap. It allows for the longest pause between two retries.
const TIME_MAX: Duration = Duration::from_secs(30);

#[derive(Clone, Copy)]
struct FlakyService<'a> {
    size: usize,
    entries: &'a RefCell<Vec<(u64, Founder)>>,
}

/// Delays one request or reply. Until faults have ended, it may also be lost.
async fn travel() -> Result<(), LookupError> {
    pause_for(dice(|dice| dice.millis(1..300))).await;
    let is_lost = elapsed() < FAULTS_END && dice(|dice| dice.percent(25));
    if is_lost { Err(LookupError::Temporary("no answer".to_owned())) } else { Ok(()) }
}

impl BootstrapService for FlakyService<'_> {
    async fn list(&mut self) -> Result<FounderList, LookupError> {
        travel().await?;
        let mut entries = self.entries.borrow().clone();
        dice(|dice| dice.shuffle(&mut entries));
        travel().await.map(|()| FounderList { size: Some(self.size.to_string()), entries })
    }

    async fn register(&mut self, own: &Founder) -> Result<(), LookupError> {
        travel().await?;
        if self.entries.borrow().iter().all(|(_, known)| known.id != own.id) {
            let revision = self.entries.borrow().len() as u64 + 1;
            self.entries.borrow_mut().push((revision, own.clone()));
        }
        travel().await
    }
}

async fn run_candidate(mut service: FlakyService<'_>, number: u64) -> Result<Members, String> {
    let own = Founder::new(MemberId(number), &format!("m{number}"), &[format!("http://m{number}:2380")]);
    let own = own.expect("the name is plain");
    pause_for(dice(|dice| dice.millis(0..3000))).await;
    while elapsed() < FAULTS_END {
        if let Some(outcome) =
            within::<Sim, _>(dice(|dice| dice.millis(1..4000)), find_founders::<Sim>(&mut service, own.clone())).await
        {
            return outcome;
        }
    }
    find_founders::<Sim>(&mut service, own).await
}

/// Bootstraps with more candidates than the cluster's size. Exactly that size must become founding members, all with
/// the same member list.
pub fn founders_agree(seed: u64) -> Outcome {
    simulate(Plan::bare(seed, Setup::plain(1)), |_, _| async {
        let (size, entries) = (dice(|dice| dice.pick(&[1, 3, 5])), RefCell::default());
        let service = FlakyService { size, entries: &entries };
        let candidates = join_all((1..size as u64 + 3).map(|number| run_candidate(service, number)));
        let Some(outcomes) = within::<Sim, _>(TIME_MAX, candidates).await else {
            return journal::violate("liveness", "a founder is still waiting for the others".to_owned());
        };
        let lists = Vec::from_iter(outcomes.iter().flatten());
        if lists.len() == size && lists.iter().all(|list| list.len() == size && *list == lists[0]) {
            journal::reach(Path::FoundersAgreed);
        } else {
            journal::violate("founders agree", format!("for {size} places, the candidates ended with {outcomes:?}"));
        }
    })
}
