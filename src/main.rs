mod cli;

use std::ffi::{c_int, c_long};
use std::process::ExitCode;
use std::time::Duration;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const COLLECT_INTERVAL: Duration = Duration::from_millis(500);
/// `mi_option_arena_reserve`, in KiB.
const ARENA_RESERVE_OPTION: c_int = 23;
const SMALL_ARENA_KIB: c_long = 32 << 10;

// SAFETY: these are the functions' declarations in the allocator that is linked above. They take no pointer.
unsafe extern "C" {
    safe fn mi_collect(force: bool);
    safe fn mi_option_set(option: c_int, value: c_long);
}

/// mimalloc returns freed memory only in the course of later large allocations, which a member at rest never makes.
fn return_freed_memory() {
    // It does nothing on a thread that has never allocated.
    drop(std::hint::black_box(Box::new(0)));
    loop {
        std::thread::sleep(COLLECT_INTERVAL);
        mi_collect(true);
    }
}

/// mimalloc sets aside 1 GiB at a time, and glibc 64 MiB for each thread. Under `ulimit -v` or `-d` that counts as
/// used, and would leave no room for a file or a stack.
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
