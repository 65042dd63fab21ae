//! The `consul` command.

use std::process::Command;

use serde_json::Value;

use super::host::Host;
use crate::peer;
use crate::support::process::{Process, command, output_of};

impl Host {
    fn consul(&self, words: &str) -> Command {
        let mut consul = command(peer("consul"));
        consul.env("CONSUL_HTTP_ADDR", self.address()).env("PATH", "/usr/bin:/bin");
        consul.current_dir(&self.terminal.folder).args(words.split(' '));
        consul
    }

    /// Runs a command that has to succeed.
    async fn run(&self, words: &str) -> String {
        output_of(&mut self.consul(words)).await
    }

    /// Runs a command that has to fail, and returns its error.
    async fn refusal(&self, words: &str) -> String {
        let mut process = Process::spawn(&mut self.consul(words));
        assert!(!process.exit().await.success(), "{words}");
        process.stderr()
    }

    /// The given columns of the table that a command prints, without its headings.
    async fn columns(&self, words: &str, columns: &[usize]) -> Vec<String> {
        let pick = |line: &str| {
            let cells = Vec::from_iter(line.split_whitespace());
            Vec::from_iter(columns.iter().map(|&column| cells[column])).join(" ")
        };
        self.run(words).await.lines().skip(1).map(pick).collect()
    }
}

async fn keys(host: &Host) {
    host.run("kv put -flags=7 pets/cat Tom").await;
    host.run("kv put pets/dogs/big Rex").await;
    assert_eq!(host.run("kv get -keys pets/").await, "pets/cat\npets/dogs/\n");
    let details = host.run("kv get -detailed pets/cat").await;
    let field = |name| details.lines().find_map(|line| line.strip_prefix(name)).unwrap().trim();
    assert_eq!([field("Flags"), field("Value")], ["7", "Tom"]);
    let swap = format!("kv put -cas -modify-index={} pets/cat Felix", field("ModifyIndex"));
    host.run(&swap).await;
    assert!(host.refusal(&swap).await.contains("CAS failed"));

    host.terminal.write("pets.json", &host.run("kv export pets/").await);
    host.run("kv delete -recurse pets/").await;
    assert!(host.refusal("kv get pets/cat").await.contains("No key exists"));
    host.run("kv import @pets.json").await;
    assert_eq!(host.run("kv get -recurse pets/").await, "pets/cat:Felix\npets/dogs/big:Rex\n");
}

async fn services(host: &Host) {
    host.run("services register -name=web -port=8080 -tag=blue -meta=team=cats").await;
    host.terminal.write("db.hcl", r#"service { name = "db" port = 5432 check { ttl = "1h" status = "passing" } }"#);
    host.run("services register db.hcl").await;
    assert_eq!(host.run("catalog datacenters").await, "dc1\n");
    assert_eq!(host.run("catalog services").await, "consul\ndb\nweb\n");
    let on_host = host.run("catalog services -tags -node=h1").await;
    assert_eq!(Vec::from_iter(on_host.split_whitespace()), ["db", "web", "blue"]);
    assert_eq!(host.columns("catalog nodes", &[0]).await, ["h1", "m0", "m1", "m2"]);
    assert_eq!(host.columns("catalog nodes -service=web", &[0]).await, ["h1"]);
    host.run("services deregister -id=web").await;
    assert_eq!(host.run("catalog services").await, "consul\ndb\n");
}

async fn maintenance(host: &Host) {
    let passing = async || {
        let found: Value = host.run("watch -type=service -service=db -passingonly=true").await.parse().unwrap();
        found.as_array().unwrap().len()
    };
    for (subject, shown) in [("", "Node:"), (" -service=db", "Service:")] {
        host.run(&format!("maint -enable -reason=repairs{subject}")).await;
        let listed = host.run("maint").await;
        assert!(listed.starts_with(shown) && listed.contains("repairs"), "{listed}");
        assert_eq!(passing().await, 0);
        host.run(&format!("maint -disable{subject}")).await;
        assert_eq!(host.run("maint").await, "");
        assert_eq!(passing().await, 1);
    }
}

#[tokio::test]
async fn the_consul_command_outlives_a_member() {
    let mut host = Host::start().await;
    let members = ["m0 alive server", "m1 alive server", "m2 alive server", "h1 alive client"];
    assert_eq!(host.columns("members", &[0, 2, 3]).await, members);
    keys(&host).await;
    services(&host).await;

    let key_watch = Process::spawn(&mut host.consul("watch -type=key -key=pets/cat cat"));
    let service_watch = Process::spawn(&mut host.consul("watch -type=service -service=db cat"));
    // "Felix", in base64.
    key_watch.await_output("RmVsaXg=").await;
    service_watch.await_output("5432").await;
    host.terminal.write("first.sh", "echo first holds; until [ -e release ]; do sleep 0.2; done; touch released");
    let mut first = Process::spawn(&mut host.consul("lock -shell=false job sh first.sh"));
    first.await_output("first holds").await;
    // Its command fails if it runs before the first has finished.
    let mut second = Process::spawn(&mut host.consul("lock -child-exit-code -shell=false job ls released"));
    host.api().await_json("/v1/session/list", |sessions| sessions[1].is_object()).await;

    let killed = host.kill_leader().await;
    // The command sends a write only once, so this waits for the next leader.
    host.api().await_json("/v1/kv/job/.lock", |entries| entries[0]["Session"].is_string()).await;
    host.run("kv put pets/cat Garfield").await;
    key_watch.await_output("R2FyZmllbGQ=").await;
    maintenance(&host).await;
    host.run("services register -name=db -port=5433").await;
    service_watch.await_output("5433").await;

    host.api().await_check(&killed, "serfHealth", "critical").await;
    assert_eq!(host.columns("members -status=failed", &[0]).await, [killed]);
    assert!(first.is_running() && second.is_running());
    host.terminal.write("release", "");
    assert!(first.exit().await.success() && second.exit().await.success());
    assert_eq!(second.stdout(), "released\n");
}
