//! `/health`, `/livez`, `/readyz` and `/version`, in the forms that etcd gives them.

use http::StatusCode;
use quorate_host::listener::Response;
use quorate_host::runtime::Tokio;
use quorate_node::cluster::health::Check;
use quorate_node::{ETCD_VERSION, Node};
use quorate_state::proto::etcd::AlarmType;
use serde_json::json;

use super::{Query, not_found, reply};

pub async fn health(node: &Node<Tokio>, query: Query<'_>) -> Response {
    let serializable = query.values("serializable").any(|value| value == "true");
    let excused: Vec<_> = query.values("exclude").filter_map(|name| AlarmType::from_str_name(&name)).collect();
    verdict(node.health.check_health(serializable, &excused).await)
}

pub fn verdict(outcome: Result<(), impl ToString>) -> Response {
    let (status, health, reason) = match outcome {
        Ok(()) => (StatusCode::OK, "true", String::new()),
        Err(unhealthy) => (StatusCode::SERVICE_UNAVAILABLE, "false", unhealthy.to_string()),
    };
    reply::json(status, &json!({ "health": health, "reason": reason }))
}

/// Runs the checks that the query does not exclude, or `only` the one that the path names.
pub async fn checks(node: &Node<Tokio>, all: &[(&str, Check)], only: Option<&str>, query: Query<'_>) -> Response {
    if only.is_some_and(|only| all.iter().all(|&(name, _)| name != only)) {
        return not_found();
    }
    let (mut report, mut passed) = (String::new(), true);
    for &(name, check) in all {
        if only.is_some_and(|only| only != name) || query.values("exclude").any(|excluded| excluded == name) {
            continue;
        }
        let outcome = node.health.check(check).await;
        passed &= outcome.is_ok();
        report += &match outcome {
            Ok(()) => format!("[+]{name} ok\n"),
            Err(unhealthy) => format!("[-]{name} failed: {unhealthy}\n"),
        };
    }
    match (passed, query.values("verbose").next()) {
        (false, _) => reply::text(StatusCode::SERVICE_UNAVAILABLE, report),
        (true, Some(_)) => reply::text(StatusCode::OK, report + "ok\n"),
        (true, None) => reply::text(StatusCode::OK, "ok\n"),
    }
}

pub fn version() -> Response {
    let (api, own) = (ETCD_VERSION, env!("CARGO_PKG_VERSION"));
    reply::json(StatusCode::OK, &json!({ "etcdserver": api, "etcdcluster": api, "storage": api, "quorate": own }))
}
