//! Measures how soon a registry change reaches 1,000 subscribers, compared with 1,000 plain watches, and how evenly
//! 1,000 clients spread over the instances.

use std::collections::BTreeMap;
use std::process::Stdio;
use std::time::{Duration, Instant};

use futures_util::future::try_join_all;
use quorate::client::{Client, Instance, Keys, Resolver, Subscription};
use quorate_state::discovery::registry::{key_of, value_of};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::sync::mpsc;
use tokio::task::JoinSet;

type Failure = Box<dyn std::error::Error>;

const SUBSCRIBERS: usize = 1000;
const CONNECTIONS: usize = 10;
const SERVERS: usize = 10;
const ROUNDS: usize = 5;
const CHANGES_PER_ROUND: usize = 100;
const PORT: u16 = 22_379;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Audience {
    Watches,
    OwnResolvers,
    OneResolver,
}

async fn store(client: &Client, number: usize, tag: usize) -> Result<i64, Failure> {
    let instance = Instance::new("web", format!("10.0.0.{number}:80")).with_tag(tag.to_string());
    Ok(client.put(key_of(&instance), value_of(&instance)).await?)
}

async fn subscribe(resolvers: impl Iterator<Item = Resolver>) -> Result<Vec<(Resolver, Subscription)>, Failure> {
    let subscribe = async |resolver: Resolver| resolver.subscribe("web", "dc1").await.map(|each| (resolver, each));
    Ok(try_join_all(resolvers.map(subscribe)).await?)
}

/// Measures, for each write, the time from sending it until the last listener has woken.
async fn delays(
    clients: &[Client],
    audience: Audience,
    tags: std::ops::Range<usize>,
) -> Result<Vec<Duration>, Failure> {
    let ((woken, mut wakings), mut listeners) = (mpsc::unbounded_channel(), JoinSet::new());
    let (clients_in_turn, shared) = (clients.iter().cycle().take(SUBSCRIBERS), clients[0].resolver());
    if audience == Audience::Watches {
        for mut watch in
            try_join_all(clients_in_turn.map(|client| client.watch(Keys::prefix("/quorate/registry/web/")))).await?
        {
            let woken = woken.clone();
            listeners.spawn(async move { while watch.next().await.is_ok() && woken.send(()).is_ok() {} });
        }
    } else {
        let resolver =
            |client: &Client| if audience == Audience::OneResolver { shared.clone() } else { client.resolver() };
        for (_, mut subscription) in subscribe(clients_in_turn.map(resolver)).await? {
            let woken = woken.clone();
            listeners.spawn(async move {
                loop {
                    subscription.changed().await;
                    woken.send(()).ok();
                }
            });
        }
    }
    let mut delays = Vec::new();
    for tag in tags {
        let began = Instant::now();
        store(&clients[0], 1, tag).await?;
        for _ in 0..SUBSCRIBERS {
            wakings.recv().await;
        }
        delays.push(began.elapsed());
    }
    Ok(delays)
}

fn busiest_over_mean(subscriptions: &[(Resolver, Subscription)]) -> f64 {
    let mut clients = BTreeMap::<_, usize>::new();
    subscriptions
        .iter()
        .for_each(|(_, each)| *clients.entry(each.preferred().map(|server| server.id.clone())).or_default() += 1);
    (clients.into_values().max().unwrap_or(0) * SERVERS) as f64 / SUBSCRIBERS as f64
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Failure> {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?;
    let mut cluster = tokio::process::Command::new(env!("CARGO_BIN_EXE_quorate"));
    cluster
        .args(["dev", "--no-agent", "--port", &PORT.to_string()])
        .current_dir(&folder)
        .stdout(Stdio::piped())
        .kill_on_drop(true);
    let mut cluster = cluster.spawn()?;
    let mut greeting = BufReader::new(cluster.stdout.take().ok_or("no output")?).lines();
    greeting.next_line().await?.ok_or("the cluster did not start")?;
    let endpoints = (0..CONNECTIONS as u16).map(|number| [format!("127.0.0.1:{}", PORT + 2 * (number % 3))]);
    let clients = try_join_all(endpoints.map(Client::connect)).await?;
    try_join_all((1..=SERVERS).map(|number| store(&clients[0], number, 0))).await?;

    let rows = [
        (Audience::Watches, "Plain watches"),
        (Audience::OwnResolvers, "Subscribers, each with its own resolver and watch"),
        (Audience::OneResolver, "Subscribers of one resolver"),
    ];
    let mut measured = BTreeMap::<_, Vec<_>>::new();
    for (turn, (audience, _)) in rows.iter().cycle().take(ROUNDS * rows.len()).enumerate() {
        let tags = turn * CHANGES_PER_ROUND + 1..(turn + 1) * CHANGES_PER_ROUND + 1;
        measured.entry(audience).or_default().extend(delays(&clients, *audience, tags).await?);
    }
    measured.values_mut().for_each(|delays| delays.sort());
    let millis = |audience: &Audience, percent: usize| {
        measured[audience][measured[audience].len() * percent / 100].as_secs_f64() * 1e3
    };
    println!(
        "| A change reaches 1,000 | Median, ms | p99, ms | Times the watches' median |\n| --- | --- | --- | --- |"
    );
    for (audience, name) in &rows {
        let ratio = millis(audience, 50) / millis(&Audience::Watches, 50);
        println!("| {name} | {:.1} | {:.1} | {ratio:.2} |", millis(audience, 50), millis(audience, 99));
    }

    let subscriptions = subscribe(clients.iter().cycle().take(SUBSCRIBERS).map(Client::resolver)).await?;
    let mut spreads = vec![busiest_over_mean(&subscriptions)];
    for _ in 0..20 {
        subscriptions.iter().for_each(|(resolver, _)| resolver.rebalance("dc1"));
        spreads.push(busiest_over_mean(&subscriptions));
    }
    let worst = spreads.iter().copied().fold(0.0, f64::max);
    println!(
        "\nThe busiest of 10 servers has {:.2} times the mean of 1,000 clients, and at most {worst:.2} over 20 rebalancings.",
        spreads[0]
    );
    Ok(())
}
