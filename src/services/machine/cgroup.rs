//! Enforces resource limits through cgroup v2: one group for each instance, under a group that the agent manages.

use std::path::{Path, PathBuf};
use std::{fs, io};

use quorate_state::services::spec::Resources;
use quorate_state::services::supervision::process_tree::{Pid, Target};

use crate::services::processes::signal;

const MOUNT: &str = "/sys/fs/cgroup";
/// The child group for the runners and the parent group's own processes. A group whose children have limits can hold no
/// process itself.
const LEAF: &str = "agent";
const HOLDING_UNIT: &str = "quorate-instances.service";
const MEMBERS: &str = "cgroup.procs";
const CONTROLLERS: &str = "+cpu +memory";
const PERIOD_MICROS: u64 = 100_000;
/// The smallest CPU quota that the kernel accepts.
const QUOTA_MICROS_MIN: u64 = 1000;

/// The parent cgroup under which the agent creates its instances' groups.
pub struct Cgroups(PathBuf);

fn has_controllers(file: &Path) -> io::Result<bool> {
    let listed = fs::read_to_string(file)?;
    Ok(["cpu", "memory"].iter().all(|wanted| listed.split_whitespace().any(|each| each == *wanted)))
}

/// Returns the processes in a group. It skips those of another PID namespace, which are listed as zero.
fn members(group: &Path) -> Vec<Pid> {
    let listed = fs::read_to_string(group.join(MEMBERS)).unwrap_or_default();
    listed.lines().filter_map(|line| line.parse().ok()).filter(|&pid| pid != 0).collect()
}

fn own_group() -> Option<PathBuf> {
    let listing = fs::read_to_string("/proc/self/cgroup").ok()?;
    listing.lines().find_map(|line| line.strip_prefix("0::/")).map(|path| Path::new(MOUNT).join(path))
}

/// Whether `group` is the agent's own systemd unit. systemd starts the next agent in that group, which the kernel
/// refuses once there are limits below it.
fn is_own_unit(group: &Path) -> bool {
    std::env::var_os("INVOCATION_ID").is_some() && own_group().as_deref() == Some(group)
}

pub(super) fn out_of_memory_kills(instance: &Path) -> u64 {
    let events = fs::read_to_string(instance.join("memory.events")).unwrap_or_default();
    events.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok()).unwrap_or(0)
}

/// Moves the calling runner out of the agent's group, so that it shares its instance's fate and not the agent's.
pub(super) fn move_runner_to_leaf(instance: &Path) {
    fs::write(instance.with_file_name(LEAF).join(MEMBERS), "0").ok();
}

impl Cgroups {
    /// Finds a cgroup to manage: that of `HOLDING_UNIT`, or else one that this process is alone in. The error says why
    /// there is none.
    pub fn delegated() -> Result<Self, String> {
        let own =
            own_group().filter(|own| own.join("cgroup.controllers").exists()).ok_or("this machine has no cgroup v2")?;
        let holder = Path::new(MOUNT).join("system.slice").join(HOLDING_UNIT);
        match own.parent() {
            _ if holder.is_dir() => Self::under(&holder),
            Some(parent) if own.ends_with(LEAF) => Self::under(parent),
            _ if is_own_unit(&own) || members(&own) == [std::process::id()] => Self::under(&own),
            _ => Err(format!("the agent shares {own:?} with others; give --cgroup")),
        }
    }

    pub fn under(parent: &Path) -> Result<Self, String> {
        if is_own_unit(parent) {
            return Err(format!(
                "{parent:?} is the agent's own unit, which could not restart; start {HOLDING_UNIT} first"
            ));
        }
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
        let write = |file: &str, value: String| {
            fs::write(group.join(file), value)
                .map_err(|error| io::Error::other(format!("{:?}: {error}", group.join(file))))
        };
        fs::create_dir_all(&group)?;
        if limits.millicores > 0 {
            let quota = (limits.millicores * PERIOD_MICROS / 1000).max(QUOTA_MICROS_MIN);
            write("cpu.max", format!("{quota} {PERIOD_MICROS}"))?;
        }
        if limits.memory_bytes > 0 {
            write("memory.max", limits.memory_bytes.to_string())?;
            // Kill the whole group on OOM, or the instance would go on with one process missing. Needs Linux 4.19.
            write("memory.oom.group", "1".to_owned()).ok();
            // Errors are ignored, since the file does not exist without swap.
            write("memory.swap.max", "0".to_owned()).ok();
        }
        Ok(group)
    }

    /// Kills a group's processes, and returns whether it was already empty. It goes by the list of processes, since
    /// `cgroup.kill` exists only from Linux 5.14.
    pub fn kill(&self, name: &str) -> bool {
        let members = members(&self.0.join(name));
        members.iter().for_each(|&pid| signal(Target::Process(pid), libc::SIGKILL));
        members.is_empty()
    }

    pub fn remove(&self, name: &str) {
        fs::remove_dir(self.0.join(name)).ok();
    }
}
