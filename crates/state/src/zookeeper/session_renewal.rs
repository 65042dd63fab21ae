//! When a connection has its session renewed, and how long it may go on serving on the strength of that.
//!
//! A client gives up on a server that is silent for two thirds of the timeout. Requests are served only in the first
//! third after a logged renewal was proposed, so the client knows of a loss before its session can end.

use std::time::Duration;

/// A busy connection renews this often in each timeout.
const RENEWALS_PER_TIMEOUT: u32 = 8;

pub struct SessionRenewal {
    timeout: Duration,
    /// When the last renewal that is known to be logged was proposed.
    confirmed: Duration,
    /// The same for the one on its way.
    proposed: Option<Duration>,
    /// Whether the client has spoken since the last was proposed.
    heard: bool,
}

impl SessionRenewal {
    /// `connected` is when the connection was proposed.
    pub fn new(timeout: Duration, connected: Duration) -> Self {
        Self { timeout, confirmed: connected, proposed: None, heard: false }
    }

    pub fn handle_request(&mut self) {
        self.heard = true;
    }

    /// Whether to propose a renewal now.
    pub fn poll_renew(&mut self, now: Duration) -> bool {
        let is_due = self.proposed.is_none() && self.next_timeout().is_some_and(|due| due <= now);
        if is_due {
            (self.proposed, self.heard) = (Some(now), false);
        }
        is_due
    }

    pub fn handle_renewed(&mut self) {
        self.confirmed = self.proposed.take().unwrap_or(self.confirmed);
    }

    pub fn may_serve(&self, now: Duration) -> bool {
        now < self.confirmed + self.timeout / 3
    }

    /// This member cannot log renewals, and the client should use the time that is left to find another.
    pub fn is_lost(&self, now: Duration) -> bool {
        self.proposed.is_some() && self.next_timeout().is_some_and(|limit| limit <= now)
    }

    pub fn next_timeout(&self) -> Option<Duration> {
        match self.proposed {
            Some(proposed) => Some(proposed + self.timeout / 3),
            None => self.heard.then(|| self.confirmed + self.timeout / RENEWALS_PER_TIMEOUT),
        }
    }
}
