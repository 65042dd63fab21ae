//! What an agent does for its processes.

use std::fs;
use std::os::unix::process::CommandExt;

use super::{one_host, script, server};
use crate::assert_mentions;
use crate::support::process::{Process, command};
use crate::support::services::{Terminal, is_alive, kill, pid_of, stat};
use crate::support::wait::{eventually, until};

/// A script that prints the pid of a grandchild. Both ignore SIGTERM.
const IGNORES_SIGTERM: &str = "trap '' TERM; sleep 600 & echo $!; wait";

async fn grandchild(terminal: &Terminal, number: usize) -> libc::pid_t {
    eventually("a grandchild", async || {
        terminal.run("service logs web --instance 0").await.lines().nth(number)?.parse().ok()
    })
    .await
}

#[tokio::test]
async fn an_instance_gets_its_arguments_variables_folder_and_user_and_nothing_of_the_agents() {
    let (_member, terminal, _agent) = one_host("--ttl 600").await;
    // SAFETY: the call takes nothing.
    let own = unsafe { libc::geteuid() };
    let user = if own == 0 { 54321 } else { own };
    let shown =
        "printf '%s\\n' \"$@\" $QUORATE_INSTANCE $PORT $WORD $(id -u) $PWD \"[$QUORATE_ENDPOINTS]\"; exec sleep 600";
    let words = "'sh', '${PORT}', '$${PORT}', '${WORD}; exit'";
    let rest = format!("port = 9\nuser = {user}\nfolder = '/usr'\nenv.WORD = 'hi${{PORT}}'");
    terminal.apply(&format!("name = 'web'\ncommand = ['sh', '-c', '''{shown}''', {words}]\n{rest}")).await;
    terminal.run("service wait web").await;
    let follower = Process::spawn(&mut terminal.command("service logs web --follow"));
    follower.await_output("[]").await;
    let expected = ["9", "${PORT}", "hi9; exit", "0", "9", "hi9", &user.to_string(), "/usr", "[]"];
    assert_eq!(follower.stdout(), expected.map(|line| format!("0@a | {line}\n")).concat());

    terminal.apply(&script("touch own && echo second && exec sleep 600", &format!("user = '{user}'"))).await;
    follower.await_output("0@a | second\n").await;
    terminal.run("service stop web").await;
    terminal.run("service wait web --for stopped").await;
    assert_mentions(&terminal.run("service logs web").await, &["second"]);
}

#[tokio::test]
async fn the_whole_group_is_frozen_thawed_and_at_last_killed_and_a_crash_is_restarted() {
    let (_member, terminal, _agent) = one_host("--ttl 600").await;
    terminal.apply(&script(IGNORES_SIGTERM, "stop_timeout = 0.2")).await;
    let first = grandchild(&terminal, 0).await;
    kill(pid_of(&terminal.await_state("running").await, 0));
    let second = grandchild(&terminal, 1).await;
    let status = terminal
        .await_status("a restart", |status| status["healthy"] == 1 && status["instances"][0]["crashes"] == 1)
        .await;
    assert!(!is_alive(first) && status["instances"][0]["note"] == "it was killed by signal 9");

    terminal.run("service pause web").await;
    terminal.run("service wait web --for paused").await;
    until("a freeze", || stat(second, 0) == "T").await;
    terminal.run("service start web").await;
    terminal.run("service wait web --for running").await;
    assert!(is_alive(second) && stat(second, 0) != "T");

    terminal.run("service stop web").await;
    terminal.run("service wait web --for stopped").await;
    assert!(!is_alive(second));
}

#[tokio::test]
async fn own_commands_check_pause_and_resume_and_an_instance_leaves_the_registry_before_its_signal() {
    let (member, terminal, agent) = one_host("--ttl 600").await;
    let (program, endpoint) = (env!("CARGO_BIN_EXE_quorate"), member.client_port.url());
    let server = server(&member, "127.0.0.1");
    let farewell =
        format!("trap '{program} resolve web --endpoints {endpoint}; exit' TERM; {server} & sleep 600 & wait");
    let rest = "shutdown_delay = 0\npause_command = ['mv', 'ready', 'paused']\nresume_command = ['mv', 'paused', 'ready']\n\
        health = { command = ['test', '-e', 'ready'], interval = 0.1, timeout = 60 }";
    terminal.apply(&script(&farewell, &format!("stop_timeout = 600\n{rest}"))).await;
    terminal
        .await_status("a failing check", |status| {
            status["instances"][0]["note"] == "its check fails: it exited with code 1"
        })
        .await;
    assert_mentions(&terminal.refusal("service wait web --timeout 0.2").await, &["timed out", "0 of 1 healthy"]);

    terminal.run("service pause web").await;
    terminal
        .await_status("a failing pause", |status| {
            status["instances"][0]["note"].as_str().unwrap().contains("pause command")
        })
        .await;
    let own = agent.folder.path().join("work/web/0");
    fs::write(own.join("ready"), "").unwrap();
    terminal.run("service wait web --for paused").await;
    assert!(own.join("paused").exists());
    terminal.run("service start web").await;
    terminal.run("service wait web").await;
    terminal.run("resolve web").await;

    terminal.run("service stop web").await;
    terminal.run("service wait web --for stopped").await;
    assert_mentions(&terminal.run("service logs web").await, &["unknown service web"]);
}

#[tokio::test]
async fn a_restarted_agent_finds_its_survivors_and_takes_no_stranger_for_one() {
    let (_member, terminal, mut agent) = one_host("--ttl 600").await;
    terminal.apply(&script(IGNORES_SIGTERM, "stop_timeout = 0")).await;
    let (pid, first) = (pid_of(&terminal.await_state("running").await, 0), grandchild(&terminal, 0).await);
    assert_mentions(&Process::spawn(&mut agent.command).failure().await, &["another agent is using it"]);
    agent.kill().await;
    agent.start_again();
    terminal.run("service pause web").await;
    assert_eq!(pid_of(&terminal.await_state("paused").await, 0), pid);
    terminal.run("service start web").await;
    terminal.await_state("running").await;

    // Once the runner is killed, the agent identifies the remaining processes by their environment.
    kill(stat(pid, 1).parse().unwrap());
    grandchild(&terminal, 1).await;
    assert!(!is_alive(first));

    let pid = pid_of(
        &terminal.await_status("a restart", |status| status["healthy"] == 1 && pid_of(status, 0) != pid).await,
        0,
    );
    agent.kill().await;
    let (runner, run) = (stat(pid, 1).parse().unwrap(), agent.runs().remove(0));
    agent.kill_instances();
    until("the runner to end", || !is_alive(runner)).await;
    let mut stranger = Process::spawn(command("/bin/sleep").arg("600").process_group(0));
    fs::remove_file(run.join("exit")).unwrap();
    fs::write(run.join("group"), stranger.id().to_string()).unwrap();
    agent.start_again();
    grandchild(&terminal, 2).await;
    assert!(stranger.is_running());
}

#[tokio::test]
async fn a_frozen_agents_only_instance_is_dead_before_its_replacement_starts_and_another_is_settled_later() {
    let (_member, terminal, mut frozen) = one_host("--ttl 4").await;
    let lock = terminal.folder.path().join("lock");
    let only = format!("flock -n {} sleep 600 || touch {0}.clash", lock.display());
    terminal.write("only.toml", &script(&only, "at_most_one = true").replace("'web'", "'only'"));
    terminal.run("service apply only.toml").await;
    terminal.apply(&script("exec sleep 600", "")).await;
    terminal.run("service wait only").await;
    let plain = pid_of(&terminal.await_state("running").await, 0);

    frozen.process.signal(libc::SIGSTOP);
    let _other = terminal.agent("b", "--ttl 600");
    for name in ["only", "web"] {
        eventually("the move", async || {
            let status: serde_json::Value =
                terminal.run(&format!("service status {name} --json")).await.parse().unwrap();
            (status["healthy"] == 1 && status["instances"][0]["host"] == "b").then_some(())
        })
        .await;
    }
    assert!(!lock.with_extension("clash").exists() && is_alive(plain));
    frozen.process.signal(libc::SIGCONT);
    until("the duplicate to be stopped", || !is_alive(plain) && frozen.runs().is_empty()).await;
}

/// Not every machine has cgroup v2, so a folder stands in for the kernel's.
#[tokio::test]
async fn limits_are_written_to_a_cgroup_or_the_agent_says_that_they_are_not() {
    let (_member, terminal, plain) = one_host("--ttl 600 --cpu 0").await;
    plain.process.await_log("not enforced").await;
    let mut refused = terminal.agent("b", &format!("--cgroup {}", terminal.folder.path().display()));
    assert_mentions(&refused.process.failure().await, &["cannot manage the cgroup"]);

    terminal.write("cgroup.controllers", "cpu io memory");
    terminal.write("cgroup.subtree_control", "");
    refused.start_again();
    terminal.apply(&script("exec sleep 600", "resources = { cpu = 0.25, memory = '64M' }")).await;
    let is_limited = |group: &fs::DirEntry| group.path().join("memory.swap.max").exists();
    let group =
        eventually("a cgroup", async || fs::read_dir(&terminal.folder).ok()?.flatten().find(is_limited)).await.path();
    fs::write(group.join("cgroup.procs"), "").unwrap();
    terminal.run("service wait web").await;
    let files = ["../cgroup.subtree_control", "cpu.max", "memory.max", "cgroup.procs"];
    assert_eq!(
        files.map(|file| fs::read_to_string(group.join(file)).unwrap()),
        ["+cpu +memory", "25000 100000", "67108864", "0"]
    );

    assert_eq!(fs::read_to_string(group.join("memory.oom.group")).unwrap(), "1");
    fs::write(group.join("memory.events"), "oom 1\noom_kill 1\n").unwrap();
    kill(pid_of(&terminal.status().await, 0));
    terminal.await_status("the cause", |status| status.to_string().contains("lack of memory")).await;
}
