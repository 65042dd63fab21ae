//! Loses one frame, and checks that it is sent again neither sooner nor later than its timeout says.

use std::cell::Cell;
use std::time::Duration;

use futures_util::future::join;
use quorate_engine::config::Timing;
use quorate_log::proto::peer::frame::Body;
use quorate_log::proto::peer::{Frame, reply, request};
use quorate_rt::Lane;

use super::control::{self, drop_frames, engine, id_of, sent_since, timing, write};
use super::latencies::ROUND_TRIP_MAX;
use super::machine::Command;
use super::{Verdict, ensure_in};
use crate::cluster;
use crate::dice::Dice;
use crate::env::Host;
use crate::env::network::{Sent, append_in, reply_in, request_in};
use crate::env::runtime::{elapsed, pause_for};

/// A frame's deadline grows by a second for this many bytes.
const BYTES_PER_SECOND: u32 = 64 << 10;

pub async fn lose_each_kind(leader: Host, follower: Host, dice: &mut Dice) -> Verdict {
    let (Timing { heartbeat, election, .. }, member, id) = (timing(), engine(follower)?, id_of(follower));

    let since = drop_next(|frame| matches!(frame.body, Some(Body::Proposal(_))));
    write(follower, &Command::default()).await?;
    let gap = first_gap(since, |sent| matches!(sent.frame.body, Some(Body::Proposal(_))))?;
    ensure_in("the wait for a lost proposal", gap, election / 2..election / 2 + heartbeat + ROUND_TRIP_MAX)?;

    // A broken connection fails the call at once.
    let is_read = |frame: &Frame| matches!(request_in(frame), Some(request::Kind::ReadIndex(_)));
    let (since, leader_id) = (drop_next(is_read), id_of(leader));
    let break_connection = async {
        pause_for(ROUND_TRIP_MAX).await;
        member.handle_link_lost(leader_id);
    };
    join(member.linearize(), break_connection).await.0.map_err(|error| format!("a read gave {error:?}"))?;
    let gap = first_gap(since, |sent| is_read(&sent.frame))?;
    ensure_in("the wait for a lost read", gap, heartbeat / 2..heartbeat / 2 + 2 * ROUND_TRIP_MAX)?;

    // The follower's silence may reach its election timeout, and only a third member would refuse its pre-vote.
    if cluster::hosts().len() > 2 {
        pause_for(heartbeat).await;
        let since = drop_next(move |frame| frame.from() == id && matches!(reply_in(frame), Some(reply::Kind::Done(_))));
        pause_for(election + 4 * heartbeat).await;
        let is_heartbeat =
            |sent: &Sent| sent.to == follower && sent.lane == Lane::Control && append_in(&sent.frame).is_some();
        let heartbeats = sent_since(since - heartbeat, is_heartbeat);
        let gap = heartbeats.windows(2).map(|pair| pair[1].at - pair[0].at).max().unwrap_or_default();
        ensure_in("the wait for a heartbeat's lost reply", gap, election - heartbeat..election + 2 * heartbeat)?;
    }

    // The long deadline of a large append must not delay the next one's.
    if dice.percent(50) {
        pause_for(2 * election + heartbeat).await;
        write(leader, &Command::new(0, u64::from(BYTES_PER_SECOND) * (2 * election.as_secs() + 2))).await?;
        control::await_all_caught_up().await?;
    }
    let has_entries =
        move |frame: &Frame| frame.to() == id && append_in(frame).is_some_and(|it| !it.entries.is_empty());
    let (since, bytes) = (drop_next(has_entries), dice.within(10_000..40_000));
    write(leader, &Command::new(0, bytes)).await?;
    control::until("the follower has caught up", 4 * election, || control::has_caught_up(follower)).await?;
    let due = 2 * election + Duration::from_secs(bytes) / BYTES_PER_SECOND + heartbeat;
    ensure_in(
        "the wait for a lost append",
        first_gap(since, |sent| has_entries(&sent.frame))?,
        due..due + heartbeat / 2,
    )
}

/// Loses the next frame that passes the test, and returns the present time.
fn drop_next(test: impl Fn(&Frame) -> bool + 'static) -> Duration {
    let has_dropped = Cell::new(false);
    drop_frames(move |frame| test(frame) && !has_dropped.replace(true));
    elapsed()
}

/// The time between the first two frames that pass the test.
fn first_gap(since: Duration, test: impl Fn(&Sent) -> bool) -> Verdict<Duration> {
    let sent = sent_since(since, test);
    sent.get(1).map(|again| again.at - sent[0].at).ok_or_else(|| "a lost frame was not sent again".to_owned())
}
