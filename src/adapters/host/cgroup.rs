//! Limits through cgroup v2: one group for each instance, under a group that is the agent's to manage.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use crate::adapters::processes::signal;
use crate::core::process_tree::{Pid, Target};
use crate::core::services::spec::Resources;

const MOUNT: &str = "/sys/fs/cgroup";
/// A group with children that have limits can hold no process itself, so those and the runners go into this one.
const LEAF: &str = "agent";
const HOLDING_UNIT: &str = "quorate-instances.service";
const MEMBERS: &str = "cgroup.procs";
const CONTROLLERS: &str = "+cpu +memory";
const PERIOD_MICROS: u64 = 100_000;
/// The kernel's least quota.
const QUOTA_MICROS_MIN: u64 = 1000;

pub struct Cgroups(PathBuf);

fn has_controllers(file: &Path) -> io::Result<bool> {
    let listed = fs::read_to_string(file)?;
    Ok(["cpu", "memory"].iter().all(|wanted| listed.split_whitespace().any(|each| each == *wanted)))
}

/// A process of another PID namespace is listed as zero.
fn members(group: &Path) -> Vec<Pid> {
    let listed = fs::read_to_string(group.join(MEMBERS)).unwrap_or_default();
    listed.lines().filter_map(|line| line.parse().ok()).filter(|&pid| pid != 0).collect()
}

/// Takes a runner out of the agent's group, so that it shares its instance's fate and not the agent's.
pub(super) fn join_beside(instance: &Path) {
    fs::write(instance.with_file_name(LEAF).join(MEMBERS), "0").ok();
}

impl Cgroups {
    /// That of the unit which holds the instances, or else the one that this process is alone in. Fails with the reason.
    pub fn delegated() -> Result<Self, String> {
        let listing = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
        let own = listing.lines().find_map(|line| line.strip_prefix("0::/")).map(|path| Path::new(MOUNT).join(path));
        let own = own.filter(|own| own.join("cgroup.controllers").exists()).ok_or("this machine has no cgroup v2")?;
        let holder = Path::new(MOUNT).join("system.slice").join(HOLDING_UNIT);
        match own.parent() {
            _ if holder.is_dir() => Self::under(&holder),
            Some(parent) if own.ends_with(LEAF) => Self::under(parent),
            // systemd starts the next agent in the unit's own group, and the kernel refuses that once it has limits below.
            _ if std::env::var_os("INVOCATION_ID").is_some() => {
                Err(format!("under systemd, start {HOLDING_UNIT} first"))
            }
            _ if members(&own) == [std::process::id()] => Self::under(&own),
            _ => Err(format!("the agent shares {own:?} with others; give --cgroup")),
        }
    }

    pub fn under(parent: &Path) -> Result<Self, String> {
        let (control, leaf) = (parent.join("cgroup.subtree_control"), parent.join(LEAF));
        let enable = || {
            if !has_controllers(&parent.join("cgroup.controllers"))? {
                return Err(io::Error::other("it lacks the cpu or the memory controller"));
            }
            fs::create_dir_all(&leaf)?;
            if !has_controllers(&control)? && fs::write(&control, CONTROLLERS).is_err() {
                members(parent).iter().try_for_each(|pid| fs::write(leaf.join(MEMBERS), pid.to_string()))?;
                fs::write(&control, CONTROLLERS)?;
            }
            parent.canonicalize()
        };
        enable().map(Self).map_err(|error| format!("cannot manage the cgroup {parent:?}: {error}"))
    }

    pub fn create(&self, name: &str, limits: Resources) -> io::Result<PathBuf> {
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

    /// Returns whether it was empty. It goes by the list of members, since `cgroup.kill` exists only from Linux 5.14.
    pub fn kill(&self, name: &str) -> bool {
        let members = members(&self.0.join(name));
        members.iter().for_each(|&pid| signal(Target::Process(pid), libc::SIGKILL));
        members.is_empty()
    }

    pub fn remove(&self, name: &str) {
        fs::remove_dir(self.0.join(name)).ok();
    }
}
