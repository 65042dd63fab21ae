//! Runs a gRPC proxy, which clients cannot tell from a member.

use super::cluster::Member;
use super::process::quorate;

/// Starts a proxy in front of `members`, without waiting for it to serve.
pub fn spawn_proxy(members: &[&Member], flags: &[&str]) -> Member {
    let mut proxy = Member::new("proxy".to_owned(), &[]);
    let endpoints: Vec<_> = members.iter().map(|member| member.client_port.address().to_string()).collect();
    let mut command = quorate();
    command.args(["grpc-proxy", "start", "--endpoints", &endpoints.join(",")]).arg("--data-dir").arg(&proxy.data_dir);
    command.arg(format!("--listen-addr={}", proxy.client_port.address())).args(flags);
    proxy.start_with(command);
    proxy
}

impl Member {
    pub async fn gauge(&self, name: &str) -> u64 {
        let page = self.get("/metrics").await.text;
        let sample = page.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' '));
        sample.unwrap_or_else(|| panic!("there is no {name}")).parse().unwrap()
    }
}
