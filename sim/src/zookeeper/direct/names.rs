//! Checks the parsers of paths, of the ids in ACLs, and of ZooKeeper's URLs, on texts that are drawn from their parts.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use quorate_log::url::Url;
use quorate_state::zookeeper::acl::{Acl, Principal};
use quorate_state::zookeeper::ensemble::Ensemble;
use quorate_state::zookeeper::{acl, path};

use super::{Verdict, same};
use crate::dice::Dice;
use crate::zookeeper::check::permissions::{allows, stored_acl};
use crate::zookeeper::check::tree::is_valid;

const DEPTH_MAX: usize = 10_000;
/// The characters on either side of each range that a path may not have.
const EDGES: &str = "\u{1f} ~\u{7f}\u{9f}\u{a0}\u{d7ff}\u{e000}\u{f8ff}\u{f900}\u{ffef}\u{fff0}";

pub fn check(dice: &mut Dice) -> Verdict {
    let depth = DEPTH_MAX - 1 + dice.below(3);
    same("a deep path is valid", path::check(&"/a".repeat(depth)).is_ok(), depth <= DEPTH_MAX)?;
    (0..40).try_for_each(|_| [check_path, check_network, check_digest, check_url].iter().try_for_each(|it| it(dice)))
}

fn check_path(dice: &mut Dice) -> Verdict {
    let edge = dice.pick(&Vec::from_iter(EDGES.chars())).to_string();
    let text = String::from_iter((0..dice.below(5)).map(|_| dice.pick(&["/", "/a", "/a", "/.", ".", &edge])));
    same(format!("{text:?} is valid"), path::check(&text).is_ok(), is_valid(&text))?;
    if is_valid(&text) {
        let child = path::child(&text, "c");
        let nearest_first = (0..child.len()).rev().filter(|&at| child.as_bytes()[at] == b'/');
        same(
            "the ancestors",
            Vec::from_iter(path::ancestors(&child)),
            nearest_first.map(|at| &child[..at.max(1)]).collect(),
        )?;
        same("a child's parent and name", (path::parent(&child), path::name(&child)), (Some(&text), "c"))?;
    }
    Ok(())
}

/// The client's address differs from the network's in one bit, near the end of the prefix.
fn check_network(dice: &mut Dice) -> Verdict {
    let (bits, width) = (u128::from(dice.roll()) << 64 | u128::from(dice.roll()), dice.pick(&[32, 128]));
    let address = |bits: u128, width| match width {
        32 => IpAddr::from(Ipv4Addr::from_bits(bits as u32)),
        _ => Ipv6Addr::from_bits(bits).into(),
    };
    let any = dice.below(width);
    let prefix = dice.pick(&[0, any, any, width, width + 1]);
    let flipped = 1 << (width + dice.below(2)).saturating_sub(prefix + 1).min(width - 1);
    let own = [Principal::new("ip", address(bits ^ flipped, dice.pick(&[width, width, 32, 128])).to_string())];
    let acl = [Acl::new(acl::READ, "ip", &format!("{}/{prefix}", address(bits, width)))];
    same("the ACL stored", acl::resolve(&acl, &own), stored_acl(&acl, &own))?;
    same(format!("{acl:?} admits {own:?}"), acl::check(&acl, acl::READ, &own).is_ok(), allows(&acl, acl::READ, &own))
}

/// An import must recognise a masked digest, or it would store an ACL that no login matches.
fn check_digest(dice: &mut Dice) -> Verdict {
    let (scheme, digest) = (dice.pick(&["digest", "x509"]), dice.pick(&["x", "xx", "Cuk7="]));
    let entry = Acl::new(acl::READ, scheme, &format!("alice:{digest}"));
    let expected = [scheme == "digest" && digest == "x", scheme == "digest"];
    same(
        format!("{entry:?} is masked, before and after masking"),
        [entry.is_masked(), entry.masked().is_masked()],
        expected,
    )
}

fn check_url(dice: &mut Dice) -> Verdict {
    let (scheme, login) =
        (dice.pick(&["zk", "zks", "ZK"]), dice.pick(&[None, Some("ann:secret"), Some("ann:secret@:")]));
    let (path, tls) = (dice.pick(&["", "/", "/a", "/a/b/"]), scheme == "zks");
    let draw_host = |_| (dice.pick(&["one", "10.0.0.1", "[::1]"]), dice.pick(&[None, Some(1), Some(65_535)]));
    let hosts = Vec::from_iter((0..3).map(draw_host)).split_off(dice.below(3));
    let list = |default: Option<u16>| {
        let with_port =
            |&(host, port): &(&str, Option<u16>)| port.or(default).map_or(host.into(), |it| format!("{host}:{it}"));
        Vec::from_iter(hosts.iter().map(with_port)).join(",")
    };
    let mut parts =
        [scheme.into(), "://".into(), login.map_or(String::new(), |it| format!("{it}@")), list(None), path.into()];
    let faults = [
        (0, "zkk"),
        (0, "http"),
        (1, ":"),
        (2, "secret@"),
        (2, "ann:secret/x@"),
        (3, ""),
        (3, "a:0"),
        (3, "a:65536"),
        (3, "a b"),
        (4, "/a//b"),
    ];
    let fault = dice.percent(50).then(|| dice.pick(&faults));
    fault.inspect(|&(at, text)| parts[at] = text.to_owned());
    let text = parts.concat();
    same(
        format!("{text} is meant for ZooKeeper"),
        Ensemble::is_meant_by(&text),
        parts[0] != "http" && parts[1] == "://",
    )?;
    match (text.parse::<Ensemble>(), fault) {
        (Err(error), Some(_)) => {
            same(format!("{error:?} shows a password"), error.to_string().contains("secret"), false)
        }
        (Ok(ensemble), None) => {
            let path = if path.len() > 1 { path.trim_end_matches('/') } else { "/" };
            let servers = hosts.iter().map(|&(host, port)| Url { tls, ..Url::http(host, port.unwrap_or(2181)) });
            same(
                "the URL shown",
                ensemble.to_string(),
                format!("{}://{}{path}", scheme.to_lowercase(), list(Some(2181))),
            )?;
            same(
                &text,
                (ensemble.servers, ensemble.logins),
                (servers.collect(), login.map(Into::into).into_iter().collect()),
            )
        }
        (parsed, _) => Err(format!("{text} is parsed with the error {:?}", parsed.err())),
    }
}
