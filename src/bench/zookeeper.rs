//! A pipelined load on any server of ZooKeeper's protocol.

use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::future::try_join_all;
use quorate_host::runtime::Tokio;
use quorate_remote::Error;
use quorate_remote::zookeeper::{Client, Connection};
use quorate_state::proto::znode::step::Kind;
use quorate_state::proto::znode::{Create, SetData, Versioned};
use quorate_state::zookeeper::acl::Acl;
use quorate_state::zookeeper::wire::{Read, Request, flags};
use quorate_state::zookeeper::{acl, path};

/// The parameters of a ZooKeeper benchmark.
#[derive(Clone, Copy)]
pub struct Load {
    pub connections: usize,
    /// The number of requests in flight on each connection.
    pub in_flight: usize,
    pub znodes: usize,
    pub value_bytes: usize,
    /// The percentage of requests that write. The rest read.
    pub write_percent: usize,
    pub warm_up: Duration,
    pub duration: Duration,
    /// Whether to leave the znodes afterwards.
    pub keeps_znodes: bool,
}

impl Load {
    /// Runs the load, and returns the requests answered per second. It also returns the new znode
    /// under which it has worked.
    pub async fn run(self, client: &Client) -> Result<(f64, String), Error> {
        let mut connections = Vec::new();
        for server in client.ensemble.servers.iter().cycle().take(self.connections) {
            let mut pinned = client.clone();
            pinned.ensemble.servers = vec![server.clone()];
            connections.push(pinned.connect::<Tokio>().await?);
        }
        let home = path::child(&client.ensemble.path, &format!("quorate-bench-{:08x}", rand::random::<u32>()));
        let paths: Vec<_> = (0..self.znodes).map(|number| path::child(&home, &number.to_string())).collect();
        let data = Some(Bytes::from(vec![b'x'; self.value_bytes]));
        let create = |path: &String| {
            let acl = vec![Acl::for_anyone(acl::ALL)];
            Kind::Create(Create { path: path.clone(), data: data.clone(), acl, flags: flags::PERSISTENT, ttl_ms: None })
        };
        let created = self.on_each(&mut connections[0], [create(&home)].into_iter()).await;
        created
            .map_err(|error| Error::Invalid(format!("cannot create a child of {:?}: {error}", client.ensemble.path)))?;
        self.on_each(&mut connections[0], paths.iter().map(create)).await?;

        let counted_from = Instant::now() + self.warm_up;
        let counts = try_join_all(connections.iter_mut().map(async |connection| {
            let mut counted = 0;
            let requests = std::iter::from_fn(|| {
                let (path, now) = (paths[rand::random_range(0..paths.len())].clone(), Instant::now());
                counted += u32::from(now >= counted_from);
                (now < counted_from + self.duration).then(|| match rand::random_range(0..100) < self.write_percent {
                    true => Request::Step(Kind::SetData(SetData { path, data: data.clone(), version: -1 })),
                    false => Read::Data(path, false).into(),
                })
            });
            self.pipeline(connection, [Request::Sync(home.clone())].into_iter().chain(requests)).await.map(|()| counted)
        }));
        let answered: u32 = counts.await?.iter().sum();

        let delete = |path: &String| Kind::Delete(Versioned { path: path.clone(), version: -1 });
        if !self.keeps_znodes {
            self.on_each(&mut connections[0], paths.iter().chain([&home]).map(delete)).await?;
        }
        Ok((f64::from(answered) / self.duration.as_secs_f64(), home))
    }

    async fn on_each(
        &self,
        connection: &mut Connection<Tokio>,
        steps: impl Iterator<Item = Kind>,
    ) -> Result<(), Error> {
        self.pipeline(connection, steps.map(Request::Step)).await
    }

    /// Sends all requests, keeping `in_flight` of them outstanding: each answer releases the next.
    async fn pipeline(
        &self,
        connection: &mut Connection<Tokio>,
        mut requests: impl Iterator<Item = Request>,
    ) -> Result<(), Error> {
        let mut unanswered = requests.by_ref().take(self.in_flight).inspect(|request| connection.send(request)).count();
        while unanswered > 0 {
            let outcome = connection.next_answer().await?.outcome;
            outcome.map_err(|code| Error::Invalid(format!("a request was refused: {code}")))?;
            match requests.next() {
                Some(request) => connection.send(&request),
                None => unanswered -= 1,
            }
        }
        Ok(())
    }
}
