//! Process-wide concerns: signals, panics, and hiding passwords from other processes.

pub(crate) mod systemd;

use std::error::Error;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use quorate::services::processes::stat_fields;
use quorate_rt::task::unless;
use tokio::signal::unix::{SignalKind, signal};

/// Makes any panic end the process. A panic is a broken invariant, and a member must not go on with a task missing.
pub fn exit_on_panic() {
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::exit(101);
    }));
}

/// Catches SIGXFSZ, so that exceeding the file size limit fails the write with a message and does not kill the process.
pub fn catch_file_size_limit() -> io::Result<()> {
    signal(SignalKind::from_raw(libc::SIGXFSZ)).map(drop)
}

/// Starts listening for SIGTERM and SIGINT at once, and returns a future that resolves at the first of them.
pub fn stop_signal() -> io::Result<impl Future<Output = ()>> {
    catch_file_size_limit()?;
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    Ok(async move { _ = unless(terminate.recv(), interrupt.recv()).await })
}

/// Whether the error is a closed pipe, which is not a failure: `quorate get --prefix "" | head` causes one.
pub fn is_closed_pipe(failure: &(dyn Error + 'static)) -> bool {
    failure.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}

/// An error that ends the process with this exit code, such as another program's, and no message.
#[derive(Debug, thiserror::Error)]
#[error("exit code {0}")]
pub struct Exit(pub u8);

pub fn host_name() -> String {
    let mut name = [0_u8; 256];
    // SAFETY: the call writes no more than the given length, which leaves the last byte zero.
    unsafe { libc::gethostname(name.as_mut_ptr().cast(), name.len() - 1) };
    std::ffi::CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned()
}

/// Overwrites passwords in the arguments and variables that `/proc` shows, and closes this process's memory to its
/// user's other programs. Call it after they have been parsed.
pub fn hide_password() -> io::Result<()> {
    /// The index of `arg_start` in `/proc/<pid>/stat`, counted from the state field. `arg_end`, `env_start` and
    /// `env_end` follow.
    const FIRST_BOUND: usize = 45;
    const NAMES: [&[u8]; 4] = [b"--user", b"--password", b"QUORATE_USER", b"QUORATE_PASSWORD"];
    let memory = File::options().read(true).write(true).open("/proc/self/mem");
    let fields = stat_fields(std::process::id());
    let bounds = Vec::from_iter(fields.iter().skip(FIRST_BOUND).take(4).filter_map(|field| field.parse::<u64>().ok()));
    let blot = |memory: &File, start: u64, end: u64| {
        let (mut texts, mut is_value) = (vec![0; end.saturating_sub(start) as usize], false);
        memory.read_exact_at(&mut texts, start)?;
        for text in texts.split_mut(|&byte| byte == 0) {
            let name_end = text.iter().position(|&byte| byte == b'=');
            let inline = name_end.filter(|&end| NAMES.contains(&&text[..end])).map(|end| end + 1);
            let secret = if is_value { Some(0) } else { inline };
            is_value = !is_value && NAMES.contains(&&*text);
            secret.into_iter().for_each(|from| text[from..].fill(b'*'));
        }
        memory.write_all_at(&texts, start)
    };
    memory
        .and_then(|memory| bounds.as_chunks().0.iter().try_for_each(|&[start, end]| blot(&memory, start, end)))
        .unwrap_or_else(|error| eprintln!("quorate: instances may be able to read a password in /proc: {error}"));
    // SAFETY: the call takes numbers only.
    quorate::services::watchdog::succeeded(unsafe { libc::prctl(libc::PR_SET_DUMPABLE, 0 as libc::c_ulong) })
}
