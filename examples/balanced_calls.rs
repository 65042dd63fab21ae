//! A tonic client keeps calling a service while its instances come, go and are rebalanced.
//!
//! Start `quorate dev`, and then `cargo run --example balanced_calls [ENDPOINT]`.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::stream::Empty;
use quorate::client::{Channel, Client, Instance, Registration};
use tokio::sync::oneshot;
use tokio::task::JoinHandle;
use tonic::transport::Server;
use tonic::transport::server::TcpIncoming;
use tonic::{Request, Response, Status};
use tonic_health::pb::health_client::HealthClient;
use tonic_health::pb::health_server::{Health, HealthServer};
use tonic_health::pb::{HealthCheckRequest, HealthCheckResponse};

type Failure = Box<dyn std::error::Error + Send + Sync>;

/// An example gRPC service. It answers slowly, so that calls are always in flight, and names itself in each response.
struct Slow(u16);

#[tonic::async_trait]
impl Health for Slow {
    type WatchStream = Empty<Result<HealthCheckResponse, Status>>;

    async fn check(&self, _: Request<HealthCheckRequest>) -> Result<Response<HealthCheckResponse>, Status> {
        tokio::time::sleep(Duration::from_millis(rand::random_range(0..20))).await;
        let mut response = Response::new(HealthCheckResponse::default());
        response.metadata_mut().insert("port", self.0.into());
        Ok(response)
    }

    async fn watch(&self, _: Request<HealthCheckRequest>) -> Result<Response<Self::WatchStream>, Status> {
        Err(Status::unimplemented("only Check is served"))
    }
}

struct Running {
    port: u16,
    registration: Registration,
    stop: oneshot::Sender<()>,
    serving: JoinHandle<Result<(), tonic::transport::Error>>,
}

impl Running {
    async fn start(client: &Client) -> Result<Self, Failure> {
        let (incoming, (stop, stopped)) = (TcpIncoming::bind("127.0.0.1:0".parse()?)?, oneshot::channel());
        let address = incoming.local_addr()?;
        let (service, stopped) = (HealthServer::new(Slow(address.port())), async { _ = stopped.await });
        let serving = tokio::spawn(Server::builder().serve_with_incoming_shutdown(service, incoming, stopped));
        let registration = client.register(Instance::new("slow", address.to_string()), Duration::from_secs(30)).await?;
        Ok(Self { port: address.port(), registration, stop, serving })
    }

    /// Stops the instance. Clients need not hear of that first: a call that it declines goes to the next instance.
    async fn exit(self) -> Result<(), Failure> {
        drop(self.stop);
        self.registration.deregister().await?;
        Ok(self.serving.await??)
    }
}

#[derive(Debug, Default)]
pub struct Tally {
    pub answers_by_port: BTreeMap<String, u64>,
    pub failures: Vec<String>,
}

async fn keep_calling(channel: Channel, tally: Arc<Mutex<Tally>>) {
    let mut service = HealthClient::new(channel);
    loop {
        let outcome = service.check(HealthCheckRequest::default()).await;
        let mut tally = tally.lock().unwrap();
        match outcome.as_ref().map(|response| response.metadata().get("port")?.to_str().ok()) {
            Ok(port) => *tally.answers_by_port.entry(port.unwrap_or_default().to_owned()).or_default() += 1,
            Err(status) => tally.failures.push(status.to_string()),
        }
    }
}

pub async fn run(endpoint: &str, rounds: usize) -> Result<Tally, Failure> {
    let client = Client::connect([endpoint]).await?;
    let mut instances = vec![Running::start(&client).await?, Running::start(&client).await?];
    let (resolver, tally) = (client.resolver(), Arc::<Mutex<Tally>>::default());
    let channel = resolver.channel("quorate://slow.dc1").await?;
    let callers: Vec<_> = (0..16).map(|_| tokio::spawn(keep_calling(channel.clone(), tally.clone()))).collect();

    for _ in 0..rounds {
        let newcomer = Running::start(&client).await?;
        while !tally.lock().unwrap().answers_by_port.contains_key(&newcomer.port.to_string()) {
            resolver.rebalance("dc1");
            tokio::time::sleep(Duration::from_millis(30)).await;
        }
        // Calls now most likely go to the newest instance. Stop both it and the oldest.
        instances.push(Running::start(&client).await?);
        newcomer.exit().await?;
        instances.remove(0).exit().await?;
    }

    callers.iter().for_each(JoinHandle::abort);
    futures_util::future::join_all(callers).await;
    futures_util::future::try_join_all(instances.into_iter().map(Running::exit)).await?;
    Ok(std::mem::take(&mut tally.lock().unwrap()))
}

#[tokio::main]
async fn main() -> Result<(), Failure> {
    let tally = run(&std::env::args().nth(1).unwrap_or_else(|| "127.0.0.1:2379".to_owned()), 5).await?;
    println!("{tally:#?}");
    if tally.failures.is_empty() { Ok(()) } else { Err("some calls failed".into()) }
}
