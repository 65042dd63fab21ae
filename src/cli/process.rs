//! What belongs to the whole process: signals, panics and the log.

use std::error::Error;
use std::io::{self, IsTerminal};

use tokio::signal::unix::{SignalKind, signal};
use tracing_subscriber::EnvFilter;

use crate::engine::task::unless;

/// A panic is a broken invariant. A member must not go on with one of its tasks missing.
pub fn exit_on_panic() {
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::exit(101);
    }));
}

/// `QUORATE_LOG` overrides the level, in the syntax of `tracing`'s filters.
pub fn log_to_stderr(level: &str) {
    // openraft reports every failed call. The engine says what matters once.
    let filter =
        EnvFilter::try_from_env("QUORATE_LOG").unwrap_or_else(|_| EnvFilter::new(format!("off,quorate={level}")));
    let logger = tracing_subscriber::fmt().with_env_filter(filter).with_target(false).with_writer(io::stderr);
    logger.with_ansi(io::stderr().is_terminal()).log_internal_errors(false).init();
}

/// Listens from the call on, and resolves at the first SIGTERM or SIGINT.
pub fn stop_signal() -> io::Result<impl Future<Output = ()>> {
    // Caught, a file size limit becomes a failed write with a message.
    drop(signal(SignalKind::from_raw(libc::SIGXFSZ))?);
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    Ok(async move { _ = unless(terminate.recv(), interrupt.recv()).await })
}

/// `quorate get --prefix "" | head` is no failure.
pub fn is_closed_pipe(failure: &(dyn Error + 'static)) -> bool {
    failure.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}
