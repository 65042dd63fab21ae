//! Tests of ZooKeeper URLs, addresses in ACLs, and the znodes of Mesos masters.

use crate::zookeeper::acl;
use crate::zookeeper::acl::{Acl, Principal};
use crate::zookeeper::ensemble::Ensemble;
use crate::zookeeper::mesos::{Name, standing};

#[test]
fn a_url_gives_its_hosts_and_never_shows_its_password() {
    let ensemble: Ensemble = "zks://ann:p@ss@one,[::1],[::2]:7,two:8/mesos/".parse().unwrap();
    assert_eq!(ensemble.to_string(), "zks://one:2181,[::1]:2181,[::2]:7,two:8/mesos");
    assert_eq!(ensemble.logins, ["ann:p@ss"]);
    for text in
        ["zk://ann:sec/ret@one/mesos", "zk://ann:sec,ret", "zk://ann:1/secret@one/mesos", "zk://ann:sec:x/y@one"]
    {
        assert!(!text.parse::<Ensemble>().err().unwrap().to_string().contains("sec"), "{text}");
    }
}

#[test]
fn an_address_is_in_a_network_of_its_own_family() {
    let admits = |network, address: &str| {
        acl::check(&[Acl::new(acl::READ, acl::IP, network)], acl::READ, &[Principal::new(acl::IP, address)]).is_ok()
    };
    assert!(admits("fd00::/8", "fd12::1") && admits("::/0", "1::1") && admits("10.0.0.128/25", "10.0.0.255"));
    assert!(!admits("fd00::/8", "fe12::1") && !admits("::/0", "10.0.0.1") && !admits("10.0.0.128/25", "10.0.0.127"));
}

#[test]
fn an_unreadable_master_keeps_its_place_and_a_pid_outranks_the_number() {
    let names = ["json.info_0000000003", "info_+1", "info_", "log_replicas"].map(Name::of);
    assert_eq!(names, [Name::Contender { sequence: 3, is_json: true }, Name::Malformed, Name::Malformed, Name::Other]);
    let nodes = [("json.info_10", r#"{"id": "a", "ip": 1, "pid": "master@10.0.0.9:5050"}"#), ("json.info_9", "{")];
    let (standing, faults) = standing(&nodes.map(|(name, data)| (name.to_owned(), data.into())).into());
    let addresses = standing.contenders().iter().map(|each| each.master.as_ref().map(|master| master.address()));
    assert_eq!(Vec::from_iter(addresses), [None, Some("10.0.0.9:5050".to_owned())]);
    assert_eq!(Vec::from_iter(faults.keys()), ["json.info_9"]);
}
