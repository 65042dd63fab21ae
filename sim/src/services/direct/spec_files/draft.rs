//! A drawn spec, with the keys and values of a file that declares it.

use std::collections::BTreeMap;
use std::time::Duration;

use quorate_state::services::spec::{Constraints, Health, Policy, Resources, Spec, Update};

use super::amounts;
use crate::dice::Dice;

/// The spec of a file that has only a name and a program.
pub fn default_spec(name: &str, program: &str) -> Spec {
    Spec {
        name: name.to_owned(),
        command: vec![program.to_owned()],
        instances: 1,
        port: None,
        folder: None,
        user: None,
        env: BTreeMap::new(),
        tags: Vec::new(),
        at_most_one: false,
        restart_all_on_instance_change: false,
        pause_command: None,
        resume_command: None,
        stop_timeout: Duration::from_secs(10),
        shutdown_delay: None,
        resources: Resources { millicores: 0, memory_bytes: 0 },
        placement: Constraints {
            policy: Policy::Balance,
            datacenter: None,
            fallback: Vec::new(),
            labels: BTreeMap::new(),
        },
        health: None,
        update: Update { parallel: 1, min_healthy: Duration::from_secs(2), deadline: None, probation: None },
    }
}

#[derive(Clone)]
pub struct Draft {
    pub spec: Spec,
    /// Each dotted key with its value in TOML.
    pub values: BTreeMap<String, String>,
}

/// A text, which a file may also give as a whole number or a truth value.
fn text(dice: &mut Dice) -> (String, String) {
    let number = dice.below(2000).to_string();
    let text = dice.pick(&[&number, "-7", "true", "18446744073709551615"]).to_owned();
    let is_bare = text.len() < 9 && dice.percent(60);
    (text.clone(), if is_bare { text } else { format!("'{text}'") })
}

fn plain<T: std::fmt::Debug>(value: T) -> (T, String) {
    let text = format!("{value:?}");
    (value, text)
}

fn words(count: usize) -> (Vec<String>, String) {
    plain((0..count).map(|number| format!("w{number}")).collect())
}

impl Draft {
    pub fn draw(dice: &mut Dice) -> Self {
        let (mut spec, mut values) = (default_spec("web", "serve"), BTreeMap::new());
        let mut note = |key: &str, text: String| _ = values.insert(key.to_owned(), text);
        note("name", "'web'".to_owned());
        note("command", "['serve']".to_owned());
        macro_rules! set {
            ($key:literal, $drawn:expr) => {{
                let (value, text) = $drawn;
                note($key, text);
                value
            }};
        }
        let policies = [
            (Policy::Balance, "'balance'"),
            (Policy::Pack, "'pack'"),
            (Policy::PreferSeparate, "'prefer-separate'"),
            (Policy::RequireSeparate, "'require-separate'"),
        ];
        for choice in Vec::from_iter((0..21).filter(|_| dice.percent(30))) {
            let (placement, update) = (&mut spec.placement, &mut spec.update);
            match choice {
                0 => spec.instances = set!("instances", plain(dice.pick(&[0, 7, 1_000_000]))),
                1 => spec.port = Some(set!("port", plain(dice.pick(&[1, 80, 65_535])))),
                2 => spec.folder = Some(set!("folder", plain("/srv".to_owned()))),
                3 => spec.user = Some(set!("user", text(dice))),
                4 => spec.env = [("STAGE".to_owned(), set!("env.STAGE", text(dice)))].into(),
                5 if dice.percent(25) => spec.tags = set!("tags", plain(vec!["rule=A && B".to_owned()])),
                5 => spec.tags = set!("tags", words(dice.pick(&[1, 2, 64]))),
                6 => spec.at_most_one = set!("at_most_one", plain(dice.percent(70))),
                7 => spec.restart_all_on_instance_change = set!("restart_all_on_instance_change", plain(true)),
                8 => {
                    spec.pause_command = Some(set!("pause_command", words(1)));
                    spec.resume_command = Some(set!("resume_command", words(2)));
                }
                9 => spec.stop_timeout = set!("stop_timeout", amounts::time(dice)),
                10 => spec.shutdown_delay = Some(set!("shutdown_delay", amounts::time(dice))),
                11 => spec.resources.millicores = set!("resources.cpu", amounts::cpu(dice)),
                12 => {
                    let (bytes, text) =
                        Some(amounts::size(dice, 2)).filter(|it| it.0 > 30 << 20).unwrap_or(plain(1 << 20));
                    spec.resources.memory_bytes = set!("resources.memory", (bytes, format!("'{text}'")));
                }
                13 => {
                    placement.policy = set!("placement.policy", {
                        let (policy, text) = dice.pick(&policies);
                        (policy, text.to_owned())
                    })
                }
                14 => placement.datacenter = Some(set!("placement.datacenter", plain("east".to_owned()))),
                15 => placement.fallback = set!("placement.fallback", words(dice.below(3))),
                16 => placement.labels = [("rack".to_owned(), set!("placement.labels.rack", text(dice)))].into(),
                17 => update.parallel = set!("update.parallel", plain(dice.within(1..4) as u32)),
                18 => update.min_healthy = set!("update.min_healthy", amounts::time(dice)),
                19 => {
                    let millis = update.min_healthy.as_millis() as u64 + dice.pick(&[1, 60_000]);
                    update.deadline =
                        Some(set!("update.deadline", (Duration::from_millis(millis), format!("'{millis}ms'"))));
                }
                _ if dice.percent(50) => {
                    update.probation = Some(set!("update.probation", (Duration::ZERO, "0".to_owned())))
                }
                _ => update.probation = Some(set!("update.probation", amounts::time(dice))),
            }
        }
        if dice.percent(60) {
            let (kind, usual) = (dice.below(3), Duration::from_secs(2));
            let shortest = (Duration::from_millis(50), "0.05".to_owned());
            spec.health = Some(Health {
                http: (kind == 0).then(|| set!("health.http", plain("/health?full".to_owned()))),
                tcp: kind == 1 && set!("health.tcp", plain(true)),
                command: (kind == 2).then(|| set!("health.command", words(1))),
                interval: if dice.percent(40) { set!("health.interval", shortest) } else { usual },
                timeout: if dice.percent(40) { set!("health.timeout", amounts::time(dice)) } else { usual },
            });
        }
        Self { spec, values }
    }

    /// Returns a file's text, and the key that each of its lines has. The key of an inline table ends in a dot.
    pub fn write(&self, dice: &mut Dice) -> (String, Vec<String>) {
        let mut tables = BTreeMap::<_, Vec<_>>::new();
        for (key, value) in &self.values {
            let (table, rest) = key.split_once('.').unwrap_or(("", key));
            let rest = if rest.contains('=') { format!("{rest:?}") } else { rest.to_owned() };
            tables.entry(table).or_default().push((key.clone(), format!("{rest} = {value}")));
        }
        let (mut lines, mut sections) = (tables.remove("").unwrap_or_default(), Vec::new());
        for (table, entries) in tables {
            match dice.below(3) {
                0 => lines.extend(entries.into_iter().map(|(key, line)| (key, format!("{table}.{line}")))),
                1 => sections.extend([(table.to_owned(), format!("[{table}]"))].into_iter().chain(entries)),
                _ => {
                    let entries = Vec::from_iter(entries.into_iter().map(|(_, line)| line));
                    lines.push((format!("{table}."), format!("{table} = {{ {} }}", entries.join(", "))));
                }
            }
        }
        lines.push((String::new(), "# a remark".to_owned()));
        dice.shuffle(&mut lines);
        let (keys, lines): (_, Vec<_>) = lines.into_iter().chain(sections).unzip();
        (dice.pick(&["", "", "\u{feff}"]).to_owned() + &lines.join(dice.pick(&["\n", "\r\n"])), keys)
    }
}
