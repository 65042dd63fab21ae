//! Data that an earlier release stored opens intact. The fixtures hold every kind of stored state, and never change.

use std::fs;
use std::path::{Path, PathBuf};

use prost::Message;
use quorate_log::FORMAT_VERSION;
use quorate_log::storage::snapshot::SnapshotWriter;
use quorate_log::storage::{member_record, wal};
use quorate_log::versions::PROTOCOL;
use quorate_state::keys::requests::operations;
use quorate_state::methods::*;
use quorate_state::proto::etcd::alarm_request::AlarmAction;
use quorate_state::proto::etcd::request_op::Request as Operation;
use quorate_state::proto::etcd::*;
use quorate_state::proto::own::{ApplyRequest, ListZnodesRequest, ServicesRequest, SpecFile};
use quorate_state::proto::store::Command;
use quorate_state::proto::store::command::Action;
use quorate_state::proto::znode::step::Kind;
use quorate_state::proto::znode::znode::Lifetime;
use quorate_state::proto::znode::{Create, Import, SetAcl, Versioned, Znode};
use quorate_state::zookeeper::acl;
use quorate_state::zookeeper::acl::Acl;
use quorate_state::zookeeper::wire::{Hello, Read, Reply, Request, flags};
use tempfile::TempDir;

use super::consul_fixture;
use crate::support::cluster::{Cluster, Member};
use crate::support::connection::Connection;
use crate::support::files;
use crate::support::logins::{CHEAP_HASHES, add_user, enable_auth, log_in};
use crate::support::process::{output_of, quorate};
use crate::support::requests::{get, key, pair, prefix, put};
use crate::support::services::Terminal;
use crate::support::wait::eventually;
use crate::support::zookeeper::{Session, TIMEOUT_MS, create, create_as, delete, hello, set, znode};

/// The two sets of data in a fixture: the first is in the data folder's snapshot, and the second only in its log.
const LAYERS: [&str; 2] = ["snapshot", "log"];
const LEASE_SECONDS: i64 = 1_000_000;

fn fixture(format: u32) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/fixtures/format-{format}"))
}

/// Writes one layer of a fixture's data. Returns the id and password of its ZooKeeper session, in hex.
async fn fill(member: &Member, root: &Connection, layer: &str, lease: i64) -> String {
    let name = |rest: &str| format!("{layer}/{rest}");
    put(root, &name("compacted"), "gone").await;
    let revision = put(root, &name("compacted"), "kept").await;
    root.call(COMPACT, CompactionRequest { revision, physical: false }).await.unwrap();
    put(root, &name("history"), "old").await;
    let txn = [Operation::RequestPut(pair(&name("history"), "new")), Operation::RequestPut(pair(&name("deleted"), ""))];
    root.call(TXN, TxnRequest { success: operations(txn), ..Default::default() }).await.unwrap();
    root.call(DELETE_RANGE, DeleteRangeRequest { key: name("deleted").into(), ..Default::default() }).await.unwrap();
    for id in [lease, -lease] {
        root.call(LEASE_GRANT, LeaseGrantRequest { id, ttl: LEASE_SECONDS }).await.unwrap();
    }
    root.call(LEASE_REVOKE, LeaseRevokeRequest { id: -lease }).await.unwrap();
    let renewal = futures_util::stream::iter([LeaseKeepAliveRequest { id: lease }]);
    root.stream(LEASE_KEEP_ALIVE, renewal).await.unwrap().message().await.unwrap();
    root.call(PUT, PutRequest { lease, ..pair(&name("leased"), &b"\0\xff"[..]) }).await.unwrap();
    add_user(root, layer, &[&name("")]).await;
    let spec = format!("name = '{layer}'\ncommand = ['true']\ninstances = 2");
    root.call(
        APPLY,
        ApplyRequest { specs: vec![SpecFile { file: "spec.toml".into(), text: spec }], ..Default::default() },
    )
    .await
    .unwrap();

    let imported =
        Znode { path: format!("/{layer}"), acl: vec![Acl::for_anyone(acl::ALL)], creations: 40, ..Default::default() };
    root.call(IMPORT_ZNODES, Import { znodes: vec![imported], zxid_min: 1 << 40, ..Default::default() }).await.unwrap();
    let (mut session, path) = (member.session().await, |rest: &str| format!("/{layer}/{rest}"));
    session.log_in("ann:secret").await;
    let guard = SetAcl { path: path("guarded"), acl: vec![Acl::new(acl::ALL, "auth", "")], version: 0 };
    let check = Kind::Check(Versioned { path: path("guarded"), version: 1 });
    for request in [
        create_as(znode(&path("lock-"), "", flags::EPHEMERAL_SEQUENTIAL)),
        create_as(Create { data: None, ..znode(&path("box"), "", flags::CONTAINER) }),
        create_as(Create { ttl_ms: Some(1 << 30), ..znode(&path("ttl"), "", flags::TTL) }),
        create(&path("guarded"), "old"),
        set(&path("guarded"), "new"),
        Request::Step(Kind::SetAcl(guard)),
        Request::Multi(vec![check.into(), Kind::Create(znode(&path("deleted"), "", flags::PERSISTENT)).into()]),
        delete(&path("deleted")),
    ] {
        session.ok(request).await;
    }
    member.session().await.ok(Request::CloseSession).await;
    let resume_request = session.resume_request();
    format!(
        "{:016x}{}\n",
        resume_request.session,
        String::from_iter(resume_request.password.iter().map(|byte| format!("{byte:02x}")))
    )
}

#[tokio::test]
#[ignore = "run it once, when a new format is released"]
async fn write_the_fixtures_of_this_format() {
    let folder = fixture(FORMAT_VERSION);
    fs::create_dir(&folder).expect("fixtures are never replaced");
    let mut cluster =
        Cluster::start_with_zookeeper(1, &[CHEAP_HASHES, "--snapshot-count=1", "--corrupt-check-time=50ms"]).await;
    let member = &mut cluster[0];
    let root = enable_auth(&member.connect().await).await;
    let mut tickets = fill(member, &root, LAYERS[0], 1).await;
    let mut tokens = consul_fixture::fill(&root, LAYERS[0]).await + "\n";
    let alarm =
        |action: AlarmAction| AlarmRequest { action: action.into(), member_id: 7, alarm: AlarmType::Nospace.into() };
    root.call(ALARM, alarm(AlarmAction::Activate)).await.unwrap();
    let snapshots = member.process().stderr().matches("wrote a snapshot").count();
    eventually("two more snapshots", async || {
        root.call(ALARM, alarm(AlarmAction::Activate)).await.unwrap();
        (member.process().stderr().matches("wrote a snapshot").count() > snapshots + 1).then_some(())
    })
    .await;
    member.stop().await;

    member.flags.push("--snapshot-count=1000000".to_owned());
    member.start().await_log("ready to serve").await;
    let root = log_in(&member.connect().await, "root").await;
    root.call(ALARM, alarm(AlarmAction::Deactivate)).await.unwrap();
    tickets += &fill(member, &root, LAYERS[1], 2).await;
    tokens += &consul_fixture::fill(&root, LAYERS[1]).await;
    root.call(ALARM, alarm(AlarmAction::Activate)).await.unwrap();
    fs::copy(member.save(&["--user=root:root-sesame"]).await, folder.join("backup.db")).unwrap();
    member.stop().await;
    files::copy(&member.data_dir, &folder.join("data"));
    fs::write(folder.join("sessions.txt"), tickets).unwrap();
    fs::write(folder.join("tokens.txt"), tokens + "\n").unwrap();
    fs::write(
        folder.join("inspect.json"),
        output_of(quorate().args(["inspect", "--json"]).arg(&member.data_dir)).await,
    )
    .unwrap();
}

/// Starts the member, and asserts that it has all the data of the fixture in `folder`. Returns root's connection.
async fn assert_whole(member: &mut Member, folder: &Path) -> Connection {
    member.start().await_log("ready to serve").await;
    let (root, tickets) =
        (log_in(&member.connect().await, "root").await, fs::read_to_string(folder.join("sessions.txt")).unwrap());
    let facts: serde_json::Value = fs::read_to_string(folder.join("inspect.json")).unwrap().parse().unwrap();
    let revision = facts["revision"].as_i64().unwrap();
    assert_eq!(root.call(HASH_KV, HashKvRequest { revision }).await.unwrap().hash, facts["hash"]);
    let history = root.call(RANGE, key("log/history")).await.unwrap().kvs.remove(0);
    let old = root.call(RANGE, RangeRequest { revision: history.create_revision, ..key("log/history") }).await.unwrap();
    assert_eq!([&old.kvs[0].value, &history.value], ["old", "new"]);
    assert!(root.call(RANGE, RangeRequest { revision: 2, ..key("log/history") }).await.is_err());
    let services = root.call(SERVICES, ServicesRequest::default()).await.unwrap().services;
    assert_eq!(Vec::from_iter(services.iter().map(|service| service.name.as_str())), ["log", "snapshot"]);
    assert_eq!(root.call(LEASE_LEASES, LeaseLeasesRequest {}).await.unwrap().leases.len(), 2);

    for ((layer, id), resume_request) in LAYERS.into_iter().zip(1..).zip(tickets.lines()) {
        let user = log_in(&root, layer).await;
        assert_eq!(user.call(RANGE, prefix(&format!("{layer}/"))).await.unwrap().count, 3);
        assert_eq!(get(&user, &format!("{layer}/leased")).await.unwrap(), &b"\0\xff"[..]);
        assert!(user.call(RANGE, key("other")).await.is_err());
        let lease = root.call(LEASE_TIME_TO_LIVE, LeaseTimeToLiveRequest { id, keys: true }).await.unwrap();
        assert_eq!((lease.granted_ttl, lease.keys), (LEASE_SECONDS, vec![format!("{layer}/leased").into()]));

        let session = i64::from_str_radix(&resume_request[..16], 16).unwrap();
        let password =
            (16..48).step_by(2).map(|at| u8::from_str_radix(&resume_request[at..at + 2], 16).unwrap()).collect();
        let resume_request =
            Hello { session, password, last_zxid_seen: facts["zxid"].as_i64().unwrap(), ..hello(TIMEOUT_MS) };
        let mut resumed = Session::try_open(&member.zookeeper_port, &resume_request).await.unwrap();
        assert_eq!(
            resumed.ok(Read::Ephemerals("/".into())).await,
            Reply::Names(vec![format!("/{layer}/lock-0000000040")])
        );
        let guarded = format!("/{layer}/guarded");
        assert!(resumed.get(&guarded).await.is_err());
        resumed.log_in("ann:secret").await;
        let (data, stat) = resumed.get(&guarded).await.unwrap();
        assert_eq!((data, stat.version, stat.acl_version), (Some("new".into()), 1, 1));
        let tree = root
            .call(LIST_ZNODES, ListZnodesRequest { path: format!("/{layer}"), ..Default::default() })
            .await
            .unwrap();
        let lives =
            [Some(Lifetime::Container(true)), None, Some(Lifetime::Owner(session)), Some(Lifetime::TtlMs(1 << 30))];
        assert_eq!(Vec::from_iter(tree.below.iter().map(|znode| znode.lifetime)), lives);
        assert_eq!((tree.below[0].data.clone(), tree.znode.unwrap().creations), (None, 45));
    }
    if folder != fixture(1) {
        for (layer, token) in LAYERS.into_iter().zip(fs::read_to_string(folder.join("tokens.txt")).unwrap().lines()) {
            consul_fixture::assert_whole(&root, layer, token).await;
        }
    }
    root
}

#[tokio::test]
async fn a_data_folder_of_each_format_opens_whole() {
    for folder in (1..=FORMAT_VERSION).map(fixture) {
        let mut cluster = Cluster::with_zookeeper(1, &[]);
        files::copy(&folder.join("data"), &cluster[0].data_dir);
        let root = assert_whole(&mut cluster[0], &folder).await;
        let alarms = root.call(ALARM, AlarmRequest::default()).await.unwrap().alarms;
        assert_eq!(alarms, [AlarmMember { member_id: 7, alarm: AlarmType::Nospace.into() }]);
    }
}

#[tokio::test]
async fn a_backup_of_each_format_restores_whole() {
    for folder in (1..=FORMAT_VERSION).map(fixture) {
        let mut cluster = Cluster::with_zookeeper(1, &[]);
        cluster[0].restore(&folder.join("backup.db"), &[]).await;
        put(&assert_whole(&mut cluster[0], &folder).await, "key", "value").await;
    }
}

#[tokio::test]
async fn a_folder_whose_cluster_has_moved_on_is_refused_untouched() {
    let mut member = Member::start_sole(&[]).await;
    member.stop().await;
    let [first, second] = member_record::COPIES.map(|name| member.data_dir.join(name));
    let mut record = member_record::recover([Some(&fs::read(&first).unwrap()), None]).unwrap().unwrap();
    assert_eq!(record.cluster_version, PROTOCOL);
    record.cluster_version += 1;
    [first, second].iter().for_each(|path| fs::write(path, member_record::encode(&record)).unwrap());
    let before = files::contents(&member.data_dir);
    assert!(member.start().failure().await.contains("has moved on to version"));
    assert_eq!(files::contents(&member.data_dir), before);
}

/// Regression: a later format was reported as damage, so a member with peers set its data aside.
#[tokio::test]
async fn a_snapshot_of_a_later_format_is_refused_and_left_in_place() {
    let mut member = Member::sole(&[]);
    files::copy(&fixture(1).join("data"), &member.data_dir);
    let (name, _) = files::contents(&member.data_dir.join("snap")).pop_first().unwrap();
    let mut later = SnapshotWriter::new(FORMAT_VERSION + 1);
    later.finish(Default::default());
    let bytes = later.take();
    let path = member.data_dir.join("snap").join(name);
    fs::write(&path, &bytes).unwrap();
    let reason = member.start().failure().await;
    assert!(reason.contains(&format!("has format {}", FORMAT_VERSION + 1)) && !reason.contains("damaged"), "{reason}");
    assert_eq!(fs::read(path).unwrap(), bytes);
}

/// Regression: an unknown command was applied as a refusal, so the member went on without its effect on the others.
#[tokio::test]
async fn a_member_stops_at_a_command_that_it_does_not_know() {
    let mut member = Member::start_sole(&[]).await;
    put(&member.client().await, "key", "marker").await;
    member.stop().await;
    let path = member.data_dir.join(wal::segment_path(1));
    let mut bytes = fs::read(&path).unwrap();
    let command = Command { action: Some(Action::Put(pair("key", "marker"))), ..Command::default() }.encode_to_vec();
    let at = bytes.windows(command.len()).position(|window| window == command).unwrap();
    // Change the put's tag to that of field 2047, which no kind of command has. Then recompute the checksums.
    let unknown = [&[0xfa, 0x7f, command[1] - 1][..], &command[3..]].concat();
    bytes[at..at + unknown.len()].copy_from_slice(&unknown);
    let start = at / wal::SECTOR_BYTES * wal::SECTOR_BYTES;
    let folder_id = member_record::recover([Some(&fs::read(member.data_dir.join("member.0")).unwrap()), None]);
    let position = wal::Position { folder_id: folder_id.unwrap().unwrap().folder_id, segment: 1, offset: start };
    let records = wal::records_of(&bytes[start..].to_vec().into()).unwrap();
    let write = wal::Write::new(records, Default::default()).encode(position, bytes.len());
    bytes[start..start + write.len()].copy_from_slice(&write);
    fs::write(path, bytes).unwrap();
    assert!(member.start().failure().await.contains("a command that this release does not know"));
}

#[tokio::test]
async fn a_service_and_an_agents_folder_of_format_1_go_on_under_the_same_version_token_and_port() {
    let (member, folder) = (Member::start_sole(&[]).await, fixture(1).join("services"));
    let listing = fs::read_to_string(folder.join("keys.txt")).unwrap();
    let lines = Vec::from_iter(listing.lines());
    let mut puts = lines.chunks(2).map(|record| pair(record[0], record[1]));
    // Put the host first, and the service at the next revision, which is the one that its rollout names.
    let client = member.client().await;
    client.call(PUT, puts.next().unwrap()).await.unwrap();
    let success = puts.map(|put| RequestOp { request: Some(Operation::RequestPut(put)) }).collect();
    client.call(TXN, TxnRequest { success, ..Default::default() }).await.unwrap();

    let terminal = Terminal::at(&[&member]);
    let before = terminal.status().await["instances"][0].clone();
    let data_dir = TempDir::new().unwrap();
    files::copy(&folder.join("agent"), data_dir.path());
    let _agent = terminal.agent_in(data_dir, "dev", "--ttl 600");
    let is_started =
        |status: &serde_json::Value| status["complete"] == true && status["instances"][0]["pid"] != before["pid"];
    let after = terminal.await_status("a start", is_started).await["instances"][0].clone();
    assert!(["version", "token", "address"].iter().all(|field| before[field] == after[field]), "{before} {after}");
}
