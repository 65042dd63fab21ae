//! Which processes a command has started, whatever groups or sessions they have moved to.

use std::collections::{BTreeMap, BTreeSet};

pub type Pid = u32;

#[derive(Clone, Copy, Debug)]
pub struct Process {
    pub pid: Pid,
    pub parent: Pid,
    pub group: Pid,
}

/// What a signal is sent to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Target {
    Group(Pid),
    Process(Pid),
}

/// The descendants of `roots`, excluding the roots. An orphan stays in the tree as long as a root is a subreaper.
pub fn descendants(table: &[Process], roots: &[Pid]) -> Vec<Process> {
    let mut children = BTreeMap::<Pid, Vec<Process>>::new();
    table.iter().for_each(|process| children.entry(process.parent).or_default().push(*process));
    let (mut found, mut parents) = (Vec::new(), roots.to_vec());
    while let Some(parent) = parents.pop() {
        for child in children.remove(&parent).unwrap_or_default() {
            parents.push(child.pid);
            found.extend((!roots.contains(&child.pid)).then_some(child));
        }
    }
    found
}

/// The signal targets that reach each of `processes` once. A group is preferred if it has no other members, since a
/// signal to it also reaches processes that were forked after `table` was read.
pub fn targets(table: &[Process], processes: &[Process]) -> BTreeSet<Target> {
    let pids = BTreeSet::from_iter(processes.iter().map(|process| process.pid));
    let shared = BTreeSet::from_iter(table.iter().filter(|other| !pids.contains(&other.pid)).map(|other| other.group));
    let target = |process: &Process| {
        if shared.contains(&process.group) { Target::Process(process.pid) } else { Target::Group(process.group) }
    };
    processes.iter().map(target).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn all_below_the_root_are_reached_and_no_other() {
        let table =
            [(1, 0, 1), (10, 1, 10), (11, 10, 11), (12, 11, 12), (13, 12, 12), (14, 10, 9), (15, 11, 10), (20, 1, 20)]
                .map(|(pid, parent, group)| Process { pid, parent, group });
        assert_eq!(
            Vec::from_iter(targets(&table, &descendants(&table, &[10]))),
            [Target::Group(9), Target::Group(11), Target::Group(12), Target::Process(15)]
        );
    }
}
