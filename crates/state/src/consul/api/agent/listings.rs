//! The services and checks that were registered through the node's `/v1/agent`.

use serde::Serialize;
use serde_json::json;

use crate::auth::Right;
use crate::consul::api::catalog::check_record::{ShownCheck, name_of};
use crate::consul::api::catalog::records::ServiceFields;
use crate::consul::api::catalog::selection::{Selection, readable_checks, readable_services};
use crate::consul::api::{Call, Plan, reply};
use crate::consul::catalog::NodeEntry;
use crate::consul::{NODE_MAINTENANCE, Refusal, Rights, SERVICE_MAINTENANCE_PREFIX, View};
use crate::proto::consul::{Check, Header, HttpResponse, Scope, Service, Status};

#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
struct ShownService<'a> {
    #[serde(flatten)]
    fields: ServiceFields<'a>,
    #[serde(skip_serializing_if = "Option::is_none")]
    content_hash: Option<&'a str>,
    datacenter: &'a str,
}

impl<'a> ShownService<'a> {
    fn of(entry: &'a NodeEntry, service: &'a Service) -> Self {
        Self { fields: ServiceFields::of(service), content_hash: None, datacenter: &entry.node().datacenter }
    }
}

#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
struct ShownHealth<'a> {
    aggregated_status: &'static str,
    service: ShownService<'a>,
    checks: Vec<ShownCheck<'a>>,
    #[serde(skip)]
    http_status: u32,
}

impl<'a> ShownHealth<'a> {
    fn of(entry: &'a NodeEntry, service: &'a Service) -> Self {
        let checks = || entry.checks_of(&service.id).chain(entry.checks_of("")).filter(|check| check.by_agent);
        let is_maintenance =
            |check: &Check| check.id == NODE_MAINTENANCE || check.id.starts_with(SERVICE_MAINTENANCE_PREFIX);
        let (http_status, aggregated_status) = match checks().map(Check::status).min().unwrap_or(Status::Passing) {
            _ if checks().any(is_maintenance) => (503, "maintenance"),
            status @ Status::Critical => (503, name_of(status)),
            status @ Status::Warning => (429, name_of(status)),
            status @ Status::Passing => (200, name_of(status)),
        };
        let checks = checks().map(|check| ShownCheck::on_agent(entry, check)).collect();
        Self { aggregated_status, service: ShownService::of(entry, service), checks, http_status }
    }

    /// Gives a response this health's status. Without `json`, the body is the name of the status.
    fn answer(&self, json: Option<HttpResponse>) -> HttpResponse {
        let headers = vec![Header { name: "x-consul-reason".to_owned(), value: self.aggregated_status.to_owned() }];
        HttpResponse {
            status: self.http_status,
            headers,
            ..json.unwrap_or_else(|| reply::text(200, self.aggregated_status))
        }
    }
}

fn own_scope(call: &Call) -> Scope {
    let node = call.surroundings.node();
    Scope::node(&node.datacenter, &node.name)
}

fn read_own_node(
    call: &Call,
    render: impl Fn(Option<&NodeEntry>, &Rights) -> Result<HttpResponse, Refusal> + Send + Sync + 'static,
) -> Plan {
    let scope = own_scope(call);
    Plan::read_without_index(scope.clone(), move |view, rights| render(node_of(view, &scope), rights))
}

fn node_of<'a>(view: &'a View, scope: &Scope) -> Option<&'a NodeEntry> {
    view.catalog().node(&scope.datacenter, &scope.name)
}

/// The service with this id. It is refused if the caller may not read it.
fn find<'a>(
    entry: Option<&'a NodeEntry>,
    id: &str,
    rights: &Rights,
) -> Result<Option<(&'a NodeEntry, &'a Service)>, Refusal> {
    match entry.and_then(|entry| Some((entry, entry.service(id).filter(|service| service.by_agent)?))) {
        Some((_, service)) if !rights.to_service(Right::Read, &service.name) => Err(Refusal::denied()),
        found => Ok(found),
    }
}

pub fn services(call: &Call) -> Result<Plan, Refusal> {
    let selection = Selection::of(call, ServiceFields::SHAPE)?;
    Ok(read_own_node(call, move |entry, rights| {
        let services = entry.into_iter().flat_map(|entry| {
            let own = readable_services(entry, rights).filter(|service| service.by_agent);
            own.map(move |service| (&*service.id, ShownService::of(entry, service)))
        });
        reply::object(services.filter(|(_, service)| selection.accepts(service)), selection.bytes_max)
    }))
}

pub fn checks(call: &Call) -> Result<Plan, Refusal> {
    let selection = Selection::of(call, ShownCheck::SHAPE)?;
    Ok(read_own_node(call, move |entry, rights| {
        let checks = entry.into_iter().flat_map(|entry| {
            let own = readable_checks(entry, rights).filter(|check| check.by_agent);
            own.map(move |check| (&*check.id, ShownCheck::on_agent(entry, check)))
        });
        reply::object(checks.filter(|(_, check)| selection.accepts(check)), selection.bytes_max)
    }))
}

/// Shows one service. Clients block on it with `?hash=`, so its `ContentHash` is the node's index in hexadecimal.
pub fn service(call: &Call, id: String) -> Plan {
    let scope = own_scope(call);
    Plan::read(scope.clone(), move |view, rights| {
        let Some((entry, service)) = find(node_of(view, &scope), &id, rights)? else {
            return Ok(reply::text(404, format!("unknown service ID: {id}")));
        };
        let hash = format!("{:x}", view.index_of(&scope));
        let response = reply::json(&ShownService { content_hash: Some(&hash), ..ShownService::of(entry, service) });
        Ok(HttpResponse { headers: vec![Header { name: "x-consul-contenthash".to_owned(), value: hash }], ..response })
    })
}

pub fn health_by_id(call: &Call, id: String) -> Plan {
    let is_json = call.query.get("format") != Some("text");
    read_own_node(call, move |entry, rights| {
        Ok(match find(entry, &id, rights)?.map(|(entry, service)| ShownHealth::of(entry, service)) {
            Some(health) => health.answer(is_json.then(|| reply::json(&health))),
            None if is_json => {
                let unknown = json!({ "AggregatedStatus": "critical", "Service": null, "Checks": null });
                HttpResponse { status: 404, ..reply::json(&unknown) }
            }
            None => reply::text(404, format!("ServiceId {id} not found")),
        })
    })
}

/// Answers with the worst health among the instances of a service. As in Consul, the name matches only in its own case.
pub fn health_by_name(call: &Call, name: String) -> Plan {
    let (is_json, bytes_max) = (call.query.get("format") != Some("text"), call.surroundings.response_bytes_max());
    read_own_node(call, move |entry, rights| {
        if !rights.to_service(Right::Read, &name) {
            return Err(Refusal::denied());
        }
        let all = || {
            entry.into_iter().flat_map(|entry| {
                let own = entry.services().filter(|service| service.by_agent && service.name == name);
                own.map(move |service| ShownHealth::of(entry, service))
            })
        };
        let json = is_json.then(|| reply::list(all(), bytes_max)).transpose()?;
        Ok(match (all().max_by_key(|health| (health.http_status, health.aggregated_status)), json) {
            (Some(worst), json) => worst.answer(json),
            (None, Some(json)) => HttpResponse { status: 404, ..json },
            (None, None) => reply::text(404, format!("ServiceName {name} Not Found")),
        })
    })
}
