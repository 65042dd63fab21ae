//! Turns a list of members into the `Bootstrap` by which a new data folder founds or joins a cluster.

use quorate_engine::config::Bootstrap;
use quorate_host::net::resolve::resolve;
use quorate_log::bootstrap::Members;
use quorate_log::membership::InitialCluster;
use quorate_log::proto::raft::MemberInfo;
use quorate_log::url::Url;

/// Returns the members in `--initial-cluster`, or this member alone if that is empty.
pub fn listed(initial_cluster: Option<&str>, name: &str, peer_urls: &[String]) -> Result<Members, String> {
    match initial_cluster.filter(|members| !members.trim().is_empty()) {
        Some(members) => members.split(',').filter(|pair| !pair.trim().is_empty()).map(parse_member).collect(),
        None => Ok(peer_urls.iter().map(|url| (name.to_owned(), url.clone())).collect()),
    }
}

/// Returns the initial cluster and this member's entry in it. The entry must agree with any `advertised` peer URLs.
pub fn initial_cluster_with_member(
    members: Members,
    token: &str,
    name: &str,
    advertised: Option<&[String]>,
) -> Result<(InitialCluster, MemberInfo), String> {
    let cluster = InitialCluster::new(token, members).map_err(|shared| format!("in --initial-cluster, {shared}"))?;
    let member =
        cluster.member(name).ok_or_else(|| format!("--initial-cluster has no member named {name:?}; check --name"))?;
    if let Some(advertised) = advertised.filter(|advertised| !same_places(&member.peer_urls, advertised)) {
        return Err(format!(
            "--initial-cluster gives this member {} but --initial-advertise-peer-urls gives {}; make them agree",
            member.peer_urls.join(","),
            advertised.join(","),
        ));
    }
    Ok((cluster, member))
}

pub fn found((cluster, member): (InitialCluster, MemberInfo)) -> Bootstrap {
    Bootstrap::found(&cluster, member)
}

pub fn join(members: Members, name: &str, peer_urls: &[String]) -> Bootstrap {
    let others = members.into_iter().filter(|(other, url)| other != name && !peer_urls.contains(url));
    Bootstrap::Join { others: others.map(|(_, url)| url).collect(), join_listener: Default::default() }
}

fn parse_member(pair: &str) -> Result<(String, String), String> {
    let (name, url) = pair.split_once('=').ok_or_else(|| format!("in --initial-cluster, {pair:?} is not name=url"))?;
    let url = url.parse::<Url>().map_err(|bad| format!("in --initial-cluster, {bad}"))?;
    Ok((name.trim().to_owned(), url.to_string()))
}

/// Whether each URL of either list is in the other, as written or once resolved.
fn same_places(these: &[String], those: &[String]) -> bool {
    let same = |a: &String, b: &String| {
        let addresses = |url: &String| url.parse::<Url>().map(|url| resolve(&url)).unwrap_or_default();
        let same_scheme = a.split(':').next() == b.split(':').next();
        a == b || (same_scheme && addresses(a).iter().any(|address| addresses(b).contains(address)))
    };
    let covers = |all: &[String], some: &[String]| some.iter().all(|url| all.iter().any(|other| same(url, other)));
    covers(these, those) && covers(those, these)
}
