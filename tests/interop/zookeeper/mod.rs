//! Compares Quorate with real ZooKeeper, and runs real ZooKeeper clients against Quorate.

mod differential;
mod generate;
mod import;
mod kazoo;
mod masters;
mod patroni;
mod shell;

use std::time::Duration;

use tempfile::TempDir;
use tokio::time::timeout;

use crate::peer;
use crate::support::ports::Port;
use crate::support::process::{Process, command};
use crate::support::wait::eventually;
use crate::support::zookeeper::{Session, TIMEOUT_MS, word};

const SUPER_LOGIN: &str = "super:test";
const SUPER_DIGEST: &str = "super:D/InIHSb7yEEbrWz8b9l71RjZJU=";
/// Flags that make the JVM start sooner.
const QUICK_JAVA: [&str; 2] = ["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC"];

/// A running server of real ZooKeeper.
struct ZooKeeper {
    process: Process,
    port: Port,
    home: TempDir,
}

impl ZooKeeper {
    async fn start() -> Self {
        let (port, home) = (Port::reserve(), TempDir::new().unwrap());
        let settings = format!(
            "tickTime=2000\ndataDir={}\nclientPortAddress=127.0.0.1\nclientPort={}\nmaxSessionTimeout={TIMEOUT_MS}\n\
             admin.enableServer=false\nforceSync=no\nextendedTypesEnabled=true\npreAllocSize=1024\n\
             DigestAuthenticationProvider.superDigest={SUPER_DIGEST}\n",
            home.path().display(),
            port.number,
        );
        std::fs::write(home.path().join("zoo.cfg"), settings).unwrap();
        let server = Self { process: Self::spawn(&home), port, home };
        // Each try has a timeout: ZooKeeper never answers a connection that it accepted while it was starting.
        let ask = async || timeout(Duration::from_secs(1), word(&server.port, "srvr")).await.ok()?.find("Mode:");
        eventually("ZooKeeper to serve", ask).await;
        server
    }

    fn spawn(home: &TempDir) -> Process {
        let mut java = command(peer("zookeeper"));
        java.args(QUICK_JAVA).args(["-Dznode.container.checkIntervalMs=3600000", "-Dzookeeper.jmx.log4j.disable=true"]);
        Process::spawn(java.arg("org.apache.zookeeper.server.ZooKeeperServerMain").arg(home.path().join("zoo.cfg")))
    }

    async fn session(&self) -> Session {
        Session::open(&self.port).await
    }
}
