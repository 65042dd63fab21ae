//! Parses a resolver target of the form `scheme://service.datacenter`.

use crate::discovery::registry::{BadInput, names};

pub const DEFAULT_SCHEME: &str = "quorate";

/// Returns the service and the datacenter.
pub fn parse<'a>(text: &'a str, scheme: &str) -> Result<(&'a str, &'a str), BadInput> {
    let bad = |reason: &str| BadInput::new("target", text, format!("{reason}; write {scheme}://service.datacenter"));
    let (given, rest) = text.split_once("://").ok_or_else(|| bad("it has no scheme"))?;
    if !given.eq_ignore_ascii_case(scheme) {
        return Err(bad(&format!("its scheme is {given:?}")));
    }
    let (service, datacenter) = rest.trim_matches('/').split_once('.').ok_or_else(|| bad("it has no datacenter"))?;
    names::service(service)?;
    names::datacenter(datacenter)?;
    Ok((service, datacenter))
}
