//! A scenario in which one member's state differs from the others' though its checksums hold, as after a bug or a fault
//! of memory. The other checkers would report that, so the client here keeps no history.

use std::time::Duration;

use quorate_log::storage::snapshot::{self, Frozen, SnapshotWriter};
use quorate_node::Node;
use quorate_rt::{Disk, Durability};
use quorate_state::Store;
use quorate_state::error::ApiError;
use quorate_state::proto::etcd::alarm_request::AlarmAction;
use quorate_state::proto::etcd::*;
use quorate_state::proto::store::auth_change::Change;
use quorate_state::proto::store::command::Action;
use quorate_state::proto::store::{AuthChange, Command};

use crate::cluster::direct_calls::{ask_until_served, is_transient, persist, root};
use crate::cluster::{self, state_sample};
use crate::dice::Dice;
use crate::env::Host;
use crate::env::runtime::{Sim, dice, pause_for};
use crate::faults::kinds::CrashKind;
use crate::journal::{self, Path};
use crate::probes::everything;
use crate::run::plan::{Plan, Setup};
use crate::run::{Outcome, simulate, usage};

const CHECKER: &str = "true alarm";
const SNAPSHOT_COMMANDS: u64 = 5;

type Verdict = Result<(), String>;

pub fn alter_a_member(seed: u64) -> Outcome {
    let mut setup = Setup::plain(Dice::new(seed).pick(&[2, 3, 3, 4]));
    setup.limits.snapshot_commands = SNAPSHOT_COMMANDS;
    simulate(Plan::bare(seed, setup), async |_, _| {
        journal::with(|journal| journal.consensus.snapshots = None);
        let victim = dice(|dice| dice.below(cluster::hosts().len()));
        let verdict = async {
            alter(victim).await.ok_or("the cluster did not serve")?;
            if cluster::hosts().len() == 2 { all_stop().await } else { victim_is_repaired(victim).await }
        };
        verdict.await.unwrap_or_else(|problem| journal::violate(CHECKER, problem));
    })
}

/// Applies a command that is in no log to the member's snapshot, and restarts some or all members.
async fn alter(victim: Host) -> Option<()> {
    for _ in 0..2 * SNAPSHOT_COMMANDS {
        put(victim).await?.ok()?;
    }
    pause_for(Duration::from_secs(1)).await;
    let file = cluster::node(victim)?.engine().stored().0?;
    let (mut store, action) = (Store::load(&file).expect("nothing is corrupt"), dice(draw_action));
    journal::note(Some(victim), format!("is made to differ by {action:?}"));
    store.apply(&Command { action: Some(action), quota_bytes: 1 << 30, ..Command::default() }, false).ok()?;
    let (mut image, mut out) = (store.freeze(), SnapshotWriter::default());
    while image.write_more(&mut out).expect("nothing is corrupt") {}
    out.finish(file.meta().clone());

    // After a restart of all, the victim may be the one that leads.
    let restarted = if dice(|dice| dice.percent(50)) { cluster::hosts() } else { victim..victim + 1 };
    restarted.for_each(|host| cluster::kill(host, CrashKind::Killed, Duration::from_millis(200)));
    journal::with(|journal| {
        (journal.consensus.altered, _) = (Some(victim), journal.consensus.corrupted.insert(victim))
    });
    let (disk, path) = (cluster::disk(victim), snapshot::path(file.meta().last?.index()));
    disk.create(&path).await.ok()?.write(0, out.take(), Durability::Synced).await.ok()?;
    disk.sync_folder(snapshot::FOLDER).await.ok()
}

fn draw_action(dice: &mut Dice) -> Action {
    let add_role = Change::AddRole(AuthRoleAddRequest { name: "stray".to_owned() });
    dice.pick(&[
        Action::Put(PutRequest { key: "stray".into(), ..PutRequest::default() }),
        Action::LeaseGrant(LeaseGrantRequest { id: 1, ttl: 3600 }),
        Action::Auth(AuthChange { change: Some(add_role) }),
    ])
}

/// With two members there is no majority to go by, so the alarm names neither and stops both.
async fn all_stop() -> Verdict {
    for host in cluster::hosts() {
        await_alarm(host, 0).await?;
        expect_calls(host, Err(ApiError::Corrupt)).await?;
    }
    Ok(())
}

async fn victim_is_repaired(victim: Host) -> Verdict {
    let (id, other) = (cluster::machine(victim, |machine| machine.member_id.0), (victim + 1) % cluster::hosts().len());
    await_alarm(other, id).await?;
    expect_calls(other, Ok(())).await?;
    let is_repaired = async |node: Node<Sim>| {
        (!node.engine().diverged_folders().await.is_empty() && !node.engine().is_repairing()).then_some(())
    };
    ask_until_served(victim, is_repaired).await.ok_or("the member that differs has not set its data aside")?;
    expect_calls(victim, Err(ApiError::Unavailable("the alarm CORRUPT names this member, so use another"))).await?;

    let disarm =
        AlarmRequest { action: AlarmAction::Deactivate.into(), member_id: id, alarm: AlarmType::Corrupt.into() };
    let disarmed = ask_until_served(victim, |node| async move { node.maintenance.alarm(&root(), disarm).await.ok() });
    disarmed.await.ok_or("the alarm cannot be disarmed")?;
    expect_calls(victim, Ok(())).await?;
    // From here on, the other checkers require the right state of every member, and that the alarm stays off.
    pause_for(Duration::from_secs(1)).await;
    journal::with(|journal| journal.consensus.altered = None);
    persist(async || state_sample::take(victim).then_some(())).await.ok_or("the repaired member shows no state")?;
    pause_for(Duration::from_secs(6)).await;
    journal::reach(Path::DifferingMemberRepaired);
    Ok(())
}

async fn await_alarm(host: Host, member_id: u64) -> Verdict {
    let list = async |node: Node<Sim>| {
        let listed = node.maintenance.alarm(&root(), AlarmRequest::default()).await.ok()?;
        Some(listed.alarms).filter(|alarms| !alarms.is_empty())
    };
    match ask_until_served(host, list).await {
        Some(alarms) if alarms == [AlarmMember { member_id, alarm: AlarmType::Corrupt.into() }] => Ok(()),
        alarms => Err(format!("member {host} should list CORRUPT for {member_id:x}, and lists {alarms:x?}")),
    }
}

async fn expect_calls(host: Host, expected: Result<(), ApiError>) -> Verdict {
    let read = async |node: Node<Sim>| settled(node.kv.range(&root(), everything()).await);
    let outcomes = [put(host).await, ask_until_served(host, read).await];
    if outcomes.iter().all(|outcome| outcome.as_ref() == Some(&expected)) {
        return Ok(());
    }
    Err(format!("member {host} should answer a put and a read with {expected:?}, and gives {outcomes:?}"))
}

async fn put(host: Host) -> Option<Result<(), ApiError>> {
    let put = async |node: Node<Sim>| {
        settled(node.kv.put(&root(), PutRequest { key: "key".into(), ..PutRequest::default() }).await)
    };
    ask_until_served(host, put).await
}

fn settled<T>(result: Result<T, ApiError>) -> Option<Result<(), ApiError>> {
    Some(result.map(drop).inspect_err(usage::note_error)).filter(|result| !result.as_ref().is_err_and(is_transient))
}
