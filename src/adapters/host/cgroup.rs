//! Limits through cgroup v2: one group for each instance, under a group that is the agent's to manage.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use crate::core::services::spec::Resources;

const MOUNT: &str = "/sys/fs/cgroup";
/// A group with children that have limits can hold no process itself, so the agent moves into this one.
const OWN_LEAF: &str = "agent";
const PERIOD_MICROS: u64 = 100_000;
/// The kernel's least quota.
const QUOTA_MICROS_MIN: u64 = 1000;

pub struct Cgroups(PathBuf);

fn has_controllers(file: &Path) -> io::Result<bool> {
    let listed = fs::read_to_string(file)?;
    Ok(["cpu", "memory"].iter().all(|wanted| listed.split_whitespace().any(|each| each == *wanted)))
}

impl Cgroups {
    /// The group that this process is alone in, as under systemd's `Delegate=yes`. Fails with the reason.
    pub fn delegated() -> Result<Self, String> {
        let listing = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
        let own = listing.lines().find_map(|line| line.strip_prefix("0::/")).map(|path| Path::new(MOUNT).join(path));
        let own = own.filter(|own| own.join("cgroup.controllers").exists()).ok_or("this machine has no cgroup v2")?;
        if let Some(parent) = own.parent().filter(|_| own.ends_with(OWN_LEAF)) {
            return Self::under(parent);
        }
        let pid = std::process::id().to_string();
        if fs::read_to_string(own.join("cgroup.procs")).unwrap_or_default().trim() != pid {
            return Err(format!("the agent shares {own:?} with others; give --cgroup, or Delegate=yes under systemd"));
        }
        let moved = fs::create_dir_all(own.join(OWN_LEAF))
            .and_then(|()| fs::write(own.join(OWN_LEAF).join("cgroup.procs"), pid));
        moved.map_err(|error| format!("cannot manage {own:?}: {error}")).and_then(|()| Self::under(&own))
    }

    pub fn under(parent: &Path) -> Result<Self, String> {
        let enable = || match has_controllers(&parent.join("cgroup.controllers"))? {
            false => Err(io::Error::other("it lacks the cpu or the memory controller")),
            true if has_controllers(&parent.join("cgroup.subtree_control"))? => parent.canonicalize(),
            true => {
                fs::write(parent.join("cgroup.subtree_control"), "+cpu +memory").and_then(|()| parent.canonicalize())
            }
        };
        enable().map(Self).map_err(|error| format!("cannot manage the cgroup {parent:?}: {error}"))
    }

    pub fn create(&self, name: &str, limits: Resources) -> io::Result<PathBuf> {
        // Some kernels kill whatever is forked into a group that has once been killed.
        self.remove(name);
        let group = self.0.join(name);
        fs::create_dir_all(&group)?;
        if limits.millicores > 0 {
            let quota = (limits.millicores * PERIOD_MICROS / 1000).max(QUOTA_MICROS_MIN);
            fs::write(group.join("cpu.max"), format!("{quota} {PERIOD_MICROS}"))?;
        }
        if limits.memory_bytes > 0 {
            fs::write(group.join("memory.max"), limits.memory_bytes.to_string())?;
            // There is no such file without swap.
            fs::write(group.join("memory.swap.max"), "0").ok();
        }
        Ok(group)
    }

    /// It reaches processes that have left their process group too. Returns whether none is left that it can reach.
    pub fn kill(&self, name: &str) -> bool {
        let group = self.0.join(name);
        let is_populated =
            fs::read_to_string(group.join("cgroup.events")).is_ok_and(|events| events.contains("populated 1"));
        !is_populated || fs::write(group.join("cgroup.kill"), "1").is_err()
    }

    pub fn remove(&self, name: &str) {
        fs::remove_dir(self.0.join(name)).ok();
    }
}
