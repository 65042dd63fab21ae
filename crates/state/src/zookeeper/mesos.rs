//! The election of Mesos masters: sequence nodes under one path, of which the lowest leads.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use bytes::Bytes;
use prost::Message;
use serde::Deserialize;

use super::master::Master;
use crate::locks::detector::{Contender, Standing};

const JSON_LABEL: &str = "json.info_";
const PROTOBUF_LABEL: &str = "info_";
const DEFAULT_PORT: u16 = 5050;

#[derive(Message, Deserialize)]
#[serde(default)]
struct Info {
    #[prost(string, tag = "1")]
    id: String,
    #[prost(uint32, optional, tag = "2")]
    ip: Option<u32>,
    #[prost(uint32, optional, tag = "3")]
    port: Option<u32>,
    #[prost(string, optional, tag = "4")]
    pid: Option<String>,
    #[prost(string, optional, tag = "5")]
    hostname: Option<String>,
    #[prost(string, optional, tag = "6")]
    version: Option<String>,
    #[prost(message, optional, tag = "7")]
    address: Option<Address>,
}

#[derive(Message, Deserialize)]
#[serde(default)]
struct Address {
    #[prost(string, optional, tag = "1")]
    hostname: Option<String>,
    #[prost(string, optional, tag = "2")]
    ip: Option<String>,
    #[prost(uint32, optional, tag = "3")]
    port: Option<u32>,
}

impl Info {
    fn into_master(self) -> Result<Master, &'static str> {
        let address = self.address.unwrap_or_default();
        let in_pid = self.pid.as_ref().and_then(|pid| pid.rsplit_once('@')?.1.rsplit_once(':')?.0.parse().ok());
        // The numeric `ip` is the last resort, since writers disagree on its byte order. This is that of Mesos on x86.
        let in_number = self.ip.filter(|&ip| ip != 0).map(|ip| Ipv4Addr::from(ip.to_le_bytes()).into());
        let ip = address.ip.and_then(|ip| ip.parse().ok()).or(in_pid).or(in_number);
        let hostname = address.hostname.into_iter().chain(self.hostname).find(|name| !name.is_empty());
        let port =
            address.port.or(self.port).map_or(Ok(DEFAULT_PORT), u16::try_from).map_err(|_| "its port is invalid")?;
        match (self.id.is_empty(), ip.is_none() && hostname.is_none()) {
            (true, _) => Err("it has no id"),
            (_, true) => Err("it has no address"),
            _ => Ok(Master { id: self.id, hostname, ip, port, pid: self.pid, version: self.version }),
        }
    }
}

/// What a child's name says about its part in the election.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Name {
    Contender {
        sequence: i64,
        is_json: bool,
    },
    /// The name has a contender's prefix, but no valid sequence number.
    Malformed,
    /// A child that is not part of the election, such as `log_replicas`.
    Other,
}

impl Name {
    pub fn of(child: &str) -> Self {
        let Some(digits) = child.strip_prefix(JSON_LABEL).or_else(|| child.strip_prefix(PROTOBUF_LABEL)) else {
            return Self::Other;
        };
        let sequence = digits.parse().ok().filter(|_| digits.bytes().all(|byte| byte.is_ascii_digit()));
        sequence
            .map_or(Self::Malformed, |sequence| Self::Contender { sequence, is_json: child.starts_with(JSON_LABEL) })
    }
}

/// The state of the election, from each child's name and data. Also returns the errors of unreadable children, by name.
/// Those keep their position, since the next in line is not the leader.
pub fn standing(children: &BTreeMap<String, Bytes>) -> (Standing, BTreeMap<String, String>) {
    let (mut nodes, mut faults) = (Vec::new(), BTreeMap::new());
    for (name, data) in children {
        let Name::Contender { sequence, is_json } = Name::of(name) else { continue };
        let info = if is_json {
            serde_json::from_slice(data).map_err(|error| format!("its JSON is no MasterInfo: {error}"))
        } else {
            Info::decode(data.clone()).map_err(|_| "its data is no MasterInfo".to_owned())
        };
        let master = info.and_then(|info: Info| Ok(info.into_master()?));
        let master = master.map_err(|fault| faults.insert(name.clone(), fault)).ok();
        nodes.push((Contender { key: name.clone().into(), value: data.clone(), token: sequence, master }, is_json));
    }
    nodes.sort_by_key(|(contender, _)| contender.token);
    let mut contenders = Vec::<Contender>::new();
    for (node, is_json) in nodes {
        let id_of = |contender: &Contender| contender.master.as_ref().map(|master| master.id.clone());
        match contenders.iter_mut().find(|earlier| node.master.is_some() && id_of(earlier) == id_of(&node)) {
            Some(twin) if is_json => *twin = Contender { token: twin.token, ..node },
            Some(_) => {}
            None => contenders.push(node),
        }
    }
    (Standing::in_order(contenders), faults)
}
