//! The channels that openraft uses. Most are tokio's, which need no runtime and wake in a fixed order.
//! tokio's `watch` does not wake in a fixed order, so that one is built on `Signal`.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use futures_util::FutureExt;
use openraft::async_runtime::watch::{self, RecvError};
use openraft::async_runtime::{
    Mpsc, MpscReceiver, MpscSender, MpscWeakSender, Mutex, Oneshot, OneshotSender, SendError, TryRecvError, Watch,
    WatchReceiver, WatchSender,
};
use parking_lot::RwLockReadGuard;
use quorate_rt::signal::Signal;
use tokio::sync::{mpsc, oneshot};

pub struct Channels;

/// Lets us implement openraft's traits for tokio's types.
#[derive(Clone)]
pub struct Wrapped<T>(T);

impl Mpsc for Channels {
    type Sender<T: Send> = Wrapped<mpsc::Sender<T>>;
    type Receiver<T: Send> = Wrapped<mpsc::Receiver<T>>;
    type WeakSender<T: Send> = Wrapped<mpsc::WeakSender<T>>;

    fn channel<T: Send>(capacity: usize) -> (Self::Sender<T>, Self::Receiver<T>) {
        let (sender, receiver) = mpsc::channel(capacity);
        (Wrapped(sender), Wrapped(receiver))
    }
}

impl<T: Send> MpscSender<Channels, T> for Wrapped<mpsc::Sender<T>> {
    fn send(&self, message: T) -> impl Future<Output = Result<(), SendError<T>>> + Send {
        self.0.send(message).map(|sent| sent.map_err(|refused| SendError(refused.0)))
    }

    fn downgrade(&self) -> Wrapped<mpsc::WeakSender<T>> {
        Wrapped(self.0.downgrade())
    }
}

impl<T: Send> MpscReceiver<T> for Wrapped<mpsc::Receiver<T>> {
    fn recv(&mut self) -> impl Future<Output = Option<T>> + Send {
        self.0.recv()
    }

    fn try_recv(&mut self) -> Result<T, TryRecvError> {
        self.0.try_recv().map_err(|error| match error {
            mpsc::error::TryRecvError::Empty => TryRecvError::Empty,
            mpsc::error::TryRecvError::Disconnected => TryRecvError::Disconnected,
        })
    }
}

impl<T: Send> MpscWeakSender<Channels, T> for Wrapped<mpsc::WeakSender<T>> {
    fn upgrade(&self) -> Option<Wrapped<mpsc::Sender<T>>> {
        self.0.upgrade().map(Wrapped)
    }
}

impl Oneshot for Channels {
    type Sender<T: Send> = Wrapped<oneshot::Sender<T>>;
    type Receiver<T: Send> = oneshot::Receiver<T>;
    type ReceiverError = oneshot::error::RecvError;

    fn channel<T: Send>() -> (Self::Sender<T>, Self::Receiver<T>) {
        let (sender, receiver) = oneshot::channel();
        (Wrapped(sender), receiver)
    }
}

impl<T: Send> OneshotSender<T> for Wrapped<oneshot::Sender<T>> {
    fn send(self, value: T) -> Result<(), T> {
        self.0.send(value)
    }
}

pub type AsyncMutex<T> = Wrapped<tokio::sync::Mutex<T>>;

impl<T: Send + 'static> Mutex<T> for AsyncMutex<T> {
    type Guard<'a> = tokio::sync::MutexGuard<'a, T>;

    fn new(value: T) -> Self {
        Wrapped(tokio::sync::Mutex::new(value))
    }

    fn lock(&self) -> impl Future<Output = Self::Guard<'_>> + Send {
        self.0.lock()
    }
}

struct Watched<T> {
    signal: Signal<T>,
    senders: AtomicUsize,
}

pub struct Sender<T>(Arc<Watched<T>>);

pub struct Receiver<T> {
    watched: Arc<Watched<T>>,
    seen: u64,
}

impl Watch for Channels {
    type Sender<T: Send + Sync> = Sender<T>;
    type Receiver<T: Send + Sync> = Receiver<T>;
    type Ref<'a, T: Send + 'a> = RwLockReadGuard<'a, T>;

    fn channel<T: Send + Sync>(value: T) -> (Sender<T>, Receiver<T>) {
        let sender = Sender(Arc::new(Watched { signal: Signal::new(value), senders: AtomicUsize::new(1) }));
        let receiver = sender.subscribe();
        (sender, receiver)
    }
}

impl<T> Clone for Sender<T> {
    fn clone(&self) -> Self {
        self.0.senders.fetch_add(1, Ordering::AcqRel);
        Self(self.0.clone())
    }
}

impl<T> Drop for Sender<T> {
    fn drop(&mut self) {
        if self.0.senders.fetch_sub(1, Ordering::AcqRel) == 1 {
            self.0.signal.wake();
        }
    }
}

impl<T: Send + Sync> WatchSender<Channels, T> for Sender<T> {
    fn send(&self, value: T) -> Result<(), watch::SendError<T>> {
        if Arc::strong_count(&self.0) == self.0.senders.load(Ordering::Acquire) {
            return Err(watch::SendError(value));
        }
        self.send_if_modified(|current| {
            *current = value;
            true
        });
        Ok(())
    }

    fn send_if_modified<F: FnOnce(&mut T) -> bool>(&self, modify: F) -> bool {
        self.0.signal.modify(modify)
    }

    fn borrow_watched(&self) -> RwLockReadGuard<'_, T> {
        self.0.signal.borrow()
    }

    fn subscribe(&self) -> Receiver<T> {
        Receiver { watched: self.0.clone(), seen: self.0.signal.version() }
    }
}

impl<T> Clone for Receiver<T> {
    fn clone(&self) -> Self {
        Self { watched: self.watched.clone(), seen: self.seen }
    }
}

impl<T: Send + Sync> WatchReceiver<Channels, T> for Receiver<T> {
    async fn changed(&mut self) -> Result<(), RecvError> {
        let (Watched { signal, senders }, seen) = (&*self.watched, self.seen);
        let newer = signal.wait_for(|_| match signal.version() {
            version if version != seen => Some(Ok(version)),
            _ => (senders.load(Ordering::Acquire) == 0).then_some(Err(RecvError(()))),
        });
        self.seen = newer.await?;
        Ok(())
    }

    fn borrow_watched(&self) -> RwLockReadGuard<'_, T> {
        self.watched.signal.borrow()
    }

    fn borrow_and_update(&mut self) -> RwLockReadGuard<'_, T> {
        let value = self.watched.signal.borrow();
        self.seen = self.watched.signal.version();
        value
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[tokio::test]
    async fn a_waiting_receiver_is_woken_when_the_last_sender_goes() {
        let (sender, mut receiver) = <Channels as Watch>::channel(0);
        let waiting = tokio::spawn(async move { receiver.changed().await.is_err() });
        drop(sender.clone());
        tokio::task::yield_now().await;
        assert!(!waiting.is_finished());
        drop(sender);
        assert!(tokio::time::timeout(Duration::from_secs(10), waiting).await.unwrap().unwrap());
    }

    #[test]
    fn a_value_is_sent_only_while_there_is_a_receiver() {
        let (sender, mut receiver) = <Channels as Watch>::channel(0);
        assert!(sender.send(1).is_ok());
        assert_eq!(*receiver.borrow_and_update(), 1);
        assert!(receiver.changed().now_or_never().is_none());
        drop(receiver);
        assert!(sender.send(2).is_err());
    }
}
