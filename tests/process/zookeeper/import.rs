//! `quorate zk import` never succeeds where a sequence number would be given out twice.

use std::pin::pin;

use quorate_rt::task::unless;
use quorate_state::zookeeper::wire::{Reply, Request, flags};

use crate::assert_mentions;
use crate::support::cluster::{Cluster, Member};
use crate::support::process::{Process, quorate};
use crate::support::zookeeper::{Session, create, create_as, znode};

fn import(source: &Member, target: &Member, flags: &[&str]) -> Process {
    let mut command = quorate();
    command.args(["zk", "import", &format!("zk://{}/locks", source.zookeeper_port.address())]);
    Process::spawn(command.args(["--endpoints", &target.client_port.url().to_string()]).args(flags))
}

fn queue_up() -> Request {
    create_as(znode("/locks/", "", flags::EPHEMERAL_SEQUENTIAL))
}

async fn next_number(session: &mut Session) -> u32 {
    let Reply::Path(path) = session.ok(queue_up()).await else { panic!("a create gives a path") };
    path["/locks/".len()..].parse().unwrap()
}

/// Regression: the import only warned, and exited with 0.
#[tokio::test]
async fn a_source_that_keeps_counting_fails_the_import_or_is_left_room() {
    let (source, target) = (Cluster::start_with_zookeeper(1, &[]).await, Cluster::start_with_zookeeper(1, &[]).await);
    let (mut setter, mut contender) = (source[0].session().await, source[0].session().await);
    setter.ok(create("/locks", "")).await;
    {
        let mut contending = pin!(async {
            loop {
                next_number(&mut contender).await;
            }
        });
        // On a loaded machine the contender may stand still for a whole round, and then the copy is good.
        for flags in [&[][..], &["--allow-stale"]] {
            loop {
                let mut run = import(&source[0], &target[0], flags);
                let status = unless(&mut contending, run.exit()).await.unwrap();
                if !status.success() || run.stderr().contains("warning") {
                    assert_eq!(status.success(), !flags.is_empty());
                    assert_mentions(
                        &run.stderr(),
                        &["/locks", if flags.is_empty() { "numbers again" } else { "stale" }],
                    );
                    break;
                }
            }
        }
    }
    assert!(next_number(&mut target[0].session().await).await > next_number(&mut setter).await + 500_000);
}

/// Regression: a second import set the sequence counter back to the source's.
#[tokio::test]
async fn a_second_import_keeps_the_numbers_that_the_copy_has_given_out() {
    let (source, target) = (Cluster::start_with_zookeeper(1, &[]).await, Cluster::start_with_zookeeper(1, &[]).await);
    let (mut old, mut moved) = (source[0].session().await, target[0].session().await);
    old.ok(create("/locks", "")).await;
    assert_eq!(next_number(&mut old).await, 0);
    for expected in [1, 2] {
        assert!(import(&source[0], &target[0], &[]).exit().await.success());
        moved.ok(Request::Sync("/".to_owned())).await;
        assert_eq!(next_number(&mut moved).await, expected);
    }
}
