//! Tests of the registry's stored format, its catalog, and the validation of names.

use super::*;
use crate::proto::mvcc::KeyValue;

fn stored(key: &str, value: &str) -> KeyValue {
    let (key, value) = (format!("{PREFIX}{key}").into(), value.to_owned().into());
    KeyValue { key, value, version: 1, ..KeyValue::default() }
}

#[test]
fn the_stored_form_is_version_1() {
    let mut instance =
        Instance::new("web", "[::1]:80").in_datacenter("east").with_id("a").with_tag("v1.2").with_tls_name("web.test");
    let value = r#"{"Addr":"[::1]:80","Metadata":"{\"name\":\"a\"}","version":1,"address":"[::1]:80","healthy":true,"tags":["v1.2"],"tls_name":"web.test"}"#;
    assert_eq!((key_of(&instance), value_of(&instance)), ("/quorate/registry/web/east/a".into(), value.into()));
    assert_eq!(read(&key_of(&instance), value.as_bytes()).as_ref(), Ok(&instance));

    instance.healthy = false;
    assert!(value_of(&instance).starts_with(br#"{"Addr":"","#));
    assert_eq!(read(&key_of(&instance), &value_of(&instance)), Ok(instance));
}

#[test]
fn metadata_and_tags_that_version_1_refuses_have_fields_of_their_own() {
    let instance = Instance::new("web", "a:1").with_tag("rule=A && B").with_tag("blue").with_metadata("zone", "b");
    let value = value_of(&instance);
    assert!(value.ends_with(br#""tags":["blue"],"all_tags":["rule=A && B","blue"],"metadata":{"zone":"b"}}"#));
    assert_eq!(read(&key_of(&instance), &value).as_ref(), Ok(&instance));
    assert_eq!(read(&key_of(&instance), br#"{"Addr":"a:1","metadata":[1]}"#), Ok(Instance::new("web", "a:1")));
}

#[test]
fn only_an_instance_from_consuls_api_may_lack_a_port() {
    let read_back = |id| {
        let instance = Instance::new("web", "10.0.0.1:0").with_id(id);
        read(&key_of(&instance), &value_of(&instance)).map(|instance| has_port(&instance))
    };
    assert_eq!(read_back("consul:web@a"), Ok(false));
    assert!(read_back("web@a").is_err());
}

#[test]
fn a_record_of_etcds_library_is_a_healthy_instance_that_displaces_no_other() {
    let theirs = r#"{"Op":0,"Addr":"10.0.0.1:80","Metadata":null}"#;
    let mut catalog = Catalog::default();
    let (changes, _) = catalog.handle_list(&[stored("web/a", theirs), stored("web/dc1/a", theirs)]);
    assert_eq!(changes, ["/a", "a"].map(|id| Change::Put(Instance::new("web", "10.0.0.1:80").with_id(id))));
}

#[test]
fn an_unreadable_record_is_reported_once_and_hides_no_other() {
    let good = stored("web/dc1/good", r#"{"Addr":"10.0.0.1:80"}"#);
    let bad = [
        stored("web/dc1/a", "\u{1b}[2J"),
        stored("web/dc1/b", r#"{"version":2}"#),
        stored("web/dc1/c", r#"{"Addr":"x\ny:80"}"#),
        stored("web/DC/d", r#"{"Addr":"x:80"}"#),
    ];
    let (mut catalog, all) = (Catalog::default(), [&bad[..], std::slice::from_ref(&good)].concat());
    let (changes, unreadable) = catalog.handle_list(&all);
    assert_eq!((changes.len(), unreadable.len()), (1, 4));
    assert!(unreadable.iter().all(|warning| !warning.to_string().contains(char::is_control)));
    assert_eq!(catalog.handle_list(&all), (vec![], vec![]));

    let (changes, unreadable) = catalog.handle_changes(&[KeyValue { value: "spoilt".into(), ..good }]);
    assert!(matches!((&changes[..], unreadable.len()), ([Change::Remove { id, .. }], 1) if id == "good"));
}

#[test]
fn a_list_removes_what_it_lacks() {
    let mut catalog = Catalog::default();
    catalog.handle_list(&[stored("web/dc1/a", r#"{"Addr":"a:1"}"#)]);
    assert!(matches!(&catalog.handle_list(&[]).0[..], [Change::Remove { id, .. }] if id == "a"));
}

#[test]
fn bad_input_is_named() {
    let at = |address| Instance::new("web", address);
    for (instance, expected) in [
        (Instance::new("Web", "a:1"), r#"bad service name "Web": it has 'W'"#),
        (Instance::new("a/b", "a:1"), r#"bad service name "a/b": it has '/'"#),
        (Instance::new("", "a:1"), r#"bad service name "": it is empty"#),
        (at("a:1").in_datacenter("node"), r#"bad datacenter "node""#),
        (at("a:1").with_tag("a\nb"), r#"bad tag "a\nb": it has '\n'"#),
        (at("a:1").with_tag("a".repeat(1025)), "longer than 1024 bytes"),
        ((0..64).fold(at("a:1"), |many, _| many.with_tag("a".repeat(1024))), "its record is longer than 65536 bytes"),
        (at("a:1").with_metadata("a.b", ""), r#"bad metadata key "a.b": it has '.'"#),
        (at("a:1").with_metadata("a", "b".repeat(513)), "its value is longer than 512 bytes"),
        ((0..65).fold(at("a:1"), |many, key| many.with_metadata(key.to_string(), "")), "an instance can have 64"),
        (at("a:1").with_id("a/b"), r#"bad id "a/b""#),
        (at("a:1").with_tls_name("a..b"), r#"bad TLS name "a..b""#),
        (at("a"), "it has no port"),
        (at("[::1]"), "it has no port"),
        (at("a:0"), r#"the port "0""#),
        (at("a:65536"), r#"the port "65536""#),
        (at(":80"), r#"the host "" will not do: it is empty"#),
        (at("::1:80"), "needs brackets"),
        (at("10.0.0.256:80"), "not an IPv4 address"),
        (at("0.0.0.0:80"), "no place to connect to"),
        (at("http://a:80"), "it has a scheme"),
    ] {
        let message = check(&instance).unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
}
