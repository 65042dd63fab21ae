//! Following an election.

use quorate_host::runtime::Tokio;
use quorate_remote::locks::detector;

use super::{Client, Contender, Error, Standing};

/// Tracks who leads an election, from its first use until it is cancelled, or dropped with all its clones and listeners.
#[derive(Clone)]
pub struct Detector(pub(super) detector::Detector<Tokio>);

/// Hears the present standing first, and then each change. It reads at its own pace, so it holds up no other listener.
pub struct Listener(detector::Listener<Tokio>);

impl Client {
    /// For the election of [`campaign`](Self::campaign) or `etcdctl elect`.
    pub fn detector(&self, name: &str) -> Result<Detector, Error> {
        detector::Detector::new(&self.0, name).map(Detector)
    }
}

impl Detector {
    /// As last heard. It fails while the cluster is out of sight.
    pub async fn leader(&self) -> Result<Option<Contender>, Error> {
        Ok(self.standing().await?.leader().cloned())
    }

    /// The same, with all contenders.
    pub async fn standing(&self) -> Result<Standing, Error> {
        self.0.standing().await
    }

    /// The listener is told when the leader or its value changes, and of no leader when the watch is lost.
    pub fn listen(&self) -> Listener {
        Listener(self.0.listen(false))
    }

    /// This one is also told when any other contender comes, goes or changes.
    pub fn listen_to_contenders(&self) -> Listener {
        Listener(self.0.listen(true))
    }

    /// Ends the detection, for all clones and listeners.
    pub fn cancel(&self) {
        self.0.cancel();
    }

    /// Resolves once it has been cancelled, and has stopped.
    pub async fn done(&self) {
        self.0.done().await;
    }
}

impl Listener {
    /// Gives nothing once the detector is cancelled. Nothing is missed if the call is dropped, but a listener that is
    /// more than 64 changes behind skips the oldest.
    pub async fn next(&mut self) -> Option<Standing> {
        self.0.next().await
    }
}
