//! An agent's machine. Each instance runs under a [runner], which outlives the agent.
//!
//! A runner holds its FIFO of orders open for as long as it lives. So the agent finds its survivors without a pid.

mod cgroup;
mod command;
pub mod facts;
mod logs;
pub mod runner;

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{self, Write};
use std::net::IpAddr;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Stdio};
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::net::TcpSocket;

pub use self::cgroup::Cgroups;
use self::command::Recipe;
use self::runner::{Brief, EXIT, GROUP};
use super::checks::Check;
use super::watchdog::{encode, own_program, signal_group, succeeded};
use crate::core::proto::own::{LogOrder, LogPiece};
use crate::core::registry::names;
use crate::core::services::keys::Place;
use crate::core::services::launch::{Launch, Run};
use crate::core::services::records::Record;
use crate::remote::agent::machine::{Machine, Order, Probe, Sighting};

const ORDERS: &str = "orders";
const RUN: &str = "run.json";

pub struct LocalMachine {
    folder: PathBuf,
    /// Of the data folder.
    pub id: Arc<str>,
    address: IpAddr,
    cgroups: Option<Cgroups>,
    /// They have to be reaped.
    runners: Mutex<BTreeMap<Place, Child>>,
    _lock: File,
}

fn create_folder(path: &Path, mode: u32) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(mode).create(path)
}

/// A reader sees the old contents or the new. No sync is needed, since the processes that it tells of die with the power.
fn replace_file(path: &Path, contents: impl AsRef<[u8]>) -> io::Result<()> {
    let draft = path.with_extension("new");
    fs::write(&draft, contents).and_then(|()| fs::rename(draft, path))
}

impl LocalMachine {
    pub fn open(folder: &Path, name: &str, address: IpAddr, cgroups: Option<Cgroups>) -> io::Result<Self> {
        // Instances that run as other users pass through to their own folders.
        create_folder(&folder.join("work"), 0o711)?;
        ["runs", "logs"].iter().try_for_each(|part| create_folder(&folder.join(part), 0o700))?;
        let lock = OpenOptions::new().append(true).create(true).mode(0o600).open(folder.join("agent.lock"))?;
        lock.try_lock().map_err(|_| io::Error::other("another agent is using it"))?;
        let (folder, identity) = (folder.canonicalize()?, folder.join("identity"));
        let id = match fs::read_to_string(&identity).unwrap_or_default().split_whitespace().collect::<Vec<_>>()[..] {
            [id, known] if known == name => id.to_owned(),
            [_, known] => return Err(io::Error::other(format!("it belongs to the host {known:?}"))),
            _ => {
                let id = format!("{:016x}", rand::random::<u64>());
                replace_file(&identity, format!("{id} {name}\n")).map(|()| id)?
            }
        };
        Ok(Self { folder, id: id.into(), address, cgroups, runners: Mutex::default(), _lock: lock })
    }

    fn run_name(Place { service, id, token, .. }: &Place) -> String {
        format!("{service}.{id}.{token}")
    }

    fn run_folder(&self, place: &Place) -> PathBuf {
        self.folder.join("runs").join(Self::run_name(place))
    }

    fn folder_of(&self, kind: &str, service: &str, id: u32) -> PathBuf {
        self.folder.join(kind).join(service).join(id.to_string())
    }

    /// No other process on the machine has it in its environment.
    fn marker(&self, place: &Place) -> String {
        format!("quorate-{}-{}", self.id, Self::run_name(place))
    }

    fn recipe(&self, run: &Run, launch: Launch) -> Recipe {
        let own_folder = self.folder_of("work", &run.place.service, run.place.id);
        Recipe { launch, user: run.spec.user.clone(), folder: run.spec.folder.clone().map(PathBuf::from), own_folder }
    }

    fn launch(&self, run: &Run, mut launch: Launch, live_until: Duration) -> io::Result<()> {
        let (place, folder) = (&run.place, self.run_folder(&run.place));
        [ORDERS, GROUP, EXIT].iter().for_each(|file| _ = fs::remove_file(folder.join(file)));
        launch.variables.insert(facts::MARKER_VARIABLE.to_owned(), self.marker(place));
        let cgroup =
            self.cgroups.as_ref().map(|cgroups| cgroups.create(&self.marker(place), run.spec.resources)).transpose()?;
        let brief =
            Brief { recipe: self.recipe(run, launch), logs: self.folder_of("logs", &place.service, place.id), cgroup };
        brief.save(&folder)?;

        let path = std::ffi::CString::new(folder.join(ORDERS).into_os_string().into_encoded_bytes())?;
        // SAFETY: the pointer is to a live string that ends in a zero.
        succeeded(unsafe { libc::mkfifo(path.as_ptr(), 0o600) })?;
        // Open both ways, it never ends for the runner, and counts as read from the moment that the runner exists.
        let mut orders = OpenOptions::new().read(true).write(true).open(folder.join(ORDERS))?;
        orders.write_all(&encode(Order::LiveUntil(live_until)))?;
        let mut runner = own_program(runner::SUBCOMMAND);
        runner
            .arg(&folder)
            .env_clear()
            .envs(command::inherited())
            .stdin(orders)
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        // SAFETY: the closure makes one system call without arguments, and neither allocates nor locks.
        unsafe { runner.pre_exec(|| succeeded(libc::setsid())) };
        if let Some(mut last) = self.runners.lock().insert(place.clone(), runner.spawn()?) {
            last.wait().ok();
        }
        Ok(())
    }
}

/// It fails unless a runner is there.
fn open_orders(folder: &Path) -> io::Result<File> {
    OpenOptions::new().write(true).custom_flags(libc::O_NONBLOCK).open(folder.join(ORDERS))
}

impl Machine for LocalMachine {
    /// What cannot be told from its record is ended.
    fn remembered(&self) -> Vec<Run> {
        let read = |folder: PathBuf| {
            let run = fs::read(folder.join(RUN)).ok().and_then(|bytes| Run::decode(&bytes).ok());
            if run.is_none() {
                open_orders(&folder)
                    .and_then(|mut orders| orders.write_all(&encode(Order::StopBy(Duration::ZERO))))
                    .ok();
                fs::remove_dir_all(&folder).ok();
            }
            run
        };
        fs::read_dir(self.folder.join("runs"))
            .into_iter()
            .flatten()
            .flatten()
            .filter_map(|entry| read(entry.path()))
            .collect()
    }

    fn remember(&self, run: &Run) -> Result<(), String> {
        let folder = self.run_folder(&run.place);
        let saved = create_folder(&folder, 0o700).and_then(|()| replace_file(&folder.join(RUN), run.encode()));
        saved.map_err(|error| format!("cannot write in {folder:?}: {error}"))
    }

    fn forget(&self, place: &Place) {
        self.runners.lock().remove(place).map(|mut runner| runner.wait());
        self.cgroups.iter().for_each(|cgroups| cgroups.remove(&self.marker(place)));
        fs::remove_dir_all(self.run_folder(place)).ok();
    }

    fn is_free(&self, port: u16) -> bool {
        // It never listens, since a runner that is forked just now would hold the port for a moment.
        let socket = if self.address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() };
        socket
            .and_then(|socket| socket.set_reuseaddr(true).and_then(|()| socket.bind((self.address, port).into())))
            .is_ok()
    }

    fn start(&self, run: &Run, launch: Launch, live_until: Duration) -> Result<(), String> {
        self.launch(run, launch, live_until).map_err(|error| format!("it cannot be started: {error}"))
    }

    fn look(&self, place: &Place) -> Sighting {
        let folder = self.run_folder(place);
        let read = |file| fs::read_to_string(folder.join(file)).ok().filter(|text| !text.is_empty());
        let group = || read(GROUP)?.parse().ok();
        match open_orders(&folder).map_err(|error| error.raw_os_error()) {
            Err(Some(libc::ENXIO | libc::ENOENT)) => {}
            _ => return Sighting::Alive { pid: group() },
        }
        let is_emptied = self.cgroups.as_ref().is_none_or(|cgroups| cgroups.kill(&self.marker(place)));
        match (read(EXIT), group()) {
            _ if !is_emptied => Sighting::Alive { pid: None },
            (Some(cause), _) => Sighting::Ended(cause),
            // A runner that is killed takes only the command's first process with it.
            (None, Some(group)) if facts::has_marked_member(group, &self.marker(place)) => {
                signal_group(group, libc::SIGKILL);
                Sighting::Alive { pid: None }
            }
            (None, _) => Sighting::Ended("its runner was killed".to_owned()),
        }
    }

    fn order(&self, place: &Place, order: Order) {
        open_orders(&self.run_folder(place)).and_then(|mut orders| orders.write_all(&encode(order))).ok();
    }

    fn probe(&self, run: &Run, probe: Probe, timeout: Duration) -> BoxFuture<'static, Result<(), String>> {
        let check = match probe {
            Probe::Command(launch) => return self.recipe(run, launch).run(timeout).boxed(),
            Probe::Http(address, path) => format!("http://{address}{path}").parse::<Check>(),
            Probe::Tcp(address) => Check::tcp(&address.to_string()),
        };
        async move { check.map_err(|bad| bad.to_string())?.run(timeout).await }.boxed()
    }

    fn read_log(&self, LogOrder { service, instance, start }: &LogOrder) -> LogPiece {
        let folder = names::service(service).ok().map(|()| self.folder_of("logs", service, *instance));
        folder.and_then(|folder| logs::read(&folder, *start).ok()).unwrap_or_default()
    }
}
