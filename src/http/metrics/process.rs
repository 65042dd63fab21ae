//! The process metrics: CPU, memory and descriptors. A metric that the system does not provide is left out.

use std::fs;

use super::page::Page;

pub fn write(page: &mut Page) {
    if let Some(seconds) = cpu_seconds() {
        page.counter("process_cpu_seconds_total", "Processor time used, by the program and for it.").value(seconds);
    }
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    for (field, name, help) in [
        ("VmRSS:", "process_resident_memory_bytes", "Memory in use, including mapped files that are cached."),
        ("VmSize:", "process_virtual_memory_bytes", "Address space in use."),
    ] {
        if let Some(kibibytes) = number_after(field, &status) {
            page.gauge(name, help).value(kibibytes << 10);
        }
    }
    if let Ok(descriptors) = fs::read_dir("/proc/self/fd") {
        page.gauge("process_open_fds", "Open file descriptors.").value(descriptors.count());
    }
    if let Some(limit) = number_after("Max open files", &fs::read_to_string("/proc/self/limits").unwrap_or_default()) {
        page.gauge("process_max_fds", "The limit on open file descriptors.").value(limit);
    }
}

fn number_after(label: &str, text: &str) -> Option<u64> {
    text.lines().find_map(|line| line.strip_prefix(label))?.split_whitespace().next()?.parse().ok()
}

fn cpu_seconds() -> Option<f64> {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the pointer is to a live value of the type that the call writes.
    let outcome = unsafe { libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, &raw mut time) };
    (outcome == 0).then(|| time.tv_sec as f64 + time.tv_nsec as f64 / 1e9)
}
