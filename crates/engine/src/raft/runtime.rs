//! Runs openraft on whichever [`Runtime`] the member has.

use std::convert::Infallible;
use std::marker::PhantomData;
use std::ops::{Add, AddAssign, Sub, SubAssign};
use std::time::Duration;
use std::{fmt, io};

use futures_util::FutureExt;
use futures_util::future::Map;
use openraft::AsyncRuntime;
use quorate_rt::Runtime;
use quorate_rt::task::{Unless, unless};
use tokio::sync::oneshot;

use super::channels::{AsyncMutex, Channels};

#[derive(Debug)]
pub struct RaftRuntime<R>(PhantomData<R>);

#[derive(Debug, thiserror::Error)]
#[error("timed out")]
pub struct Elapsed;

impl<R: Runtime> AsyncRuntime for RaftRuntime<R> {
    type JoinError = oneshot::error::RecvError;
    type JoinHandle<T: Send + 'static> = oneshot::Receiver<T>;
    type Sleep = R::Sleep;
    type Instant = RaftInstant<R>;
    type TimeoutError = Elapsed;
    type Timeout<T, F: Future<Output = T> + Send> = Map<Unless<F, R::Sleep>, fn(Option<T>) -> Result<T, Elapsed>>;
    type ThreadLocalRng = RaftRng<R>;
    type Mpsc = Channels;
    type Watch = Channels;
    type Oneshot = Channels;
    type Mutex<T: Send + 'static> = AsyncMutex<T>;

    fn spawn<F: Future<Output: Send + 'static> + Send + 'static>(future: F) -> oneshot::Receiver<F::Output> {
        let (done, handle) = oneshot::channel();
        R::spawn(future.map(|output| drop(done.send(output))));
        handle
    }

    fn spawn_blocking<F, T>(work: F) -> impl Future<Output = io::Result<T>> + Send
    where
        F: FnOnce() -> T + Send + 'static,
        T: Send + 'static,
    {
        R::blocking(work).map(Ok)
    }

    fn sleep(duration: Duration) -> R::Sleep {
        R::sleep(duration)
    }

    fn sleep_until(deadline: RaftInstant<R>) -> R::Sleep {
        R::sleep_until(deadline.0)
    }

    fn timeout<T, F: Future<Output = T> + Send>(duration: Duration, future: F) -> Self::Timeout<T, F> {
        Self::timeout_at(RaftInstant::at(R::now() + duration), future)
    }

    fn timeout_at<T, F: Future<Output = T> + Send>(deadline: RaftInstant<R>, future: F) -> Self::Timeout<T, F> {
        unless(R::sleep_until(deadline.0), future).map(|output| output.ok_or(Elapsed))
    }

    /// Tasks are never cancelled, so one that ends without a result has panicked.
    fn is_panic(_: &Self::JoinError) -> bool {
        true
    }

    fn thread_rng() -> RaftRng<R> {
        RaftRng(PhantomData)
    }

    fn new(_threads: usize) -> Self {
        Self(PhantomData)
    }

    fn block_on<F: Future<Output = T>, T>(&mut self, _future: F) -> T {
        unreachable!("only openraft's own tests start a runtime; a member runs on the one that started it")
    }
}

pub struct RaftRng<R>(PhantomData<R>);

impl<R: Runtime> rand::TryRng for RaftRng<R> {
    type Error = Infallible;

    fn try_next_u32(&mut self) -> Result<u32, Infallible> {
        Ok(R::random() as u32)
    }

    fn try_next_u64(&mut self) -> Result<u64, Infallible> {
        Ok(R::random())
    }

    fn try_fill_bytes(&mut self, bytes: &mut [u8]) -> Result<(), Infallible> {
        bytes.fill_with(|| R::random() as u8);
        Ok(())
    }
}

/// A reading of [`Runtime::now`].
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct RaftInstant<R>(pub Duration, PhantomData<fn() -> R>);

impl<R> RaftInstant<R> {
    fn at(time: Duration) -> Self {
        Self(time, PhantomData)
    }
}

impl<R: Runtime> openraft::Instant for RaftInstant<R> {
    fn now() -> Self {
        Self::at(R::now())
    }

    fn checked_add(&self, duration: Duration) -> Option<Self> {
        self.0.checked_add(duration).map(Self::at)
    }

    fn checked_sub(&self, duration: Duration) -> Option<Self> {
        self.0.checked_sub(duration).map(Self::at)
    }
}

impl<R> fmt::Debug for RaftInstant<R> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

impl<R> Add<Duration> for RaftInstant<R> {
    type Output = Self;

    fn add(self, duration: Duration) -> Self {
        Self::at(self.0 + duration)
    }
}

impl<R> Sub<Duration> for RaftInstant<R> {
    type Output = Self;

    fn sub(self, duration: Duration) -> Self {
        Self::at(self.0.saturating_sub(duration))
    }
}

impl<R> Sub for RaftInstant<R> {
    type Output = Duration;

    fn sub(self, earlier: Self) -> Duration {
        self.0.saturating_sub(earlier.0)
    }
}

impl<R> AddAssign<Duration> for RaftInstant<R> {
    fn add_assign(&mut self, duration: Duration) {
        self.0 += duration;
    }
}

impl<R> SubAssign<Duration> for RaftInstant<R> {
    fn sub_assign(&mut self, duration: Duration) {
        self.0 = self.0.saturating_sub(duration);
    }
}

#[cfg(test)]
mod tests {
    use openraft::Instant;
    use quorate_host::runtime::Tokio;
    use rand::TryRng;

    use super::*;

    #[test]
    fn instants_add_and_subtract_as_durations_do() {
        let [one, two, three] = [1, 2, 3].map(Duration::from_secs);
        let mut instant = RaftInstant::<Tokio>::at(two);
        assert_eq!(instant.checked_add(one), Some(RaftInstant::at(three)));
        assert_eq!(instant.checked_sub(one), Some(RaftInstant::at(one)));
        assert_eq!((instant.checked_add(Duration::MAX), instant.checked_sub(three)), (None, None));
        instant += one;
        assert_eq!(instant - RaftInstant::<Tokio>::at(one), two);
        instant -= two;
        assert_eq!(format!("{instant:?}"), "1s");
    }

    #[test]
    fn random_numbers_vary() {
        let mut rng = RaftRng::<Tokio>(PhantomData);
        let mut draw = || {
            let mut bytes = [0; 16];
            rng.try_fill_bytes(&mut bytes).unwrap();
            ([rng.try_next_u32(), rng.try_next_u32()], rng.try_next_u64(), bytes)
        };
        let (first, second) = (draw(), draw());
        assert!(first.0 != second.0 && first.1 != second.1 && first.2 != second.2);
    }
}
