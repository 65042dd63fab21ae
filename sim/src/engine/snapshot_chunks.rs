//! Sends a lone member the pieces of two snapshot transfers in any order, and compares its replies with a model.

use std::time::Duration;

use quorate_log::proto::peer::{SnapshotChunk, SnapshotDamaged, SnapshotInstall, reply, request};
use quorate_log::proto::raft::Vote;

use super::Verdict;
use super::control::{ms, record_of};
use super::lone_member::LoneMember;
use crate::check::expect::same;
use crate::cluster;
use crate::dice::Dice;
use crate::env::Host;
use crate::env::runtime::{jump_clock, pause_for};

const PIECES: u64 = 2;
const SILENCE_MAX: Duration = Duration::from_secs(120);

/// What the member should have of the latest transfer.
#[derive(Clone, Copy, PartialEq)]
enum Received {
    Pieces(u64),
    /// It has answered the request to install this many pieces.
    Judged(u64),
}

/// The snapshot is the member's own, so its log holds all of it and a whole copy only commits.
pub async fn send_in_any_order(host: Host, leader: Host, dice: &mut Dice) -> Verdict {
    let (disk, own_vote) = (cluster::disk(host).copy(), record_of(host).vote.unwrap_or_default());
    let member = LoneMember::start_on(host, &disk).await?;
    let file = member.engine.stored().0.ok_or("the member has no snapshot")?.bytes().clone();
    let offset_of = |piece: u64| file.len() as u64 * piece / PIECES;
    let verdict = |pieces| {
        if pieces == PIECES { reply::Kind::Vote(own_vote) } else { reply::Kind::SnapshotDamaged(SnapshotDamaged {}) }
    };
    let has_partial_file = || disk.lengths().contains_key("snap/received.tmp");
    let mut latest = None;
    for step in (0..30).rev() {
        // The last step leaves a transfer unfinished.
        let (transfer, piece) = if step == 0 { (3, 0) } else { (dice.pick(&[1, 1, 1, 2]), dice.within(0..PIECES)) };
        let received = latest.filter(|&(known, _)| known == transfer).map(|(_, received)| received);
        let (vote, is_install) = (Some(own_vote), step > 0 && dice.percent(30));
        let (request, next) = if is_install {
            let next = match received {
                Some(Received::Pieces(count)) => (count == piece + 1).then_some(Received::Judged(count)),
                _ => received,
            };
            (request::Kind::SnapshotInstall(SnapshotInstall { transfer, length: offset_of(piece + 1), vote }), next)
        } else {
            let (offset, data) =
                (offset_of(piece), file.slice(offset_of(piece) as usize..offset_of(piece + 1) as usize));
            let chunk = SnapshotChunk { transfer, offset, data, vote };
            if step > 0 && dice.percent(10) {
                let deposed = SnapshotChunk { vote: Some(Vote { term: own_vote.term - 1, ..own_vote }), ..chunk };
                let reply = member.ask(leader, request::Kind::SnapshotChunk(deposed)).await?;
                same("the reply to a deposed leader", reply, Some(reply::Kind::Vote(own_vote)))?;
                continue;
            }
            let next = match received {
                Some(Received::Pieces(count)) => Some(Received::Pieces(count + u64::from(count == piece))),
                Some(Received::Judged(PIECES)) => received,
                _ => (piece == 0).then_some(Received::Pieces(1)),
            };
            (request::Kind::SnapshotChunk(chunk), next)
        };
        let expected = next.map(|next| match next {
            Received::Pieces(count) => reply::Kind::SnapshotLength(offset_of(count)),
            Received::Judged(count) => verdict(count),
        });
        latest = next.map(|next| (transfer, next)).or(latest);
        let what = format!("the reply to piece {piece} of transfer {transfer} (install: {is_install})");
        same(&what, member.ask(leader, request).await?, expected)?;
        same("whether a partial file is kept", has_partial_file(), matches!(latest, Some((_, Received::Pieces(_)))))?;
    }
    for (jump, is_kept) in [(SILENCE_MAX - ms(2000), true), (ms(2000), false)] {
        jump_clock(host, jump);
        pause_for(ms(400)).await;
        same("whether an abandoned transfer is kept", has_partial_file(), is_kept)?;
    }
    member.stop().await;
    Ok(())
}
