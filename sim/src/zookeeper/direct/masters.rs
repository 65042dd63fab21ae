//! Checks how the znodes of Mesos masters are read: in either format, with any fields left out, and in what order.

use std::collections::BTreeMap;
use std::net::IpAddr;

use bytes::Bytes;
use prost::encoding::{bytes as bytes_field, string, uint32};
use quorate_state::zookeeper::mesos::{Name, standing};
use serde_json::json;

use super::{Verdict, same};
use crate::dice::Dice;

/// What a detector shows of a master: its id, IP address, `host:port`, PID and version.
type Shown = (String, Option<IpAddr>, String, Option<String>, Option<String>);

/// Draws a MasterInfo. Returns its encoding, and the master unless it is unreadable.
fn draw_info(dice: &mut Dice, is_json: bool) -> (Vec<u8>, Option<Shown>) {
    let mut text = |choices: &[&str]| dice.percent(60).then(|| dice.pick(choices).to_owned());
    let (id, version) = (text(&["a", "b", "c", "d", "e", ""]).unwrap_or("a".into()), text(&["1.11.0"]));
    let (pid, old_name) = (text(&["master@10.0.0.2:5050", "master"]), text(&["old", ""]));
    let (new_name, new_ip) = (text(&["new", ""]), text(&["10.0.0.3", "fd00::3", "none"]));
    let number = dice.pick(&[None, Some(0), Some(0x0100_000a)]);
    let [old_port, new_port] = [1, 2].map(|port| dice.pick(&[None, None, Some(port), Some(65_535), Some(65_536)]));

    let mut data = Vec::new();
    if is_json {
        let address = json!({"hostname": new_name, "ip": new_ip, "port": new_port});
        let info = json!({
            "id": id, "ip": number, "port": old_port, "pid": pid, "hostname": old_name, "version": version,
            "address": address, "capabilities": [],
        });
        data = info.to_string().into();
    } else {
        let mut address = Vec::new();
        [(1, &new_name), (2, &new_ip)]
            .iter()
            .for_each(|(tag, it)| it.iter().for_each(|it| string::encode(*tag, it, &mut address)));
        new_port.inspect(|port| uint32::encode(3, port, &mut address));
        let texts = [(1, &Some(id.clone())), (4, &pid), (5, &old_name), (6, &version)];
        texts.iter().for_each(|(tag, it)| it.iter().for_each(|it| string::encode(*tag, it, &mut data)));
        [(2, number), (3, old_port)]
            .iter()
            .for_each(|(tag, it)| it.iter().for_each(|it| uint32::encode(*tag, it, &mut data)));
        bytes_field::encode(7, &address, &mut data);
    }
    if dice.percent(10) {
        data.pop();
        return (data, None);
    }

    let in_pid = pid.as_ref().filter(|pid| pid.contains('@')).map(|_| "10.0.0.2");
    let ip = new_ip.as_deref().filter(|&ip| ip != "none").or(in_pid).or((number > Some(0)).then_some("10.0.0.1"));
    let name = [new_name, old_name].into_iter().flatten().find(|name| !name.is_empty());
    let host = name.or(ip.map(|ip| if ip.contains(':') { format!("[{ip}]") } else { ip.to_owned() }));
    let (ip, port) = (ip.and_then(|ip| ip.parse().ok()), new_port.or(old_port).unwrap_or(5050));
    let address = host.filter(|_| !id.is_empty() && port <= 65_535).map(|host| format!("{host}:{port}"));
    (data, address.map(|address| (id, ip, address, pid, version)))
}

pub fn check(dice: &mut Dice) -> Verdict {
    (0..10).try_for_each(|_| check_election(dice))
}

fn check_election(dice: &mut Dice) -> Verdict {
    let (stranger, kind) =
        dice.pick(&[("log_replicas", Name::Other), ("info_+1", Name::Malformed), ("json.info_", Name::Malformed)]);
    same(stranger, Name::of(stranger), kind)?;
    let mut children = BTreeMap::from([(stranger.to_owned(), Bytes::new())]);
    let (mut expected, mut unreadable) = (Vec::<(i64, Bytes, Option<Shown>)>::new(), Vec::new());
    for sequence in 8..8 + dice.below(6) as i64 {
        let is_json = dice.percent(50);
        let (label, width) = (if is_json { "json.info_" } else { "info_" }, dice.pick(&[1, 10]));
        let name = format!("{label}{sequence:0width$}");
        let (data, master) = draw_info(dice, is_json);
        children.insert(name.clone(), data.into());
        unreadable.extend(master.is_none().then(|| name.clone()));
        // A master with two znodes has the place of the first, and its JSON counts.
        let is_twin = |other: &Option<Shown>| other.as_ref().zip(master.as_ref()).is_some_and(|(a, b)| a.0 == b.0);
        match expected.iter().position(|(_, _, other)| is_twin(other)) {
            Some(at) if is_json => expected[at] = (expected[at].0, name.into(), master),
            Some(_) => {}
            None => expected.push((sequence, name.into(), master)),
        }
    }
    let (standing, faults) = standing(&children);
    let actual = standing.contenders().iter().map(|contender| {
        let shown = contender.master.clone().map(|it| (it.id.clone(), it.ip, it.address(), it.pid, it.version));
        (contender.token, contender.key.clone(), shown)
    });
    same("the masters", actual.collect(), expected)?;
    unreadable.sort();
    same("the unreadable masters", faults.into_keys().collect(), unreadable)
}
