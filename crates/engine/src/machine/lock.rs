//! The state machine behind a lock that readers wait for without holding a thread. One command can take seconds,
//! and readers that parked the runtime's threads meanwhile would stop the heartbeats too.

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
            // The writer may have left before it could see the waker.
            self.state.try_read()
        });
        match state {
            None => Poll::Pending,
            Some(state) if state.broken => Poll::Ready(Err(Unavailable::Stopped)),
            Some(state) => Poll::Ready(Ok(RwLockReadGuard::map(state, |state| &state.machine))),
        }
    }

    /// Nothing while anyone else is at work, so that the caller need not fear waiting for them.
    pub fn peek<T>(&self, look: impl FnOnce(&M) -> T) -> Option<T> {
        (!self.state.is_locked()).then(|| self.state.try_read()).flatten().map(|state| look(&state.machine))
    }

    /// Holds its thread while another writer is at work.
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
