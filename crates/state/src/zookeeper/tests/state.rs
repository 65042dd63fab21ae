//! Tests of the replicated state: the order of writes, timers, imports and snapshots.

use crate::Store;
use crate::proto::etcd::alarm_request::AlarmAction;
use crate::proto::etcd::{AlarmRequest, AlarmType};
use crate::proto::store::command::Action;
use crate::proto::store::{ClockStep, IndexBlock};
use crate::proto::znode as proto;
use crate::proto::znode::command::Kind;
use crate::proto::znode::*;
use crate::section::{Recovery, Section};
use crate::testing::{command, write_out};
use crate::zookeeper::acl::ALL;
use crate::zookeeper::image::ZnodesImage;
use crate::zookeeper::tree::Tree;
use crate::zookeeper::wire::flags;
use crate::zookeeper::{CONTAINER_GRACE_MS, Code, Update, Znodes};

const LINK: Link = Link { session: 7, epoch: 1 };

fn apply(znodes: &mut Znodes, kind: Kind) -> bool {
    znodes.execute(&Command { kind: Some(kind) }, true).is_ok()
}

fn connect(is_new: bool) -> Kind {
    Kind::Connect(Connect { session: LINK.session, is_new, timeout_ms: 60_000, ..Connect::default() })
}

fn create(path: &str, flags: i32) -> step::Kind {
    let (acl, ttl_ms) = (vec![Acl::for_anyone(ALL)], (flags == flags::TTL).then_some(1000));
    step::Kind::Create(Create { path: path.into(), data: Some("data".into()), acl, flags, ttl_ms })
}

fn writes(link: Link, sequence: u64, steps: impl IntoIterator<Item = step::Kind>) -> Kind {
    let writes = steps.into_iter().map(|step| Write { steps: vec![step.into()], closes_session: false }).collect();
    Kind::Writes(Writes { link: Some(link), sequence, writes, ..Writes::default() })
}

/// A tree with one session, whose four writes have created one znode of each lifetime.
fn varied() -> Znodes {
    let mut znodes = Znodes::default();
    let paths =
        [("/box", flags::CONTAINER), ("/box/ttl", flags::TTL), ("/box/ttl/own", flags::EPHEMERAL), ("/plain", 0)];
    assert!(
        apply(&mut znodes, connect(true))
            && apply(&mut znodes, writes(LINK, 0, paths.map(|(path, flags)| create(path, flags))))
    );
    znodes
}

fn rows_of(znodes: &Znodes) -> Vec<Rows> {
    let mut image = ZnodesImage::of(znodes);
    std::iter::from_fn(|| image.next_rows(Tree::data).unwrap()).collect()
}

fn load(rows: Vec<Rows>) -> Option<Znodes> {
    let mut znodes = Znodes::default();
    let (mut loader, file) = (znodes.loader(), write_out(&mut Store::default().freeze()));
    rows.into_iter()
        .for_each(|rows| loader.read_block(&mut IndexBlock { znodes: Some(rows), ..IndexBlock::default() }, &file, 0));
    loader.finish(&Default::default(), &file).map(|()| znodes)
}

#[test]
fn gaps_repeats_and_old_epochs_are_refused() {
    let mut znodes = varied();
    let mut takes = |link, sequence| apply(&mut znodes, writes(link, sequence, [create("/n-", flags::SEQUENTIAL)]));
    assert_eq!([takes(LINK, 5), takes(LINK, 3), takes(LINK, 4), takes(LINK, 4)], [false, false, true, false]);
    assert!(apply(&mut znodes, connect(false)));
    assert!(!apply(&mut znodes, Kind::Renew(LINK)) && !apply(&mut znodes, writes(LINK, 0, [create("/old", 0)])));
    assert!(apply(&mut znodes, writes(Link { epoch: 2, ..LINK }, 0, [create("/new", 0)])));
}

#[test]
fn an_ephemeral_a_ttl_znode_and_a_container_go_in_turn_across_snapshots() {
    let (mut znodes, mut ends) = (varied(), Vec::new());
    for step in 0..200 {
        let (count, rows) = (znodes.tree().count(), rows_of(&znodes));
        znodes = load(rows.clone()).unwrap();
        assert_eq!(rows_of(&znodes), rows);
        znodes.expire(500, u64::MAX);
        ends.extend((znodes.tree().count() < count).then_some(step * 500));
    }
    assert_eq!(ends, [60_500, 61_500, 62_500 + CONTAINER_GRACE_MS]);
    assert_eq!((znodes.tree().count(), znodes.timers.is_empty()), (5, true));
    assert_eq!(znodes.size_bytes(), ("/plain".len() + "data".len() + "anyone".len() + 2 * 64) as u64);
}

#[test]
fn rows_that_describe_no_tree_are_refused() {
    let forgeries: [fn(&mut Rows); 7] = [
        |rows| rows.znodes.retain(|znode| znode.path != "/box"),
        |rows| rows.sessions.clear(),
        |rows| rows.summary = None,
        |rows| rows.summary.iter_mut().for_each(|summary| summary.zxid = i64::MAX),
        |rows| rows.expiries.iter_mut().for_each(|expiry| expiry.path = "/".into()),
        |rows| rows.znodes.iter_mut().for_each(|znode| znode.lifetime = Some(znode::Lifetime::Owner(LINK.session))),
        |rows| {
            rows.sessions
                .iter_mut()
                .for_each(|session| session.timer = Some(Timer { duration_ms: u64::MAX, ..Timer::default() }))
        },
    ];
    for (number, forge) in forgeries.into_iter().enumerate() {
        let mut rows = rows_of(&varied());
        rows.iter_mut().for_each(forge);
        assert!(load(rows).is_none(), "forgery {number}");
    }
}

#[test]
fn an_import_is_all_or_nothing() {
    let mut znodes = varied();
    let before = rows_of(&znodes);
    let row = |path: &str| proto::Znode { path: path.into(), acl: vec![Acl::for_anyone(ALL)], ..Default::default() };
    let faulty =
        [row("/no/parent"), row("/box/ttl/own"), row("/box/ttl/own/x"), proto::Znode { mzxid: 200, ..row("/late") }];
    for last in faulty {
        let import = Import { removals: vec!["/plain".into()], znodes: vec![row("/new"), last], zxid_min: 100 };
        assert!(!apply(&mut znodes, Kind::Import(import)));
        assert_eq!(rows_of(&znodes), before);
    }
    assert!(!apply(&mut znodes, Kind::Import(Import { removals: vec![String::new()], ..Import::default() })));
    assert!(!apply(&mut znodes, Kind::Import(Import { zxid_min: i64::MAX, ..Import::default() })));
}

/// Without a limit, a multi of checks against a long ACL would block every member for seconds.
#[test]
fn a_multi_may_spend_only_so_much_on_acls() {
    let mut znodes = varied();
    let acl = (1..1000)
        .map(|host| Acl::new(ALL, "digest", &format!("{host}:digest")))
        .chain([Acl::for_anyone(ALL)])
        .collect();
    assert!(apply(
        &mut znodes,
        writes(LINK, 4, [step::Kind::SetAcl(SetAcl { path: "/plain".into(), acl, version: -1 })])
    ));
    let steps = vec![step::Kind::Check(Versioned { path: "/plain".into(), version: -1 }).into(); 2000];
    let writes = vec![Write { steps, closes_session: false }];
    assert!(apply(&mut znodes, Kind::Writes(Writes { link: Some(LINK), sequence: 5, writes, ..Writes::default() })));
    let last = znodes.take_updates().last();
    assert!(matches!(last, Some(Update::Answered { outcome: Err((1049, Code::QUOTA_EXCEEDED)), .. })), "{last:?}");
}

/// No session can be renewed during a CORRUPT alarm, so all would expire if that time counted.
#[test]
fn no_session_ends_while_members_disagree() {
    let mut store = Store::default();
    let alarm = |action: AlarmAction| {
        Action::Alarm(AlarmRequest { action: action.into(), member_id: 1, alarm: AlarmType::Corrupt.into() })
    };
    store.apply(&command(connect(true).into()), false).unwrap();
    for (action, sessions_left) in [(AlarmAction::Activate, 1), (AlarmAction::Deactivate, 0)] {
        let step = Action::ClockStep(ClockStep {
            elapsed_ms: 500,
            renewals_seen: 0,
            znode_renewals_seen: 1,
            consul_renewals_seen: 0,
        });
        [alarm(action)]
            .into_iter()
            .chain(vec![step; 200])
            .for_each(|action| drop(store.apply(&command(action), false).unwrap()));
        assert_eq!(store.znodes().sessions().len(), sessions_left);
    }
}

/// The `auth` scheme turns each of these small steps into a megabyte.
#[test]
fn a_multi_may_grow_the_tree_by_only_so_much() {
    let mut znodes = varied();
    let overhead_bytes = "/plain/0000000000".len() + 2 * 64;
    let principals = vec![Principal::new("x509", "x".repeat((1 << 20) - overhead_bytes))];
    let acl = vec![Acl::new(ALL, "auth", "")];
    let create = Create { path: "/plain/".into(), acl, flags: flags::SEQUENTIAL, ..Create::default() };
    let writes = vec![Write { steps: vec![step::Kind::Create(create).into(); 130], closes_session: false }];
    assert!(apply(&mut znodes, Kind::Writes(Writes { link: Some(LINK), sequence: 4, principals, writes, time_ms: 0 })));
    let last = znodes.take_updates().last();
    assert!(matches!(last, Some(Update::Answered { outcome: Err((128, Code::QUOTA_EXCEEDED)), .. })));
}

#[test]
fn a_version_wraps_and_skips_the_one_that_matches_any() {
    for (version, next) in [(i32::MAX, i32::MIN), (-2, 0)] {
        let mut znodes = varied();
        let row =
            proto::Znode { path: "/plain".into(), acl: vec![Acl::for_anyone(ALL)], version, ..Default::default() };
        assert!(apply(&mut znodes, Kind::Import(Import { znodes: vec![row], ..Import::default() })));
        let set = step::Kind::SetData(SetData { path: "/plain".into(), data: None, version });
        assert!(apply(&mut znodes, writes(LINK, 4, [set])));
        assert_eq!(znodes.tree().get("/plain").unwrap().version, next);
    }
}

/// Regression: after `--bump-revision 1`, a client that had seen just the first lost write kept its stale watches.
#[test]
fn the_first_lost_zxid_counts_as_skipped_after_any_bump() {
    for bump in 0..3 {
        let mut znodes = varied();
        let kept = znodes.zxid();
        znodes.recover(Recovery::Restore { bump }).unwrap();
        znodes.recover(Recovery::Skip { wall_clock_ms: 1 << 40 }).unwrap();
        assert_eq!([kept, kept + 1].map(|seen| znodes.may_have_missed(kept, seen)), [false, true], "bump {bump}");
    }
}
