//! How much memory this process may use.

use std::path::Path;

use quorate_log::memory::budgets::Budgets;

/// `ulimit -v` and `-d` count address space, of which the allocator takes about twice what is in use.
const ADDRESS_BYTES_PER_BYTE: u64 = 2;

/// This process's memory budgets, from the least of the machine's memory, its cgroups' limits, and
/// `ulimit -v` and `-d`.
pub fn budgets() -> Budgets {
    let (address_space_bytes, data_bytes) = resource_limits();
    let groups = std::fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let limits = [machine_bytes(), group_limit(Path::new("/sys/fs/cgroup"), &groups)];
    Budgets {
        memory_bytes: limits
            .into_iter()
            .flatten()
            .fold(address_space_bytes.min(data_bytes) / ADDRESS_BYTES_PER_BYTE, u64::min),
        address_space_bytes,
    }
}

/// The soft limits on the address space (`ulimit -v`) and on its private part (`ulimit -d`). It does not allocate.
pub fn resource_limits() -> (u64, u64) {
    let soft_limit = |resource| {
        let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: libc::RLIM_INFINITY };
        // SAFETY: the pointer is to a live value of the type that the call fills in.
        unsafe { libc::getrlimit(resource, &mut limit) };
        if limit.rlim_cur == libc::RLIM_INFINITY { u64::MAX } else { limit.rlim_cur }
    };
    (soft_limit(libc::RLIMIT_AS), soft_limit(libc::RLIMIT_DATA))
}

fn machine_bytes() -> Option<u64> {
    // SAFETY: the call takes a number, and no pointer.
    let [pages, page_bytes] = [libc::_SC_PHYS_PAGES, libc::_SC_PAGESIZE].map(|name| unsafe { libc::sysconf(name) });
    u64::try_from(pages).ok()?.checked_mul(u64::try_from(page_bytes).ok()?)
}

/// The lowest memory limit of the process's cgroups. Each line of `groups` names a hierarchy's controllers (none in
/// version 2) and the group in it. Ancestor groups count too, and a container may see its own group as the root.
fn group_limit(mount: &Path, groups: &str) -> Option<u64> {
    let limit_in = |line: &str| {
        let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
        let file = match controllers {
            "" => "memory.max",
            _ if controllers.split(',').any(|name| name == "memory") => "memory.limit_in_bytes",
            _ => return None,
        };
        let read = |group: &Path| std::fs::read_to_string(mount.join(controllers).join(group).join(file)).ok();
        Path::new(group.trim_start_matches('/')).ancestors().filter_map(|group| read(group)?.trim().parse().ok()).min()
    };
    groups.lines().filter_map(limit_in).min()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_least_limit_of_a_group_and_those_above_it_counts_in_either_version() {
        let mount = tempfile::tempdir().unwrap();
        for (file, limit) in [
            ("slice/memory.max", "700\n"),
            ("slice/unit/memory.max", "max\n"),
            ("memory/memory.limit_in_bytes", "900\n"),
            ("memory/pod/memory.limit_in_bytes", "500\n"),
        ] {
            let path = mount.path().join(file);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, limit).unwrap();
        }
        let limit = |groups| group_limit(mount.path(), groups);
        assert_eq!(limit("0::/slice/unit\n"), Some(700));
        assert_eq!(limit("5:cpu:/\n4:memory:/pod\n0::/\n"), Some(500));
        assert_eq!(limit("4:memory:/hidden/from/a/container\n"), Some(900));
        assert_eq!(limit("3:cpu:/pod\n0::/\n"), None);
    }
}
