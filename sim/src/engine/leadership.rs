//! Checks that each change of leadership comes neither sooner nor later than the docs say, and goes to the right member.

use std::time::Duration;

use futures_util::future::join4;
use quorate_engine::Unavailable;
use quorate_engine::config::Timing;
use quorate_log::membership::changes::Change;
use quorate_log::proto::peer::{reply, request};
use quorate_rt::task::within;

use super::control::{self, drop_frames, engine, id_of, ms, roles, sent_since, shows, take_down, timing, until, write};
use super::machine::Command;
use super::{Report, Verdict, ensure_in, lone_voter, run_on};
use crate::check::expect::{require, same};
use crate::cluster;
use crate::dice::Dice;
use crate::env::Host;
use crate::env::network::{Sent, append_in, hello_in, reply_in, request_in};
use crate::env::runtime::{Sim, elapsed, pause_for};
use crate::faults::kinds::CrashKind;
use crate::journal::{self, Path, TimelineEvent};
use crate::run::plan::Setup;

/// The time for a few messages and syncs, and for the scenario to notice.
const SLACK: Duration = ms(30);

pub fn run(dice: &mut Dice) -> Report {
    let mut setup = Setup::plain(dice.pick(&[1, 3, 3, 3, 4, 4, 5]));
    (setup.timing.heartbeat, setup.timing.election) = dice.pick(&[(ms(100), ms(500)), (ms(150), ms(1000))]);
    setup.sync_latencies.fill(ms(1));
    run_on(setup, dice, "timely leadership", async |dice| {
        if cluster::hosts().len() == 1 {
            return restart_sole_voter().await;
        }
        for event in [0, 1 + dice.below(4), 5 + dice.below(3)] {
            control::await_all_caught_up().await?;
            pause_for(2 * timing().election + dice.millis(0..200)).await;
            let (leader, followers) = roles()?;
            match event {
                0 => kill(leader, followers, dice.percent(40)).await?,
                1 => raise_false_alarms(leader, followers, dice).await?,
                2 => transfer(leader, followers, dice).await?,
                3 => cut_power(leader, followers, dice.percent(40)).await?,
                4 => depose_unawares(leader).await?,
                5 => isolate(leader).await?,
                6 => fail_to_transfer(leader, followers[0]).await?,
                _ => stall_disk(leader).await?,
            }
        }
        cluster::hosts().for_each(|host| take_down(host, CrashKind::PowerCut));
        let mut hosts = Vec::from_iter(cluster::hosts());
        dice.shuffle(&mut hosts);
        lone_voter::await_founders(hosts[0], hosts[1], dice).await?;
        lone_voter::stay_leaderless(hosts[0], hosts[1], dice).await?;
        for _ in 0..3 {
            lone_voter::follow(hosts[0], hosts[1], hosts[2], dice).await?;
        }
        Ok(())
    })
}

/// Who has reported that it leads the term, and when.
fn reports_of_leading(term: u64) -> Vec<(Option<Host>, Duration)> {
    let text = format!("leads term {term}");
    journal::with(|journal| {
        let reports =
            journal.timeline.iter().filter(|it| matches!(&it.event, TimelineEvent::Note(note) if *note == text));
        reports.map(|moment| (moment.host, moment.at)).collect()
    })
}

/// A sole founder leaves time for a cluster that has grown to refuse it. After a restart it leads at once.
async fn restart_sole_voter() -> Verdict {
    let (heartbeat, first) = (timing().heartbeat, reports_of_leading(1).pop().map(|(_, at)| at));
    ensure_in("the time until a sole founder leads", first, Some(4 * heartbeat)..)?;
    cluster::kill(0, CrashKind::Killed, Duration::ZERO);
    until("it has started", 2 * timing().election, || engine(0).is_ok()).await?;
    until("it leads again", 2 * heartbeat, || cluster::leader().is_some()).await.map(drop)
}

fn term_of(host: Host) -> Verdict<u64> {
    Ok(engine(host)?.status().get().term.0)
}

fn vote_requests(since: Duration, is_fast: impl Fn(bool) -> bool) -> Vec<Sent> {
    sent_since(
        since,
        |sent| matches!(request_in(&sent.frame), Some(request::Kind::RequestVote(asked)) if is_fast(asked.leader_gone)),
    )
}

/// For how long the first member to ask for votes had not heard from the leader.
fn silence_before_first_request(since: Duration) -> Verdict<Duration> {
    let first = vote_requests(since, |_| true).into_iter().next().ok_or("nobody has asked for votes")?;
    let is_answer = |sent: &Sent| matches!(reply_in(&sent.frame), Some(reply::Kind::Done(_)));
    let answers =
        sent_since(since - timing().election, |sent| sent.from == first.from && sent.at < first.at && is_answer(sent));
    Ok(first.at - answers.last().ok_or("a follower has answered no heartbeat")?.at)
}

/// Writes an entry that does not reach `lagging`, which still gets heartbeats.
async fn leave_behind(leader: Host, lagging: Host) -> Verdict {
    let (from, to) = (id_of(leader), id_of(lagging));
    drop_frames(move |frame| {
        (frame.from(), frame.to()) == (from, to) && append_in(frame).is_some_and(|append| !append.entries.is_empty())
    });
    write(leader, &Command::default()).await?;
    pause_for(timing().heartbeat + SLACK).await;
    Ok(())
}

/// The member with the longest log takes over in one election, and the lowest id breaks a tie.
async fn kill(leader: Host, followers: Vec<Host>, does_first_lag: bool) -> Verdict {
    let (heartbeat, term, turn) = (timing().heartbeat, term_of(leader)?, u32::from(does_first_lag));
    let changes = |host| engine(host).map(|member| member.meters().leader_changes.get());
    if does_first_lag {
        leave_behind(leader, followers[0]).await?;
    }
    let (since, successor, changes_before) = (elapsed(), followers[turn as usize], changes(followers[0])?);
    take_down(leader, CrashKind::Killed);
    until("a successor leads", heartbeat * (3 + 2 * turn) / 4 + SLACK, || cluster::leader().is_some()).await?;
    same("the successor and its term", (roles()?.0, term_of(successor)?), (successor, term + 1))?;
    let silence = silence_before_first_request(since)?;
    ensure_in("the silence before a failover", silence, heartbeat / 2 - ms(1)..heartbeat * 5 / 4 + ms(5))?;
    pause_for(2 * heartbeat).await;
    let reporters = Vec::from_iter(reports_of_leading(term + 1).into_iter().map(|(host, _)| host));
    same("who reports that it leads", reporters, vec![Some(successor)])?;
    let is_bystander = |sent: &&Sent| !followers[..=turn as usize].contains(&sent.from);
    same("the requests of later turns", vote_requests(since, |_| true).iter().filter(is_bystander).count(), 0)?;
    same("the leader changes", changes(followers[0])?, changes_before + 1)
}

/// A connection that breaks deposes no leader that a quorum hears, and a member soon stops asking about it.
async fn raise_false_alarms(leader: Host, mut followers: Vec<Host>, dice: &mut Dice) -> Verdict {
    dice.shuffle(&mut followers);
    let (Timing { heartbeat, election, .. }, term, follower) = (timing(), term_of(leader)?, followers[0]);
    let hellos =
        |since, ends| sent_since(since, |sent| (sent.from, sent.to) == ends && hello_in(&sent.frame).is_some()).len();
    let since = elapsed();
    engine(follower)?.handle_link_lost(id_of(followers[1]));
    pause_for(election).await;
    ensure_in("the hellos after a break with another follower", hellos(since, (follower, leader)), ..=3)?;

    let since = elapsed();
    cluster::reset_connections(leader);
    pause_for(election).await;
    same("the vote requests after a reset", vote_requests(since, |_| true).len(), 0)?;
    ensure_in("the hellos after a reset", hellos(since, (follower, leader)), 4..=15)?;

    let since = elapsed();
    control::cut_off(follower);
    // A frame in flight would show that the connection works.
    pause_for(ms(2)).await;
    engine(follower)?.handle_link_lost(id_of(leader));
    pause_for(2 * election + heartbeat).await;
    let last = vote_requests(since, |is_fast| is_fast).pop().map(|sent| sent.at - since);
    ensure_in("the last request for a failover", last.unwrap_or_default(), heartbeat / 2..election + 2 * heartbeat)?;
    require!(!engine(leader)?.recently_heard_peers().contains(&id_of(follower)), "a silent peer counts as heard");
    let heartbeats = election.div_duration_f64(heartbeat) as usize;
    ensure_in("the hellos to a silent follower", hellos(since + election, (leader, follower)), heartbeats..)?;
    for wait in [election, heartbeat] {
        pause_for(wait).await;
        let status = engine(follower)?.current_status();
        same("the leader of a follower that is cut off", (status.leader, status.leaderless), (None, true))?;
    }
    same("the leader and the follower's term", (roles()?.0, term_of(follower)?), (leader, term))
}

/// Leadership goes at once to a follower that is neither behind nor silent.
async fn transfer(leader: Host, followers: Vec<Host>, dice: &mut Dice) -> Verdict {
    let (unfit, term, is_silent) = (dice.pick(&followers), term_of(leader)?, dice.percent(50));
    if is_silent {
        control::cut_off(unfit);
        pause_for(timing().election / 2 + SLACK).await;
    } else {
        leave_behind(leader, unfit).await?;
    }
    let (since, successors) = (elapsed(), engine(leader)?.successors());
    let rank = successors.iter().position(|&id| id == id_of(unfit));
    same("the rank of an unfit successor", rank, (!is_silent).then_some(followers.len() - 1))?;
    engine(leader)?.transfer_leadership().await;
    ensure_in("the time of a transfer", elapsed() - since, ..2 * SLACK)?;
    same("the new leader and term", (Some(&id_of(roles()?.0)), term_of(leader)?), (successors.first(), term + 1))?;
    transfer_back(leader).await
}

/// A new leader serves no read until an entry of its term is committed. Its earlier transfer does not end that term.
async fn transfer_back(former: Host) -> Verdict {
    let (Timing { heartbeat, election, .. }, member) = (timing(), engine(former)?);
    control::await_all_caught_up().await?;
    pause_for(2 * heartbeat).await;
    let (leader, term) = (roles()?.0, term_of(former)?);
    drop_frames(|frame| append_in(frame).is_some_and(|append| !append.entries.is_empty()));
    engine(leader)?.transfer_leadership_to(id_of(former), 2 * SLACK).await;
    same("a read before the first commit", within::<Sim, _>(2 * heartbeat, member.linearize()).await, None)?;
    drop_frames(|_| false);
    pause_for(3 * election).await;
    same("the term after a transfer back", member.leading_term().map(|led| led.0), Some(term + 1))
}

/// A leader that has been replaced serves no read, and learns of the later term from the reply to its next append.
async fn depose_unawares(leader: Host) -> Verdict {
    let (heartbeat, member, id, term) = (timing().heartbeat, engine(leader)?, id_of(leader), term_of(leader)?);
    drop_frames(move |frame| match (request_in(frame), reply_in(frame)) {
        (Some(request::Kind::TermCheck(_)), _) | (_, Some(reply::Kind::Term(_) | reply::Kind::Vote(_))) => false,
        (Some(request::Kind::Append(append)), _) if frame.from() == id => append.entries.is_empty(),
        _ => [frame.from(), frame.to()].contains(&id),
    });
    // A frame in flight would show that the connection works.
    pause_for(ms(2)).await;
    cluster::reset_connections(leader);
    until("a successor leads", 3 * heartbeat, || cluster::leader() != Some(leader)).await?;
    same("a read from the old leader", within::<Sim, _>(heartbeat / 2, member.linearize()).await, None)?;
    drop(control::propose(&member, &Command::default()));
    until("it learns of the later term", SLACK, || member.status().get().term.0 > term).await.map(drop)
}

/// The followers of a silent leader take turns by id, so the first whose log is long enough wins one election.
async fn cut_power(leader: Host, followers: Vec<Host>, does_first_lag: bool) -> Verdict {
    let (election, term) = (timing().election, term_of(leader)?);
    if does_first_lag {
        leave_behind(leader, followers[0]).await?;
    }
    let (since, turn) = (elapsed(), usize::from(does_first_lag));
    take_down(leader, CrashKind::PowerCut);
    pause_for(election * 4 / 3 + SLACK).await;
    let (silence, first_turn) = (silence_before_first_request(since)?, election + election / 9);
    ensure_in("the silence before an election", silence, first_turn - ms(2)..first_turn + ms(2))?;
    same("the successor and its term", (roles()?.0, term_of(followers[turn])?), (followers[turn], term + 1))?;
    let is_bystander = |sent: &&Sent| !followers[..=turn].contains(&sent.from);
    same("the requests of later turns", vote_requests(since, |_| true).iter().filter(is_bystander).count(), 0)?;
    same("the requests for a failover", vote_requests(since, |is_fast| is_fast).len(), 0)
}

/// Checks that the leader steps down that long after `since`, give or take a heartbeat.
async fn expect_step_down(since: Duration, after: Duration) -> Verdict {
    let (heartbeat, before) = (timing().heartbeat, journal::reached(Path::StepDown));
    until("the leader steps down", after + heartbeat + SLACK, || journal::reached(Path::StepDown) > before).await?;
    ensure_in("the time until it steps down", elapsed() - since, after - heartbeat - SLACK..)
}

/// A leader that is cut off steps down, then reports that there is no leader, and lets its requests time out.
async fn isolate(leader: Host) -> Verdict {
    let (Timing { heartbeat, election, .. }, since, member) = (timing(), elapsed(), engine(leader)?);
    control::cut_off(leader);
    let status_changes = async {
        expect_step_down(since, election * 3 / 2).await?;
        until("it has no leader", 3 * election, || member.current_status().leaderless).await?;
        ensure_in(
            "the time until it has no leader",
            elapsed() - since,
            3 * election - heartbeat - SLACK..3 * election + SLACK,
        )
    };
    let written = async { (control::propose(&member, &Command::default()).await, elapsed() - since) };
    let read = async { (member.linearize().await, elapsed() - since) };
    let removed = async { (member.change_members(Change::Remove(member.id().0)).await.map(drop), elapsed() - since) };
    let (changes, written, read, removed) = join4(status_changes, written, read, removed).await;
    changes?;
    let time_limit = ms(5000) + 2 * election;
    for (outcome, taken) in [written, read, removed] {
        same("a request to a member that is cut off", outcome, Err(Unavailable::Timeout))?;
        ensure_in("the time until a request fails", taken, time_limit..time_limit + heartbeat + SLACK)?;
    }
    same(
        "its leader and failed proposals",
        (member.status().get().leader, member.meters().proposals_failed.get()),
        (None, 1),
    )?;
    cluster::with(|cluster| cluster.network.heal(|_| true));
    let follows = || shows(leader, |member| member.status().get().leader.is_some());
    until("it follows the new leader", 2 * election, follows).await.map(drop)
}

/// A leader takes no writes during a transfer, so its term has to end even if nobody takes over.
async fn fail_to_transfer(leader: Host, successor: Host) -> Verdict {
    let (Timing { heartbeat, election, .. }, term) = (timing(), term_of(leader)?);
    drop_frames(|frame| {
        matches!(request_in(frame), Some(request::Kind::TransferLeader(_) | request::Kind::RequestVote(_)))
    });
    let taken_over = engine(leader)?.transfer_leadership_to(id_of(successor), heartbeat).await;
    same("the successor and the term after a lost transfer", (taken_over, term_of(leader)?), (None, term))?;
    until("the term ends", 3 * election + SLACK, || term_of(leader).is_ok_and(|now| now > term)).await.map(drop)
}

async fn stall_disk(leader: Host) -> Verdict {
    let (since, member) = (elapsed(), engine(leader)?);
    cluster::disk(leader).condition(|condition| condition.stalled += 1);
    drop(control::propose(&member, &Command::default()));
    expect_step_down(since, 4 * timing().election).await?;
    ensure_in(
        "the sync time that it reports",
        member.recent_sync_time(),
        elapsed() - since - SLACK..elapsed() - since + SLACK,
    )
}
