//! Runs the shell that zkCli.sh starts, which also tests the Java client.

use std::fs::{self, File};

use super::{QUICK_JAVA, ZooKeeper};
use crate::peer;
use crate::support::cluster::Cluster;
use crate::support::ports::Port;
use crate::support::process::{Process, command};

const SCRIPT: &str = "\
create /app root
create -s /app/job- one
create -s /app/job- two
create -e /app/worker alive
create -c /box
create -t 600000 /brief soon
get /app
set -v 0 /app changed
set -v 0 /app stale
get -s /app
ls /app
ls -R /app
getEphemerals /app
getAllChildrenNumber /app
delete /app
addauth digest ann:secret
whoami
create /secret text auth::cdrwa
getAcl /secret
setAcl /secret world:anyone:r
set /secret other
sync /app
addWatch -m PERSISTENT_RECURSIVE /app
get -w /brief
set /brief again
create /app/late
removewatches /app -a
deleteall /app
get /app
ls /
quit
";

/// Runs the script. Returns the shell's output, errors and events, without times, zxids and other threads' output.
async fn transcript(port: &Port) -> (Vec<String>, String, Vec<String>) {
    let script = tempfile::NamedTempFile::new().unwrap();
    fs::write(&script, SCRIPT).unwrap();
    let mut java = command(peer("zookeeper"));
    java.args(QUICK_JAVA).args(["org.apache.zookeeper.ZooKeeperMain", "-waitforconnection", "-server"]);
    let mut shell = Process::spawn(java.arg(port.address().to_string()).stdin(File::open(&script).unwrap()));
    shell.exit().await;
    let (output, varying) = (shell.stdout(), ["Connecting to", "Zxid", "time =", "WATCHER::", "WatchedEvent"]);
    let lines = output.lines().filter(|line| !line.is_empty() && !varying.iter().any(|part| line.contains(part)));
    let events = output.lines().filter(|line| line.contains("WatchedEvent") && !line.contains("type:None"));
    let mut events: Vec<_> = events.map(str::to_owned).collect();
    events.sort();
    // `whoami` prints in hash order.
    let mut lines: Vec<_> = lines.map(str::to_owned).collect();
    let logins = lines.iter().position(|line| line.starts_with("Auth scheme")).expect("whoami is answered") + 1;
    lines[logins..logins + 2].sort();
    (lines, shell.stderr(), events)
}

#[tokio::test]
async fn a_script_for_the_shell_prints_the_same() {
    let (real, ours) = (ZooKeeper::start().await, Cluster::start_with_zookeeper(3, &[]).await);
    let (expected, printed) = (transcript(&real.port).await, transcript(&ours[1].zookeeper_port).await);
    assert_eq!(printed, expected);
    let (lines, complaints, events) = printed;
    assert!(lines.contains(&"[job-0000000000, job-0000000001, worker]".to_owned()), "{lines:#?}");
    assert!(
        complaints.contains("Node not empty: /app") && complaints.contains("Insufficient permission"),
        "{complaints}"
    );
    assert!(events.iter().any(|event| event.ends_with("type:NodeCreated path:/app/late")), "{events:#?}");
}
