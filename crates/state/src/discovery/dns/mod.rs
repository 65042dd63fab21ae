//! Answers DNS queries from the registry. The server is authoritative for its domains, and refuses all others.

pub mod nodes;
mod subject;
#[cfg(test)]
mod tests;

use core::net::{IpAddr, Ipv4Addr};
use std::collections::BTreeSet;
use std::time::Duration;

use hickory_proto::op::{Edns, Message, MessageType, OpCode, ResponseCode};
use hickory_proto::rr::rdata::opt::EdnsOption;
use hickory_proto::rr::rdata::{CNAME, NS, SOA, SRV};
use hickory_proto::rr::{DNSClass, Name, RData, Record, RecordType};

pub use self::subject::Subject;
use super::registry::names::Host;
use super::registry::{self, BadInput, Instance, names};
use crate::random::RandomSource;

pub const DEFAULT_DOMAIN: &str = "quorate";
const HEADER_BYTES: usize = 12;
/// The bit in the header's third byte that marks a reply as truncated.
const TRUNCATED_FLAG: u8 = 2;
/// The limit on a reply over UDP. Larger datagrams are fragmented on some network paths.
const DATAGRAM_BYTES_MAX: u16 = 1232;
/// The most instances in one answer. A service with more gets a random sample.
const INSTANCES_MAX: usize = 512;
/// The limit on the domain's length, so that the longest SRV target still fits in a DNS name.
const DOMAIN_BYTES_MAX: usize = 150;
/// The EDNS option of RFC 8914, and its code for a stale answer.
const EXTENDED_ERROR: u16 = 15;
const STALE_ANSWER: u16 = 3;

/// The DNS domain for which the server is authoritative.
#[derive(Clone, Debug)]
pub struct Domain(Name);

impl Domain {
    /// The domain that Consul's users query.
    pub fn consul() -> Self {
        "consul".parse().expect("it is a DNS name")
    }
}

impl std::str::FromStr for Domain {
    type Err = BadInput;

    fn from_str(text: &str) -> Result<Self, BadInput> {
        let bad = |reason: String| BadInput::new("domain", text, reason);
        names::host_name(text).map_err(bad)?;
        if text.len() > DOMAIN_BYTES_MAX {
            return Err(bad(format!("it is longer than {DOMAIN_BYTES_MAX} bytes")));
        }
        name_of(text).map(Self).ok_or_else(|| bad("it is no DNS name".to_owned()))
    }
}

impl std::fmt::Display for Domain {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "{}", self.0.to_lowercase())
    }
}

fn name_of(text: &str) -> Option<Name> {
    Name::from_labels(text.trim_end_matches('.').split('.').map(str::as_bytes)).ok()
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Protocol {
    Udp,
    Tcp,
}

/// A valid DNS query for a name within the domain.
pub struct AnswerableQuery {
    pub subject: Subject,
    datacenter: String,
    domain: Name,
    /// The reply being built. It starts with the query's question section, and no answers.
    reply: Message,
    /// The limit on the reply's size, if it goes over UDP.
    datagram_bytes_max: Option<usize>,
}

impl AnswerableQuery {
    /// Parses a query. On refusal, returns the error reply to send, if any.
    /// `datacenter` is the default for a name that includes none.
    pub fn read(packet: &[u8], protocol: Protocol, domain: &Domain, datacenter: &str) -> Result<Self, Option<Vec<u8>>> {
        // Never answer a response, which could start an endless loop between two servers.
        let header = packet.first_chunk::<HEADER_BYTES>().filter(|header| header[2] & 0x80 == 0).ok_or(None)?;
        let Ok(mut query) = Message::from_vec(packet) else {
            let id = u16::from_be_bytes([header[0], header[1]]);
            let mut reply = Message::error_msg(id, OpCode::from_u8(header[2] >> 3 & 0xf), ResponseCode::FormErr);
            reply.metadata.recursion_desired = header[2] & 1 != 0;
            return Err(reply.to_vec().ok());
        };
        let mut reply = Message::new(query.metadata.id, MessageType::Response, query.metadata.op_code);
        reply.metadata.recursion_desired = query.metadata.recursion_desired;
        reply.metadata.checking_disabled = query.metadata.checking_disabled;
        if let Some(edns) = &query.edns {
            reply.edns.insert(Edns::new()).set_max_payload(DATAGRAM_BYTES_MAX).set_dnssec_ok(edns.flags().dnssec_ok);
        }
        if query.queries.len() == 1 {
            reply.queries = std::mem::take(&mut query.queries);
        }
        let refusal = match reply.queries.first() {
            _ if query.metadata.op_code != OpCode::Query => ResponseCode::NotImp,
            _ if query.version() > 0 => ResponseCode::BADVERS,
            None => ResponseCode::FormErr,
            Some(question) if matches!(question.query_type(), RecordType::AXFR | RecordType::IXFR) => {
                ResponseCode::Refused
            }
            Some(question) if !matches!(question.query_class(), DNSClass::IN | DNSClass::ANY) => ResponseCode::Refused,
            Some(question) if !domain.0.zone_of(question.name()) => ResponseCode::Refused,
            Some(question) => {
                let own = question.name().iter().take(question.name().iter().len() - domain.0.iter().len());
                let labels: Vec<_> = own.map(|label| String::from_utf8_lossy(label).to_ascii_lowercase()).collect();
                let (subject, named) = subject::parse(&labels.iter().map(String::as_str).collect::<Vec<_>>());
                let datagram_bytes_max =
                    (protocol == Protocol::Udp).then(|| query.max_payload().min(DATAGRAM_BYTES_MAX).into());
                let datacenter = named.unwrap_or(datacenter).to_owned();
                return Ok(Self { subject, datacenter, domain: domain.0.clone(), reply, datagram_bytes_max });
            }
        };
        reply.metadata.response_code = refusal;
        Err(reply.to_vec().ok())
    }

    /// A SERVFAIL reply, for when the member cannot read the registry. It makes the client ask another member.
    pub fn fail(mut self) -> Option<Vec<u8>> {
        self.reply.metadata.response_code = ResponseCode::ServFail;
        self.reply.to_vec().ok()
    }

    pub fn datacenter(&self) -> &str {
        &self.datacenter
    }

    pub fn is_under(&self, domain: &Domain) -> bool {
        self.domain == domain.0
    }

    /// Says in the reply how old its answer is, if the client takes EDNS options.
    pub fn mark_stale(&mut self, age: Duration) {
        let note = [&STALE_ANSWER.to_be_bytes(), format!("{} s old", age.as_secs()).as_bytes()].concat();
        if let Some(edns) = &mut self.reply.edns {
            edns.options_mut().insert(EdnsOption::Unknown(EXTENDED_ERROR, note));
        }
    }

    pub fn asks_for_name_servers(&self) -> bool {
        self.subject == Subject::Apex && matches!(self.reply.queries[0].query_type(), RecordType::NS | RecordType::ANY)
    }

    /// Builds the reply. `instances` must include all instances of the queried service, or for a node, all whose id is
    /// the node's name. `servers` are the domain's name servers, this one first.
    pub fn answer(
        mut self,
        mut instances: Vec<Instance>,
        servers: &[IpAddr],
        random: &mut impl RandomSource,
    ) -> Option<Vec<u8>> {
        instances.retain(|instance| instance.healthy && instance.datacenter == self.datacenter);
        let has_names_below = instances.iter().any(|instance| self.has_name_below(instance));
        instances.retain(|instance| self.matches_subject(instance));
        random.shuffle(&mut instances);
        let mut targets: Vec<_> = instances.iter().filter_map(host_and_port).collect();
        let kind = self.reply.queries[0].query_type();
        let data = match self.subject {
            Subject::Apex if kind == RecordType::SOA => vec![self.soa_record(servers)],
            Subject::Apex if kind == RecordType::NS => self.name_servers(servers),
            Subject::Apex if kind == RecordType::ANY => {
                [vec![self.soa_record(servers)], self.name_servers(servers)].concat()
            }
            Subject::Address(address) => addresses(&[(Host::Ip(address), 0)], kind),
            Subject::Service { .. } if kind == RecordType::SRV => {
                targets.truncate(INSTANCES_MAX);
                self.srv_records(&targets)
            }
            _ => addresses(&targets, kind),
        };
        // Every TTL is zero, so that no answer is cached, not even a negative one.
        let name = self.reply.queries[0].name().clone();
        self.reply.answers = data.into_iter().map(|data| Record::from_rdata(name.clone(), 0, data)).collect();
        if self.reply.answers.is_empty() {
            self.reply.authorities.push(Record::from_rdata(self.domain.clone(), 0, self.soa_record(servers)));
        }
        if targets.is_empty()
            && !has_names_below
            && !matches!(self.subject, Subject::Apex | Subject::Branch | Subject::Address(_))
        {
            self.reply.metadata.response_code = ResponseCode::NXDomain;
        }
        // A reply for class ANY is never authoritative: RFC 1034, section 3.7.1.
        self.reply.metadata.authoritative = self.reply.queries[0].query_class() == DNSClass::IN;
        self.encode_within_limit()
    }

    fn matches_subject(&self, instance: &Instance) -> bool {
        match &self.subject {
            Subject::Service { tag, .. } => {
                tag.as_ref().is_none_or(|tag| instance.tags.iter().any(|own| own.eq_ignore_ascii_case(tag)))
            }
            Subject::Node(name) => instance.id.eq_ignore_ascii_case(name),
            _ => false,
        }
    }

    /// Whether `instance` has a name below the queried one, since tags and node names can contain dots. The reply must
    /// not be NXDOMAIN then, which resolvers take to mean that nothing is below: RFC 8020.
    fn has_name_below(&self, instance: &Instance) -> bool {
        let ends_in = |name: &str, end: &str| name.to_ascii_lowercase().ends_with(&format!(".{end}"));
        match &self.subject {
            Subject::Service { tag: Some(tag), .. } => instance.tags.iter().any(|own| ends_in(own, tag)),
            Subject::Node(name) => ends_in(&instance.id, name),
            _ => false,
        }
    }

    fn name_for(&self, address: IpAddr) -> Option<Name> {
        name_of(&format!("{}.addr.{}", subject::label_of(address), self.datacenter))?.append_domain(&self.domain).ok()
    }

    fn soa_record(&self, servers: &[IpAddr]) -> RData {
        let primary = servers.first().and_then(|&address| self.name_for(address));
        let [primary, mailbox] =
            [primary, self.domain.prepend_label("hostmaster").ok()].map(|name| name.unwrap_or(self.domain.clone()));
        RData::SOA(SOA::new(primary, mailbox, 1, 3600, 600, 86_400, 0))
    }

    /// Builds the NS records, and adds the servers' addresses to the reply's additional section.
    fn name_servers(&mut self, servers: &[IpAddr]) -> Vec<RData> {
        let distinct = BTreeSet::from_iter(servers).into_iter();
        let named = Vec::from_iter(distinct.filter_map(|&address| Some((self.name_for(address)?, address))));
        self.reply
            .additionals
            .extend(named.iter().map(|(name, address)| Record::from_rdata(name.clone(), 0, (*address).into())));
        named.into_iter().map(|(name, _)| RData::NS(NS(name))).collect()
    }

    /// Builds the SRV records, and adds the targets' addresses to the reply's additional section.
    fn srv_records(&mut self, targets: &[(Host, u16)]) -> Vec<RData> {
        let (mut data, mut seen) = (Vec::new(), BTreeSet::new());
        for &(host, port) in targets.iter().filter(|target| target.1 > 0) {
            let target = match host {
                Host::Ip(address) => self.name_for(address),
                Host::Name(name) => name_of(name),
            };
            let Some(target) = target.filter(|target| seen.insert((target.clone(), port))) else { continue };
            if let Host::Ip(address) = host
                && seen.insert((target.clone(), 0))
            {
                self.reply.additionals.push(Record::from_rdata(target.clone(), 0, address.into()));
            }
            data.push(RData::SRV(SRV::new(1, 1, port, target)));
        }
        data
    }

    /// Encodes the reply within its size limit. Additional records are dropped silently. If answers are dropped too, a
    /// UDP reply is marked truncated, so that the client retries over TCP.
    fn encode_within_limit(mut self) -> Option<Vec<u8>> {
        let Some(bytes_max) = self.datagram_bytes_max else {
            // The encoder drops the records beyond 64 KiB by itself, and sets the flag. A client on TCP cannot retry.
            let mut packet = self.reply.to_vec().ok()?;
            packet[2] &= !TRUNCATED_FLAG;
            return Some(packet);
        };
        loop {
            let (packet, reply) = (self.reply.to_vec().ok()?, &mut self.reply);
            if packet.len() <= bytes_max {
                return Some(packet);
            } else if !std::mem::take(&mut reply.additionals).is_empty() {
                continue;
            } else if reply.answers.is_empty() && reply.authorities.is_empty() {
                return None;
            }
            let fitting = reply.answers.len() * bytes_max / packet.len();
            reply.answers.truncate(fitting);
            reply.authorities.clear();
            reply.metadata.truncation = true;
        }
    }
}

fn host_and_port(instance: &Instance) -> Option<(Host<'_>, u16)> {
    match registry::host_and_port(instance).ok()? {
        (Host::Name("localhost"), port) => Some((Host::Ip(Ipv4Addr::LOCALHOST.into()), port)),
        target => Some(target),
    }
}

/// Builds the A and AAAA records. A CNAME excludes all other records, so it is used only if no instance has an IP.
fn addresses(targets: &[(Host, u16)], kind: RecordType) -> Vec<RData> {
    let ips =
        || targets.iter().filter_map(|target| if let Host::Ip(address) = target.0 { Some(address) } else { None });
    let is_asked_for = |address: &IpAddr| match kind {
        RecordType::A => address.is_ipv4(),
        RecordType::AAAA => address.is_ipv6(),
        kind => kind == RecordType::ANY,
    };
    match targets.first() {
        Some((Host::Name(name), _)) if ips().next().is_none() => {
            name_of(name).map(|name| RData::CNAME(CNAME(name))).into_iter().collect()
        }
        _ => {
            let mut seen = BTreeSet::new();
            ips()
                .filter(is_asked_for)
                .filter(|&address| seen.insert(address))
                .take(INSTANCES_MAX)
                .map(RData::from)
                .collect()
        }
    }
}
