//! A scenario of three clusters and two links. Registries change and are looked up, while the links are cut and slowed
//! and the leaders on both sides fail. Then one long cut shows that copies expire and local work goes on.

mod check;
mod hosts;
mod lookups;
mod network;
mod registry;

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{join, join_all};
use quorate_remote::datacenters::{self, Side};
use quorate_remote::discovery::resolver::{Policy, Resolver};
use quorate_rt::task::{unless, within};
use quorate_state::methods::REMOVE_LINK;
use quorate_state::proto::own::{Link, RemoveLinkRequest};

use self::check::{CONVERGENCE, DRIFT_PPM, LINKS, LOCAL_WORK, TRUE_AGE, check_answer, linked_to};
use self::hosts::{HOSTS, Site};
use self::lookups::look_up;
use self::network::SiteTransport;
use self::registry::{COUNTER, advance};
use crate::cluster::direct_calls::{persist, rest};
use crate::dice::Dice;
use crate::discovery::dns::lookup;
use crate::env::runtime::{Clock, Sim, dice, elapsed, pause_for};
use crate::journal::{self, Path};
use crate::run::plan::{Plan, Setup};
use crate::run::{Outcome, simulate};

const FAULT_PHASE: Duration = Duration::from_secs(25);
const STALE_MAX: Duration = Duration::from_secs(8);
/// How long a cluster without faults of its own may take for a write, or to store what a link has brought.
const LOCAL_TIME_MAX: Duration = Duration::from_millis(200);
/// How long after `STALE_MAX` an expired copy may still be stored.
const DELETION_TIME_MAX: Duration = Duration::from_secs(2);

type Verdict = Result<(), (&'static str, String)>;

fn require(holds: bool, checker: &'static str, problem: impl FnOnce() -> String) -> Verdict {
    if holds { Ok(()) } else { Err((checker, problem())) }
}

pub fn link_under_faults(seed: u64) -> Outcome {
    let (mut setup, dice) = (Setup::plain(1), &mut Dice::new(seed));
    setup.clocks.extend((1..HOSTS).map(|_| Clock {
        offset: Clock::TRUE.offset + Duration::from_millis(dice.within(0..1_000_000_000)),
        rate_ppm: Clock::TRUE.rate_ppm - DRIFT_PPM + dice.within(0..2 * DRIFT_PPM + 1),
    }));
    let latency = Duration::from_millis(dice.pick(&[2, 20, 60]));
    simulate(Plan::bare(seed, setup), async move |plan, _| {
        network::with(|network| network.latency = latency);
        hosts::install(&plan.setup, |site| quorate_node::Config {
            link_transport: Some(Arc::new(SiteTransport(site))),
            dns: Some(lookup::config()),
            ..quorate_node::Config::default()
        });
        if let Err((checker, problem)) = run(latency).await {
            journal::violate(checker, problem);
        }
        (1..HOSTS).for_each(hosts::cut_power);
    })
}

async fn run(latency: Duration) -> Verdict {
    join_all(Site::ALL.map(advance)).await;
    link().await?;
    let end = elapsed() + FAULT_PHASE;
    let writing = join_all(Site::ALL.map(|site| async move {
        while elapsed() < end {
            advance(site).await;
            rest(900).await;
        }
    }));
    let looking = join_all([Site::East, Site::West].map(keep_looking_up));
    unless(looking, join(writing, inject_faults(end, latency))).await;
    for site in Site::ALL {
        check::check_revisions(site).await?;
    }
    converge(latency).await?;
    outlast_a_long_cut().await?;
    converge(latency).await?;
    leave().await?;
    check::check_revisions(Site::East).await
}

async fn link() -> Verdict {
    // Each cluster is given one member of the other, and has to learn the rest.
    let side = |site: Site| {
        let (endpoints, stale_max_seconds) =
            (vec![hosts::client_url(site.any_host()).to_string()], STALE_MAX.as_secs() as u32);
        Side { client: network::client(site), reached_by: Link { endpoints, stale_max_seconds, ..Link::default() } }
    };
    // A cluster reaches the version that links need a moment after it has been founded.
    pause_for(Duration::from_secs(1)).await;
    for (one, other) in LINKS {
        let (here, there) = if dice(|dice| dice.percent(50)) { (one, other) } else { (other, one) };
        datacenters::join(side(here), side(there)).await.map_err(|problem| (CONVERGENCE, problem))?;
    }
    Ok(())
}

async fn keep_looking_up(site: Site) {
    loop {
        rest(300).await;
        let source = dice(|dice| dice.pick(&linked_to(site)));
        look_up(site.any_host(), source).await.inspect(|answer| check_answer(answer, STALE_MAX));
    }
}

/// Injects up to two faults at a time until `end`, and then ends them.
async fn inject_faults(end: Duration, latency: Duration) {
    let one_after_another = async || {
        while elapsed() < end {
            rest(2500).await;
            let lasts = dice(|dice| dice.millis(500..12_000)).min(end.saturating_sub(elapsed()));
            inject_fault(lasts, latency).await;
        }
    };
    join(one_after_another(), one_after_another()).await;
}

async fn inject_fault(lasts: Duration, latency: Duration) {
    let (site, other) = dice(|dice| dice.pick(&[(Site::East, Site::West), (Site::West, Site::East)]));
    let (kind, leader) = (dice(|dice| dice.below(7)), site.leader().unwrap_or_else(|| site.any_host()));
    let directions = [(site, other), (other, site)];
    let hosts = if kind == 6 { site.hosts() } else { leader..leader + 1 };
    let name =
        ["a cut", "a cut one way", "a slow link", "a lost leader", "a lost leader", "an isolated leader", "an outage"]
            [kind];
    journal::note(None, format!("{name} at {site:?} for {lasts:?}"));
    match kind {
        0 => network::with(|network| network.blocked.extend(directions)),
        1 => network::with(|network| network.blocked.extend([(site, other)])),
        2 => network::with(|network| network.latency = dice(|dice| dice.millis(200..2000))),
        5 => hosts::set_isolated(leader, true),
        _ => hosts.clone().for_each(hosts::cut_power),
    }
    pause_for(lasts).await;
    match kind {
        0 | 1 => network::with(|network| network.blocked.clear()),
        2 => network::with(|network| network.latency = latency),
        5 => hosts::set_isolated(leader, false),
        _ => hosts.for_each(hosts::start),
    }
}

/// Checks that without faults every member answers from a whole copy, and that a change then arrives at once.
async fn converge(latency: Duration) -> Verdict {
    for site in Site::ALL {
        let converged = persist(async || check::has_converged(site).await.then_some(())).await;
        require(converged.is_some(), CONVERGENCE, || format!("with no fault in force, {site:?} lacks a current copy"))?;
        for (host, source) in
            site.hosts().flat_map(|host| linked_to(site).into_iter().map(move |source| (host, source)))
        {
            let is_recent = |answer: &check::Answer| answer.age < Duration::from_millis(2500);
            let answer = persist(async || look_up(host, source).await.filter(is_recent)).await;
            require(answer.is_some(), CONVERGENCE, || format!("member {host} has no recent answer for {source:?}"))?;
        }
    }
    // A stream that a fault has hit may have yet to time out.
    pause_for(Duration::from_secs(6)).await;
    advance(Site::West).await;
    pause_for(3 * latency + LOCAL_TIME_MAX).await;
    require(check::has_converged(Site::East).await, CONVERGENCE, || "a change was not pushed".to_owned())
}

async fn outlast_a_long_cut() -> Verdict {
    let resolver = Resolver::new(Some(network::client(Site::East)), Policy::default()).expect("the defaults are sound");
    let mut remote = resolver.subscribe(COUNTER, Site::West.name()).expect("the names are sound");
    let is_served =
        remote.ready().await.is_ok() && remote.preferred().is_some() && matches!(remote.age().await, Ok(Some(_)));
    require(is_served, CONVERGENCE, || "a resolver does not find the linked site".to_owned())?;

    network::with(|network| network.blocked.extend([(Site::East, Site::West), (Site::West, Site::East)]));
    let cut_at = elapsed();
    while elapsed() < cut_at + STALE_MAX + DELETION_TIME_MAX {
        for site in [Site::East, Site::West] {
            let is_written = within::<Sim, _>(LOCAL_TIME_MAX, advance(site)).await.is_some();
            let is_read = look_up(site.any_host(), site).await.is_some_and(|answer| answer.number.is_some());
            require(is_written && is_read, LOCAL_WORK, || {
                format!("{site:?} fails its own clients while a link is cut")
            })?;
        }
        let answer = look_up(Site::East.any_host(), Site::West).await.inspect(|answer| check_answer(answer, STALE_MAX));
        let is_early = elapsed() < cut_at + STALE_MAX - Duration::from_secs(3);
        require(answer.is_some() || !is_early, TRUE_AGE, || "the last known answer is refused too soon".to_owned())?;
        pause_for(Duration::from_millis(400)).await;
    }
    let has_expired = remote.preferred().is_none() && remote.age().await.is_err();
    require(has_expired, TRUE_AGE, || "a resolver does not fail, though the copy is too old".to_owned())?;
    journal::reach(Path::LinkedCopyExpired);
    network::with(|network| network.blocked.clear());
    Ok(())
}

async fn leave() -> Verdict {
    let request = RemoveLinkRequest { datacenter: Site::West.name().to_owned() };
    let left = network::client(Site::East).write(REMOVE_LINK, request).await;
    require(left.as_ref().is_ok_and(|left| left.not_told.is_empty()), CONVERGENCE, || {
        format!("leaving gave {left:?}")
    })?;
    for (site, gone) in [(Site::East, Site::West), (Site::West, Site::East)] {
        advance(gone).await;
        pause_for(Duration::from_millis(500)).await;
        let is_gone = check::registry_at(site, 0).await.is_some_and(|(held, _)| !held.contains_key(gone.name()));
        require(is_gone, CONVERGENCE, || format!("{site:?} keeps a copy after the link has ended"))?;
    }
    Ok(())
}
