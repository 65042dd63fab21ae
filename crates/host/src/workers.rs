//! The threads that serve clients. A connection and all its calls stay on one thread, which halves the cost of a call.
//! The engine runs on none of them, so no flood of calls can delay a heartbeat.

use std::cell::OnceCell;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread::JoinHandle;

use quorate_rt::ThreadSpawner;
use tokio::runtime::{Builder, Handle, Runtime};
use tokio::sync::oneshot;

/// The threads that serve clients. Dropping this ends them with all their tasks, and waits for them.
pub struct Workers {
    spawner: Spawner,
    threads: Vec<(oneshot::Sender<()>, JoinHandle<()>)>,
}

/// Spawns tasks on the worker threads in turn.
#[derive(Clone)]
pub struct Spawner {
    runtimes: Arc<[Handle]>,
    turn: Arc<AtomicUsize>,
}

pub fn single_threaded() -> io::Result<Runtime> {
    Builder::new_current_thread().thread_name("quorate-io").enable_all().build()
}

thread_local! {
    static THREAD_SPAWNER: OnceCell<ThreadSpawner> = const { OnceCell::new() };
}

pub(crate) fn thread_spawner() -> Option<ThreadSpawner> {
    THREAD_SPAWNER.with(|thread_spawner| thread_spawner.get().cloned())
}

fn work(runtime: &Runtime, stopped: oneshot::Receiver<()>) {
    let handle = runtime.handle().clone();
    let thread_spawner: ThreadSpawner = Arc::new(move |work| drop(handle.spawn(async { work() })));
    THREAD_SPAWNER.with(|own| own.set(thread_spawner).ok());
    runtime.block_on(stopped).ok();
}

impl Workers {
    /// Starts a thread for each core but one, which is left for the engine and the disk. There is at least one thread.
    pub fn start() -> io::Result<Self> {
        let count = std::thread::available_parallelism().map_or(1, |cores| (cores.get() - 1).max(1));
        let (mut runtimes, mut threads) = (Vec::new(), Vec::new());
        for _ in 0..count {
            let (runtime, (stop, stopped)) = (single_threaded()?, oneshot::channel());
            runtimes.push(runtime.handle().clone());
            let thread = std::thread::Builder::new().name("quorate-clients".to_owned());
            threads.push((stop, thread.spawn(move || work(&runtime, stopped))?));
        }
        Ok(Self { spawner: Spawner { runtimes: runtimes.into(), turn: Arc::default() }, threads })
    }

    pub fn spawner(&self) -> Spawner {
        self.spawner.clone()
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        let threads: Vec<_> = self.threads.drain(..).map(|(_stop, thread)| thread).collect();
        threads.into_iter().for_each(|thread| _ = thread.join());
    }
}

impl Spawner {
    /// A spawner that keeps tasks on the caller's runtime.
    pub fn here() -> Self {
        Self { runtimes: [Handle::current()].into(), turn: Arc::default() }
    }

    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.runtimes[self.turn.fetch_add(1, Ordering::Relaxed) % self.runtimes.len()].spawn(task);
    }
}
