//! Sends drawn DNS queries, sound or not, and compares each reply with what the name means and the registry holds.

use std::collections::BTreeSet;
use std::net::IpAddr;

use hickory_proto::op::{Edns, Message, MessageType, OpCode, Query, ResponseCode};
use hickory_proto::rr::RecordType::{self, A, AAAA, ANY, AXFR, IXFR, NS, SOA, SRV, TXT};
use hickory_proto::rr::{DNSClass, Name, Record};
use quorate_state::discovery::dns::{AnswerableQuery, Domain, Protocol, Subject};

use super::dns_names::{self, HOST_NAME, Target, hex};
use crate::check::expect::require;
use crate::dice::Dice;

const QUERIES: usize = 36;
const DATAGRAM_BYTES_MAX: u16 = 1232;
const INSTANCES_MAX: usize = 512;

struct Zone {
    domain: Domain,
    /// The domain in lower case, with a dot at its end.
    name: String,
    servers: Vec<IpAddr>,
    targets: Vec<Target>,
}

pub(crate) fn check(seed: u64) -> Result<(), String> {
    let dice = &mut Dice::new(seed);
    let longest = format!("{0}.{0}.{1}", "a".repeat(60), "b".repeat(28));
    require!(format!("{longest}b").parse::<Domain>().is_err(), "a domain of 151 bytes is accepted");
    let text = dice.pick(&["sim", "sim", "Test.Zone.", "Test.Zone.", &longest]);
    let domain: Domain = text.parse().map_err(|bad| format!("{bad}"))?;
    let name = format!("{}.", text.trim_end_matches('.').to_lowercase());
    require!(domain.to_string() == name, "the domain {text} is shown as {domain}");
    let servers = (0..3).map(|_| dns_names::ip(dice)).collect();
    let mut zone = Zone { domain, name, servers, targets: Vec::new() };
    for number in 0..QUERIES {
        let (mut name, mut subject, mut datacenter) = dns_names::name(dice);
        let mut kind = dice.pick(&[A, A, AAAA, SRV, SRV, ANY, TXT]);
        zone.targets = (0..dice.below(7)).map(|_| dns_names::target(dice)).collect();
        if subject == Subject::Apex || dice.percent(5) {
            kind = dice.pick(&[A, ANY, NS, SOA]);
        } else if number % 18 == 0 {
            (name, subject, datacenter, kind) =
                ("web.service".into(), dns_names::web(None), "dc1", dice.pick(&[A, SRV]));
            let is_huge = number == 0 && dice.percent(4);
            zone.targets = dns_names::crowd(if is_huge { 520 } else { dice.pick(&[9, 14, 25, 45, 80]) });
        }
        let query = zone.query(&name, kind, dice);
        let outcome = zone.check_answer(&query, &subject, datacenter, dice);
        let outcome = outcome.and_then(|()| zone.check_refusal(query.clone(), dice));
        outcome.map_err(|problem| format!("the reply to {} {problem}", query.queries[0]))?;
    }
    Ok(())
}

fn encode(message: &Message) -> Vec<u8> {
    message.to_vec().expect("the message is sound")
}

fn name_of(text: &str) -> Name {
    Name::from_labels(text.split('.').filter(|label| !label.is_empty()).map(str::as_bytes)).expect("it is a name")
}

/// Decodes a reply, and checks what it has to repeat from the query.
fn decode(packet: Option<&[u8]>, query: &Message, code: ResponseCode) -> Result<Message, String> {
    let reply = packet.and_then(|packet| Message::from_vec(packet).ok()).ok_or("is missing or malformed")?;
    let repeated = |Message { metadata: head, edns, .. }: &Message| {
        let dnssec_ok = edns.as_ref().map(|edns| edns.flags().dnssec_ok);
        (head.id, head.op_code, head.recursion_desired, head.checking_disabled, dnssec_ok)
    };
    let is_right = repeated(&reply) == repeated(query)
        && (reply.metadata.message_type, reply.metadata.recursion_available) == (MessageType::Response, false)
        && u16::from(reply.metadata.response_code) == u16::from(code)
        && (reply.queries == query.queries || code == ResponseCode::FormErr)
        && reply.edns.as_ref().is_none_or(|edns| edns.max_payload() == DATAGRAM_BYTES_MAX)
        && reply.all_sections().all(|record| record.ttl == 0);
    require!(is_right, "has a wrong header or TTL, or is not {code}: {reply}");
    Ok(reply)
}

/// Checks that the records, each as its name and data, are the expected ones or a sample of the largest size.
/// Some may be missing from a packet that is full.
fn compare(records: &[Record], expected: BTreeSet<String>, is_full: bool) -> Result<(), String> {
    let texts = BTreeSet::from_iter(records.iter().map(|each| format!("{} {}", each.name, each.data).to_lowercase()));
    let count = expected.len().min(INSTANCES_MAX).min(if is_full { records.len() } else { usize::MAX });
    let is_right = texts.is_subset(&expected) && (records.len(), texts.len()) == (count, count);
    require!(is_right, "has the {} records {texts:?}, and not {expected:?}", records.len());
    Ok(())
}

impl Zone {
    fn query(&self, name: &str, kind: RecordType, dice: &mut Dice) -> Message {
        let name = format!("{name}.{}", self.name);
        let mut question = Query::query(name_of(&if dice.percent(25) { name.to_uppercase() } else { name }), kind);
        question.set_query_class(if dice.percent(90) { DNSClass::IN } else { DNSClass::ANY });
        let mut query = Message::new(dice.roll() as u16, MessageType::Query, OpCode::Query);
        (query.metadata.recursion_desired, query.metadata.checking_disabled) = (dice.percent(50), dice.percent(50));
        query.add_query(question);
        if dice.percent(60) {
            query.edns.insert(Edns::new()).set_dnssec_ok(dice.percent(50));
        }
        query
    }

    fn read(&self, packet: &[u8], protocol: Protocol) -> Result<AnswerableQuery, Option<Vec<u8>>> {
        AnswerableQuery::read(packet, protocol, &self.domain, "dc1")
    }

    fn answer(&self, query: &Message, protocol: Protocol, mut dice: Dice) -> Option<Vec<u8>> {
        let instances = self.targets.iter().map(|target| target.instance.clone()).collect();
        self.read(&encode(query), protocol).ok()?.answer(instances, &self.servers, &mut || dice.roll())
    }

    fn check_answer(
        &self,
        query: &Message,
        subject: &Subject,
        datacenter: &str,
        dice: &mut Dice,
    ) -> Result<(), String> {
        let question = &query.queries[0];
        let read = self.read(&encode(query), Protocol::Tcp).or(Err("is a refusal"))?;
        require!(read.subject == *subject, "is about {:?}", read.subject);
        let is_for_servers = *subject == Subject::Apex && matches!(question.query_type(), NS | ANY);
        require!(read.asks_for_name_servers() == is_for_servers, "is wrong about needing the name servers");
        decode(read.fail().as_deref(), query, ResponseCode::ServFail)?;

        let (data, glue, exists) = self.expected(subject, datacenter, question.query_type());
        let shuffling = Dice::new(dice.roll());
        let packet = self.answer(query, Protocol::Tcp, shuffling.clone()).ok_or("is missing")?;
        let reply = decode(Some(&packet), query, if exists { ResponseCode::NoError } else { ResponseCode::NXDomain })?;
        let is_of_internet = question.query_class() == DNSClass::IN;
        require!(reply.metadata.authoritative == is_of_internet && !reply.metadata.truncation, "has wrong flags");
        let (name, soa) = (question.name().to_lowercase(), format!("{} {}", self.name, self.soa(datacenter)));
        let is_full = packet.len() > 65_000;
        compare(&reply.answers, data.iter().map(|data| format!("{name} {data}")).collect(), is_full)?;
        compare(&reply.authorities, data.is_empty().then_some(soa).into_iter().collect(), false)?;
        let glue = glue.iter().map(|&ip| format!("{} {ip}", self.host(ip, datacenter)));
        compare(&reply.additionals, glue.collect(), is_full)?;
        if (20..100).contains(&data.len()) {
            require!(self.answer(query, Protocol::Tcp, dice.clone()).as_ref() != Some(&packet), "is not shuffled");
        }
        self.check_datagram(query.clone(), packet, reply, shuffling, dice)
    }

    /// Checks that the reply over UDP is the `whole` one, less what does not fit.
    fn check_datagram(
        &self,
        mut query: Message,
        whole: Vec<u8>,
        mut bare: Message,
        shuffling: Dice,
        dice: &mut Dice,
    ) -> Result<(), String> {
        bare.additionals.clear();
        let bare_length = encode(&bare).len();
        let payload = dice.pick(&[whole.len(), whole.len() - 1, bare_length, bare_length - 1, 4096]) as u16;
        let limit = query.edns.as_mut().map_or(512, |edns| edns.set_max_payload(payload).max_payload());
        let limit = usize::from(limit.min(DATAGRAM_BYTES_MAX));
        let packet = self.answer(&query, Protocol::Udp, shuffling).ok_or("is missing over UDP")?;
        let (reply, is_cut) = (decode(Some(&packet), &query, bare.metadata.response_code)?, bare_length > limit);
        let is_right = match is_cut {
            _ if whole.len() <= limit => packet == whole,
            false => reply.answers == bare.answers && reply.authorities == bare.authorities,
            // Only the first names of a packet are compressed, so the records of a long one seem larger than they are.
            true => bare.answers.starts_with(&reply.answers) && (packet.len() > limit / 3 || bare.answers.len() > 100),
        };
        require!(
            is_right && packet.len() <= limit && reply.metadata.truncation == is_cut,
            "in {limit} bytes is {reply}"
        );
        Ok(())
    }

    fn host(&self, ip: IpAddr, datacenter: &str) -> String {
        format!("{}.addr.{datacenter}.{}", hex(ip), self.name)
    }

    fn soa(&self, datacenter: &str) -> String {
        format!("{} hostmaster.{} 1 3600 600 86400 0", self.host(self.servers[0], datacenter), self.name)
    }

    /// The data of the answers, the addresses that come with them, and whether the name exists.
    fn expected(&self, subject: &Subject, datacenter: &str, kind: RecordType) -> (Vec<String>, Vec<IpAddr>, bool) {
        let addresses = |ips: &[IpAddr]| {
            let asked = ips.iter().filter(|ip| kind == ANY || kind == if ip.is_ipv4() { A } else { AAAA });
            asked.map(IpAddr::to_string).collect()
        };
        let label = match subject {
            Subject::Apex => {
                let servers = if matches!(kind, NS | ANY) { self.servers.clone() } else { Vec::new() };
                let soa = matches!(kind, SOA | ANY).then(|| self.soa(datacenter));
                return (servers.iter().map(|&ip| self.host(ip, datacenter)).chain(soa).collect(), servers, true);
            }
            Subject::Address(ip) => return (addresses(&[*ip]), Vec::new(), true),
            Subject::Branch | Subject::Nothing => return (Vec::new(), Vec::new(), *subject == Subject::Branch),
            Subject::Service { tag, .. } => tag.as_deref(),
            Subject::Node(name) => Some(&name[..]),
        };
        let is_node = matches!(subject, Subject::Node(_));
        let labels = |Target { instance, .. }: &Target| {
            let own = if is_node { std::slice::from_ref(&instance.id) } else { &instance.tags };
            Vec::from_iter(own.iter().map(|own| own.to_lowercase()))
        };
        let here = self.targets.iter().filter(|each| each.instance.healthy && each.instance.datacenter == datacenter);
        let has_names_below =
            (here.clone().flat_map(labels)).any(|own| own.split_once('.').map(|it| it.1) == label) && label.is_some();
        let found = Vec::from_iter(here.filter(|each| label.is_none_or(|label| labels(each).contains(&label.into()))));
        let (ips, exists) =
            (Vec::from_iter(found.iter().filter_map(|each| each.ip)), has_names_below || !found.is_empty());
        if kind == SRV && !is_node {
            let host = |each: &Target| each.ip.map_or(format!("{HOST_NAME}."), |ip| self.host(ip, datacenter));
            (found.iter().map(|each| format!("1 1 {} {}", each.port, host(each))).collect(), ips, exists)
        } else if ips.is_empty() && !found.is_empty() {
            (vec![format!("{HOST_NAME}.")], Vec::new(), exists)
        } else {
            (addresses(&ips), Vec::new(), exists)
        }
    }

    /// Gives the query one flaw, and checks how it is refused.
    fn check_refusal(&self, mut query: Message, dice: &mut Dice) -> Result<(), String> {
        let (flaw, question) = (dice.below(10), &mut query.queries[0]);
        match flaw {
            0 => _ = question.set_query_type(dice.pick(&[AXFR, IXFR])),
            1 => _ = question.set_query_class(DNSClass::CH),
            2 => _ = question.set_name(name_of(dice.pick(&["example.com", "zone", "web.service.xsim"]))),
            3 => _ = query.edns.insert(Edns::new()).set_version(dice.pick(&[1, 2])),
            4 => query.queries = vec![question.clone(); dice.pick(&[0, 2])],
            5 => query.metadata.message_type = MessageType::Response,
            6 => query.metadata.op_code = dice.pick(&[OpCode::Status, OpCode::Notify]),
            _ => query.metadata.op_code = dice.pick(&[OpCode::Query, OpCode::Status, OpCode::Update]),
        }
        let mut packet = encode(&query);
        let code = match flaw {
            0..3 => ResponseCode::Refused,
            3 => ResponseCode::BADVERS,
            4 | 5 => ResponseCode::FormErr,
            6 => ResponseCode::NotImp,
            _ => {
                packet.truncate(dice.pick(&[11, 12, 14, packet.len() - 1]));
                (query.edns, query.metadata.checking_disabled) = (None, false);
                ResponseCode::FormErr
            }
        };
        let refusal = self.read(&packet, Protocol::Udp).err().ok_or(format!("is an answer despite flaw {flaw}"))?;
        if flaw == 5 || packet.len() < 12 {
            require!(refusal.is_none(), "is sent though the packet is no query");
        } else {
            decode(refusal.as_deref(), &query, code)?;
        }
        Ok(())
    }
}
