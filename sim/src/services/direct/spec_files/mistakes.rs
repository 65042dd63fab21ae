//! Puts one mistake into a sound spec file, and checks that the refusal leads its author there.

use std::collections::BTreeMap;

use quorate_state::services::read_spec;

use super::super::Verdict;
use super::draft::Draft;
use crate::dice::Dice;

/// Keys, each with a value that it cannot have, and words of the cause.
const BAD_VALUES: &[(&str, &str, &str)] = &[
    ("name", "'Web'", "bad service name"),
    ("name", "'quorate'", "kept for the members"),
    ("command", "[]", "needs a program"),
    ("command", "'serve'", "expected a list"),
    ("command", r#"['serve', "\u0000"]"#, "zero byte"),
    ("command", "['${OTHER}']", "there is no variable"),
    ("command", "['${PORT']", "is not closed"),
    ("instances", "1000001", "can have 1000000"),
    ("instances", "'3'", "expected a whole number"),
    ("port", "0", "leave it out"),
    ("port", "65536", "expected a port number"),
    ("folder", "'srv'", "absolute path"),
    ("folder", r#""/\u0000""#, "absolute path"),
    ("user", "'a b'", "neither a user's name"),
    ("tags", r#"["a\nb"]"#, "bad tag"),
    ("stop_timeout", "'10 days'", "not a duration"),
    ("stop_timeout", "true", "expected a time"),
    ("env.PORT", "1", "the agent sets it"),
    ("env.QUORATE_PID", "1", "the agent sets it"),
    ("env.STAGE", "1.10", "expected text in quotes"),
    ("env.STAGE", r#""\u0000""#, "no variable can have"),
    ("env.A=B", "1", "no variable can have"),
    ("resources.cpu", "0.0005", "not a number of processors"),
    ("resources.cpu", "1000000", "not a number of processors"),
    ("resources.memory", "1048575", "under 1MiB"),
    ("resources.memory", "'1 Mx'", "not a size"),
    ("placement.policy", "'packed'", "unknown value `packed`; did you mean `pack`?"),
    ("placement.datacenter", "'node'", "bad datacenter"),
    ("placement.fallback", "['East']", "bad datacenter"),
    ("update.parallel", "0", "at least 1"),
];

/// The same for the table `health`, each in place of the whole table's contents.
const BAD_CHECKS: &[(&str, &str, &str)] = &[
    ("health.http", "'*'", "has to be a path"),
    ("health.http", "'/a b'", "has to be a path"),
    ("health.command", "['']", "needs a program"),
    ("health.interval", "'49ms'", "at least 50ms"),
    ("health.timeout", "0", "above zero"),
];

pub fn check(dice: &mut Dice, mut draft: Draft) -> Verdict {
    let (key, cause) = make(dice, &mut draft);
    let (text, keys) = draft.write(dice);
    let has_key =
        |it: &String| *it == key || it.starts_with(&format!("{key}.")) || (it.ends_with('.') && key.starts_with(it));
    let line = keys.iter().position(has_key).unwrap_or(0) + 1;
    let names_no_key = cause.starts_with("unknown key") || cause.starts_with("the key");
    let start = format!("web.toml:{line}: {}", if names_no_key { cause.clone() } else { format!("{key}: ") });
    match read_spec("web.toml", &text).map_err(|refusal| refusal.to_string()) {
        Err(refusal) if refusal.starts_with(&start) && refusal.contains(&cause) => Ok(()),
        read => Err(format!("{text:?} is read as {read:?}, and should be refused with {start:?} and {cause:?}")),
    }
}

/// Returns the key at fault, and words of the cause.
fn make(dice: &mut Dice, Draft { spec, values }: &mut Draft) -> (String, String) {
    let mut put = |key: &str, value: &str| _ = values.insert(key.to_owned(), value.to_owned());
    let (key, cause) = match dice.below(20) {
        0..10 => {
            let (key, value, cause) = dice.pick(BAD_VALUES);
            put(key, value);
            (key, cause)
        }
        10 => {
            put("tags", &format!("{:?}", ["tag"; 65]));
            ("tags", "too many")
        }
        11 => {
            put("update.deadline", &format!("'{}ms'", spec.update.min_healthy.as_millis()));
            ("update", "min_healthy has to be below")
        }
        12 => {
            let (given, missing) =
                dice.pick(&[("pause_command", "resume_command"), ("resume_command", "pause_command")]);
            put(given, "['signal']");
            values.remove(missing);
            (given, missing)
        }
        13 => {
            let has_two = dice.percent(50);
            put("health.tcp", &has_two.to_string());
            put("health.http", "'/'");
            values.retain(|key, _| has_two || !["health.http", "health.command"].contains(&&key[..]));
            ("health", "give one of")
        }
        14..17 => {
            let (key, value, cause) = dice.pick(BAD_CHECKS);
            values.retain(|key, _| !key.starts_with("health."));
            values.insert(key.to_owned(), value.to_owned());
            values.extend(
                ["health.interval", "health.timeout"].contains(&key).then(|| ("health.tcp".into(), "true".into())),
            );
            (key, cause)
        }
        17 => {
            values.remove("command");
            ("command", "the key `command` is missing")
        }
        _ => return misspell(dice, values),
    };
    (key.to_owned(), cause.to_owned())
}

fn misspell(dice: &mut Dice, values: &mut BTreeMap<String, String>) -> (String, String) {
    let is_fixed = |key: &&String| !key.starts_with("env.") && !key.starts_with("placement.labels.");
    let key = dice.pick(&Vec::from_iter(values.keys().filter(is_fixed))).clone();
    let word = key.rsplit('.').next().unwrap_or_default();
    let (typed, advice) =
        dice.pick(&[(format!("{word}x"), format!("did you mean `{word}`?")), ("zzz".into(), "here it can be".into())]);
    let (misspelt, value) =
        (key[..key.len() - word.len()].to_owned() + &typed, values.remove(&key).unwrap_or_default());
    values.insert(misspelt.clone(), value);
    (misspelt, format!("unknown key `{typed}`; {advice}"))
}
