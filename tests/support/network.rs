//! A private network namespace for a test, in which a wildcard or a real-looking address reaches nothing outside.

use std::process::Command;

use super::process::output_of;

/// The machine's address in the private network, in addition to loopback.
pub const ADDRESS: &str = "10.9.0.1";
const INSIDE: &str = "QUORATE_TEST_HAS_OWN_NETWORK";

/// Runs the calling test again in new namespaces for users, mounts and the network. Returns whether this is that run.
pub async fn is_isolated() -> bool {
    if std::env::var_os(INSIDE).is_some() {
        return true;
    }
    let set_up = format!(
        "PATH=$PATH:/usr/sbin; ip link set lo up && ip address add {ADDRESS}/32 dev lo && \
         ip route add default dev lo src {ADDRESS} && exec \"$@\""
    );
    let mut unshare = Command::new("unshare");
    unshare.args(["--map-root-user", "--mount", "--net", "sh", "-c", &set_up, "sh"]).env(INSIDE, "1");
    unshare.arg(std::env::current_exe().unwrap()).args(["--exact", std::thread::current().name().unwrap()]);
    assert!(output_of(&mut unshare).await.contains("1 passed"));
    false
}
