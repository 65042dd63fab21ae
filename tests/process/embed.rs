//! Embeds a custom state machine, and a whole member, in the test's own process.

use std::error::Error as StdError;

use quorate::client::Client;
use quorate::embed::{Error, Member, Replica, ReplicaBuilder, StateMachine, http};
use tempfile::TempDir;

use crate::assert_mentions;
use crate::support::files;
use crate::support::http::Exchange;
use crate::support::ports::Port;
use crate::support::process::{Process, output_of, quorate};
use crate::support::wait::{eventually, in_time};

#[derive(Default)]
struct AppendedBytes<const RESTORES: bool = true>(Vec<u8>);

impl<const RESTORES: bool> StateMachine for AppendedBytes<RESTORES> {
    const NAME: &'static str = "scroll";

    type Output = usize;

    fn apply(&mut self, command: &[u8]) -> usize {
        assert_ne!(command, b"poison");
        self.0.extend(command);
        self.0.len()
    }

    fn snapshot(&self) -> Vec<u8> {
        self.0.clone()
    }

    fn restore(snapshot: &[u8]) -> Result<Self, Box<dyn StdError + Send + Sync>> {
        if RESTORES { Ok(Self(snapshot.to_vec())) } else { Err("it is in an old script".into()) }
    }
}

#[derive(Default)]
struct Stateless;

impl StateMachine for Stateless {
    const NAME: &'static str = "void";

    type Output = ();

    fn apply(&mut self, _: &[u8]) {}

    fn snapshot(&self) -> Vec<u8> {
        Vec::new()
    }

    fn restore(_: &[u8]) -> Result<Self, Box<dyn StdError + Send + Sync>> {
        Ok(Self)
    }
}

struct Site {
    home: TempDir,
    ports: Vec<Port>,
}

impl Site {
    fn new() -> Self {
        Self { home: TempDir::new().unwrap(), ports: (0..4).map(|_| Port::reserve()).collect() }
    }

    fn folder(&self, number: usize) -> std::path::PathBuf {
        self.home.path().join(number.to_string())
    }

    fn builder(&self, number: usize) -> ReplicaBuilder {
        ReplicaBuilder::new(number.to_string(), self.folder(number)).snapshot_every(1)
    }

    fn founder<M: StateMachine>(&self, number: usize, of: usize) -> Replica<M> {
        let founders = (0..of).map(|each| (each.to_string(), self.ports[each].url().to_string()));
        self.builder(number).founders(founders).start().unwrap()
    }

    async fn await_snapshot(&self, replica: &Replica<AppendedBytes>, number: usize) {
        eventually("a snapshot", async || {
            replica.propose("").await.ok()?;
            let mut names =
                std::fs::read_dir(self.folder(number).join("snap")).unwrap().map(|entry| entry.unwrap().path());
            names.any(|name| name.extension().is_some_and(|kind| kind == "snap")).then_some(())
        })
        .await;
    }
}

async fn stop<M: StateMachine>(replica: &Replica<M>) {
    replica.stop();
    in_time("a stop", replica.stopped()).await.unwrap();
}

async fn text_of(replica: &Replica<AppendedBytes>) -> String {
    eventually("a read", async || replica.read(|bytes| String::from_utf8(bytes.0.clone()).unwrap()).await.ok()).await
}

#[tokio::test]
async fn replicas_agree_across_damage_and_a_change_of_members() {
    let site = Site::new();
    let mut replicas: Vec<Replica<AppendedBytes>> = (0..3).map(|number| site.founder(number, 3)).collect();
    in_time("a leader", replicas[0].ready()).await.unwrap();
    assert_eq!([replicas[0].propose("marker").await, replicas[1].propose("!").await], [Ok(6), Ok(7)]);
    assert!(matches!(replicas[0].propose(vec![0; 17 << 20]).await, Err(Error::Invalid(_))));

    stop(&replicas[2]).await;
    assert!(matches!(replicas[2].propose("late").await, Err(Error::Stopped(_))));
    files::damage(&site.folder(2), "wal", "marker");
    replicas[2] = site.founder(2, 3);
    assert_eq!(text_of(&replicas[2]).await, "marker!");

    let url = site.ports[3].url().to_string();
    let id = replicas[1].add_peer(&url).await.unwrap();
    assert_eq!(replicas[1].add_peer(&url).await, Err(Error::Invalid("Peer URLs already exists".to_owned())));
    replicas.push(site.builder(3).join(url).start().unwrap());
    assert_eq!(text_of(&replicas[3]).await, "marker!");
    let peers = async || replicas[3].peers().await.ok().filter(|peers| peers.iter().all(|peer| peer.is_voter));
    let peers = eventually("a promotion", peers).await;
    assert!(peers.iter().any(|peer| peer.id == id && peer.name == "3"));
    let first = peers.iter().find(|peer| peer.name == "0").unwrap().id;
    eventually("a removal", async || replicas[3].remove_peer(first).await.ok()).await;
    in_time("the removed one to stop", replicas[0].stopped()).await.unwrap();
    assert_eq!(replicas[3].propose("?").await, Ok(8));
}

#[tokio::test]
async fn a_folder_is_left_whole_by_a_machine_that_cannot_read_it() {
    let site = Site::new();
    let replica: Replica<AppendedBytes> = site.founder(0, 1);
    replica.ready().await.unwrap();
    replica.propose("kept").await.unwrap();
    site.await_snapshot(&replica, 0).await;
    stop(&replica).await;

    let Err(Error::Stopped(why)) = site.founder::<AppendedBytes<false>>(0, 1).stopped().await else {
        panic!("it was restored")
    };
    assert_mentions(&why, &["it is in an old script", "left as they are"]);
    let [client, peer] = [1, 2].map(|at| site.ports[at].url().to_string());
    let flags = ["--name=0", "--listen-client-urls", &client, "--listen-peer-urls", &peer, "--data-dir"];
    assert_mentions(&Process::spawn(quorate().args(flags).arg(site.folder(0))).failure().await, &["another program's"]);
    assert_mentions(&output_of(quorate().arg("inspect").arg(site.folder(0))).await, &["scroll", "is sound"]);

    let replica = site.founder(0, 1);
    assert_eq!(text_of(&replica).await, "kept");
    assert!(replica.propose("poison").await.is_err() && replica.read_local(|_| ()).await.is_err());
    assert!(matches!(in_time("a stop", replica.stopped()).await, Err(Error::Stopped(why)) if why.contains("panicked")));
}

#[tokio::test]
async fn another_machine_refuses_to_join() {
    let site = Site::new();
    let (replica, url) = (site.founder::<AppendedBytes>(0, 1), site.ports[1].url().to_string());
    replica.ready().await.unwrap();
    replica.add_peer(&url).await.unwrap();
    let stranger: Replica<Stateless> = site.builder(1).join(url).start().unwrap();
    let Err(Error::Stopped(why)) = in_time("a stop", stranger.stopped()).await else { panic!("it joined") };
    assert_mentions(&why, &["another program's"]);
    assert_eq!(replica.propose("on").await, Ok(2));
}

#[tokio::test]
async fn a_lone_survivor_can_be_made_a_new_cluster() {
    let site = Site::new();
    let replicas: Vec<Replica<AppendedBytes>> = (0..2).map(|number| site.founder(number, 2)).collect();
    replicas[0].ready().await.unwrap();
    replicas[0].propose("kept").await.unwrap();
    stop(&replicas[1]).await;
    stop(&replicas[0]).await;

    let waiting: Replica<AppendedBytes> = site.founder(0, 2);
    stop(&waiting).await;
    assert!(matches!(waiting.ready().await, Err(Error::Stopped(_))));
    let alone = site.builder(0).join(site.ports[0].url().to_string()).force_new_cluster().start().unwrap();
    assert_eq!((text_of(&alone).await.as_str(), alone.peers().await.unwrap().len()), ("kept", 1));
}

#[tokio::test]
async fn a_member_serves_a_programs_routes_beside_its_own() {
    let site = Site::new();
    let [client, peer] = [0, 1].map(|at| site.ports[at].url().to_string());
    let data_dir = format!("--data-dir={}", site.folder(0).display());
    let flags = [&data_dir, "--max-request-bytes=100", "--listen-client-urls", &client, "--listen-peer-urls", &peer];
    let echo = async |request: http::Request<_>| http::Response::new(request.into_body());
    for builder in [Member::builder(flags).route("/v3/kv", echo), Member::builder(["--no-such-flag"])] {
        assert!(matches!(builder.start().await, Err(Error::Invalid(_))));
    }
    let member = Member::builder(flags).route("/echo", echo).start().await.unwrap();
    in_time("the member", member.ready()).await.unwrap();
    Client::connect([&client]).await.unwrap().put("key", "value").await.unwrap();
    let post = async |path: &str, headers: &[&str], body: &str| {
        Exchange::begin(&site.ports[0], &format!("POST {path}"), headers, Some(body)).await.reply().await
    };
    assert_eq!(post("/echo/deep", &[], "hello").await.text, "hello");
    assert_eq!(post("/echoes", &[], "").await.status, 404);
    assert_eq!(post("/echo", &[], &"x".repeat(101)).await.status, 413);
    assert_eq!(post("/echo", &["Origin: http://elsewhere.example"], "").await.status, 403);

    let rival = Member::builder(flags).start().await.unwrap();
    assert!(matches!(rival.ready().await, Err(Error::Stopped(why)) if why.contains("cannot listen")));
    member.stop();
    in_time("a stop", member.stopped()).await.unwrap();
    let again = Member::builder(flags).start().await.unwrap();
    in_time("the member", again.ready()).await.unwrap();
    again.stop();
    again.stopped().await.unwrap();
}
