use std::path::Path;

use quorate::client::{Client, Error, Keys, Listener, Operation, Tenure, Txn};
use tokio::task::JoinHandle;

use crate::assert_mentions;
use crate::discovery::{LONG, client_of, command};
use crate::support::cluster::Member;
use crate::support::process::{Process, output_of};
use crate::support::wait::{eventually, in_time, until};

async fn await_contenders(client: &Client, count: i64) {
    eventually("the contenders", async || {
        (client.list(Keys::prefix("db/")).await.unwrap().count == count).then_some(())
    })
    .await;
}

fn campaign(client: &Client, value: &'static str) -> JoinHandle<Tenure> {
    let client = client.clone();
    tokio::spawn(async move { client.campaign("db", value, LONG).await.unwrap() })
}

async fn next_values(listener: &mut Listener) -> Vec<String> {
    let standing = in_time("news", listener.next()).await.unwrap();
    standing.contenders().iter().map(|each| String::from_utf8_lossy(&each.value).into_owned()).collect()
}

#[tokio::test]
async fn listeners_hear_of_each_leader_and_of_none_while_the_cluster_is_away() {
    let mut member = Member::start_sole(&[]).await;
    let client = client_of(&member).await;
    let first = campaign(&client, "a").await.unwrap();
    let detector = client.detector("db").unwrap();
    assert_eq!(detector.leader().await.unwrap().unwrap().token, first.token());
    let (mut plain, mut curious, mut doomed) = (detector.listen(), detector.listen_to_contenders(), detector.listen());
    assert!(tokio::spawn(async move { assert!(doomed.next().await.is_none(), "this listener fails") }).await.is_err());

    let second = campaign(&client, "b");
    await_contenders(&client, 2).await;
    let (stale, token) = (Txn::new().when(first.guard()).then(Operation::put("k", "")), first.token());
    first.release().await.unwrap();
    let second = second.await.unwrap();
    assert!(second.token() > token && !client.txn(stale).await.unwrap().succeeded);
    second.proclaim("c").await.unwrap();
    for expected in [&["a"][..], &["a", "b"], &["b"], &["c"]] {
        assert_eq!(next_values(&mut curious).await, expected);
    }
    for expected in ["a", "b", "c"] {
        assert_eq!(next_values(&mut plain).await[0], expected);
    }

    member.kill().await;
    assert_eq!(next_values(&mut plain).await, [""; 0]);
    assert!(detector.leader().await.is_err());
    member.start();
    assert_eq!(next_values(&mut plain).await, ["c"]);

    client.delete(Keys::prefix("db/")).await.unwrap();
    in_time("the loss", second.lost()).await;
    assert_eq!((second.is_held(), second.proclaim("d").await), (false, Err(Error::Lost)));
    detector.cancel();
    in_time("the end", detector.done()).await;
    assert_eq!(plain.next().await, None);
}

#[tokio::test]
async fn a_waiter_that_gives_up_leaves_the_queue() {
    let member = Member::start_sole(&[]).await;
    let client = client_of(&member).await;
    let (holder, waiter) = (client.lock("db", LONG).await.unwrap(), campaign(&client, ""));
    await_contenders(&client, 2).await;
    waiter.abort();
    await_contenders(&client, 1).await;
    drop(holder);
    await_contenders(&client, 0).await;
}

/// Runs `leader run` with a command that prints its fencing token and a grandchild's pid. Both ignore SIGTERM.
fn run_ignoring_sigterm(member: &Member, value: &str, ttl: u32) -> Process {
    let mut run = command(member, &format!("leader run db {value} --ttl {ttl} -- /bin/sh -c"));
    Process::spawn(run.arg("trap '' TERM; /bin/sleep 600 & echo $QUORATE_FENCING_TOKEN $!; wait"))
}

async fn term(runner: &Process, number: usize) -> (i64, String) {
    let line = eventually("a term", async || runner.stdout().lines().nth(number).map(str::to_owned)).await;
    let (token, grandchild) = line.split_once(' ').unwrap();
    (token.parse().unwrap(), format!("/proc/{grandchild}"))
}

#[tokio::test]
async fn the_command_ends_though_its_runner_is_frozen_or_killed() {
    let member = Member::start_sole(&[]).await;
    let mut first = run_ignoring_sigterm(&member, "a", 3);
    let (first_token, grandchild) = term(&first, 0).await;
    first.signal(libc::SIGSTOP);
    until("the command to be killed", || !Path::new(&grandchild).exists()).await;

    let mut second = run_ignoring_sigterm(&member, "b", 600);
    let (second_token, grandchild) = term(&second, 0).await;
    assert!(second_token > first_token);
    assert_eq!(output_of(&mut command(&member, "leader show db")).await, "b\n");
    first.signal(libc::SIGCONT);
    first.await_log("standing again").await;
    second.signal(libc::SIGKILL);
    until("the command to be killed", || !Path::new(&grandchild).exists()).await;
}

#[tokio::test]
async fn the_command_is_stopped_when_the_cluster_is_away_and_started_again_with_a_higher_token() {
    let mut member = Member::start_sole(&[]).await;
    let watch = Process::spawn(&mut command(&member, "leader watch db"));
    watch.await_output("no leader\n").await;
    let runner = run_ignoring_sigterm(&member, "a", 3);
    let (token, grandchild) = term(&runner, 0).await;
    watch.await_output("no leader\na\n").await;
    member.kill().await;
    until("the command to be killed", || !Path::new(&grandchild).exists()).await;
    watch.await_output("a\nno leader\n").await;
    member.start();
    assert!(term(&runner, 1).await.0 > token);
}

#[tokio::test]
async fn the_runner_passes_on_signals_and_exit_codes_and_resigns() {
    let member = Member::start_sole(&[]).await;
    let shell = |script: &str| Process::spawn(command(&member, "leader run db a --ttl 600 -- /bin/sh -c").arg(script));
    let mut polite = shell("trap 'echo bye; exit' TERM; echo up; while :; do /bin/sleep 0.1; done");
    polite.await_output("up").await;
    let json: serde_json::Value =
        output_of(&mut command(&member, "leader show db --all --json")).await.parse().unwrap();
    assert_eq!((&json["leader"]["value"], &json["contenders"][0]), (&"a".into(), &json["leader"]));
    polite.signal(libc::SIGTERM);
    assert_eq!((polite.exit().await.code(), polite.stdout()), (Some(0), "up\nbye\n".to_owned()));

    assert_eq!(shell("exit 7").exit().await.code(), Some(7));
    let mut missing = Process::spawn(&mut command(&member, "leader run db a --ttl 600 -- /no/such;program"));
    assert_eq!(missing.exit().await.code(), Some(127));
    assert_mentions(&missing.stderr(), &["cannot run \"/no/such;program\""]);
    assert_mentions(&Process::spawn(&mut command(&member, "leader show db")).failure().await, &["has no leader"]);
}

#[tokio::test]
async fn the_whole_command_ends_when_its_watchdog_is_killed() {
    let member = Member::start_sole(&[]).await;
    let mut runner = run_ignoring_sigterm(&member, "a", 600);
    let stat = |folder: &str| std::fs::read_to_string(format!("{folder}/stat")).unwrap_or_default();
    let parent = |folder: &str| stat(folder).split(' ').nth(3).unwrap().to_owned();
    let (_, grandchild) = term(&runner, 0).await;
    let watchdog = parent(&format!("/proc/{}", parent(&grandchild)));
    assert_eq!(parent(&format!("/proc/{watchdog}")), runner.id().to_string());
    // SAFETY: no memory is involved, and the process has just been seen to be our child's.
    unsafe { libc::kill(watchdog.parse().unwrap(), libc::SIGKILL) };
    assert_eq!(runner.exit().await.code(), Some(137));
    until("the command to be killed", || stat(&grandchild).split(' ').nth(2).is_none_or(|state| state == "Z")).await;
}

/// Regression: the cluster does not count time without a leader, so the lease and its key outlived the outage.
#[tokio::test]
async fn a_tenure_that_was_lost_in_an_outage_makes_way_though_it_is_kept() {
    let mut member = Member::start_sole(&[]).await;
    let client = client_of(&member).await;
    let old = client.lock("db", std::time::Duration::from_secs(3)).await.unwrap();
    member.kill().await;
    in_time("the loss", old.lost()).await;
    member.start();
    assert!(in_time("the next turn", client.lock("db", LONG)).await.unwrap().token() > old.token());
}
