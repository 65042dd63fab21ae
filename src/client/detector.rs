//! Following the leader of an election without taking part in it.

use quorate_host::runtime::Tokio;
use quorate_remote::locks::detector;

use super::{Client, Contender, Error, Standing};

/// Tracks who leads an election. It runs from its first use until it is cancelled, or dropped with all its clones and
/// listeners.
#[derive(Clone)]
pub struct Detector(pub(super) detector::Detector<Tokio>);

/// Receives an election's current [`Standing`] from a [`Detector`], and then each change. Each listener reads at its
/// own pace, so a slow one delays no other.
pub struct Listener(detector::Listener<Tokio>);

impl Client {
    /// Creates a detector for the election `name`, as used by [`campaign`](Self::campaign) or `etcdctl elect`.
    pub fn detector(&self, name: &str) -> Result<Detector, Error> {
        detector::Detector::new(&self.0, name).map(Detector)
    }
}

impl Detector {
    /// Returns the last known leader, or `None` if there is none. Fails while the cluster cannot be reached.
    pub async fn leader(&self) -> Result<Option<Contender>, Error> {
        Ok(self.standing().await?.leader().cloned())
    }

    /// Returns the last known state of the election, with all contenders. Fails while the cluster cannot be reached.
    pub async fn standing(&self) -> Result<Standing, Error> {
        self.0.standing().await
    }

    /// Returns a listener for changes of the leader or its value. It reports no leader when the watch is lost.
    pub fn listen(&self) -> Listener {
        Listener(self.0.listen(false))
    }

    /// Like [`listen`](Self::listen), but the listener is also told when any other contender joins, leaves or changes.
    pub fn listen_to_contenders(&self) -> Listener {
        Listener(self.0.listen(true))
    }

    /// Stops the detector, with all its clones and listeners.
    pub fn cancel(&self) {
        self.0.cancel();
    }

    /// Resolves once the detector has been cancelled and has stopped.
    pub async fn done(&self) {
        self.0.done().await;
    }
}

impl Listener {
    /// Waits for the next standing, or returns `None` once the detector is cancelled. Dropping the future loses
    /// nothing, but a listener that is more than 64 changes behind skips the oldest.
    pub async fn next(&mut self) -> Option<Standing> {
        self.0.next().await
    }
}
