//! What belongs to the whole process: signals and panics.

use std::error::Error;
use std::io;

use tokio::signal::unix::{SignalKind, signal};

use crate::engine::task::unless;

/// A panic is a broken invariant. A member must not go on with one of its tasks missing.
pub fn exit_on_panic() {
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::exit(101);
    }));
}

/// Caught, a file size limit becomes a failed write with a message.
pub fn catch_file_size_limit() -> io::Result<()> {
    signal(SignalKind::from_raw(libc::SIGXFSZ)).map(drop)
}

/// Listens from the call on, and resolves at the first SIGTERM or SIGINT.
pub fn stop_signal() -> io::Result<impl Future<Output = ()>> {
    catch_file_size_limit()?;
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    Ok(async move { _ = unless(terminate.recv(), interrupt.recv()).await })
}

/// `quorate get --prefix "" | head` is no failure.
pub fn is_closed_pipe(failure: &(dyn Error + 'static)) -> bool {
    failure.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}

/// Ends the process with another program's exit code, and no message.
#[derive(Debug, thiserror::Error)]
#[error("exit code {0}")]
pub struct Exit(pub u8);

pub fn host_name() -> String {
    let mut name = [0_u8; 256];
    // SAFETY: the call writes no more than the given length, which leaves the last byte zero.
    unsafe { libc::gethostname(name.as_mut_ptr().cast(), name.len() - 1) };
    std::ffi::CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned()
}
