//! Only one copy of an instance runs, and no process that it has started outlives it.

use std::fs;
use std::path::Path;

use super::{one_host, script};
use crate::assert_mentions;
use crate::support::cluster::Member;
use crate::support::network::is_isolated;
use crate::support::process::{Process, command, output_of};
use crate::support::services::{Terminal, is_alive, kill, pid_of, stat};
use crate::support::wait::{eventually, until};

/// Shell commands that each start a process outside the instance's process group, and append its pid to `log`. The last
/// process also has an empty environment, so nothing there links it to the instance.
fn leave_process_group(log: &Path) -> String {
    let sleeper = format!("sh -c 'echo $$$$ >>{}; exec sleep 600'", log.display());
    format!("timeout 600 {sleeper} & setsid {sleeper} & (env -i setsid {sleeper} &)")
}

async fn logged(log: &Path, count: usize) -> Vec<libc::pid_t> {
    eventually("the processes", async || {
        let pids = Vec::from_iter(fs::read_to_string(log).ok()?.lines().map(|line| line.parse().unwrap()));
        pids.get(..count).map(<[_]>::to_vec)
    })
    .await
}

#[tokio::test]
async fn what_has_left_the_group_is_paused_and_ended_with_the_instance_even_if_a_runner_is_killed() {
    let (_member, terminal, mut agent) = one_host("--ttl 600").await;
    let log = terminal.folder.path().join("pids");
    terminal.apply(&script(&format!("{}; wait", leave_process_group(&log)), "at_most_one = true")).await;
    let first = logged(&log, 3).await;
    terminal.run("service pause web").await;
    until("a freeze", || first.iter().all(|&pid| stat(pid, 0) == "T")).await;
    terminal.run("service restart web").await;
    let second = logged(&log, 6).await.split_off(3);
    assert!(!first.into_iter().any(is_alive));

    let first_process = pid_of(&terminal.await_state("running").await, 0);
    let watchdog = stat(first_process, 1).parse().unwrap();
    kill(stat(watchdog, 1).parse().unwrap());
    kill(watchdog);
    let third = logged(&log, 9).await.split_off(6);
    assert!(!second.into_iter().any(is_alive));

    let status =
        terminal.await_status("a restart", |status| status["healthy"] == 1 && pid_of(status, 0) != first_process).await;
    agent.kill().await;
    kill(stat(pid_of(&status, 0), 1).parse().unwrap());
    until("the rest to end", || !third.iter().any(|&pid| is_alive(pid))).await;
}

#[tokio::test]
async fn nothing_outlives_a_check_or_a_hook_and_no_check_outlives_the_agent() {
    let (_member, terminal, mut agent) = one_host("--ttl 600").await;
    let [checks, hooks, hang] = ["checks", "hooks", "hang"].map(|name| terminal.folder.path().join(name));
    let leaving = |log: &Path| {
        let wait = format!("until test $(wc -l <{}) -ge 3; do sleep 0.1; done", log.display());
        format!(
            "['sh', '-c', \"touch {}; {}; {wait}; test ! -e {} || sleep 600\"]",
            log.display(),
            leave_process_group(log),
            hang.display()
        )
    };
    let (check, hook) = (leaving(&checks), leaving(&hooks));
    let rest = format!(
        "pause_command = {hook}\nresume_command = ['true']\nhealth = {{ command = {check}, timeout = 600, interval = 600 }}"
    );
    terminal.apply(&script("exec sleep 600", &rest)).await;
    terminal.await_state("running").await;
    terminal.run("service pause web").await;
    terminal.run("service wait web --for paused").await;
    let ended = [logged(&checks, 3).await, logged(&hooks, 3).await].concat();
    assert!(!ended.into_iter().any(is_alive));

    fs::write(&hang, "").unwrap();
    fs::remove_file(&checks).unwrap();
    terminal.run("service start web").await;
    let hanging = logged(&checks, 3).await;
    agent.kill().await;
    until("the check to end", || !hanging.iter().any(|&pid| is_alive(pid))).await;
}

#[tokio::test]
async fn nothing_outlives_a_leaders_command() {
    let member = Member::start_sole(&[]).await;
    let terminal = Terminal::at(&[&member]);
    for victim in ["runner", "watchdog"] {
        let log = terminal.folder.path().join(victim);
        let job = format!("echo $PPID >{}; {}; wait", log.display(), leave_process_group(&log).replace("$$$$", "$$"));
        let mut runner =
            Process::spawn(terminal.command(&format!("leader run {victim} a --ttl 600 -- /bin/sh -c")).arg(job));
        let pids = logged(&log, 4).await;
        if victim == "runner" {
            runner.end()
        } else {
            kill(pids[0])
        }
        until("all to end", || !pids.iter().any(|&pid| is_alive(pid))).await;
    }
}

#[tokio::test]
async fn a_copy_of_an_agents_folder_gives_way_and_runs_an_only_instance_only_after_the_original() {
    let (_member, terminal, mut original) = one_host("--ttl 8").await;
    let lock = terminal.folder.path().join("lock");
    let only = format!("flock -n {} sleep 600 || touch {0}.clash", lock.display());
    terminal.apply(&script(&only, "at_most_one = true")).await;
    let before = terminal.await_state("running").await["instances"][0].clone();
    let copy = terminal.folder.path().join("copy");
    output_of(command("/bin/cp").arg("-a").arg(original.folder.path()).arg(&copy)).await;
    let mut clone = terminal.command("agent --name a --ttl 8 --data-dir copy");
    let mut refused = Process::spawn(clone.env("PATH", "/usr/bin:/bin"));
    assert_eq!(refused.exit().await.code(), Some(78));
    assert_mentions(&refused.stderr(), &["a copy of this data folder"]);
    assert_eq!(terminal.status().await["instances"][0]["pid"], before["pid"]);

    original.process.signal(libc::SIGSTOP);
    let _successor = Process::spawn(&mut clone);
    let is_new =
        |status: &serde_json::Value| status["healthy"] == 1 && status["instances"][0]["token"] != before["token"];
    terminal.await_status("a new token", is_new).await;
    original.process.signal(libc::SIGCONT);
    assert_eq!(original.process.exit().await.code(), Some(78));
    assert!(!lock.with_extension("clash").exists());
    terminal.run("service stop web").await;
    terminal.run("service wait web --for stopped").await;
}

#[tokio::test]
async fn deleting_the_agents_files_gives_no_second_copy_and_the_log_goes_on() {
    let (_member, terminal, agent) = one_host("--ttl 600").await;
    let lock = terminal.folder.path().join("lock");
    let ticking = "sh -c 'trap \"sleep 1; exit\" TERM; while echo tick; do sleep 0.1; done'";
    terminal
        .apply(&script(&format!("flock -n -E 9 {} {ticking}; test $? != 9 || touch {0}.clash", lock.display()), ""))
        .await;
    let first = pid_of(&terminal.await_state("running").await, 0);
    fs::remove_dir_all(agent.folder.path().join("logs")).ok();
    eventually("a log", async || terminal.run("service logs web").await.find("tick")).await;

    fs::remove_dir_all(agent.folder.path().join("runs")).unwrap();
    let status =
        terminal.await_status("a restart", |status| status["healthy"] == 1 && pid_of(status, 0) != first).await;
    assert!(!is_alive(first) && !lock.with_extension("clash").exists());
    assert_mentions(status["instances"][0]["note"].as_str().unwrap(), &["were deleted"]);
}

/// A folder stands in for the kernel's cgroups. systemd cannot restart a unit whose own cgroup has limits below it.
#[tokio::test]
async fn under_systemd_limits_are_set_below_the_holding_unit_and_never_below_the_agents() {
    if !is_isolated().await {
        return;
    }
    output_of(command("/bin/mount").args(["-t", "tmpfs", "stand-in", "/sys/fs/cgroup"])).await;
    let listing = fs::read_to_string("/proc/self/cgroup").unwrap();
    let root = Path::new("/sys/fs/cgroup");
    let own = root.join(listing.lines().find_map(|line| line.strip_prefix("0::/")).unwrap());
    let holder = root.join("system.slice/quorate-instances.service");
    let member = Member::start_sole(&[]).await;
    let terminal = Terminal::at(&[&member]);
    for (name, group) in [("alone", &own), ("held", &holder)] {
        fs::create_dir_all(group).unwrap();
        fs::write(group.join("cgroup.controllers"), "cpu memory").unwrap();
        fs::write(group.join("cgroup.subtree_control"), "").unwrap();
        let quorate = terminal.command(&format!("agent --name {name} --data-dir {name}"));
        let mut unit = command("/bin/sh");
        unit.args(["-c", "echo $$ >$0/cgroup.procs; exec \"$@\""])
            .arg(&own)
            .arg(quorate.get_program())
            .args(quorate.get_args());
        unit.env("INVOCATION_ID", "1").env("QUORATE_ENDPOINTS", member.client_port.url().to_string());
        let agent = Process::spawn(unit.current_dir(&terminal.folder));
        agent.await_log("is registered").await;
        assert_eq!(agent.stderr().contains("start quorate-instances.service"), name == "alone");
        assert_eq!(fs::read_to_string(own.join("cgroup.subtree_control")).unwrap(), "");
    }
    assert_eq!(fs::read_to_string(holder.join("cgroup.subtree_control")).unwrap(), "+cpu +memory");
}
