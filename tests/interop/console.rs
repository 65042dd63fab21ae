//! The web console in headless Chromium. `console.py` runs the steps.

use std::time::Duration;

use tempfile::TempDir;

use crate::peer;
use crate::support::ports::Port;
use crate::support::process::{Process, command, quorate};

#[tokio::test]
async fn a_browser_sees_and_edits_all_that_its_user_may() {
    let (home, ports) = (TempDir::new().unwrap(), Port::reserve_in_a_row(8));
    let mut dev = quorate();
    dev.args(["dev", "--port", &ports[0].number.to_string()]).arg(format!("--listen-dns={}", ports[0].for_dns()));
    let mut dev = Process::spawn(dev.current_dir(&home));
    dev.await_output("Ctrl-C stops the cluster").await;

    let mut script = command(peer("python3"));
    script.args(["-B", concat!(env!("CARGO_MANIFEST_DIR"), "/tests/interop/console.py")]);
    script.args(["--url", &ports[0].url().to_string(), "--zookeeper", &ports[7].address().to_string()]);
    let mut script = Process::spawn(script.arg("--peers").arg(peer("python3").parent().unwrap()));
    let status = script.exit_within(Duration::from_secs(600)).await;
    dev.signal(libc::SIGINT);
    dev.exit().await;
    assert!(status.success());
}
