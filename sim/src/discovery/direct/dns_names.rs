//! Draws DNS names along with what they mean, and instances along with where they are.

use std::net::IpAddr;

use quorate_state::discovery::dns::Subject;
use quorate_state::discovery::registry::Instance;

use crate::dice::Dice;

pub const HOST_NAME: &str = "db.example";

/// An instance, with its IP address unless it is registered as `HOST_NAME`.
#[derive(Clone)]
pub struct Target {
    pub instance: Instance,
    pub ip: Option<IpAddr>,
    pub port: u16,
}

pub fn ip(dice: &mut Dice) -> IpAddr {
    let number = dice.below(3) as u8 + 1;
    if dice.percent(60) { [10, 0, 0, number].into() } else { [0xfd00, 0, 0, 0, 0, 0, 0, number.into()].into() }
}

pub fn hex(ip: IpAddr) -> String {
    let octets = match ip {
        IpAddr::V4(ip) => ip.octets().to_vec(),
        IpAddr::V6(ip) => ip.octets().to_vec(),
    };
    octets.iter().map(|octet| format!("{octet:02x}")).collect()
}

pub fn target(dice: &mut Dice) -> Target {
    let (host, ip) = match (dice.below(8), ip(dice)) {
        (0..2, _) => (HOST_NAME.to_owned(), None),
        (2, _) => ("localhost".to_owned(), Some([127, 0, 0, 1].into())),
        (_, ip) => (if ip.is_ipv4() { ip.to_string() } else { format!("[{ip}]") }, Some(ip)),
    };
    let port = dice.pick(&[80, 81]);
    let mut instance = Instance::new("web", format!("{host}:{port}")).with_id(dice.pick(&["Alpha", "a.Rack", "xrack"]));
    instance.tags.extend(["Blue", "V1.2", "v12"].map(String::from).into_iter().filter(|_| dice.percent(40)));
    (instance.healthy, instance.datacenter) = (dice.percent(85), dice.pick(&["dc1", "dc1", "west"]).to_owned());
    Target { instance, ip, port }
}

/// Healthy instances of the default datacenter, each at an address of its own.
pub fn crowd(count: u16) -> Vec<Target> {
    let target = |[high, low]: [u8; 2]| {
        let ip = IpAddr::from([10, 1, high, low]);
        Target { instance: Instance::new("web", format!("{ip}:80")), ip: Some(ip), port: 80 }
    };
    (0..count).map(u16::to_be_bytes).map(target).collect()
}

pub fn web(tag: Option<&str>) -> Subject {
    Subject::Service { name: "web".to_owned(), tag: tag.map(String::from) }
}

/// The part of a name before the domain, what it refers to, and in which datacenter.
pub fn name(dice: &mut Dice) -> (String, Subject, &'static str) {
    let (tag, node) = (dice.pick(&["blue", "v1.2", "2", "red"]), dice.pick(&["alpha", "a.rack", "rack", "beta"]));
    let (name, subject) = match (dice.below(20), ip(dice)) {
        (0..2, _) => return (String::new(), Subject::Apex, "dc1"),
        (2, _) => return (dice.pick(&["west", "dc1"]).to_owned(), Subject::Branch, "dc1"),
        (3, _) => return (dice.pick(&["-x", "web.other", "web.other.dc1"]).to_owned(), Subject::Nothing, "dc1"),
        (4..7, _) => (dice.pick(&["web.service", "_web._tcp.service"]).to_owned(), web(None)),
        (7..10, _) => (format!("{tag}.web.service"), web(Some(tag))),
        (10, _) => ("_web._blue.service".to_owned(), web(Some("blue"))),
        (11, _) => ("_x.web.service".to_owned(), web(Some("_x"))),
        (12..15, _) => (format!("{node}.node"), Subject::Node(node.to_owned())),
        (15..17, ip) => (format!("{}.addr", hex(ip)), Subject::Address(ip)),
        (17, _) => (dice.pick(&["service", "node", "addr", "_tcp.service"]).to_owned(), Subject::Branch),
        _ => {
            let names = ["-web.service", "web._tcp.service", "a000001.addr", "zz.addr", "0a000001.x.addr"];
            (dice.pick(&names).to_owned(), Subject::Nothing)
        }
    };
    match dice.pick(&[None, None, None, Some("dc1"), Some("west")]) {
        Some(datacenter) => (format!("{name}.{datacenter}"), subject, datacenter),
        None => (name, subject, "dc1"),
    }
}
