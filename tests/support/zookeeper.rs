//! Sessions with any server of ZooKeeper's protocol, and short ways to make requests.

use std::ops::{Deref, DerefMut};

use bytes::Bytes;
use quorate_host::runtime::Tokio;
use quorate_remote::zookeeper::{Connection, ConnectionError};
use quorate_state::proto::znode::step::Kind;
use quorate_state::proto::znode::{Create, SetData, Versioned};
use quorate_state::zookeeper::acl::Acl;
use quorate_state::zookeeper::wire::{Hello, Read, Reply, Request, Stat, flags};
use quorate_state::zookeeper::{Code, acl};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::cluster::{Cluster, Member};
use super::ports::Port;
use super::wait::{eventually, in_time};

/// The session timeout. A session pings only while it is awaited, so this is longer than any test takes.
pub const TIMEOUT_MS: i32 = 600_000;
pub const NOT_SERVING: &str = "This ZooKeeper instance is not currently serving requests\n";

impl Cluster {
    /// Sets up `size` members that listen for ZooKeeper clients, without starting them.
    pub fn with_zookeeper(size: usize, flags: &[&str]) -> Self {
        let mut cluster = Self::new(size, &[&["--zk-max-session-timeout=600s"], flags].concat());
        for member in cluster.iter_mut() {
            member.flags.insert(0, format!("--listen-zk-urls=zk://{}", member.zookeeper_port.address()));
        }
        cluster
    }

    pub async fn start_with_zookeeper(size: usize, flags: &[&str]) -> Self {
        let mut cluster = Self::with_zookeeper(size, flags);
        cluster.start_all().await;
        cluster
    }
}

impl Member {
    pub async fn session(&self) -> Session {
        Session::open(&self.zookeeper_port).await
    }
}

pub struct Session(pub Connection<Tokio>);

pub fn hello(timeout_ms: i32) -> Hello {
    Hello { timeout_ms, password: vec![0; 16].into(), accepts_read_only: Some(false), ..Hello::default() }
}

impl Session {
    pub async fn open(port: &Port) -> Self {
        Self::open_with(port, &hello(TIMEOUT_MS)).await
    }

    pub async fn open_with(port: &Port, hello: &Hello) -> Self {
        eventually("a session", async || Self::try_open(port, hello).await.ok()).await
    }

    pub async fn try_open(port: &Port, hello: &Hello) -> Result<Self, ConnectionError> {
        let socket = TcpStream::connect(port.address()).await?;
        socket.set_nodelay(true)?;
        in_time("a welcome", Connection::open(Box::new(socket), hello)).await.map(Self)
    }

    /// The handshake that resumes this session on a new connection.
    pub fn resume_request(&self) -> Hello {
        let welcome = self.welcome();
        Hello { session: welcome.session, password: welcome.password.clone(), ..hello(welcome.timeout_ms) }
    }

    pub async fn ask(&mut self, request: impl Into<Request>) -> Result<Reply, Code> {
        in_time("an answer", self.call(&request.into())).await.unwrap().outcome
    }

    pub async fn ok(&mut self, request: impl Into<Request>) -> Reply {
        let request = request.into();
        self.ask(request.clone()).await.unwrap_or_else(|code| panic!("{request:.200?} gave {code:?}"))
    }

    pub async fn log_in(&mut self, login: &str) {
        self.ok(Request::Auth { scheme: acl::DIGEST.to_owned(), secret: login.to_owned().into() }).await;
    }

    /// Syncs, and then reads the znode's data and Stat.
    pub async fn get(&mut self, path: &str) -> Result<(Option<Bytes>, Stat), Code> {
        self.ok(Request::Sync(path.to_owned())).await;
        match self.ask(Read::Data(path.to_owned(), false)).await? {
            Reply::Data(data, stat) => Ok((data, stat)),
            other => panic!("data was asked for, and {other:?} came"),
        }
    }

    pub async fn await_close(&mut self) {
        in_time("the connection to close", async { while self.next().await.is_ok() {} }).await;
    }
}

impl Deref for Session {
    type Target = Connection<Tokio>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl DerefMut for Session {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.0
    }
}

pub fn znode(path: &str, data: impl Into<Bytes>, flags: i32) -> Create {
    Create { path: path.to_owned(), data: Some(data.into()), acl: vec![Acl::for_anyone(acl::ALL)], flags, ttl_ms: None }
}

pub fn create_as(znode: Create) -> Request {
    Request::Step(Kind::Create(znode))
}

pub fn create(path: &str, data: impl Into<Bytes>) -> Request {
    create_as(znode(path, data, flags::PERSISTENT))
}

pub fn set(path: &str, data: impl Into<Bytes>) -> Request {
    Request::Step(Kind::SetData(SetData { path: path.to_owned(), data: Some(data.into()), version: -1 }))
}

pub fn delete(path: &str) -> Request {
    Request::Step(Kind::Delete(Versioned { path: path.to_owned(), version: -1 }))
}

/// The answer to a four-letter word, or an empty string if no server listens.
pub async fn word(port: &Port, word: &str) -> String {
    let (Ok(mut socket), mut answer) = (TcpStream::connect(port.address()).await, String::new()) else {
        return String::new();
    };
    socket.write_all(word.as_bytes()).await.ok();
    in_time(word, socket.read_to_string(&mut answer)).await.ok();
    answer
}
