//! Draws registry records with at most one flaw. Checks which are accepted, and what readers of their keys report.

use std::collections::BTreeMap;

use bytes::Bytes;
use quorate_state::discovery::registry::{self, Catalog, Change, Instance, Unreadable, names};
use quorate_state::discovery::resolver::target;
use quorate_state::proto::mvcc::KeyValue;
use quorate_state::proto::own::Member;
use quorate_state::proxy::registered_proxies::{self, RegisteredProxies, RegisteredProxy};

use crate::check::applied_changes::covers;
use crate::check::expect::require;
use crate::dice::Dice;

pub(crate) fn check(seed: u64) -> Result<(), String> {
    let dice = &mut Dice::new(seed);
    (0..60).try_for_each(|_| check_instance(dice))?;
    (0..10).try_for_each(|_| check_member(dice))?;
    check_catalog(dice)?;
    check_proxies(dice)
}

/// A word that is often as long as it may be. One that is to be invalid is empty, too long, or has a `forbidden` byte.
fn word(dice: &mut Dice, is_valid: bool, allowed: &[u8], forbidden: &[u8], bytes_max: usize) -> String {
    let length = dice.pick(&[1, 5, 5, bytes_max]);
    let mut bytes = Vec::from_iter([b'a'].into_iter().chain((1..length).map(|_| dice.pick(allowed))));
    match dice.below(3) {
        _ if is_valid => {}
        0 => bytes.clear(),
        1 => bytes.resize(bytes_max + 1, b'a'),
        _ => bytes[dice.below(length)] = dice.pick(forbidden),
    }
    String::from_utf8(bytes).expect("it is ASCII")
}

fn label(dice: &mut Dice, is_valid: bool) -> String {
    if !is_valid && dice.percent(25) {
        return dice.pick(&["-a", "_a"]).to_owned();
    }
    word(dice, is_valid, b"az09-_", b"A /", 63)
}

fn host(dice: &mut Dice, is_valid: bool) -> String {
    let label = word(dice, is_valid, b"aZ0-_", b" /", 63);
    let longest = format!("{0}.{0}.{0}.{1}", "a".repeat(63), "b".repeat(if is_valid { 61 } else { 62 }));
    let others = if is_valid { ["10.0.0.1", "1.a."] } else { ["10.0.0.256", "a..b"] };
    dice.pick(&[&label, &format!("{label}.test"), &longest, others[0], others[1]]).to_owned()
}

fn address(dice: &mut Dice, is_valid: bool) -> String {
    let bad = ["a", "[::1]", "a:0", "a:+80", "a:65536", "::1:80", "[a]:80", "0.0.0.0:80", "[::]:80", "http://a:80"];
    match dice.percent(50) {
        true => format!("{}:{}", host(dice, is_valid), dice.pick(&[1, 65535])),
        false => dice.pick(if is_valid { &["[::1]:80", "a:1"][..] } else { &bad }).to_owned(),
    }
}

fn check_instance(dice: &mut Dice) -> Result<(), String> {
    let parts = ["service name", "datacenter", "address", "id", "tag", "TLS name"];
    let flawed = dice.percent(60).then(|| dice.pick(&parts));
    let [service, datacenter, at, id, tag, tls_name] = parts.map(|part| flawed != Some(part));
    let mut instance = Instance::new(label(dice, service), address(dice, at));
    let is_reserved = !datacenter && dice.percent(30);
    instance.datacenter =
        if is_reserved { dice.pick(&["service", "node", "addr"]).into() } else { label(dice, datacenter) };
    instance = instance.with_id(word(dice, id, b"A:~.", b"/ \n", 506));
    instance.tags = vec!["t".to_owned(); if dice.percent(10) { 63 + usize::from(!tag) } else { 0 }];
    let is_valid_tag = tag || !instance.tags.is_empty();
    instance = instance.with_tag(word(dice, is_valid_tag, b"A/~. ", b"\n\t", 1024));
    instance.healthy = dice.percent(70);
    if !tls_name || dice.percent(50) {
        instance = instance.with_tls_name(host(dice, tls_name));
    }
    let refusal = registry::check(&instance).err().map(|bad| bad.to_string());
    let named = refusal.as_ref().and_then(|text| parts.into_iter().find(|it| text.starts_with(&format!("bad {it} "))));
    require!(named == flawed, "the flaw {flawed:?} of {instance:?} is reported as {refusal:?}");

    let text = format!("{}://{}.{}", dice.pick(&["own", "OWN", "dns"]), instance.service, instance.datacenter);
    let expected = (service && datacenter && !text.starts_with("dns"))
        .then_some((&instance.service[..], &instance.datacenter[..]));
    let has_slash = instance.service.starts_with('/') || instance.datacenter.ends_with('/');
    require!(has_slash || target::parse(&text, "own").ok() == expected, "the target {text} is misread");
    let name = word(dice, id, b"aZ0-_.", b" /:", 253);
    require!(names::host(&name).is_ok() == id, "the host name {name:?} is misjudged");

    let (key, value) = (registry::key_of(&instance), registry::value_of(&instance));
    if flawed.is_none() {
        let (start, end) = registry::keys_of(&instance.service);
        let neighbour = registry::key_of(&Instance::new(format!("{}0", instance.service), "a:1"));
        require!(covers(&start, &end, &key) && !covers(&start, &end, &neighbour), "{key:?} is in the wrong range");
        require!(registry::read(&key, &value).as_ref() == Ok(&instance), "{instance:?} is not read back");
        let offered = serde_json::from_slice::<serde_json::Value>(&value).unwrap_or_default()["Addr"].take();
        require!(offered == if instance.healthy { &instance.address[..] } else { "" }, "etcd is offered {offered}");
    }
    Ok(())
}

fn check_member(dice: &mut Dice) -> Result<(), String> {
    let (id, is_learner, has_tcp) = (dice.roll(), dice.percent(30), dice.percent(70));
    let urls = ["?", "unix://socket"].into_iter().chain(has_tcp.then_some("https://a:1"));
    let client_urls = urls.map(String::from).collect();
    let member = Member { id, is_learner, client_urls, datacenter: "west".into(), ..Member::default() };
    let instance = Instance::new("quorate", "a:1").with_id(format!("{id:x}")).in_datacenter("west");
    let expected = (has_tcp && !is_learner).then_some(instance);
    require!(registry::instance_of(&member) == expected, "{member:?} is not resolved as {expected:?}");
    Ok(())
}

/// Keys, each with its value and what that means. The meaning of an unreadable value is `None`.
struct Keys<T>(BTreeMap<Bytes, (Bytes, Option<T>)>);

/// What a reader is shown after some writes: all keys or only the changed ones. It must report the `spoilt` ones.
struct Reading {
    is_list: bool,
    kvs: Vec<KeyValue>,
    spoilt: Vec<Bytes>,
}

impl<T> Keys<T> {
    /// Writes or deletes some of `keys`.
    fn write(
        &mut self,
        keys: &[Bytes],
        dice: &mut Dice,
        draw: impl Fn(usize, &mut Dice) -> (Bytes, Option<T>),
    ) -> Reading {
        let kv = |key: &Bytes, value: Option<&Bytes>| KeyValue {
            key: key.clone(),
            version: value.is_some().into(),
            value: value.cloned().unwrap_or_default(),
            ..KeyValue::default()
        };
        let mut reading = Reading { is_list: dice.percent(30), kvs: Vec::new(), spoilt: Vec::new() };
        for (number, key) in keys.iter().enumerate() {
            let is_written = dice.percent(40);
            if is_written {
                let before = self.0.remove(key).map(|(value, _)| value);
                if let Some((value, meaning)) = dice.percent(75).then(|| draw(number, dice)) {
                    reading.spoilt.extend((meaning.is_none() && before.as_ref() != Some(&value)).then(|| key.clone()));
                    self.0.insert(key.clone(), (value, meaning));
                }
            }
            let value = self.0.get(key).map(|(value, _)| value);
            reading.kvs.extend(if reading.is_list { value.is_some() } else { is_written }.then(|| kv(key, value)));
        }
        reading
    }

    fn readable(&self) -> impl Iterator<Item = &T> {
        self.0.values().flat_map(|(_, meaning)| meaning)
    }
}

impl Reading {
    fn check(&self, reported: &[Unreadable]) -> Result<(), String> {
        let is_right = reported.iter().map(|each| &each.key[..]).eq(self.spoilt.iter().map(|key| &key[..]));
        require!(is_right, "{:?} became unreadable, but {reported:?} is reported", self.spoilt);
        Ok(())
    }
}

fn check_catalog(dice: &mut Dice) -> Result<(), String> {
    // etcd's library writes keys that name no datacenter.
    let places = [("a", "dc1", "/a"), ("dc1/a", "dc1", "a"), ("west/a", "west", "a")];
    let names = places.map(|(rest, ..)| Bytes::from(format!("/quorate/registry/web/{rest}")));
    let draw = |number: usize, dice: &mut Dice| {
        let (_, datacenter, id) = places[number];
        let mut instance = Instance::new("web", "a:1").in_datacenter(datacenter).with_id(id);
        let padded = |length: usize| Bytes::from(format!(r#"{{"Addr":"a:1"}}{}"#, " ".repeat(length - 14)));
        match dice.below(16) {
            0 => (padded(64 << 10), Some(instance)),
            1 => (padded((64 << 10) + 1), None),
            2..5 => (padded(14), Some(instance)),
            5..9 => (dice.pick(&["?", r#"{"Addr":"a"}"#, r#"{"version":2,"address":"a:1"}"#]).into(), None),
            _ => {
                instance.healthy = dice.percent(50);
                (registry::value_of(&instance), Some(instance))
            }
        }
    };
    let (mut catalog, mut keys, mut known) = (Catalog::default(), Keys(BTreeMap::new()), BTreeMap::new());
    for _ in 0..25 {
        let reading = keys.write(&names, dice, draw);
        let (changes, unreadable) =
            if reading.is_list { catalog.handle_list(&reading.kvs) } else { catalog.handle_changes(&reading.kvs) };
        reading.check(&unreadable)?;
        for change in changes {
            let is_news = match change.clone() {
                Change::Put(new) => known.insert((new.datacenter.clone(), new.id.clone()), new.clone()) != Some(new),
                Change::Remove { datacenter, id, .. } => known.remove(&(datacenter, id)).is_some(),
            };
            require!(is_news, "{change:?} changes nothing");
        }
        require!(known.values().eq(keys.readable()), "the catalog's changes add up to {known:?}");
    }
    Ok(())
}

fn check_proxies(dice: &mut Dice) -> Result<(), String> {
    let proxy = |name: &str, number: usize| RegisteredProxy { name: name.to_owned(), url: format!("p{number}:1") };
    let (names, own) = ([0, 1].map(|number| proxy("", number).key_under(b"all")), proxy("own", 9));
    let (start, end) = registered_proxies::keys_under(b"all");
    require!(covers(&start, &end, &names[0]) && !covers(&start, &end, b"all0/p"), "proxies are in the wrong range");
    let draw = |number: usize, dice: &mut Dice| match dice.below(5) {
        0 => (format!(r#"{{"Addr":"p{number}:1"}}"#).into(), Some(proxy("", number))),
        1 => (format!(r#"{{"Addr":"p{number}:1","Metadata":{{"name":"b"}}}}"#).into(), Some(proxy("b", number))),
        2 => (proxy("a", number).value(), Some(proxy("a", number))),
        _ => (dice.pick(&["?", r#"{"Addr":""}"#]).into(), None),
    };
    let (mut proxies, mut keys) = (RegisteredProxies::default(), Keys(BTreeMap::new()));
    for _ in 0..30 {
        let reading = keys.write(&names, dice, draw);
        let kvs = &reading.kvs;
        reading.check(&if reading.is_list { proxies.handle_list(kvs) } else { proxies.handle_changes(kvs) })?;
        let listed = Vec::from_iter(proxies.members(&own).into_iter().map(|each| (each.name, each.client_ur_ls)));
        let expected = keys.readable().chain(keys.readable().next().is_none().then_some(&own));
        let expected = Vec::from_iter(expected.map(|each| (each.name.clone(), vec![each.url.clone()])));
        require!(listed == expected, "the proxies {listed:?} are listed, and not {expected:?}");
    }
    Ok(())
}
