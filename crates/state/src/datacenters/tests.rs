//! Tests of what a link accepts from its operator and from the other cluster.

use std::time::Duration;

use bytes::Bytes;

use super::contacts::Contacts;
use super::copy::{self, RegistryCopy};
use super::export::Export;
use super::links::{self, StoredLink};
use crate::proto::etcd::{LeaseGrantRequest, PutRequest, RangeRequest};
use crate::proto::mvcc::KeyValue;
use crate::proto::own::link_status::State;
use crate::proto::own::{ClusterDescription, Link, LinkLogin, RegistryChange};
use crate::proto::store::Command;
use crate::proto::store::command::Action;
use crate::{Revision, Store};

const QUOTA_BYTES: u64 = 2 << 30;

fn west() -> Link {
    Link {
        id: 7,
        datacenters: vec!["west".into()],
        endpoints: vec!["https://a:1".into()],
        stale_max_seconds: 60,
        secret: vec![1; 32].into(),
        accepted_digest: links::digest(b"theirs"),
        ..Link::default()
    }
}

fn apply(store: &mut Store, action: Action) {
    store.apply(&Command { action: Some(action), quota_bytes: QUOTA_BYTES, ..Command::default() }, true).unwrap();
}

fn linked() -> (Store, StoredLink) {
    let mut store = Store::default();
    let txn = links::store_txn(store.view(), &west());
    apply(&mut store, Action::Txn(txn));
    apply(&mut store, Action::LeaseGrant(LeaseGrantRequest { id: 7, ttl: 60 }));
    let stored = links::all(store.view()).unwrap().remove(0);
    (store, stored)
}

fn put(key: &str, bytes: usize) -> RegistryChange {
    RegistryChange { key: key.to_owned().into(), value: Some(vec![b'v'; bytes].into()) }
}

fn save(store: &mut Store, copy: &mut RegistryCopy) {
    while let Some(txn) = copy.plan(store.view()).unwrap() {
        assert!(!copy::is_whole(store.view(), &west()).unwrap());
        apply(store, Action::Txn(txn));
    }
}

#[test]
fn only_records_of_the_other_clusters_datacenters_are_stored() {
    let (mut store, stored) = linked();
    let mut copy = RegistryCopy::new(stored, QUOTA_BYTES);
    let foreign = [
        "/quorate/registry/web/east/a",
        "/quorate/registry/web/west",
        "/quorate/services/west/a",
        "quorate-links/settings/west/a",
        "",
    ];
    copy.handle_changes(foreign.map(|key| put(key, 1)).into()).unwrap();
    copy.handle_changes(vec![put("/quorate/registry/web/west/a", 1), put("/quorate/registry/web/west/b", 65537)])
        .unwrap();
    save(&mut store, &mut copy);
    let all = store.view().range(&RangeRequest { key: "/".into(), range_end: "\0".into(), ..RangeRequest::default() });
    let keys = Vec::from_iter(all.unwrap().kvs.into_iter().map(|kv| kv.key));
    let expected = [
        "/quorate/registry/web/west/a",
        "quorate-links/copies/0000000000000007",
        "quorate-links/settings/0000000000000007",
    ];
    assert_eq!(keys, expected);
}

#[test]
fn a_large_copy_is_whole_only_at_its_last_step_and_has_a_limit() {
    let (mut store, stored) = linked();
    let records = || Vec::from_iter((0..20).map(|id| put(&format!("/quorate/registry/web/west/{id}"), 60_000)));
    let mut copy = RegistryCopy::new(stored.clone(), QUOTA_BYTES);
    copy.handle_changes(records()).unwrap();
    save(&mut store, &mut copy);
    assert!(store.view().revision() > Revision(4) && copy::is_whole(store.view(), &west()).unwrap());

    let refusal = RegistryCopy::new(stored, 64 << 20).handle_changes(records()).unwrap_err();
    assert_eq!(refusal, "its registry is larger than the 1MiB that a copy may take");
}

#[test]
fn a_copy_is_never_exported() {
    let kv = |key: &'static str, lease| KeyValue {
        key: key.into(),
        value: "v".into(),
        version: 1,
        lease,
        ..KeyValue::default()
    };
    let kvs = [
        kv("/quorate/registry/a/east/own", 1),
        kv("/quorate/registry/a/east/copied", 7),
        kv("/quorate/registry/a/west/b", 0),
    ];
    let responses = Export::new(vec!["east".into()], &[linked().1]).responses(kvs);
    let sent = responses.into_iter().flat_map(|response| response.changes).filter(|change| change.value.is_some());
    assert_eq!(Vec::from_iter(sent.map(|change| change.key)), ["/quorate/registry/a/east/own"]);
}

#[test]
fn a_bad_link_is_refused_with_its_cause() {
    let (mut store, _) = linked();
    apply(&mut store, Action::Put(PutRequest { key: "/quorate/registry/web/north/a".into(), ..PutRequest::default() }));
    let named = |name: &str| Link { id: 8, datacenters: vec![name.into()], ..west() };
    let at = |url: &str| Link { endpoints: vec![url.into()], ..named("south") };
    let check = |link| links::check_addition(store.view(), &["east".into()], &link).map_err(|error| error.to_string());
    for (link, expected) in [
        (named("east"), "both clusters have a datacenter named east"),
        (named("west"), "another link has a datacenter named west"),
        (named("north"), "the record /quorate/registry/web/north/a is in it"),
        (named("a/b"), "bad datacenter"),
        (at("http://a:1"), "has no TLS"),
        (at("unix://a"), "is a socket file"),
        (Link { stale_max_seconds: 4, ..named("south") }, "from 5 to"),
        (Link { secret: Bytes::new(), ..named("south") }, "a secret"),
    ] {
        let message = check(link).unwrap_err();
        assert!(message.contains(expected), "{message}");
    }
    assert_eq!([west(), at("http://127.0.0.1:1")].map(check), [Ok(()), Ok(())]);
}

#[test]
fn only_the_right_secret_logs_in() {
    let (store, stored) = linked();
    let log_in =
        |id, secret: &'static str| links::authenticate(store.view(), &LinkLogin { id, secret: secret.into() }).ok();
    assert_eq!([log_in(7, "theirs"), log_in(7, ""), log_in(8, "theirs")], [Some(stored), None, None]);
    assert_eq!(format!("{:?} {:?}", west(), west().login()), "Link { .. } LinkLogin { .. }");
}

#[test]
fn no_endpoint_is_learnt_that_lacks_tls_or_is_local_to_the_other_side() {
    let urls = ["https://a:1", "https://b:1", "http://c:1", "http://localhost:1", "https://localhost:1", "?"];
    let other = ClusterDescription { datacenters: vec!["west".into()], client_urls: urls.map(String::from).into() };
    assert_eq!(west().following(other.clone()).unwrap().learnt_endpoints, ["https://b:1"]);
    assert!(Link { fixed_endpoints: true, ..west() }.following(other).unwrap().learnt_endpoints.is_empty());
}

#[test]
fn a_follower_takes_an_age_only_once_it_has_the_copy_that_it_is_of() {
    let ((mut store, stored), time) = (linked(), Duration::from_secs);
    save(&mut store, &mut RegistryCopy::new(stored, QUOTA_BYTES));
    let (mut leader, mut follower) = (Contacts::default(), Contacts::default());
    leader.handle_confirmation(7, time(100), Revision(9));
    let status = |contacts: &Contacts, now| {
        let status = contacts.status(store.view(), &west(), time(now)).unwrap();
        (status.state(), status.age_ms)
    };
    follower.handle_reports(leader.reports(time(102)), time(500), Revision(8));
    assert_eq!(status(&follower, 500), (State::Unavailable, None));
    follower.handle_reports(leader.reports(time(102)), time(500), Revision(9));
    let expected = [(State::Up, Some(2000)), (State::Stale, Some(60_000)), (State::Unavailable, Some(61_000))];
    assert_eq!([500, 558, 559].map(|now| status(&follower, now)), expected);
}
