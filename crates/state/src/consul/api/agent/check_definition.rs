//! Reads and checks the definition of a check that a node is to run.

use std::collections::BTreeMap;
use std::time::Duration;

use http::{HeaderName, HeaderValue, Method, Uri};

use crate::consul::Refusal;
use crate::consul::api::json::Fields;
use crate::proto::consul::probe::Kind;
use crate::proto::consul::{Check, Header, Probe};

/// As in Consul, a shorter interval or time until deregistration is raised to these.
const INTERVAL_MIN: Duration = Duration::from_secs(1);
const DEREGISTER_AFTER_MIN: Duration = Duration::from_secs(60);
const INTERVAL_MAX: Duration = Duration::from_secs(365 * 24 * 3600);
const TIMEOUT_DEFAULT: Duration = Duration::from_secs(10);
const TIMEOUT_MAX: Duration = Duration::from_secs(600);
const TARGET_BYTES_MAX: usize = 4 << 10;
const HEADERS_MAX: usize = 64;
/// The names and values of all headers, together.
const HEADER_BYTES_MAX: usize = 16 << 10;
const BODY_BYTES_MAX: usize = 16 << 10;

/// The fields that ask for a check that runs a command. Whoever can reach the port could then run anything.
const COMMAND_FIELDS: [&str; 5] = ["Args", "ScriptArgs", "Script", "DockerContainerID", "OSService"];
/// The fields that ask for another kind of check that is not run.
const UNSERVED_FIELDS: [&str; 4] = ["AliasNode", "AliasService", "UDP", "H2PING"];

/// A check as the request has it, not yet checked.
#[derive(Default, PartialEq)]
pub struct Definition {
    id: String,
    pub name: String,
    pub status: String,
    notes: String,
    ttl: Duration,
    interval: Duration,
    timeout: Duration,
    deregister_after: Duration,
    /// It lacks its times. Its target is empty if the check has no probe.
    probe: Probe,
}

impl Definition {
    pub fn of(fields: &Fields, id_field: &str) -> Result<Self, Refusal> {
        let is_set = |name: &&str| {
            fields.get(name).is_some_and(|value| value != "" && value.as_array().is_none_or(|list| !list.is_empty()))
        };
        if let Some(name) = COMMAND_FIELDS.into_iter().find(is_set) {
            return Err(invalid(format!(
                "Quorate runs no commands for checks, so it refuses {name}; use TTL, HTTP, TCP or GRPC"
            )));
        }
        if let Some(name) = UNSERVED_FIELDS.into_iter().find(is_set) {
            return Err(invalid(format!("Quorate does not run {name} checks; use TTL, HTTP, TCP or GRPC")));
        }
        let duration = |name| fields.duration(name).map(Option::unwrap_or_default);
        Ok(Self {
            id: fields.text(id_field)?,
            name: fields.text("Name")?,
            status: fields.text("Status")?,
            notes: fields.text("Notes")?,
            ttl: duration("TTL")?,
            interval: duration("Interval")?,
            timeout: duration("Timeout")?,
            deregister_after: duration("DeregisterCriticalServiceAfter")?,
            probe: probe_of(fields)?,
        })
    }

    /// The check, which is critical. It gets `id` and `name` unless the definition has its own.
    pub fn check(&self, id: String, name: String, service_id: String) -> Result<Check, Refusal> {
        let has_probe = !self.probe.target.is_empty();
        if !self.interval.is_zero() && !self.ttl.is_zero() {
            return Err(invalid("Interval and TTL cannot both be specified"));
        } else if has_probe && self.interval.is_zero() {
            return Err(invalid("Interval must be > 0 for HTTP, TCP and gRPC checks"));
        } else if !has_probe && self.ttl.is_zero() {
            return Err(invalid("TTL must be > 0 for TTL checks"));
        }
        let is_removed = !self.deregister_after.is_zero() && !service_id.is_empty();
        Ok(Check {
            id: if self.id.is_empty() { id } else { self.id.clone() },
            name: if self.name.is_empty() { name } else { self.name.clone() },
            service_id,
            notes: self.notes.clone(),
            ttl_ms: millis(self.ttl),
            probe: has_probe.then(|| self.checked_probe()).transpose().map_err(invalid)?,
            deregister_after_ms: if is_removed { millis(self.deregister_after.max(DEREGISTER_AFTER_MIN)) } else { 0 },
            by_agent: true,
            ..Check::default()
        })
    }

    fn checked_probe(&self) -> Result<Probe, String> {
        if self.interval > INTERVAL_MAX {
            return Err(format!("Interval is at most {}h", INTERVAL_MAX.as_secs() / 3600));
        } else if self.timeout > TIMEOUT_MAX {
            return Err(format!("Timeout is at most {}s", TIMEOUT_MAX.as_secs()));
        } else if self.probe.target.len() > TARGET_BYTES_MAX {
            return Err(format!("its URL or address is longer than {TARGET_BYTES_MAX} bytes"));
        }
        let target = &*self.probe.target;
        match self.probe.kind() {
            Kind::Http => check_request(&self.probe)?,
            Kind::Tcp if !is_address(target) => return Err("TCP must have the form host:port".into()),
            Kind::Grpc if !target.split('/').next().is_some_and(is_address) => {
                return Err("GRPC must have the form host:port or host:port/service".into());
            }
            Kind::Tcp | Kind::Grpc => {}
        }
        let timeout = if self.timeout.is_zero() { TIMEOUT_DEFAULT } else { self.timeout };
        Ok(Probe {
            interval_ms: millis(self.interval.max(INTERVAL_MIN)),
            timeout_ms: millis(timeout),
            ..self.probe.clone()
        })
    }
}

fn invalid(cause: impl std::fmt::Display) -> Refusal {
    Refusal::bad(format!("Invalid check: {cause}"))
}

fn millis(duration: Duration) -> u64 {
    duration.as_nanos().div_ceil(1_000_000) as u64
}

/// If several kinds of probe are named, the first of HTTP, TCP and gRPC counts.
fn probe_of(fields: &Fields) -> Result<Probe, Refusal> {
    let (url, tcp, grpc) = (fields.text("HTTP")?, fields.text("TCP")?, fields.text("GRPC")?);
    let of_kind = if !url.is_empty() {
        let headers = fields.value::<BTreeMap<String, Vec<String>>>("Header")?;
        if headers.values().map(Vec::len).sum::<usize>() > HEADERS_MAX {
            return Err(invalid(format!("it has more than {HEADERS_MAX} headers")));
        }
        let pairs = headers.iter().flat_map(|(name, values)| values.iter().map(move |value| (name, value)));
        if pairs.clone().map(|(name, value)| name.len() + value.len()).sum::<usize>() > HEADER_BYTES_MAX {
            return Err(invalid(format!("its headers take more than {HEADER_BYTES_MAX} bytes")));
        }
        Probe {
            kind: Kind::Http.into(),
            target: url,
            method: fields.text("Method")?,
            headers: pairs.map(|(name, value)| Header { name: name.clone(), value: value.clone() }).collect(),
            body: fields.text("Body")?,
            disable_redirects: fields.value("DisableRedirects")?,
            ..Probe::default()
        }
    } else if !tcp.is_empty() {
        Probe { kind: Kind::Tcp.into(), target: tcp, use_tls: fields.value("TCPUseTLS")?, ..Probe::default() }
    } else if !grpc.is_empty() {
        Probe { kind: Kind::Grpc.into(), target: grpc, use_tls: fields.value("GRPCUseTLS")?, ..Probe::default() }
    } else {
        return Ok(Probe::default());
    };
    Ok(Probe {
        tls_skip_verify: fields.value("TLSSkipVerify")?,
        tls_server_name: fields.text("TLSServerName")?,
        successes_before_passing: fields.value("SuccessBeforePassing")?,
        failures_before_critical: fields.value("FailuresBeforeCritical")?,
        ..of_kind
    })
}

/// The errors repeat neither the URL nor a header's value, which may hold credentials.
fn check_request(Probe { target, method, headers, body, .. }: &Probe) -> Result<(), String> {
    let is_malformed =
        |header: &&Header| HeaderName::try_from(&header.name).is_err() || HeaderValue::try_from(&header.value).is_err();
    if !target.parse::<Uri>().is_ok_and(|url| matches!(url.scheme_str(), Some("http" | "https"))) {
        Err("HTTP must be a URL that begins with http:// or https://".into())
    } else if !method.is_empty() && Method::try_from(method.as_str()).is_err() {
        Err(format!("{method:?} is no HTTP method"))
    } else if let Some(header) = headers.iter().find(is_malformed) {
        Err(format!("the header {:?} has a character that HTTP does not allow", header.name))
    } else if body.len() > BODY_BYTES_MAX {
        Err(format!("its Body is longer than {BODY_BYTES_MAX} bytes"))
    } else {
        Ok(())
    }
}

/// As in Consul, the host may be empty, which means the node itself.
fn is_address(text: &str) -> bool {
    let is_host = |host: &str| host.bytes().all(|byte| byte.is_ascii_graphic() && !b"/@".contains(&byte));
    text.rsplit_once(':').is_some_and(|(host, port)| is_host(host) && port.parse::<u16>().is_ok())
}
