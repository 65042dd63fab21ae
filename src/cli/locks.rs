//! `quorate leader show`, `watch` and `run`.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::time::Duration;

use clap::{Args, Subcommand};
use quorate::client::{Client, Contender, Detector, Error, Master, Standing};
use quorate::flags::{Failure, seconds};
use quorate::services::watchdog;
use quorate::services::watchdog::WatchedJob;
use quorate_remote::locks::candidacy::Candidacy;
use quorate_rt::signal::Signal;
use quorate_rt::task::unless;
use quorate_state::Revision;
use quorate_state::zookeeper::ensemble::Ensemble;
use serde_json::{Value, json};

use super::connection::endpoints::Endpoints;
use super::output::{Output, with_bytes};
use super::process;
use super::process::Exit;

const TOKEN_VARIABLE: &str = "QUORATE_FENCING_TOKEN";
/// The exit code for a command that cannot be run, as in a shell.
const CANNOT_RUN: u8 = 127;

#[derive(Args)]
pub struct Leader {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    endpoints: Endpoints,
}

#[derive(Subcommand)]
enum Action {
    /// Print the leader's value, or fail if there is no leader
    Show(Election),
    /// Print it now and whenever it changes, or "no leader"
    Watch(Election),
    /// Run a command only while leading, with the term's token in QUORATE_FENCING_TOKEN
    Run(Run),
}

#[derive(Args)]
struct Election {
    /// The election, as `etcdctl elect` names it, or that of Mesos masters at zk://host1,host2/path
    name: String,
    /// Print every contender with its token, the leader first
    #[arg(long)]
    all: bool,
    #[command(flatten)]
    output: Output,
}

#[derive(Args)]
struct Run {
    /// The election
    name: String,
    /// What others see while this one leads, such as its address
    value: OsString,
    /// How long the next leader waits if this one dies
    #[arg(long, value_name = "SECONDS", default_value = "10", value_parser = seconds)]
    ttl: Duration,
    /// It is stopped if leadership is in doubt, and started again with the next term
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
}

impl Leader {
    pub async fn run(self) -> Result<(), Failure> {
        match self.action {
            Action::Show(election) => election.show(election.detector(&self.endpoints).await?).await,
            Action::Watch(election) => {
                let detector = election.detector(&self.endpoints).await?;
                unless(process::stop_signal()?, election.watch(detector)).await.unwrap_or(Ok(()))
            }
            Action::Run(run) if Ensemble::is_meant_by(&run.name) => {
                Err("an election on ZooKeeper can be shown and watched, but not joined".into())
            }
            Action::Run(run) => run.run_as_leader(&self.endpoints.client().await?).await,
        }
    }
}

fn describe(Contender { key, value, token, master, .. }: &Contender) -> Value {
    let mut object = with_bytes(json!({ "token": token }), [("key", key), ("value", value)]);
    if let Some(master @ Master { id, hostname, ip, port, pid, version, .. }) = master {
        object["master"] = json!({
            "address": master.address(), "id": id, "hostname": hostname, "ip": ip, "port": port, "pid": pid, "version": version,
        });
    }
    object
}

impl Election {
    async fn detector(&self, endpoints: &Endpoints) -> Result<Detector, Failure> {
        if Ensemble::is_meant_by(&self.name) {
            return endpoints.mesos_detector(&self.name);
        }
        Ok(endpoints.client().await?.detector(&self.name)?)
    }

    /// Returns the text that represents a contender in the output.
    fn label(&self, contender: &Contender) -> Vec<u8> {
        match &contender.master {
            Some(master) => master.address().into(),
            None if Ensemble::is_meant_by(&self.name) => b"unreadable master".to_vec(),
            None => contender.value.to_vec(),
        }
    }

    async fn show(&self, detector: Detector) -> Result<(), Failure> {
        let standing = detector.standing().await?;
        // Show a ZooKeeper URL in its parsed form, since the given one can hold a password.
        let name = self.name.parse::<Ensemble>().map_or_else(|_| self.name.clone(), |ensemble| ensemble.to_string());
        let leader = standing.leader().ok_or_else(|| format!("the election {name:?} has no leader"))?;
        if Ensemble::is_meant_by(&self.name) && leader.master.is_none() {
            return Err(format!("the leader of the election {name:?} cannot be read").into());
        }
        Ok(self.print(&standing, false)?)
    }

    async fn watch(&self, detector: Detector) -> Result<(), Failure> {
        match detector.standing().await {
            // The ensemble may be down for a while, and then there is no leader to report.
            Err(unavailable @ Error::Unavailable(_)) if Ensemble::is_meant_by(&self.name) => {
                eprintln!("quorate: {unavailable}")
            }
            known => drop(known?),
        }
        let mut listener = if self.all { detector.listen_to_contenders() } else { detector.listen() };
        while let Some(standing) = listener.next().await {
            self.print(&standing, true)?;
        }
        Ok(())
    }

    fn print(&self, standing: &Standing, is_one_of_many: bool) -> std::io::Result<()> {
        let with_token = |each: &Contender| [format!("{} ", each.token).into_bytes(), self.label(each)].concat();
        let mut lines = match standing.leader() {
            None => vec![b"no leader".to_vec()],
            Some(_) if self.all => standing.contenders().iter().map(with_token).collect(),
            Some(leader) => vec![self.label(leader)],
        };
        lines.extend((self.all && is_one_of_many).then(Vec::new));
        let json = || {
            let mut object = json!({ "leader": standing.leader().map(describe) });
            if self.all {
                object["contenders"] = standing.contenders().iter().map(describe).collect();
            }
            object
        };
        self.output.print(json, lines)
    }
}

impl Run {
    async fn run_as_leader(self, client: &Client) -> Result<(), Failure> {
        let (candidacy, stop) =
            (Candidacy { name: self.name, value: self.value.into_vec().into(), ttl: self.ttl }, Signal::default());
        let first_signal = process::stop_signal()?;
        // At a second signal this process exits, and so the watchdog kills the command.
        let second_signal = async {
            first_signal.await;
            let second = process::stop_signal()?;
            stop.update(|stop| *stop = true);
            second.await;
            Ok::<_, std::io::Error>(())
        };
        let start = |token: Revision, deadline| {
            let started = WatchedJob::start(&self.command, &[(TOKEN_VARIABLE, token.to_string())], deadline);
            started.map_err(|error| Failure::from(format!("cannot start the watchdog: {error}")))
        };
        let holding = client.0.run_as_leader(&candidacy, &stop, start);
        match unless(second_signal, holding).await.ok_or("killed the command at the second signal")?? {
            None | Some(0) => Ok(()),
            Some(code) => Err(Exit(code).into()),
        }
    }
}

#[derive(Args)]
pub struct Watchdog {
    descriptor: i32,
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
}

impl Watchdog {
    pub fn run(self) -> Result<(), Failure> {
        // Catch stop signals: a service manager signals every process, and this one has to outlast the command.
        let _caught = process::stop_signal()?;
        let (program, arguments) = self.command.split_first().ok_or("no command is given")?;
        let code = watchdog::guard_job(self.descriptor, program, arguments).unwrap_or_else(|error| {
            eprintln!("quorate: cannot run {program:?}: {error}");
            CANNOT_RUN
        });
        Err(Exit(code).into())
    }
}
