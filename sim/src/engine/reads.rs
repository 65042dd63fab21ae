//! Counts the messages and round trips of linearizable reads.

use futures_util::future::join_all;
use quorate_engine::Unavailable;
use quorate_log::proto::peer::request::Kind;

use super::control::{cut_off, engine, roles, sent_since, timing};
use super::latencies::ROUND_TRIP_MAX;
use super::{Verdict, ensure_in};
use crate::check::expect::same;
use crate::cluster;
use crate::env::Host;
use crate::env::network::request_in;
use crate::env::runtime::{elapsed, pause_for};

pub const WAITING_MAX: usize = 10;

/// Reads that arrive together share a round, in which no more voters are asked than a quorum needs.
pub async fn count_messages(host: Host) -> Verdict {
    let forwards = usize::from(host != roles()?.0);
    let checks = cluster::hosts().len() / 2 - forwards;
    // The members may still be applying earlier writes.
    pause_for(timing().heartbeat).await;
    for count in [1, 1, WAITING_MAX, WAITING_MAX + 2, 1] {
        let (since, member) = (elapsed(), engine(host)?);
        let outcomes = join_all((0..count).map(|_| member.linearize())).await;
        let expected =
            (0..count).map(|number| if number < WAITING_MAX { Ok(()) } else { Err(Unavailable::Overloaded) });
        same("the outcomes of reads", outcomes, expected.collect())?;
        ensure_in("the time of a read", elapsed() - since, ..ROUND_TRIP_MAX * (forwards + checks.min(1)) as u32)?;
        let sent = |test: fn(&Kind) -> bool| sent_since(since, |sent| request_in(&sent.frame).is_some_and(test)).len();
        let requests =
            (sent(|kind| matches!(kind, Kind::ReadIndex(_))), sent(|kind| matches!(kind, Kind::TermCheck(_))));
        same("the requests for a round of reads", requests, (forwards, checks))?;
    }
    Ok(())
}

/// A voter that falls silent costs one read a tenth of a heartbeat, and is not asked for the next.
pub async fn pass_over_a_silent_voter() -> Verdict {
    let (leader, followers) = roles()?;
    let read = async || {
        let since = elapsed();
        engine(leader)?.linearize().await.map_err(|error| format!("a read gave {error:?}"))?;
        let asked = sent_since(since, |sent| matches!(request_in(&sent.frame), Some(Kind::TermCheck(_))));
        Verdict::Ok((elapsed() - since, asked))
    };
    if followers.len() > 1 {
        cut_off(read().await?.1.first().ok_or("a read has asked no voter")?.to);
        let wait = timing().heartbeat / 10;
        ensure_in("the read that meets a silent voter", read().await?.0, wait..wait + 2 * ROUND_TRIP_MAX)?;
        ensure_in("the read after that", read().await?.0, ..ROUND_TRIP_MAX)?;
    }
    Ok(())
}
