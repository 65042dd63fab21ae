use std::process::ExitCode;
use std::time::Duration;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const COLLECT_INTERVAL: Duration = Duration::from_millis(500);

// SAFETY: this is the function's declaration in the allocator that is linked above. Any thread may call it at any time.
unsafe extern "C" {
    safe fn mi_collect(force: bool);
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

fn main() -> ExitCode {
    std::thread::Builder::new().name("quorate-memory".to_owned()).spawn(return_freed_memory).ok();
    quorate::cli::main()
}
