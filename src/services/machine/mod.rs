//! Runs instances on the agent's machine. Each runs under a [runner], which outlives the agent.
//!
//! A runner holds its FIFO of orders open for as long as it lives, so a new agent finds surviving runners without a
//! pid.

mod cgroup;
mod command;
pub mod facts;
mod folder;
mod leftovers;
mod listeners;
mod logs;
pub mod probe;
pub mod runner;

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{self, Write};
use std::net::{IpAddr, SocketAddr};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Stdio};
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use quorate_host::net::sockets;
use quorate_host::net::sockets::is_own_user;
use quorate_log::url;
use quorate_log::url::Url;
use quorate_remote::services::agent::machine::{Machine, Probe};
use quorate_state::discovery::registry::names;
use quorate_state::proto::own::{LogOrder, LogPiece};
use quorate_state::services::keys::PlacementId;
use quorate_state::services::records::Record;
use quorate_state::services::supervision::launch::{InstanceRecord, Launch};
use quorate_state::services::supervision::listeners::Listener;
use quorate_state::services::supervision::survivors::{RunFiles, RunState, Survivors};
use quorate_state::services::supervision::watchdog::Order;
use tokio::net::TcpSocket;

pub use self::cgroup::Cgroups;
use self::command::CommandSpec;
pub use self::folder::AgentFolder;
use self::leftovers::{MARKER_VARIABLE, RUNNER_VARIABLE};
use self::listeners::Listeners;
use self::runner::{EXIT, GROUP, ORDERS, RunnerConfig};
use super::processes::become_subreaper;
use super::watchdog::{encode, own_program, succeeded};
use crate::discovery::checks::Check;

const RUN: &str = "run.json";

/// The `Machine` that runs instances as real processes.
pub struct LocalMachine {
    folder: AgentFolder,
    cgroups: Option<Cgroups>,
    /// The runners that this agent has started, kept so that they can be reaped.
    runners: Mutex<BTreeMap<PlacementId, Child>>,
    survivors: Mutex<Survivors>,
    listeners: Arc<Listeners>,
}

fn marker_prefix(folder: &AgentFolder) -> String {
    format!("quorate-{}-", folder.location)
}

fn create_folder(path: &Path, mode: u32) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(mode).create(path)
}

/// Replaces a file atomically. No sync is needed, since a power loss also ends the processes that the file describes.
fn replace_file(path: &Path, contents: impl AsRef<[u8]>) -> io::Result<()> {
    let draft = path.with_extension("new");
    fs::write(&draft, contents).and_then(|()| fs::rename(draft, path))
}

impl LocalMachine {
    pub fn new(folder: AgentFolder, cgroups: Option<Cgroups>) -> Self {
        become_subreaper();
        let survivors = Mutex::new(leftovers::find_survivors(&marker_prefix(&folder)));
        Self { folder, cgroups, runners: Mutex::default(), survivors, listeners: Arc::default() }
    }

    /// Ties the data folder to this host. Until then, it can still be given to a host of another name.
    pub fn claim_folder(&self, datacenter: &str) -> io::Result<()> {
        self.folder.create_layout().and_then(|()| self.folder.note_datacenter(datacenter))
    }

    fn run_name(PlacementId { service, id, token, .. }: &PlacementId) -> String {
        format!("{service}.{id}.{token}")
    }

    fn run_folder(&self, placement_id: &PlacementId) -> PathBuf {
        self.folder.path.join("runs").join(Self::run_name(placement_id))
    }

    fn folder_of(&self, kind: &str, service: &str, id: u32) -> PathBuf {
        self.folder.path.join(kind).join(service).join(id.to_string())
    }

    /// Returns the marker of a run: a value that no other process on the machine has in its environment.
    fn marker(&self, placement_id: &PlacementId) -> String {
        marker_prefix(&self.folder) + &Self::run_name(placement_id)
    }

    fn command_spec(&self, run: &InstanceRecord, launch: Launch) -> CommandSpec {
        let own_folder = self.folder_of("work", &run.placement_id.service, run.placement_id.id);
        CommandSpec { launch, user: run.spec.user.clone(), own_folder }
    }

    fn launch(&self, run: &InstanceRecord, mut launch: Launch, live_until: Duration) -> io::Result<()> {
        let (placement_id, folder) = (&run.placement_id, self.run_folder(&run.placement_id));
        [ORDERS, GROUP, EXIT].iter().for_each(|file| _ = fs::remove_file(folder.join(file)));
        launch.variables.insert(MARKER_VARIABLE.to_owned(), self.marker(placement_id));
        let cgroup = self
            .cgroups
            .as_ref()
            .map(|cgroups| cgroups.create(&self.marker(placement_id), run.spec.resources))
            .transpose()?;
        let (command_spec, logs) =
            (self.command_spec(run, launch), self.folder_of("logs", &placement_id.service, placement_id.id));
        RunnerConfig { command_spec, logs, cgroup, stop_timeout: run.spec.stop_timeout }.save(&folder)?;
        self.survivors.lock().expect(self.marker(placement_id));

        let path = std::ffi::CString::new(folder.join(ORDERS).into_os_string().into_encoded_bytes())?;
        // SAFETY: the pointer is to a live string that ends in a zero.
        succeeded(unsafe { libc::mkfifo(path.as_ptr(), 0o600) })?;
        // Opened both ways, the FIFO never ends for the runner, and has a reader from the moment the runner exists.
        let mut orders = OpenOptions::new().read(true).write(true).open(folder.join(ORDERS))?;
        orders.write_all(&encode(Order::LiveUntil(live_until)))?;
        let mut runner = own_program(runner::SUBCOMMAND);
        runner
            .arg(&folder)
            .env_clear()
            .envs(command::inherited())
            .env(RUNNER_VARIABLE, self.marker(placement_id))
            .stdin(orders)
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        // SAFETY: the closure makes one system call without arguments, and neither allocates nor locks.
        unsafe { runner.pre_exec(|| succeeded(libc::setsid())) };
        if let Some(mut last) = self.runners.lock().insert(placement_id.clone(), runner.spawn()?) {
            last.wait().ok();
        }
        Ok(())
    }
}

/// Opens a runner's FIFO for writing orders. It fails unless the runner is alive.
fn open_orders(folder: &Path) -> io::Result<File> {
    OpenOptions::new().write(true).custom_flags(libc::O_NONBLOCK).open(folder.join(ORDERS))
}

fn read_run_files(folder: &Path) -> RunFiles {
    let read = |file| fs::read_to_string(folder.join(file)).ok().filter(|text| !text.is_empty());
    let has_no_reader =
        matches!(open_orders(folder).map_err(|error| error.raw_os_error()), Err(Some(libc::ENXIO | libc::ENOENT)));
    if !has_no_reader {
        RunFiles::InUse { pid: read(GROUP).and_then(|group| group.parse().ok()) }
    } else if let Some(cause) = read(EXIT) {
        RunFiles::Exited(cause)
    } else if folder.join(ORDERS).exists() {
        RunFiles::Abandoned
    } else {
        RunFiles::Missing
    }
}

impl Machine for LocalMachine {
    /// Reads the recorded runs. A run whose record is unreadable is stopped, and its folder removed.
    fn remembered(&self) -> Vec<InstanceRecord> {
        let read = |folder: PathBuf| {
            let run = fs::read(folder.join(RUN)).ok().and_then(|bytes| InstanceRecord::decode(&bytes).ok());
            if run.is_none() {
                open_orders(&folder)
                    .and_then(|mut orders| orders.write_all(&encode(Order::StopBy(Duration::ZERO))))
                    .ok();
                fs::remove_dir_all(&folder).ok();
            }
            run
        };
        fs::read_dir(self.folder.path.join("runs"))
            .into_iter()
            .flatten()
            .flatten()
            .filter_map(|entry| read(entry.path()))
            .collect()
    }

    fn remember(&self, run: &InstanceRecord) -> Result<(), String> {
        let folder = self.run_folder(&run.placement_id);
        let made = self.folder.create_layout().and_then(|()| create_folder(&folder, 0o700));
        let saved = made.and_then(|()| replace_file(&folder.join(RUN), run.encode()));
        saved.map_err(|error| format!("cannot write in {folder:?}: {error}"))
    }

    fn forget(&self, placement_id: &PlacementId) {
        self.runners.lock().remove(placement_id).map(|mut runner| runner.wait());
        self.survivors.lock().forget(&self.marker(placement_id));
        self.listeners.forget(placement_id);
        self.cgroups.iter().for_each(|cgroups| cgroups.remove(&self.marker(placement_id)));
        fs::remove_dir_all(self.run_folder(placement_id)).ok();
    }

    fn is_free(&self, address: SocketAddr) -> bool {
        // Only bind, and never listen, since a runner that is forked just now would hold the port for a moment.
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() };
        // Test every address, since the instance may bind to all, and the host's own address may be a router's.
        let any: IpAddr = if address.is_ipv4() { [0; 4].into() } else { [0_u16; 8].into() };
        socket
            .and_then(|socket| socket.set_reuseaddr(true).and_then(|()| socket.bind((any, address.port()).into())))
            .is_ok()
    }

    fn listener(&self, placement_id: &PlacementId, address: SocketAddr) -> BoxFuture<'static, Listener> {
        let pid = if let RunState::Alive { pid } = self.run_state(placement_id) { pid } else { None };
        self.listeners.clone().at(placement_id.clone(), pid, address).boxed()
    }

    /// Checks who owns the port's sockets. Connections count too, since they outlast the socket that accepted them.
    fn is_served_by_another_user(&self, url: &Url) -> bool {
        match &url.location {
            url::Location::Unix(path) => fs::metadata(path).is_ok_and(|file| !is_own_user(file.uid())),
            url::Location::Tcp { port, .. } => sockets::tcp().any(|row| {
                let ip = row.local.ip();
                row.local.port() == *port && (ip.is_loopback() || ip.is_unspecified()) && !is_own_user(row.uid)
            }),
        }
    }

    fn start(&self, run: &InstanceRecord, launch: Launch, live_until: Duration) -> Result<(), String> {
        self.launch(run, launch, live_until).map_err(|error| format!("it cannot be started: {error}"))
    }

    fn run_state(&self, placement_id: &PlacementId) -> RunState {
        let (marker, files) = (self.marker(placement_id), read_run_files(&self.run_folder(placement_id)));
        let is_in_use = matches!(files, RunFiles::InUse { .. });
        if !is_in_use && self.cgroups.as_ref().is_some_and(|cgroups| !cgroups.kill(&marker)) {
            return RunState::Alive { pid: None };
        }
        let known = self.survivors.lock().judge(&marker, &files);
        known.unwrap_or_else(|| {
            let runners = Vec::from_iter(self.runners.lock().values().map(Child::id));
            let found = leftovers::search(&marker, &runners);
            self.survivors.lock().handle_search(&marker, &files, found)
        })
    }

    fn order(&self, placement_id: &PlacementId, order: Order) {
        open_orders(&self.run_folder(placement_id)).and_then(|mut orders| orders.write_all(&encode(order))).ok();
    }

    fn probe(&self, run: &InstanceRecord, probe: Probe, timeout: Duration) -> BoxFuture<'static, Result<(), String>> {
        let check = match probe {
            Probe::Command(launch) => return probe::run(self.command_spec(run, launch), timeout).boxed(),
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
