//! A member that cannot start says why, and what to do, in one line.

use std::fs;

use crate::assert_mentions;
use crate::support::cluster::Member;
use crate::support::files;
use crate::support::requests::{get, put};

async fn refusal(member: &mut Member) -> String {
    let process = member.start();
    let reason = process.failure().await;
    assert_eq!(process.stderr().trim_end(), reason, "nothing else is printed");
    reason
}

#[tokio::test]
async fn a_port_in_use() {
    for of_peers in [false, true] {
        let mut member = Member::sole(&[]);
        let port = if of_peers { &member.peer_port } else { &member.client_port };
        let (url, _holder) = (port.url().to_string(), std::net::TcpListener::bind(port.address()).unwrap());
        assert_mentions(&refusal(&mut member).await, &[&url, "stop the program that has the port"]);
        assert!(!member.data_dir.exists());
    }
}

#[tokio::test]
async fn a_folder_in_use() {
    let (owner, mut second) = (Member::start_sole(&[]).await, Member::sole(&[]));
    second.data_dir.clone_from(&owner.data_dir);
    let folder = owner.data_dir.to_str().unwrap();
    assert_mentions(&refusal(&mut second).await, &[folder, "another process is using it", "its own --data-dir"]);
    assert_eq!(put(&owner.client().await, "still", "mine").await, 2);
}

#[tokio::test]
async fn a_folder_of_etcd() {
    let mut member = Member::sole(&[]);
    for file in ["member/snap/db", "member/wal/0000000000000000-0000000000000000.wal"] {
        let path = member.data_dir.join(file);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, file).unwrap();
    }
    let before = files::contents(&member.data_dir);
    assert_mentions(&refusal(&mut member).await, &["etcd's folder", "an empty one with --data-dir"]);
    assert_eq!(files::contents(&member.data_dir), before);
    assert_eq!(fs::read_dir(&member.data_dir).unwrap().count(), 1);
}

#[tokio::test]
async fn a_folder_of_another_member() {
    let mut owner = Member::start_sole(&[]).await;
    put(&owner.client().await, "whose", "the owner's").await;
    owner.stop().await;
    let before = files::contents(&owner.data_dir);

    let mut other = Member::sole(&["--name", "other"]);
    other.data_dir.clone_from(&owner.data_dir);
    assert_mentions(&refusal(&mut other).await, &["belongs to the member \"m0\"", "its own --data-dir"]);
    assert!(files::contents(&owner.data_dir) == before, "the folder was changed");
    owner.start();
    assert_eq!(get(&owner.client().await, "whose").await.unwrap(), "the owner's");
}

#[tokio::test]
async fn a_file_in_place_of_the_folder() {
    let mut member = Member::sole(&[]);
    fs::write(&member.data_dir, "").unwrap();
    assert_mentions(&refusal(&mut member).await, &["give --data-dir a folder"]);
}

#[tokio::test]
async fn flags_that_make_no_sense() {
    for (flag, remedy) in [
        ("--heartbeat-interval=0", "--heartbeat-interval must be above 0"),
        ("--election-timeout=400", "at least 5 times --heartbeat-interval (100)"),
        ("--election-timeout=60000", "at most 50000"),
        ("--name=stranger", "no member named \"stranger\"; check --name"),
        ("--initial-cluster=m0", "is not name=url"),
        ("--initial-cluster=m0=http://127.0.0.1", "it has no valid port"),
    ] {
        assert_mentions(&refusal(&mut Member::sole(&[flag])).await, &[remedy]);
    }
    let elsewhere = Member::sole(&[]);
    let mut member = Member::sole(&[&format!("--initial-cluster=m0={}", elsewhere.peer_port.url())]);
    assert_mentions(&refusal(&mut member).await, &["--initial-advertise-peer-urls", "make them agree"]);
}

#[tokio::test]
async fn flags_that_cannot_be_parsed() {
    for (flag, complaint) in [
        ("--no-such-flag", "unexpected argument '--no-such-flag'"),
        ("--snapshot-count=many", "invalid value 'many' for '--snapshot-count"),
        ("--listen-client-urls=127.0.0.1", "not a URL of the form http://host:port"),
    ] {
        let mut member = Member::sole(&[flag]);
        assert_eq!(member.start().exit().await.code(), Some(2));
        assert_mentions(member.process().stderr().lines().next().unwrap(), &[complaint]);
        assert!(!member.data_dir.exists());
    }
}
