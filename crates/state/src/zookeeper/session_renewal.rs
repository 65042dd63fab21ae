//! Decides when a connection renews its session, and for how long it may serve requests after a renewal.
//!
//! A client gives up on a server that is silent for two thirds of the timeout. Requests are served only in the first
//! third after a committed renewal was proposed, so the client notices a loss before its session can expire.

use std::time::Duration;

/// How many times a busy connection renews its session within one session timeout.
const RENEWALS_PER_TIMEOUT: u32 = 8;

pub struct SessionRenewal {
    timeout: Duration,
    /// When the last renewal that is known to be committed was proposed.
    confirmed: Duration,
    /// When the renewal in flight was proposed, if there is one.
    proposed: Option<Duration>,
    /// Whether the client has sent a request since the last renewal was proposed.
    heard: bool,
}

impl SessionRenewal {
    /// Starts tracking a new connection. `connected` is when its `Connect` command was proposed.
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

    /// Whether a renewal has taken too long to commit. The client should use its remaining time to find another member.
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
