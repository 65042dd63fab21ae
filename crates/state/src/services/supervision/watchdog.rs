//! The logic of a watchdog: a process between a command and the program that started it, which kills the command at its
//! deadline even if that program has frozen or died.

use std::time::Duration;

/// An instruction to a watchdog. It is carried out even if its sender dies afterwards.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Order {
    /// Sets the deadline at which the command is killed. A deadline that has passed cannot be extended.
    LiveUntil(Duration),
    /// Sends SIGTERM now, and SIGKILL at the given time at the latest.
    StopBy(Duration),
    Freeze,
    Thaw,
}

/// A signal for every process that the command has started.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Signal {
    /// SIGTERM, and SIGCONT so that a frozen process can act on it.
    Terminate,
    Freeze,
    Thaw,
}

/// The deadlines that a watchdog enforces on its command.
#[derive(Clone, Copy, Debug)]
pub struct Watchdog {
    live_until: Duration,
    stop_by: Option<Duration>,
}

impl Watchdog {
    /// Returns `None`, and the command must not start, unless the first order is a deadline that has not passed.
    pub fn start(first: Order, now: Duration) -> Option<Self> {
        match first {
            Order::LiveUntil(live_until) if now < live_until => Some(Self { live_until, stop_by: None }),
            _ => None,
        }
    }

    /// The time at which all of the command's remaining processes are killed.
    pub fn deadline(&self) -> Duration {
        self.stop_by.map_or(self.live_until, |stop_by| stop_by.min(self.live_until))
    }

    pub fn handle_order(&mut self, order: Order, now: Duration) -> Option<Signal> {
        match order {
            Order::LiveUntil(time) if now < self.live_until => self.live_until = time,
            Order::StopBy(time) => {
                let earlier = self.stop_by.replace(self.stop_by.map_or(time, |earlier| earlier.min(time)));
                return earlier.is_none().then_some(Signal::Terminate);
            }
            Order::Freeze if self.stop_by.is_none() => return Some(Signal::Freeze),
            Order::Thaw => return Some(Signal::Thaw),
            Order::LiveUntil(_) | Order::Freeze => {}
        }
        None
    }

    /// Notes that the command's first process has exited. The rest are killed at once, unless a stop is under way.
    pub fn handle_command_ended(&mut self) {
        self.stop_by.get_or_insert(Duration::ZERO);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(seconds: u64) -> Duration {
        Duration::from_secs(seconds)
    }

    fn started() -> Watchdog {
        Watchdog::start(Order::LiveUntil(at(10)), at(0)).unwrap()
    }

    #[test]
    fn a_deadline_that_has_passed_is_never_extended() {
        assert!(Watchdog::start(Order::LiveUntil(at(10)), at(10)).is_none());
        let mut watchdog = started();
        watchdog.handle_order(Order::LiveUntil(at(20)), at(9));
        watchdog.handle_order(Order::LiveUntil(at(30)), at(20));
        assert_eq!(watchdog.deadline(), at(20));
    }

    #[test]
    fn a_stop_signals_once_and_only_ever_comes_sooner() {
        let mut watchdog = started();
        let signals = [5, 3, 8].map(|by| watchdog.handle_order(Order::StopBy(at(by)), at(1)));
        assert_eq!((signals, watchdog.deadline()), ([Some(Signal::Terminate), None, None], at(3)));
        assert_eq!(watchdog.handle_order(Order::Freeze, at(2)), None);
    }

    #[test]
    fn children_outlive_the_command_only_while_it_is_stopping() {
        let (mut crashed, mut stopping) = (started(), started());
        stopping.handle_order(Order::StopBy(at(5)), at(1));
        [&mut crashed, &mut stopping].into_iter().for_each(Watchdog::handle_command_ended);
        assert_eq!([crashed.deadline(), stopping.deadline()], [at(0), at(5)]);
    }
}
