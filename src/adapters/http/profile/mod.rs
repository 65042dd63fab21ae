//! `/debug/pprof/profile`: where the process spends its processor time.

mod format;
mod sampler;

use std::time::{Duration, Instant};

use http::StatusCode;

use self::sampler::{Sampler, Stacks};
use super::{Query, reply};
use crate::adapters::listener::Response;
use crate::adapters::runtime::Tokio;
use crate::engine::env::Runtime;
use crate::engine::task::unless;

const SECONDS_DEFAULT: u64 = 30;
const SECONDS_MAX: u64 = 300;
const COLLECTION_INTERVAL: Duration = Duration::from_millis(100);

pub async fn cpu(stopping: impl Future, query: Query<'_>) -> Response {
    let seconds = query.values("seconds").next().map_or(Ok(SECONDS_DEFAULT), str::parse);
    let Ok(seconds @ 1..=SECONDS_MAX) = seconds else {
        return reply::text(StatusCode::BAD_REQUEST, format!("quorate: seconds must be from 1 to {SECONDS_MAX}\n"));
    };
    let sampler = match Sampler::start() {
        Ok(sampler) => sampler,
        Err(error) => return reply::text(StatusCode::CONFLICT, format!("quorate: cannot profile: {error}\n")),
    };
    let (began, mut stacks) = (Instant::now(), Stacks::new());
    let collect = async {
        while began.elapsed() < Duration::from_secs(seconds) {
            Tokio::sleep(COLLECTION_INTERVAL).await;
            sampler.collect(&mut stacks);
        }
    };
    unless(stopping, collect).await;
    drop(sampler);
    let duration = began.elapsed();
    let profile = Tokio::blocking(move || format::encode(&stacks, sampler::PERIOD, duration)).await;
    reply::whole(StatusCode::OK, "application/octet-stream", profile)
}
