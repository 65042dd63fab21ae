//! Requests for `/v1/agent`.

use serde_json::{Value, json};

use super::filters::{CHECK, SERVICE};
use super::{Generator, Request, object};

/// The ids and names of the services that may have checks. Their tags follow from their ids, since Consul's copy of a
/// service's name and tags in a check goes out of date.
pub const SERVICES: [(&str, &str); 4] = [("web", "web"), ("web2", "web"), ("web3", "Web"), ("db/1", "db")];
/// The service that changes its name and tags, and never has a check.
pub const CHANGING: &str = "changing";
pub const NAMES: [&str; 5] = ["web", "Web", "db", "consul", "none"];
/// The services that get maintenance. They never replace their checks, which in Consul would end it.
const MAINTAINED: [&str; 2] = ["web2", "db/1"];
const CHECKS: [&str; 10] = [
    "disk",
    "disk",
    "load",
    "service:web",
    "service:web",
    "service:web2",
    "service:web3",
    "service:db/1",
    "service:web:1",
    "service:db/1:2",
];
/// The ids of the checks that have a probe begin with this.
pub const PROBE: &str = "probe";

pub fn tags_of(id: &str) -> Value {
    match id {
        "web" => json!(["v1", "Blue"]),
        "web2" => json!(["v2", "blue"]),
        "db/1" => json!(["v1"]),
        _ => json!(null),
    }
}

impl Generator {
    /// A service, with its name in `name_field`, and its id if it may have checks.
    pub(super) fn service(&mut self, name_field: &str) -> (Value, Option<&'static str>) {
        let (id, name) = if self.one_in(5) { (CHANGING, self.pick(&["web", "db"])) } else { self.pick(&SERVICES) };
        let tags =
            if id == CHANGING { self.sometimes(2, &[json!(["v1"]), json!(["x", "x", "V2"])]) } else { tags_of(id) };
        let bad = [
            ("Address", json!("0.0.0.0")),
            ("Meta", json!({"a b": "c"})),
            ("Meta", json!({"consul-a": "b"})),
            ("Port", json!("80")),
        ];
        let weights = [
            json!({"Passing": 3, "Warning": 0}),
            json!({"passing": 5, "warning": 2}),
            json!({"Passing": 1, "Warning": 1}),
        ];
        let fields = object([
            ("ID", if id == name { json!(null) } else { json!(id) }),
            (name_field, json!(name)),
            ("Tags", tags),
            ("Address", self.sometimes(2, &[json!("10.0.0.1"), json!("fd00::1"), json!("host.test")])),
            ("Port", self.pick(&[json!(80), json!(80), json!(8080), json!(null)])),
            ("Meta", self.sometimes(3, &[json!({"env": "prod"}), json!({"env": "test", "a-b": ""})])),
            ("TaggedAddresses", self.sometimes(8, &[json!({"wan": {"Address": "192.0.2.1", "Port": 443}})])),
            ("Weights", self.sometimes(6, &weights)),
            // With other tags, Consul's agent would write the service again at a random time.
            ("EnableTagOverride", self.sometimes(3, &[json!(id == "web")])),
            self.mistake(12, &bad),
        ]);
        (fields, (id != CHANGING).then_some(id))
    }

    fn service_id(&mut self) -> &'static str {
        self.pick(&SERVICES).0
    }

    /// A check, whose id is in `id_field` if it has a probe.
    fn check(&mut self, id_field: &str, service_id: &str) -> Value {
        let address = self.closed_address;
        match self.below(12) {
            0 if self.may_err() => self.pick(&[
                json!({"Notes": "of no kind"}),
                json!({"TTL": "1h", "Interval": "1h"}),
                json!({"TCP": address}),
                json!({"TTL": "60"}),
                json!({"TTL": "1h", "Status": "fine"}),
            ]),
            1 | 2 => {
                let (kind, target) = self.pick(&[
                    ("TCP", json!(address)),
                    ("GRPC", json!(address)),
                    ("HTTP", json!(format!("http://{address}/"))),
                ]);
                json!({ id_field: format!("{PROBE}:{service_id}:{kind}"), kind: target, "Interval": "1h" })
            }
            _ => object([
                (self.pick(&["TTL", "ttl"]), json!("1h")),
                (
                    "Status",
                    self.sometimes(2, &["passing", "passing", "warning", "critical"].map(|status| json!(status))),
                ),
                ("Notes", self.sometimes(5, &[json!("a note")])),
                (
                    self.pick(&["DeregisterCriticalServiceAfter", "deregister_critical_service_after"]),
                    json!((service_id == "web").then_some("2h")),
                ),
            ]),
        }
    }

    pub fn register_service(&mut self) -> Request {
        self.has_erred = false;
        let (mut fields, id) = self.service("Name");
        match (id, self.below(20)) {
            (_, 0) if self.may_err() => fields["Name"] = json!(""),
            (_, 1) if self.may_err() => {
                fields["Weights"] =
                    self.pick(&[json!({}), json!({"Passing": 1, "Warning": -1}), json!({"Passing": 65536})])
            }
            (_, 2) => fields["Check"] = json!({}),
            (Some(id), 3..13) => fields["Check"] = self.check("CheckID", id),
            (Some(id), 13..16) => {
                fields["Checks"] = json!([self.check("CheckID", id), {"TTL": "1h", "Name": "second"}])
            }
            _ => {}
        }
        let replaces = self.one_in(3) && !id.is_some_and(|id| MAINTAINED.contains(&id));
        Request::put(
            if replaces { "agent/service/register?replace-existing-checks" } else { "agent/service/register" },
            fields,
        )
    }

    /// Removes a check and registers it anew. Registered over the old one, it could be critical in Consul for a moment.
    pub fn register_check(&mut self) -> [Request; 2] {
        let (name, service_id) = self.pick(&[("disk", ""), ("disk", ""), ("load", "web"), ("load", "db/1"), ("", "")]);
        self.has_erred = name.is_empty();
        let mut fields = self.check("ID", service_id);
        // A probe of the whole node would keep every instance critical for the rest of the run.
        let service_id = if service_id.is_empty() && fields.get("ID").is_some() { "none" } else { service_id };
        (fields["Name"], fields["ServiceID"]) = (json!(name), json!(service_id));
        let id = Some(name).filter(|name| !name.is_empty()).unwrap_or("none");
        [Request::put(format!("agent/check/deregister/{id}"), ""), Request::put("agent/check/register", fields)]
    }

    pub fn update_check(&mut self) -> Request {
        let id = if self.one_in(15) { self.pick(&["probe:web:TCP", "_node_maintenance"]) } else { self.pick(&CHECKS) };
        // Consul stops holding back the output of a check whose service is registered again.
        let output = if id.starts_with("service:") { "" } else { self.pick(&["", "up", "down"]) };
        if self.one_in(3) {
            let status = self.pick(&["passing", "passing", "passing", "warning", "critical", "fine"]);
            return Request::put(format!("agent/check/update/{id}"), json!({"Status": status, "Output": output}));
        }
        Request::put(
            format!("agent/check/{}/{id}?note={output}", self.pick(&["pass", "pass", "pass", "warn", "fail"])),
            "",
        )
    }

    pub fn deregister_on_agent(&mut self) -> Request {
        let path = match self.below(7) {
            0..3 => format!("service/deregister/{}", self.service_id()),
            3 => format!("service/deregister/{CHANGING}"),
            _ => format!("check/deregister/{}", self.pick(&CHECKS)),
        };
        Request::put(format!("agent/{path}"), "")
    }

    pub fn maintenance(&mut self) -> Request {
        let route = if self.one_in(2) {
            "maintenance".to_owned()
        } else {
            format!("service/maintenance/{}", self.pick(&MAINTAINED))
        };
        let query = match self.below(12) {
            0 => self.pick(&["", "enable=maybe"]),
            1..5 => self.pick(&["enable=true", "enable=1&reason=first", "enable=true&reason=second"]),
            _ => "enable=false",
        };
        Request::put(format!("agent/{route}?{query}"), "")
    }

    pub fn read_agent(&mut self) -> Request {
        let format = self.sometimes(4, &["?format=text"]);
        Request::get(match self.below(8) {
            0 | 1 => format!("agent/services?{}", self.filter(SERVICE)),
            2 | 3 => format!("agent/checks?{}", self.filter(CHECK)),
            4 => format!("agent/service/{}", self.service_id()),
            5 | 6 => format!("agent/health/service/id/{}{format}", self.service_id()),
            // If one instance is critical and another in maintenance, Consul's text names either.
            _ if format.is_empty() => format!("agent/health/service/name/{}", self.pick(&NAMES)),
            _ => format!("agent/health/service/name/{}{format}", self.pick(&NAMES[1..])),
        })
    }
}
