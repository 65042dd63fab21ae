//! `/v1/agent`, which is about the node that took the request, whatever `?dc=` says.

mod check_definition;
mod listings;
mod members;
#[cfg(test)]
mod tests;
mod writes;

use super::catalog::selection::subject;
use super::{Call, Plan, unserved};
use crate::consul::Refusal;
use crate::proto::consul::Status;

pub fn plan(call: &Call, path: &[&str]) -> Result<Plan, Refusal> {
    let get = |plan: &dyn Fn() -> Result<Plan, Refusal>| call.allow(&["GET"]).and_then(|()| plan());
    let put = |plan: &dyn Fn() -> Result<Plan, Refusal>| call.allow(&["PUT"]).and_then(|()| plan());
    let note = call.query.get("note").unwrap_or_default();
    let set = |id: &[&str], status| put(&|| Ok(writes::set_status(call, id.join("/"), status, note)));
    match path {
        ["self"] => get(&|| Ok(members::own(call))),
        ["members"] => get(&|| Ok(members::list(call))),
        ["services"] => listings::services(call),
        ["checks"] => listings::checks(call),
        ["health", "service", "id", id @ ..] => get(&|| Ok(listings::health_by_id(call, subject(id, "service ID")?))),
        ["health", "service", "name", name @ ..] => {
            get(&|| Ok(listings::health_by_name(call, subject(name, "service name")?)))
        }
        ["service", "register"] => put(&|| writes::register_service(call)),
        ["service", "deregister", id @ ..] => put(&|| Ok(writes::deregister_service(call, subject(id, "service ID")?))),
        ["service", "maintenance", id @ ..] => put(&|| writes::maintenance(call, subject(id, "service ID")?)),
        ["service", id @ ..] => get(&|| Ok(listings::service(call, id.join("/")))),
        ["check", "register"] => put(&|| writes::register_check(call)),
        ["check", "deregister", id @ ..] => put(&|| Ok(writes::deregister_check(call, subject(id, "check ID")?))),
        ["check", "pass", id @ ..] => set(id, Status::Passing),
        ["check", "warn", id @ ..] => set(id, Status::Warning),
        ["check", "fail", id @ ..] => set(id, Status::Critical),
        ["check", "update", id @ ..] => put(&|| writes::update_check(call, id.join("/"))),
        ["maintenance"] => put(&|| writes::maintenance(call, String::new())),
        ["force-leave", node @ ..] => put(&|| Ok(writes::force_leave(call, subject(node, "node name")?))),
        ["connect", ..] => Err(unserved::connect_is_off()),
        [route @ ("host" | "join" | "leave" | "metrics" | "monitor" | "reload" | "token" | "version"), ..] => {
            Err(unserved::refusal(&format!("/v1/agent/{route}")))
        }
        _ => Err(unserved::unknown_path()),
    }
}
