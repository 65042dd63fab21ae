//! Chooses which member a gateway tries for a new connection.

use std::time::Duration;

use quorate_log::url::Url;

use crate::random::RandomSource;

/// How much likelier a weight of 1 is than a weight of 0, which SRV records give a very small chance.
const WEIGHT_SCALE: usize = 100;

/// A member that a gateway can pass connections on to.
#[derive(Clone, Debug)]
pub struct Endpoint {
    /// The member's URL. It has TLS if the member must show a trusted certificate before any client is passed on to it.
    pub url: Url,
    /// As in an SRV record: the lowest priority comes first, and equals share the connections by weight.
    pub priority: u16,
    pub weight: u16,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Health {
    Untried,
    Up,
    DownSince(Duration),
}

/// A gateway's endpoints, each with whether it was last up or down.
pub struct Endpoints {
    all: Vec<(Endpoint, Health)>,
    retry_delay: Duration,
    turn: usize,
}

impl Endpoints {
    pub fn new(all: Vec<Endpoint>, retry_delay: Duration) -> Self {
        Self { all: all.into_iter().map(|endpoint| (endpoint, Health::Untried)).collect(), retry_delay, turn: 0 }
    }

    pub fn url(&self, number: usize) -> &Url {
        &self.all[number].0.url
    }

    pub fn is_up(&self, number: usize) -> bool {
        self.all[number].1 == Health::Up
    }

    /// Picks an endpoint that is not in `tried`, and returns its number. An endpoint that failed recently is tried
    /// last, but still tried, so no client is turned away while any member is up.
    pub fn choose(&mut self, tried: &[usize], now: Duration, mut random: impl RandomSource) -> Option<usize> {
        let rank = |&number: &usize| {
            let (endpoint, health) = &self.all[number];
            (matches!(*health, Health::DownSince(since) if now < since + self.retry_delay), endpoint.priority)
        };
        let untried = (0..self.all.len()).filter(|number| !tried.contains(number));
        let best = untried.clone().map(|number| rank(&number)).min()?;
        let equals: Vec<_> = untried.filter(|number| rank(number) == best).collect();
        let share = |&number: &usize| (usize::from(self.all[number].0.weight) * WEIGHT_SCALE).max(1);
        let total = equals.iter().map(share).sum();
        let point = if total == equals.len() { self.turn % total } else { random.below(total) };
        let mut reached = 0;
        let chosen = equals.into_iter().find(|number| {
            reached += share(number);
            point < reached
        })?;
        self.turn = self.turn.wrapping_add(1);
        // Restart the retry delay, so that only one client waits to learn whether the endpoint is back.
        if let Health::DownSince(since) = &mut self.all[chosen].1 {
            *since = now;
        }
        Some(chosen)
    }

    /// Records whether an endpoint could be reached. Returns true if it has just gone down or come back.
    pub fn handle_outcome(&mut self, number: usize, is_up: bool, now: Duration) -> bool {
        let health = if is_up { Health::Up } else { Health::DownSince(now) };
        let was_down = matches!(std::mem::replace(&mut self.all[number].1, health), Health::DownSince(_));
        was_down == is_up
    }
}
