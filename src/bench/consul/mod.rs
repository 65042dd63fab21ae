//! A load on any server of Consul's API.

mod connection;

use std::sync::Arc;
use std::time::{Duration, Instant};

use base64::prelude::{BASE64_STANDARD, Engine};
use futures_util::{StreamExt, TryStreamExt, stream};
use serde::Deserialize;
use tokio::task::JoinSet;
use tokio::time::timeout;
use tonic::Status;

pub use self::connection::Server;
use self::connection::{ANSWER_TIMEOUT, Answer, Connection};
use super::tally::Tally;
use super::{BenchResults, KEY_DIGITS, NOISE_BYTES};

/// How many connections open at a time, so that they do not overflow a server's backlog.
const OPENING_MAX: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Workload {
    /// Puts on random keys
    Put,
    /// Consistent reads of one key
    Get,
    /// One put on each key, however long that takes
    Fill,
    /// A blocking query on each connection, and one put that ends them all; an operation is one answer
    Wake,
}

/// The parameters of a benchmark.
pub struct Load {
    pub servers: Vec<Arc<Server>>,
    /// Each has one request under way at a time. They go to the servers in turn.
    pub connections: usize,
    pub keys: usize,
    pub value_bytes: usize,
    pub warm_up: Duration,
    pub length: Duration,
}

/// A load with a new prefix, outside which it writes nothing.
pub struct Run {
    load: Load,
    pub prefix: String,
    noise: Vec<u8>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Entry<'a> {
    key: &'a str,
    value: Option<&'a str>,
}

impl Run {
    pub fn new(load: Load) -> Arc<Self> {
        let noise = std::iter::repeat_with(rand::random::<u8>).take(NOISE_BYTES + load.value_bytes).collect();
        Arc::new(Self { load, prefix: format!("quorate-bench-{:08x}/", rand::random::<u32>()), noise })
    }

    /// A request that fails is counted. An answer that is wrong ends the run.
    pub async fn measure(self: &Arc<Self>, workload: Workload) -> Result<BenchResults, Status> {
        // This shows that every server takes writes, before a load is put on any.
        for server in &self.load.servers {
            self.put(&mut Connection::new(server), 0).await?;
        }
        if workload == Workload::Wake {
            return self.wake().await;
        } else if workload == Workload::Get {
            self.clients(Workload::Fill).await?;
        }
        self.clients(workload).await
    }

    pub async fn delete_keys(&self) -> Result<(), Status> {
        let target = format!("{}?recurse", self.prefix);
        is_true(&Connection::new(&self.load.servers[0]).call("DELETE", &target, b"").await?)
    }

    fn connections(&self) -> impl Iterator<Item = Connection> + use<> {
        self.load.servers.clone().into_iter().cycle().take(self.load.connections).map(|server| Connection::new(&server))
    }

    async fn clients(self: &Arc<Self>, workload: Workload) -> Result<BenchResults, Status> {
        let tally = Arc::new(match workload {
            Workload::Fill => Tally::start(Duration::ZERO, None),
            _ => Tally::start(self.load.warm_up, Some(self.load.length)),
        });
        let mut clients = JoinSet::new();
        for (client, connection) in self.connections().enumerate() {
            let (run, tally) = (self.clone(), tally.clone());
            clients.spawn(async move {
                match workload {
                    Workload::Fill => run.put_in_order(connection, client, &tally).await,
                    Workload::Get => run.get_at_random(connection, &tally).await,
                    Workload::Put | Workload::Wake => run.put_at_random(connection, &tally).await,
                }
            });
        }
        clients.join_all().await.into_iter().collect::<Result<(), _>>().map(|()| tally.figures())
    }

    async fn put_in_order(&self, mut connection: Connection, client: usize, tally: &Tally) -> Result<(), Status> {
        for number in (client..self.load.keys).step_by(self.load.connections) {
            let began = Instant::now();
            self.put(&mut connection, number).await?;
            tally.end(began, Ok(()));
        }
        Ok(())
    }

    /// Each value is a new one, since Consul does not store a put that changes nothing.
    async fn put_at_random(&self, mut connection: Connection, tally: &Tally) -> Result<(), Status> {
        while let Some(began) = tally.begin() {
            let (key, value) =
                (self.key(rand::random_range(0..self.load.keys)), self.value(rand::random_range(0..NOISE_BYTES)));
            tally.end(began, connection.call("PUT", &key, value).await).as_ref().map_or(Ok(()), is_true)?;
        }
        Ok(())
    }

    async fn get_at_random(&self, mut connection: Connection, tally: &Tally) -> Result<(), Status> {
        while let Some(began) = tally.begin() {
            let number = rand::random_range(0..self.load.keys);
            let key = self.key(number);
            if let Some(answer) = tally.end(began, connection.call("GET", &format!("{key}?consistent"), b"").await) {
                has_value(&answer, &key, self.value(number))?;
            }
        }
        Ok(())
    }

    /// No server tells when it has begun to wait, so the queries get the warm-up for that.
    async fn wake(&self) -> Result<BenchResults, Status> {
        let (key, mut writer) = (self.key(0), Connection::new(&self.load.servers[0]));
        let new_value = Vec::from_iter(self.value(0).iter().map(|byte| !byte));
        let open = |mut connection: Connection| {
            let key = key.clone();
            async move { connection.call("GET", &key, b"").await.map(|answer| (connection, answer.index)) }
        };
        let opened: Vec<_> =
            stream::iter(self.connections()).map(open).buffer_unordered(OPENING_MAX).try_collect().await?;
        let mut queries = JoinSet::new();
        for (mut connection, index) in opened {
            let target = format!("{key}?index={index}&wait=10m");
            queries.spawn(async move {
                let answer = connection.call_without_timeout("GET", &target, b"").await;
                (Instant::now(), answer, connection)
            });
        }
        if let Ok(Some(Ok((_, answer, _)))) = timeout(self.load.warm_up, queries.join_next()).await {
            return Err(answer.err().unwrap_or_else(|| Status::aborted("a blocking query ended before the put")));
        }

        let (tally, began) = (Tally::start(Duration::ZERO, None), Instant::now());
        is_true(&writer.call("PUT", &key, &new_value).await?)?;
        // The connections stay open until the last answer, since closing them is work for the servers too.
        let ended = timeout(ANSWER_TIMEOUT, queries.join_all()).await;
        let mut ended = ended.map_err(|_| Status::deadline_exceeded("the put has not ended every query"))?;
        ended.sort_unstable_by_key(|(at, ..)| *at);
        let mut last = began;
        for (at, answer, _) in ended {
            has_value(&answer?, &key, &new_value)?;
            tally.end_at(began, at, Ok(()));
            last = at;
        }
        Ok(tally.figures_at(last))
    }

    async fn put(&self, connection: &mut Connection, number: usize) -> Result<(), Status> {
        is_true(&connection.call("PUT", &self.key(number), self.value(number)).await?)
    }

    fn key(&self, number: usize) -> String {
        format!("{}{number:0KEY_DIGITS$}", self.prefix)
    }

    fn value(&self, number: usize) -> &[u8] {
        &self.noise[number % NOISE_BYTES..][..self.load.value_bytes]
    }
}

fn is_true(answer: &Answer) -> Result<(), Status> {
    match answer.body.trim_ascii() {
        b"true" => Ok(()),
        _ => Err(Status::failed_precondition("a write was not answered with true")),
    }
}

fn has_value(answer: &Answer, key: &str, value: &[u8]) -> Result<(), Status> {
    match serde_json::from_slice::<[Entry; 1]>(&answer.body) {
        Ok([entry]) if entry.key == key && entry.value == Some(BASE64_STANDARD.encode(value).as_str()) => Ok(()),
        _ => Err(Status::failed_precondition("a read did not return the value that was written")),
    }
}
