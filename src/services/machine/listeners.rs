//! Tells an instance's listening sockets from those of other programs.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;
use std::{fs, io};

use parking_lot::Mutex;
use quorate_host::net::sockets;
use quorate_host::net::sockets::Row;
use quorate_host::runtime::Tokio;
use quorate_rt::Runtime;
use quorate_state::services::keys::PlacementId;
use quorate_state::services::supervision::listeners::{Listener, Socket, listener_at};
use quorate_state::services::supervision::process_tree::{Pid, descendants};
use tokio::time::Instant;

use crate::services::processes;

/// The least time between reads of the kernel's socket tables, however many instances are checked.
const READ_INTERVAL: Duration = Duration::from_millis(100);
/// Container clients, on whose behalf a daemon listens.
const CONTAINER_CLIENTS: [&str; 4] = ["docker", "docker-compose", "nerdctl", "podman"];

/// A link in `/proc/<pid>/fd`, and its target.
type Descriptor = (PathBuf, PathBuf);

/// Finds who listens on instances' ports, and caches what it has read.
#[derive(Default)]
pub(super) struct Listeners {
    /// When the last read of the socket tables began, and the rows that it found.
    last_read: tokio::sync::Mutex<Option<(Instant, Vec<Row>)>>,
    /// The sockets that each instance was found to listen on. While it keeps them open, no table has to be read.
    found: Mutex<BTreeMap<PlacementId, (SocketAddr, Vec<Descriptor>)>>,
}

impl Listeners {
    /// Finds who listens at `address`: the instance, another program or nobody. `pid` is the instance's first process.
    pub async fn at(self: Arc<Self>, placement_id: PlacementId, pid: Option<Pid>, address: SocketAddr) -> Listener {
        let is_open = |(file, socket): &Descriptor| fs::read_link(file).is_ok_and(|now| now == *socket);
        if self.found.lock().get(&placement_id).is_some_and(|(at, held)| *at == address && held.iter().all(is_open)) {
            return Listener::Own;
        }
        let rows = self.on_port(address.port()).await;
        if rows.is_empty() {
            return Listener::Nobody;
        }
        let (listener, held) = Tokio::blocking(move || judge(&rows, pid, address)).await;
        self.forget(&placement_id);
        self.found
            .lock()
            .extend((listener == Listener::Own && !held.is_empty()).then_some((placement_id, (address, held))));
        listener
    }

    pub fn forget(&self, placement_id: &PlacementId) {
        self.found.lock().remove(placement_id);
    }

    async fn on_port(&self, port: u16) -> Vec<Row> {
        let (asked, mut last) = (Instant::now(), self.last_read.lock().await);
        let began = last.as_ref().map(|(began, _)| *began);
        if began.is_none_or(|began| began < asked) {
            tokio::time::sleep_until(began.map_or(asked, |began| began + READ_INTERVAL)).await;
            *last = Some((Instant::now(), Tokio::blocking(sockets::listening).await));
        }
        last.iter().flat_map(|(_, rows)| rows).filter(|row| row.local.port() == port).copied().collect()
    }
}

fn judge(rows: &[Row], pid: Option<Pid>, address: SocketAddr) -> (Listener, Vec<Descriptor>) {
    let table = processes::table();
    let watchdog = table.iter().find(|process| Some(process.pid) == pid && process.parent > 1);
    let link_of = |row: &Row| PathBuf::from(format!("socket:[{}]", row.inode));
    let (mut held, mut cannot_tell) = (Vec::new(), false);
    for process in descendants(&table, watchdog.map(|process| process.parent).as_slice()) {
        let name = fs::read_to_string(format!("/proc/{}/comm", process.pid)).unwrap_or_default();
        cannot_tell |= CONTAINER_CLIENTS.contains(&name.trim_end());
        match descriptors(process.pid) {
            Ok(all) => held.extend(all.into_iter().filter(|(_, link)| rows.iter().any(|row| link_of(row) == *link))),
            // Descriptors are unreadable if the process has more privileges than the agent, or if it has ended.
            Err(_) => cannot_tell |= processes::stat_fields(process.pid).first().is_some_and(|state| state != "Z"),
        }
    }
    // When in doubt, count a socket as the instance's, since the port was free when the instance started.
    let is_own = |row: &Row| cannot_tell || held.iter().any(|(_, link)| *link == link_of(row));
    let sockets = rows.iter().map(|row| Socket { address: row.local.ip(), is_tcp: row.is_tcp, is_own: is_own(row) });
    (listener_at(address.ip(), &Vec::from_iter(sockets)), held)
}

fn descriptors(pid: Pid) -> io::Result<Vec<Descriptor>> {
    let links =
        fs::read_dir(format!("/proc/{pid}/fd"))?.flatten().map(|file| Ok((file.path(), fs::read_link(file.path())?)));
    links
        .filter(|link: &io::Result<_>| !link.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::NotFound))
        .collect()
}
