//! Tests of the replies to DNS queries, valid and malformed.

use hickory_proto::op::Query;
use proptest::prelude::*;

use super::*;

fn query(name: &str, kind: RecordType) -> Message {
    let mut query = Message::new(7, MessageType::Query, OpCode::Query);
    query.add_query(Query::query(Name::from_ascii(format!("{name}.")).unwrap(), kind));
    query
}

fn respond(packet: &[u8], protocol: Protocol, instances: &[Instance]) -> Option<Vec<u8>> {
    match AnswerableQuery::read(packet, protocol, &"Test.Zone.".parse().unwrap(), "dc1") {
        Ok(query_to_answer) => {
            let is_meant = |each: &&Instance| !matches!(&query_to_answer.subject, Subject::Service { name, .. } if *name != each.service);
            let found = instances.iter().filter(is_meant).cloned().collect();
            query_to_answer.answer(found, &[[10, 0, 0, 9].into(), [10, 0, 0, 8].into()], &mut || 0)
        }
        Err(refusal) => refusal,
    }
}

fn ask(query: &Message, protocol: Protocol, instances: &[Instance]) -> Message {
    Message::from_vec(&respond(&query.to_vec().unwrap(), protocol, instances).unwrap()).unwrap()
}

fn texts(records: &[Record]) -> Vec<String> {
    let mut texts: Vec<_> = records.iter().map(|record| record.data.to_string().to_lowercase()).collect();
    texts.sort();
    texts
}

#[test]
fn every_form_of_name_gets_its_answer() {
    use RecordType::*;
    use ResponseCode::*;
    let instances = [
        Instance::new("web", "10.0.0.1:80").with_tag("V1.2").with_id("alpha"),
        Instance::new("web", "10.0.0.1:81").with_tag("blue"),
        Instance::new("web", "[::2]:80"),
        Instance { healthy: false, ..Instance::new("web", "10.0.0.3:80") },
        Instance::new("web", "10.0.0.4:80").in_datacenter("west"),
        Instance::new("db", "db.example:5432"),
        Instance::new("portless", "10.0.0.5:0").with_id("consul:portless@a"),
    ];
    for (name, kind, code, expected) in [
        ("web.service", A, NoError, &["10.0.0.1"][..]),
        ("WEB.Service.DC1", AAAA, NoError, &["::2"]),
        ("web.service.west", A, NoError, &["10.0.0.4"]),
        ("web.service.west", AAAA, NoError, &[]),
        ("web.service", TXT, NoError, &[]),
        ("v1.2.web.service", SRV, NoError, &["1 1 80 0a000001.addr.dc1.test.zone."]),
        ("_web._blue.service", SRV, NoError, &["1 1 81 0a000001.addr.dc1.test.zone."]),
        ("_web._tcp.service.west", SRV, NoError, &["1 1 80 0a000004.addr.west.test.zone."]),
        ("_web._blue", SRV, NoError, &["1 1 81 0a000001.addr.dc1.test.zone."]),
        ("_web._tcp.west", SRV, NoError, &["1 1 80 0a000004.addr.west.test.zone."]),
        ("_tcp.west", SRV, NoError, &[]),
        ("portless.service", A, NoError, &["10.0.0.5"]),
        ("portless.service", SRV, NoError, &[]),
        ("0a000004.addr.west", A, NoError, &["10.0.0.4"]),
        ("00000000000000000000000000000002.addr.dc1", AAAA, NoError, &["::2"]),
        ("alpha.node", A, NoError, &["10.0.0.1"]),
        ("db.service", A, NoError, &["db.example."]),
        ("db.service", SRV, NoError, &["1 1 5432 db.example."]),
        ("service.dc1", A, NoError, &[]),
        ("_tcp.service", A, NoError, &[]),
        ("dc1", A, NoError, &[]),
        ("2.web.service", A, NoError, &[]),
        ("0a000009.addr.dc1", A, NoError, &["10.0.0.9"]),
        ("other.service", A, NXDomain, &[]),
        ("red.web.service", A, NXDomain, &[]),
        ("web.service.north", A, NXDomain, &[]),
        ("beta.node", A, NXDomain, &[]),
        ("a00001.addr.dc1", A, NXDomain, &[]),
        ("web.nonsense", A, NXDomain, &[]),
    ] {
        let reply = ask(&query(&format!("{name}.test.zone"), kind), Protocol::Udp, &instances);
        assert_eq!(texts(&reply.answers), expected, "{name} {kind}");
        assert_eq!(
            (reply.metadata.response_code, reply.metadata.id, reply.metadata.authoritative),
            (code, 7, true),
            "{name}"
        );
        assert!(reply.all_sections().all(|record| record.ttl == 0));
        let uncacheable =
            reply.authorities.iter().any(|record| matches!(&record.data, RData::SOA(soa) if soa.minimum == 0));
        assert_eq!(uncacheable, expected.is_empty(), "{name}");
    }
    let reply = ask(&query("web.service.test.zone", SRV), Protocol::Udp, &instances);
    assert_eq!((reply.answers.len(), texts(&reply.additionals)), (3, vec!["10.0.0.1".to_owned(), "::2".to_owned()]));
}

#[test]
fn the_domain_names_its_servers() {
    let reply = ask(&query("test.zone", RecordType::NS), Protocol::Udp, &[]);
    assert_eq!(texts(&reply.answers), ["0a000008.addr.dc1.test.zone.", "0a000009.addr.dc1.test.zone."]);
    assert_eq!(texts(&reply.additionals), ["10.0.0.8", "10.0.0.9"]);
    let reply = ask(&query("test.zone", RecordType::SOA), Protocol::Udp, &[]);
    assert_eq!(texts(&reply.answers), ["0a000009.addr.dc1.test.zone. hostmaster.test.zone. 1 3600 600 86400 0"]);
    let count = |name, kind| ask(&query(name, kind), Protocol::Udp, &[]).answers.len();
    let counts = [RecordType::ANY, RecordType::A, RecordType::TXT].map(|kind| count("test.zone", kind));
    assert_eq!((counts, count("dc1.test.zone", RecordType::NS)), ([3, 0, 0], 0));
}

#[test]
fn nothing_is_forwarded_or_transferred_and_responses_get_no_reply() {
    for refused in
        [query("example.com", RecordType::A), query("zone", RecordType::A), query("test.zone", RecordType::AXFR)]
    {
        let reply = ask(&refused, Protocol::Tcp, &[]);
        assert_eq!((reply.metadata.response_code, reply.metadata.recursion_available), (ResponseCode::Refused, false));
        assert_eq!(respond(&reply.to_vec().unwrap(), Protocol::Udp, &[]), None);
    }
}

#[test]
fn an_answer_that_is_cut_says_so() {
    let instances: Vec<_> = (0..60).map(|number| Instance::new("web", format!("10.0.0.{number}:80"))).collect();
    let mut query = query("web.service.test.zone", RecordType::A);
    let packet = respond(&query.to_vec().unwrap(), Protocol::Udp, &instances).unwrap();
    let reply = Message::from_vec(&packet).unwrap();
    assert!(packet.len() <= 512 && reply.metadata.truncation && reply.answers.len() > 20);

    let over_tcp = ask(&query, Protocol::Tcp, &instances);
    query.edns.insert(Edns::new()).set_max_payload(4096);
    for whole in [over_tcp, ask(&query, Protocol::Udp, &instances)] {
        assert_eq!((whole.answers.len(), whole.metadata.truncation), (60, false));
    }
}

#[test]
fn an_answer_over_tcp_is_never_marked_truncated() {
    let instances: Vec<_> = (1..=512).map(|number| Instance::new("web", format!("[fd00::{number}]:80"))).collect();
    let reply = ask(&query("web.service.test.zone", RecordType::SRV), Protocol::Tcp, &instances);
    assert!(reply.additionals.len() < 512, "the addresses are meant not to fit");
    assert_eq!((reply.answers.len(), reply.metadata.truncation), (512, false));
}

proptest! {
    #![proptest_config(crate::testing::cases(2000))]

    #[test]
    fn a_mangled_query_gets_a_sound_reply_or_none(edits in prop::collection::vec(any::<(u8, u8)>(), 1..4), cut in 0..90usize) {
        let mut query = query("_web._tcp.service.dc1.test.zone", RecordType::SRV);
        query.edns = Some(Edns::new());
        let mut packet = query.to_vec().unwrap();
        let length = packet.len();
        edits.into_iter().for_each(|(at, byte)| packet[usize::from(at) % length] = byte);
        packet.truncate(if cut < 20 { cut * 3 } else { length });
        if let Some(reply) = respond(&packet, Protocol::Udp, &[Instance::new("web", "10.0.0.1:80")]) {
            prop_assert!(reply.len() <= 512 && reply[..2] == packet[..2] && reply[2] & 0x80 != 0);
        }
    }
}
