//! The `quorate` binary: tunes the allocator, and runs the command line.

mod cli;

use std::ffi::{c_int, c_long};
use std::process::ExitCode;
use std::time::Duration;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const COLLECT_INTERVAL: Duration = Duration::from_millis(500);
/// mimalloc's number for the option `mi_option_arena_reserve`, whose value is in KiB.
const ARENA_RESERVE_OPTION: c_int = 23;
const SMALL_ARENA_KIB: c_long = 32 << 10;

// SAFETY: these are the functions' declarations in the allocator that is linked above. They take no pointer.
unsafe extern "C" {
    safe fn mi_collect(force: bool);
    safe fn mi_option_set(option: c_int, value: c_long);
}

/// Has mimalloc return freed memory to the system at intervals. By itself it does that only during later large
/// allocations, which an idle member never makes.
fn return_freed_memory() {
    // Allocate once, since `mi_collect` does nothing on a thread that has never allocated.
    drop(std::hint::black_box(Box::new(0)));
    loop {
        std::thread::sleep(COLLECT_INTERVAL);
        mi_collect(true);
    }
}

/// Shrinks the allocators' arenas under `ulimit -v` or `-d`. mimalloc reserves 1 GiB at a time, and glibc 64 MiB for
/// each thread. That counts against the limit, and would leave no address space for a file or a stack.
fn reserve_little_under_a_limit() {
    if quorate_host::memory::resource_limits() != (u64::MAX, u64::MAX) {
        mi_option_set(ARENA_RESERVE_OPTION, SMALL_ARENA_KIB);
        #[cfg(all(target_os = "linux", target_env = "gnu"))]
        // SAFETY: the call takes two numbers, and no other thread runs yet.
        unsafe {
            libc::mallopt(libc::M_ARENA_MAX, 1)
        };
    }
}

fn main() -> ExitCode {
    reserve_little_under_a_limit();
    std::thread::Builder::new().name("quorate-memory".to_owned()).spawn(return_freed_memory).ok();
    cli::main()
}
