//! CoreDNS, serving records from the store.

use crate::peer;
use crate::support::cluster::Member;
use crate::support::ports::Port;
use crate::support::process::{Process, command, output_of};
use crate::support::proxy::spawn_proxy;
use crate::support::requests::put;
use crate::support::wait::in_time;

/// Regression: CoreDNS uses etcd's Go client 3.5.0, whose `:authority` is `#initially=[http://...]`. It got
/// PROTOCOL_ERROR for every call.
#[tokio::test]
async fn it_answers_from_a_member_and_through_the_proxy() {
    let member = Member::start_sole(&[]).await;
    let proxy = spawn_proxy(&[&member], &[]);
    let client = proxy.client().await;
    for servers in [&[&member][..], &[&proxy], &[&member, &proxy]] {
        let (port, folder) = (Port::reserve(), tempfile::tempdir().unwrap());
        let (ip, number) = (port.for_dns().ip(), port.number);
        let endpoints: Vec<_> = servers.iter().map(|server| server.client_port.url().to_string()).collect();
        let settings =
            format!("example.test:{number} {{\nbind {ip}\nerrors\netcd {{\nendpoint {}\n}}\n}}", endpoints.join(" "));
        std::fs::write(folder.path().join("Corefile"), settings).unwrap();
        let coredns = Process::spawn(command(peer("coredns")).current_dir(&folder));
        coredns.await_output("CoreDNS-").await;
        for address in ["10.0.0.1", "10.0.0.2"] {
            put(&client, "/skydns/test/example/web", format!(r#"{{"host": "{address}"}}"#)).await;
            let mut dig = command(peer("dig"));
            dig.args([&format!("@{ip}"), &format!("-p{number}"), "+time=60", "+short", "web.example.test"]);
            assert_eq!(in_time("an answer", output_of(&mut dig)).await.trim(), address, "{}", coredns.stdout());
        }
    }
}
