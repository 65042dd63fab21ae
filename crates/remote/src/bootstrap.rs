//! Finds the founding members of a new cluster, through any bootstrap service.

use quorate_log::bootstrap::Members;
use quorate_log::bootstrap::founder_list::{Founder, FounderList};
use quorate_log::bootstrap::search::{Backoff, FounderSearch, LookupError, Next};
use quorate_rt::Runtime;
use tracing::{info, warn};

/// A service through which founding members find each other. etcd calls it a discovery service.
pub trait BootstrapService {
    fn list(&mut self) -> impl Future<Output = Result<FounderList, LookupError>>;

    /// Registers a founding member. It succeeds, and changes nothing, if that id is already registered.
    fn register(&mut self, own: &Founder) -> impl Future<Output = Result<(), LookupError>>;
}

/// Registers `own`, and waits until all founding members have registered.
pub async fn find_founders<R: Runtime>(service: &mut impl BootstrapService, own: Founder) -> Result<Members, String> {
    let (mut search, mut next) = (FounderSearch::new(own), Next::List { after: Default::default() });
    loop {
        let progress = search.progress();
        next = match next {
            Next::Found(members) => return Ok(members),
            Next::List { after } => {
                R::sleep(after).await;
                search.handle_list(service.list().await.inspect_err(report))?
            }
            Next::Register { after } => {
                R::sleep(after).await;
                search.handle_registered(service.register(search.own()).await.inspect_err(report))?
            }
        };
        if let Some((found, size)) = search.progress().filter(|&now| Some(now) != progress) {
            info!("bootstrap: {found} of {size} founders have registered; waiting");
        }
    }
}

/// Repeats a lookup, with backoff, for as long as a retry may help.
pub async fn retry<R: Runtime, T>(mut look_up: impl AsyncFnMut() -> Result<T, LookupError>) -> Result<T, String> {
    let mut backoff = Backoff::default();
    loop {
        match look_up().await.inspect_err(report) {
            Ok(answer) => return Ok(answer),
            Err(error) => R::sleep(backoff.handle_error(&error)?).await,
        }
    }
}

fn report(error: &LookupError) {
    if let LookupError::Temporary(problem) = error {
        warn!("bootstrap: {problem}; trying again");
    }
}
