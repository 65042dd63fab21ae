//! `/debug/pprof/profile`: where the process spends its processor time.

mod format;

use std::time::{Duration, Instant};

use http::StatusCode;
use quorate_host::listener::Response;
use quorate_host::runtime::Tokio;
use quorate_rt::Runtime;
use quorate_rt::task::unless;

use super::{Query, reply};

const SECONDS_DEFAULT: u64 = 30;
const SECONDS_MAX: u64 = 300;
const SAMPLES_PER_SECOND: u32 = 100;
/// Libraries whose samples are dropped, and with them the time spent in system calls. Unwinding a stack from a signal
/// could wait for a lock that the interrupted code holds in one of them.
const UNSAFE_TO_UNWIND: [&str; 5] = ["libc", "libgcc", "pthread", "vdso", "ld-linux"];

pub async fn cpu(stopping: impl Future, query: Query<'_>) -> Response {
    let seconds = query.values("seconds").next().map_or(Ok(SECONDS_DEFAULT), |text| text.parse());
    let Ok(seconds @ 1..=SECONDS_MAX) = seconds else {
        return reply::text(StatusCode::BAD_REQUEST, format!("quorate: seconds must be from 1 to {SECONDS_MAX}\n"));
    };
    let builder =
        pprof::ProfilerGuardBuilder::default().frequency(SAMPLES_PER_SECOND as i32).blocklist(&UNSAFE_TO_UNWIND);
    let profiler = match Tokio::blocking(|| builder.build()).await {
        Ok(profiler) => profiler,
        Err(pprof::Error::Running) => return cannot_profile(StatusCode::CONFLICT, "another profile is being taken"),
        Err(error) => return cannot_profile(StatusCode::INTERNAL_SERVER_ERROR, error),
    };
    let began = Instant::now();
    unless(stopping, Tokio::sleep(Duration::from_secs(seconds))).await;
    let (period, duration) = (Duration::from_secs(1) / SAMPLES_PER_SECOND, began.elapsed());
    match Tokio::blocking(move || profiler.report().build().map(|report| format::encode(&report, period, duration)))
        .await
    {
        Ok(profile) => reply::whole(StatusCode::OK, "application/octet-stream", profile),
        Err(error) => cannot_profile(StatusCode::INTERNAL_SERVER_ERROR, error),
    }
}

fn cannot_profile(status: StatusCode, cause: impl std::fmt::Display) -> Response {
    reply::text(status, format!("quorate: cannot profile: {cause}\n"))
}
