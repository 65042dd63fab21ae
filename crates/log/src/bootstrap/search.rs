//! One founding member's exchange with a bootstrap service: what to request next, and how long to wait first.

use std::time::Duration;

use super::Members;
use super::founder_list::{Founder, FounderList, Step, next_step};

const POLL_PAUSE: Duration = Duration::from_millis(500);
const RETRY_PAUSE_MAX: Duration = Duration::from_secs(16);

/// Why DNS or a bootstrap service gave no answer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum LookupError {
    /// A failure after which a retry may succeed.
    Temporary(String),
    Permanent(String),
}

/// The pause between retries, which doubles up to a limit.
#[derive(Default)]
pub struct Backoff(Duration);

impl Backoff {
    /// Returns the pause before the next try, or the reason to give up.
    pub fn handle_error(&mut self, error: &LookupError) -> Result<Duration, String> {
        match error {
            LookupError::Permanent(problem) => Err(problem.clone()),
            LookupError::Temporary(_) => {
                self.0 = (2 * self.0).clamp(POLL_PAUSE, RETRY_PAUSE_MAX);
                Ok(self.0)
            }
        }
    }
}

/// The next request to the bootstrap service and the pause before it, or the founding members once all are known.
#[derive(Debug, PartialEq, Eq)]
pub enum Next {
    List { after: Duration },
    Register { after: Duration },
    Found(Members),
}

/// One member's search for the other founding members. The caller begins by listing the registrations.
/// An error from a method is the reason why the member cannot be a founder.
pub struct FounderSearch {
    own: Founder,
    last_step: Option<Step>,
    backoff: Backoff,
}

impl FounderSearch {
    pub fn new(own: Founder) -> Self {
        Self { own, last_step: None, backoff: Backoff::default() }
    }

    pub fn own(&self) -> &Founder {
        &self.own
    }

    /// How many founders have registered and how many are needed, or `None` unless the member is waiting for the rest.
    pub fn progress(&self) -> Option<(usize, usize)> {
        if let Some(Step::Wait { found, size }) = self.last_step { Some((found, size)) } else { None }
    }

    pub fn handle_list(&mut self, answer: Result<FounderList, LookupError>) -> Result<Next, String> {
        let listing = match answer {
            Ok(listing) => listing,
            Err(error) => return self.backoff.handle_error(&error).map(|after| Next::List { after }),
        };
        let step = next_step(listing, &self.own).map_err(|refusal| refusal.to_string())?;
        // Pause if the step is the same as last time, so that the service is not polled in a tight loop.
        let after = if self.last_step.as_ref() == Some(&step) { POLL_PAUSE } else { Duration::ZERO };
        self.backoff = Backoff::default();
        Ok(match self.last_step.insert(step) {
            Step::Found(members) => Next::Found(members.clone()),
            Step::Register => Next::Register { after },
            Step::Wait { .. } => Next::List { after },
        })
    }

    pub fn handle_registered(&mut self, answer: Result<(), LookupError>) -> Result<Next, String> {
        let Err(error) = answer else {
            self.backoff = Backoff::default();
            return Ok(Next::List { after: Duration::ZERO });
        };
        self.backoff.handle_error(&error).map(|after| Next::Register { after })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::MemberId;

    #[test]
    fn pauses_double_to_a_limit_and_start_afresh_after_an_answer() {
        let mut search = FounderSearch::new(Founder::new(MemberId(1), "a", &["http://a:1".to_owned()]).unwrap());
        let down = || LookupError::Temporary("down".to_owned());
        for millis in [500, 1000, 2000, 4000, 8000, 16_000, 16_000] {
            assert_eq!(search.handle_list(Err(down())), Ok(Next::List { after: Duration::from_millis(millis) }));
        }
        let empty = FounderList { size: Some("3".to_owned()), entries: Vec::new() };
        assert_eq!(search.handle_list(Ok(empty)), Ok(Next::Register { after: Duration::ZERO }));
        assert_eq!(search.handle_registered(Err(down())), Ok(Next::Register { after: POLL_PAUSE }));
        assert_eq!(search.handle_registered(Err(LookupError::Permanent("no".to_owned()))), Err("no".to_owned()));
    }
}
