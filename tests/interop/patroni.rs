//! Two PostgreSQL servers under Patroni, with any of its back ends.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::peer;
use crate::support::ports::Port;
use crate::support::process::{Process, command, output_of};
use crate::support::wait::eventually;

const NOBODY: u32 = 65534;

/// A world-readable copy of the Patroni and PostgreSQL programs. PostgreSQL does not run as root, and other users may
/// be unable to read root's cache.
pub struct Site {
    folder: TempDir,
    postgres: PathBuf,
    is_root: bool,
}

impl Site {
    pub async fn new() -> Self {
        let folder = TempDir::new().unwrap();
        fs::set_permissions(&folder, fs::Permissions::from_mode(0o755)).unwrap();
        let installed = peer("python3").ancestors().nth(2).unwrap().join("patroni");
        output_of(command("/bin/cp").arg("-r").arg(installed).arg(folder.path().join("programs"))).await;
        let mut releases = fs::read_dir(folder.path().join("programs/usr/lib/postgresql")).unwrap();
        let postgres = releases.next().unwrap().unwrap().path().join("bin");
        Self { is_root: fs::metadata(&folder).unwrap().uid() == 0, folder, postgres }
    }

    fn command(&self, program: &Path) -> Command {
        let (mut command, programs) =
            (command(fs::canonicalize(program).unwrap()), self.folder.path().join("programs"));
        let libraries = programs.join(format!("usr/lib/{}-linux-gnu", std::env::consts::ARCH));
        command
            .env("PYTHONPATH", &programs)
            .env("LD_LIBRARY_PATH", libraries)
            .env("LC_ALL", "C")
            .current_dir(&self.folder);
        if self.is_root {
            command.uid(NOBODY).gid(NOBODY);
        }
        command
    }
}

pub struct Patroni<'a> {
    process: Process,
    site: &'a Site,
    home: PathBuf,
    ports: [Port; 2],
}

impl<'a> Patroni<'a> {
    /// Starts `one` as the primary of the scope `pets`, and `two` as its replica. `store` names a section of Patroni's
    /// settings, and `section` is its content.
    pub async fn start_pair(site: &'a Site, store: &str, section: &Value) -> [Self; 2] {
        let one = Self::start(site, "one", store, section);
        one.process.await_log("the leader with the lock").await;
        one.sql("create table pets as select 1 as n").await.unwrap();
        let two = Self::start(site, "two", store, section);
        two.await_answer("select count(*) from pets", "1").await;
        // That row came with the base backup. A switchover to a replica that does not stream yet would fork the timeline.
        one.await_answer("select state from pg_stat_replication where application_name = 'two'", "streaming").await;
        [one, two]
    }

    /// Makes `two` the primary, and waits until `one` has replicated a write from it.
    pub async fn switch_over([one, two]: &[Self; 2]) {
        eventually("a switchover", async || {
            one.ctl("switchover --leader one --candidate two --force").await;
            two.sql("select pg_is_in_recovery()").await.filter(|in_recovery| in_recovery == "f")
        })
        .await;
        two.sql("insert into pets values (2)").await.unwrap();
        one.await_answer("select count(*), pg_is_in_recovery() from pets", "2|t").await;
    }

    pub fn postgres_port(&self) -> u16 {
        self.ports[0].number
    }

    fn start(site: &'a Site, name: &str, store: &str, section: &Value) -> Self {
        let (home, ports) = (site.folder.path().join(name), [Port::reserve(), Port::reserve()]);
        let [postgres, rest] = ports.each_ref().map(Port::address);
        let settings = json!({
            "scope": "pets", "name": name, "watchdog": { "mode": "off" },
            "restapi": { "listen": rest, "connect_address": rest },
            store: section,
            "bootstrap": { "dcs": { "ttl": 120, "loop_wait": 1, "retry_timeout": 50 }, "initdb": ["no-sync", { "username": "postgres" }] },
            "postgresql": {
                "listen": postgres, "connect_address": postgres, "data_dir": home.join("data"), "bin_dir": site.postgres,
                "pgpass": home.join("pgpass"), "basebackup": [{ "checkpoint": "fast" }, "no-sync"],
                "authentication": { "superuser": { "username": "postgres" }, "replication": { "username": "replicator" } },
                "pg_hba": ["host all all 127.0.0.1/32 trust", "host replication all 127.0.0.1/32 trust"],
                "parameters": { "unix_socket_directories": home, "fsync": "off", "shared_buffers": "16MB", "dynamic_shared_memory_type": "mmap" },
            },
        });
        fs::create_dir(&home).unwrap();
        fs::write(home.join("patroni.yml"), settings.to_string()).unwrap();
        if site.is_root {
            chown(&home, Some(NOBODY), Some(NOBODY)).unwrap();
        }
        let mut patroni = site.command(&peer("python3"));
        let process = Process::spawn(patroni.env("HOME", &home).args(["-m", "patroni"]).arg(home.join("patroni.yml")));
        Self { process, site, home, ports }
    }

    async fn sql(&self, query: &str) -> Option<String> {
        let mut psql = self.site.command(&self.site.postgres.join("psql"));
        psql.args(["-XAt", "-h", "127.0.0.1", "-U", "postgres", "-p", &self.postgres_port().to_string(), "-c", query]);
        let mut psql = Process::spawn(&mut psql);
        psql.exit().await.success().then(|| psql.stdout().trim().to_owned())
    }

    async fn await_answer(&self, query: &str, answer: &str) {
        eventually(query, async || {
            tokio::time::sleep(std::time::Duration::from_millis(300)).await;
            self.sql(query).await.filter(|given| given == answer)
        })
        .await;
    }

    async fn ctl(&self, words: &str) -> String {
        let mut ctl = self.site.command(&peer("python3"));
        ctl.env("HOME", &self.home)
            .args(["-c", "from patroni.ctl import ctl; ctl()", "-c"])
            .arg(self.home.join("patroni.yml"));
        let mut ctl = Process::spawn(ctl.args(words.split(' ')));
        ctl.exit().await;
        ctl.stdout()
    }
}

/// Stops PostgreSQL too, which would outlive a Patroni that is killed.
impl Drop for Patroni<'_> {
    fn drop(&mut self) {
        self.process.end();
        let mut stop = self.site.command(&self.site.postgres.join("pg_ctl"));
        stop.args(["stop", "--mode=immediate", "--pgdata"]).arg(self.home.join("data")).output().ok();
    }
}
