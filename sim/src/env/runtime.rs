//! The simulated runtime: tasks and time from madsim, with a separate clock for each host.

use std::cell::{Cell, RefCell};
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::FutureExt;
use quorate_rt::{Event, Runtime};

use super::Host;
pub use super::timer::elapsed;
use super::timer::{self, Timer};
use crate::dice::Dice;

/// A run that polls its tasks this many times is taken to be spinning without letting time pass.
const POLLS_MAX: u64 = 40_000_000;
const MILLION: u64 = 1_000_000;

/// A host's clock, as an offset and a rate relative to the true time.
#[derive(Clone, Copy, Debug)]
pub struct Clock {
    pub offset: Duration,
    /// The clock's rate in parts per million, where a million is the true rate.
    pub rate_ppm: u64,
}

impl Clock {
    pub const TRUE: Self = Self { offset: Duration::from_secs(24 * 3600), rate_ppm: MILLION };

    fn read(&self, elapsed: Duration) -> Duration {
        self.offset + Duration::from_nanos(elapsed.as_nanos() as u64 * self.rate_ppm / MILLION)
    }
}

struct World {
    dice: Dice,
    clocks: Vec<Clock>,
    /// How far each host's wall clock has been set back.
    wall_clocks_behind: Vec<Duration>,
    /// Receives the events that members report.
    observe: fn(Host, Event),
}

thread_local! {
    static WORLD: RefCell<Option<World>> = const { RefCell::new(None) };
    /// The host whose task is running. It is `None` for clients and faults, which use the true clock.
    static CURRENT: Cell<Option<Host>> = const { Cell::new(None) };
    static IS_BLOCKING: Cell<bool> = const { Cell::new(false) };
    static POLLS: Cell<u64> = const { Cell::new(0) };
}

fn with<T>(action: impl FnOnce(&mut World) -> T) -> T {
    WORLD.with_borrow_mut(|world| action(world.as_mut().expect("called inside a simulation")))
}

pub(crate) fn install(seed: u64, clocks: Vec<Clock>, observe: fn(Host, Event)) {
    let wall_clocks_behind = vec![Duration::ZERO; clocks.len()];
    timer::install();
    WORLD.set(Some(World { dice: Dice::new(!seed), clocks, wall_clocks_behind, observe }));
}

pub(crate) fn set_observer(observe: fn(Host, Event)) {
    with(|world| world.observe = observe);
}

pub fn dice<T>(throw: impl FnOnce(&mut Dice) -> T) -> T {
    with(|world| throw(&mut world.dice))
}

pub fn current_host() -> Option<Host> {
    CURRENT.get()
}

/// Whether the caller runs inside `Runtime::blocking`, where a real member would hold up no other task.
pub fn is_blocking() -> bool {
    IS_BLOCKING.get()
}

pub fn jump_clock(host: Host, by: Duration) {
    with(|world| world.clocks[host].offset += by);
}

pub fn set_wall_clock_back(host: Host, by: Duration) {
    with(|world| world.wall_clocks_behind[host] += by);
}

/// Changes the rate of the host's clock from now on, without making it jump.
pub fn set_clock_rate(host: Host, rate_ppm: u64) {
    with(|world| {
        let (clock, elapsed) = (&mut world.clocks[host], elapsed());
        let reading = clock.read(elapsed);
        clock.rate_ppm = rate_ppm;
        clock.offset = clock.offset + reading - clock.read(elapsed);
    });
}

/// Sleeps for `duration` of true time.
pub fn pause_for(duration: Duration) -> Timer {
    Timer::at(elapsed() + duration)
}

/// Runs `task` as part of `host`, so that it sees that host's clock.
pub fn on_host<F: Future>(host: Option<Host>, task: F) -> impl Future<Output = F::Output> {
    let mut task = Box::pin(task);
    std::future::poll_fn(move |context| {
        POLLS.set(POLLS.get() + 1);
        assert!(POLLS.get() < POLLS_MAX, "tasks are spinning on host {host:?}");
        let outer = CURRENT.replace(host);
        let polled = task.as_mut().poll(context);
        CURRENT.set(outer);
        polled
    })
}

impl World {
    fn clock(&self) -> Clock {
        CURRENT.get().map_or(Clock::TRUE, |host| self.clocks[host])
    }
}

/// The simulator's implementation of `Runtime`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Sim;

impl Runtime for Sim {
    type Sleep = Sleep;

    fn now() -> Duration {
        with(|world| world.clock().read(elapsed()))
    }

    fn wall_clock() -> Duration {
        const START_OF_2030: Duration = Duration::from_secs(1_893_456_000);
        START_OF_2030 + elapsed()
            - CURRENT.get().map_or(Duration::ZERO, |host| with(|world| world.wall_clocks_behind[host]))
    }

    fn sleep_until(deadline: Duration) -> Sleep {
        Sleep { deadline, timer: None }
    }

    fn spawn(task: impl Future<Output = ()> + Send + 'static) {
        madsim::task::spawn(on_host(CURRENT.get(), task));
    }

    async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
        pause_for(dice(|dice| if dice.percent(2) { dice.millis(5..50) } else { dice.millis(0..1) })).await;
        IS_BLOCKING.set(true);
        let result = work();
        IS_BLOCKING.set(false);
        result
    }

    fn random() -> u64 {
        dice(Dice::roll)
    }

    fn observe(event: Event) {
        with(|world| world.observe)(CURRENT.get().expect("only members report events"), event);
    }
}

/// A sleep until a deadline on the current host's clock.
pub struct Sleep {
    deadline: Duration,
    timer: Option<Timer>,
}

impl Future for Sleep {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<()> {
        let Some(left) = self.deadline.checked_sub(Sim::now()).filter(|left| !left.is_zero()) else {
            return Poll::Ready(());
        };
        while self.timer.as_mut().is_none_or(|timer| timer.poll_unpin(context).is_ready()) {
            let true_nanos = left.as_nanos() * u128::from(MILLION) / u128::from(with(|world| world.clock().rate_ppm));
            self.timer = Some(pause_for(Duration::from_nanos(true_nanos as u64 + 10)));
        }
        Poll::Pending
    }
}
