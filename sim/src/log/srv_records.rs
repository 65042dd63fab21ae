//! Draws a domain's SRV records, and checks which members or endpoints are taken from them.

use std::collections::BTreeMap;

use quorate_log::bootstrap::srv::{Peer, Refusal, Service};

use crate::check::expect::same;
use crate::dice::Dice;

/// Each host's name, its address, and whether it is in the domain `x.test`.
const HOSTS: [(&str, &str, bool); 6] = [
    ("a.x.test", "10.0.0.1", true),
    ("alias.x.test", "10.0.0.1", true),
    ("b.x.test", "10.0.0.2", true),
    ("x.test", "10.0.0.3", true),
    ("notx.test", "10.0.0.4", false),
    ("x.test.example", "10.0.0.5", false),
];

/// A place in [`HOSTS`] and a port, and whether it has TLS.
type Target = ((usize, u16), bool);

pub fn check(seed: u64) -> Result<(), String> {
    let dice = &mut Dice::new(seed);
    for _ in 0..60 {
        let (domain, suffix) = (dice.pick(&["x.test", "X.test."]), dice.pick(&["", "-two"]));
        let trusts_public_cas = dice.percent(40);
        let service =
            Service { domain: domain.to_owned(), suffix: suffix.get(1..).map(str::to_owned), trusts_public_cas };
        let no_records = |role| {
            let [tls, plain] = ["-ssl", ""].map(|ssl| format!("_etcd-{role}{ssl}{suffix}._tcp.{domain}"));
            Refusal::NoRecords(tls, plain)
        };
        let targets = Vec::from_iter((0..dice.below(5)).map(|_| draw_target(dice)));
        check_endpoints(&service, &targets, no_records("client"), dice)?;
        check_members(&service, &targets, no_records("server"), dice)?;
    }
    Ok(())
}

fn draw_target(dice: &mut Dice) -> Target {
    ((dice.below(HOSTS.len()), dice.pick(&[1, 1, 2])), dice.percent(50))
}

fn peer(((host, port), tls): Target) -> Peer {
    Peer { tls, host: HOSTS[host].0.to_owned(), port, addresses: vec![HOSTS[host].1.to_owned()], ..Peer::default() }
}

fn url(&((host, port), tls): &Target) -> String {
    format!("http{}://{}:{port}", if tls { "s" } else { "" }, HOSTS[host].0)
}

/// The first target for which any certificate of a public CA would pass.
fn unsafe_target(service: &Service, targets: &[Target]) -> Option<String> {
    targets.iter().find(|&&((host, _), tls)| tls && service.trusts_public_cas && !HOSTS[host].2).map(url)
}

fn check_endpoints(service: &Service, targets: &[Target], no_records: Refusal, dice: &mut Dice) -> Result<(), String> {
    let (allows_plain, has_tls) = (dice.percent(50), targets.iter().any(|&(_, tls)| tls));
    let expected = match (unsafe_target(service, targets), targets.first()) {
        (Some(outside), _) => Err(Refusal::OutsideDomain(outside, "--cacert")),
        (None, None) => Err(no_records),
        (None, Some(first)) if !has_tls && !allows_plain => Err(Refusal::Plain(url(first))),
        (None, Some(_)) => Ok(Vec::from_iter(targets.iter().filter(|&&(_, tls)| tls == has_tls).map(url))),
    };
    let found = service.endpoints(targets.iter().copied().map(peer).collect(), allows_plain);
    same(("the endpoints", targets), found.map(|peers| Vec::from_iter(peers.iter().map(Peer::url))), expected)
}

fn check_members(service: &Service, targets: &[Target], no_records: Refusal, dice: &mut Dice) -> Result<(), String> {
    let ((own_host, own_port), own_tls) = targets.get(dice.below(3)).copied().unwrap_or_else(|| draw_target(dice));
    let (mut advertised, resolves) = (peer(((own_host, own_port), own_tls)), dice.percent(70));
    advertised.addresses.retain(|_| resolves);
    let is_own = |&&((host, port), _): &&Target| {
        port == own_port && if resolves { HOSTS[host].1 == HOSTS[own_host].1 } else { host == own_host }
    };
    let mut has_tls = BTreeMap::<_, bool>::new();
    targets.iter().for_each(|&(place, tls)| *has_tls.entry(place).or_default() |= tls);
    let mut members = Vec::from_iter(has_tls);
    members.sort_by_key(|&((host, port), _)| (HOSTS[host].0, port));
    let named = |member: &Target| (if is_own(&member) { "own".to_owned() } else { url(member) }, url(member));
    let expected = match (unsafe_target(service, &members), &Vec::from_iter(members.iter().filter(is_own))[..]) {
        (Some(outside), _) => Err(Refusal::OutsideDomain(outside, "--peer-trusted-ca-file")),
        _ if members.is_empty() => Err(no_records),
        (_, []) => Err(Refusal::Unlisted(Vec::from_iter(members.iter().map(url)).join(", "))),
        (_, [own]) if own.1 != own_tls => Err(Refusal::OtherScheme(url(own))),
        (_, [_]) => Ok(Vec::from_iter(members.iter().map(named))),
        (_, [first, second, ..]) => Err(Refusal::Twice(url(first), url(second))),
    };
    let mut listed = Vec::from_iter(targets.iter().copied().map(peer));
    listed.iter_mut().filter(|_| dice.percent(30)).for_each(|peer| peer.host.make_ascii_uppercase());
    same(
        ("the members", targets, &advertised),
        service.members(listed, "own", std::slice::from_ref(&advertised)),
        expected,
    )
}
