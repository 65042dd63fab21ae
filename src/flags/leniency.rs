//! Normalizes the flag values that etcd accepts into the one spelling and the range that each flag takes here.

use clap::Arg;

use super::{Notes, REQUEST_BYTES_MAX, values};

const NUMBERS: [&str; 6] = ["COUNT", "MS", "BYTES", "SECONDS", "COST", "YEARS"];
/// A smaller bare number is surely meant as seconds. As nanoseconds, it would keep a member busy with pings or checks.
const NANOSECONDS_MIN: i128 = 1_000_000;
/// The longest duration: a century, which stands in for Go's maximum.
const NANOSECONDS_MAX: i128 = 100 * 365 * 24 * 3600 * 1_000_000_000;

/// Returns the normalized value, or an empty string for the default. A bad value is returned unchanged, for the flag's
/// own parser to refuse.
pub fn normalize_value(flag: &Arg, value: &str, is_in_file: bool, notes: &mut Notes) -> String {
    let name = flag.get_long().unwrap_or_default();
    let kind = flag.get_value_names().map_or("", |names| names[0].as_str());
    let usual = match (kind, values::integer(value)) {
        ("BOOL", _) => values::switch(value).ok().map(|switch| switch.to_string()),
        ("DURATION", Some(nanoseconds @ 1..NANOSECONDS_MIN)) if is_in_file => {
            notes.warn(format!("{name} is {nanoseconds} nanoseconds, so the default holds; give a unit, as in 10s"));
            Some(String::new())
        }
        ("DURATION", Some(nanoseconds)) if is_in_file => Some(format!("{}ns", nanoseconds.clamp(0, NANOSECONDS_MAX))),
        ("DURATION", _) => match value.trim().strip_prefix('-') {
            Some(negative) => values::duration(negative).ok().map(|_| "0".to_owned()),
            None => value.trim().strip_prefix('+').map(str::to_owned),
        },
        (_, Some(number)) if NUMBERS.contains(&kind) => Some(within_range(name, number, notes)),
        _ => None,
    };
    usual.unwrap_or_else(|| value.to_owned())
}

fn within_range(name: &str, number: i128, notes: &mut Notes) -> String {
    let most = match (name, number) {
        ("max-request-bytes" | "self-signed-cert-validity", 0) | ("bcrypt-cost", 0..4 | 32..) => {
            notes.warn(format!("--{name} cannot be {number}, so the default holds"));
            return String::new();
        }
        ("max-request-bytes", _) => REQUEST_BYTES_MAX.into(),
        ("self-signed-cert-validity", _) => u8::MAX.into(),
        ("auth-token-ttl", _) => u32::MAX.into(),
        _ => number,
    };
    if number > most {
        notes.warn(format!("--{name} counts as {most}, which is the most that it can be"));
    }
    number.min(most).to_string()
}
