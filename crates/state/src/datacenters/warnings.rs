//! The warnings that `quorate status` gives about links.

use crate::proto::own::finding::Severity;
use crate::proto::own::link_status::State;
use crate::proto::own::{Finding, LinkStatus};

pub fn findings(links: &[LinkStatus]) -> Vec<Finding> {
    let warning = |link: &LinkStatus| {
        let effect = match link.state() {
            State::Up => return None,
            State::Stale => format!("answers are {} s old", link.age_ms() / 1000),
            State::Unavailable => "lookups there fail".to_owned(),
        };
        let cause = if link.problem.is_empty() { String::new() } else { format!(": {}", link.problem) };
        Some(Finding {
            severity: Severity::Warning.into(),
            problem: format!("The link to {} is down, so {effect}{cause}.", link.datacenters.join(",")),
            remedy: format!(
                "Check that cluster, and the network to it. If it is gone for good, run `quorate datacenter leave {}`.",
                link.datacenters.first()?
            ),
        })
    };
    links.iter().filter_map(warning).collect()
}
