//! Requests for `/v1/catalog` and `/v1/health`. None writes to the servers' own node, where Consul would undo it.

use serde_json::{Value, json};

use super::agent::{CHANGING, NAMES, SERVICES};
use super::filters::{CHECK, HEALTH, INSTANCE, NODE, SERVICE};
use super::{Generator, NODES, Request, object};

impl Generator {
    pub fn register_in_catalog(&mut self) -> Request {
        self.has_erred = false;
        let node = self.pick(&NODES[1..]);
        let (service, service_id) = if self.one_in(4) { (json!(null), None) } else { self.service("Service") };
        let bad = [("Node", json!("")), ("Address", json!("")), ("ID", json!("1")), ("Datacenter", json!("nowhere"))];
        let fields = object([
            ("Node", json!(node)),
            ("ID", if node == "a1" { json!("11111111-2222-3333-4444-555555555555") } else { json!(null) }),
            ("Address", json!(self.pick(&["10.1.0.1", "10.1.0.1", "10.1.0.1", "node.test"]))),
            ("Datacenter", self.sometimes(4, &[json!("dc1")])),
            ("TaggedAddresses", self.sometimes(6, &[json!({"wan": "192.0.2.9"})])),
            (
                "NodeMeta",
                self.sometimes(2, &[json!({"rack": "r1"}), json!({"rack": "r2", "url": "a:b"}), json!({"rack": ""})]),
            ),
            ("SkipNodeUpdate", self.sometimes(4, &[json!(true)])),
            ("Service", service),
            ("Check", if self.one_in(2) { self.external_check(service_id) } else { json!(null) }),
            ("Checks", if self.one_in(5) { json!([self.external_check(None)]) } else { json!(null) }),
            self.mistake(15, &bad),
        ]);
        Request::put("catalog/register", fields)
    }

    fn external_check(&mut self, service_id: Option<&'static str>) -> Value {
        let service_id = service_id.or_else(|| self.mistake(4, &[Some("web")]));
        let definitions = [
            json!({"HTTP": "http://host.test/", "Interval": "90s", "Timeout": "1500ms", "Header": {"a": ["b"]}}),
            json!({"TCP": "host.test:1", "Interval": "250ms", "DeregisterCriticalServiceAfter": "2h"}),
        ];
        object([
            ("CheckID", json!(service_id.map(|id| format!("service:{id}")))),
            ("Name", json!("ping")),
            ("Node", self.mistake(25, &[json!("other")])),
            ("ServiceID", json!(service_id)),
            ("Status", json!(self.pick(&["passing", "passing", "passing", "warning", "critical", ""]))),
            ("Output", self.sometimes(3, &[json!("up")])),
            ("Notes", self.sometimes(6, &[json!("a note")])),
            ("Definition", self.sometimes(5, &definitions)),
        ])
    }

    pub fn deregister_in_catalog(&mut self) -> Request {
        let fields = object([
            ("Node", json!(if self.one_in(20) { "" } else { self.pick(&NODES[1..]) })),
            (
                "ServiceID",
                self.sometimes(2, &[SERVICES[0].0, SERVICES[1].0, SERVICES[3].0, CHANGING].map(|id| json!(id))),
            ),
            ("CheckID", self.sometimes(2, &[json!("ping"), json!("service:web")])),
        ]);
        Request::put("catalog/deregister", fields)
    }

    fn node(&mut self) -> &'static str {
        if self.one_in(5) { self.pick(&["A1", "n2", "nowhere"]) } else { self.pick(&NODES) }
    }

    fn node_meta(&mut self) -> &'static str {
        self.sometimes(5, &["&node-meta=rack:r1", "&node-meta=rack", "&node-meta=rack:r2&node-meta=url:a:b"])
    }

    fn tags(&mut self) -> &'static str {
        self.sometimes(3, &["&tag=v1", "&tag=BLUE", "&tag=blue&tag=v2", "&tag=none", "&tag="])
    }

    pub fn read_catalog(&mut self) -> Request {
        Request::get(match self.below(6) {
            0 => format!("catalog/nodes?{}{}", self.filter(NODE), self.node_meta()),
            1 => format!("catalog/services?{}", self.node_meta()),
            2 => format!("catalog/node/{}?{}", self.node(), self.filter(SERVICE)),
            3 => format!("catalog/node-services/{}?{}", self.node(), self.filter(SERVICE)),
            _ => format!(
                "catalog/service/{}?{}{}{}",
                self.pick(&NAMES),
                self.filter(INSTANCE),
                self.tags(),
                self.node_meta()
            ),
        })
    }

    pub fn read_health(&mut self) -> Request {
        let (name, meta) = (self.pick(&NAMES), self.node_meta());
        Request::get(match self.below(6) {
            0 => format!("health/node/{}?{}", self.node(), self.filter(CHECK)),
            1 => format!("health/checks/{name}?{}{meta}", self.filter(CHECK)),
            2 => {
                let state = self.pick(&["any", "passing", "warning", "critical", "unknown"]);
                format!("health/state/{state}?{}{meta}", self.filter(CHECK))
            }
            _ => {
                let passing =
                    self.sometimes(2, &["&passing", "&passing=true", "&passing=1", "&passing=false", "&passing=no"]);
                format!("health/service/{name}?{}{}{meta}{passing}", self.filter(HEALTH), self.tags())
            }
        })
    }
}
