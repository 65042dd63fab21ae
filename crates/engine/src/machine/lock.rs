//! The lock around the state machine, which readers wait for without blocking a thread. One command can take seconds,
//! and readers that blocked the runtime's threads meanwhile would stop the heartbeats too.

use std::ops::Deref;
use std::task::{Context, Poll, Waker};

use parking_lot::{Mutex, RwLock, RwLockReadGuard};

use crate::Unavailable;
use crate::fault::Fault;

struct State<M> {
    machine: M,
    /// Damage or a panic stopped a command halfway, so nothing may be read.
    broken: bool,
}

pub struct MachineLock<M> {
    state: RwLock<State<M>>,
    readers: Mutex<Vec<Waker>>,
}

impl<M> MachineLock<M> {
    pub fn new(machine: M) -> Self {
        Self { state: RwLock::new(State { machine, broken: false }), readers: Mutex::default() }
    }

    pub fn poll_read(&self, context: &Context<'_>) -> Poll<Result<impl Deref<Target = M> + use<'_, M>, Unavailable>> {
        let state = self.state.try_read().or_else(|| {
            self.readers.lock().push(context.waker().clone());
            // Try again, since the writer may have unlocked before the waker was registered.
            self.state.try_read()
        });
        match state {
            None => Poll::Pending,
            Some(state) if state.broken => Poll::Ready(Err(Unavailable::Stopped)),
            Some(state) => Poll::Ready(Ok(RwLockReadGuard::map(state, |state| &state.machine))),
        }
    }

    /// Reads the state only if nobody holds the lock, so that the caller never waits. Otherwise returns `None`.
    pub fn peek<T>(&self, look: impl FnOnce(&M) -> T) -> Option<T> {
        (!self.state.is_locked()).then(|| self.state.try_read()).flatten().map(|state| look(&state.machine))
    }

    /// Changes the state. It blocks the thread while the lock is held elsewhere.
    pub fn write<T>(&self, change: impl FnOnce(&mut M) -> T) -> T {
        self.locked(|state| change(&mut state.machine))
    }

    pub fn try_write<T>(&self, change: impl FnOnce(&mut M) -> Result<T, Fault>) -> Result<T, Fault> {
        self.locked(|state| Fault::catch(|| change(&mut state.machine)).flatten().inspect_err(|_| state.broken = true))
    }

    fn locked<T>(&self, change: impl FnOnce(&mut State<M>) -> T) -> T {
        let result = change(&mut self.state.write());
        let readers = std::mem::take(&mut *self.readers.lock());
        readers.into_iter().for_each(Waker::wake);
        result
    }
}
