//! Reads a spec from TOML, and says where it is wrong.

use std::ops::Range;

use toml::de::DeTable;

use super::spec::{SPEC_BYTES_MAX, Spec};

/// The limit on a spec file. It is above the limit on the stored spec, to allow for comments and whitespace.
const FILE_BYTES_MAX: usize = 4 * SPEC_BYTES_MAX;
const LIKENESS_MIN: f64 = 0.7;

#[derive(Debug, PartialEq, thiserror::Error)]
#[error("{}:{line}: {}", .file.escape_debug(), .cause.replace(char::is_control, " "))]
pub struct BadSpec {
    file: String,
    line: usize,
    cause: String,
}

pub fn read_spec(file: &str, text: &str) -> Result<Spec, BadSpec> {
    let text = text.trim_start_matches('\u{feff}');
    let bad = |offset: usize, cause: String| {
        let line = text.bytes().take(offset).filter(|&byte| byte == b'\n').count() + 1;
        BadSpec { file: file.to_owned(), line, cause }
    };
    if text.len() > FILE_BYTES_MAX {
        return Err(bad(0, format!("it is longer than {FILE_BYTES_MAX} bytes")));
    }
    let spec: Spec = toml::from_str(text).map_err(|error: toml::de::Error| {
        let (span, cause) = (error.span().unwrap_or_default(), explain(error.message()));
        let key = DeTable::parse(text).ok().and_then(|root| key_of_value(root.get_ref(), &span));
        bad(span.start, key.map_or_else(|| cause.clone(), |key| format!("{key}: {cause}")))
    })?;
    spec.check().map_err(|flaw| bad(offset_of(text, &flaw.key).unwrap_or(0), flaw.to_string()))?;
    Ok(spec)
}

/// The dotted key of the value that contains `span`. `None` if the span is in no value, or is itself a key.
fn key_of_value(table: &DeTable, span: &Range<usize>) -> Option<String> {
    table.iter().find_map(|(key, value)| {
        let inner = value.get_ref().as_table();
        let is_at_key = key.span() == *span || inner.is_some_and(|inner| inner.keys().any(|key| key.span() == *span));
        // A key that is missing from the file has an empty span at the file's start.
        let is_within = !span.is_empty() && value.span().start <= span.start && span.end <= value.span().end;
        match inner.and_then(|inner| key_of_value(inner, span)) {
            Some(rest) => Some(format!("{}.{rest}", key.get_ref())),
            None => (is_within && !is_at_key).then(|| key.get_ref().to_string()),
        }
    })
}

/// The byte offset of a dotted key in `text`, or of the longest leading part of the key that the file has.
fn offset_of(text: &str, dotted: &str) -> Option<usize> {
    let root = DeTable::parse(text).ok()?;
    let (mut table, mut offset) = (Some(root.get_ref()), None);
    for part in dotted.splitn(2, '.') {
        let Some((key, value)) = table.and_then(|table| table.iter().find(|(key, _)| key.get_ref() == part)) else {
            break;
        };
        (table, offset) = (value.get_ref().as_table(), Some(key.span().start));
    }
    offset
}

/// Rewords a serde error for users. serde quotes the unknown word, and then the known ones, in backticks.
fn explain(message: &str) -> String {
    let mut quoted = message.split('`').skip(1).step_by(2);
    let (kind, unknown) = match (message.split(' ').take(2).collect::<Vec<_>>().as_slice(), quoted.next()) {
        (["unknown", "field"], Some(unknown)) => ("key", unknown),
        (["unknown", "variant"], Some(unknown)) => ("value", unknown),
        (["missing", "field"], Some(missing)) => return format!("the key `{missing}` is missing"),
        _ => {
            return message
                .replace("expected a map", "expected a table")
                .replace("expected struct ", "expected the table ")
                .replace("expected u32", "expected a whole number")
                .replace("expected u16", "expected a port number")
                .replace(
                    "expected a sequence",
                    "expected a list, with each word in quotes, such as [\"one\", \"two\"]",
                );
        }
    };
    let (known, likeness): (Vec<_>, _) =
        (quoted.collect(), |known: &str| strsim::jaro_winkler(known, &unknown.to_lowercase()));
    match known.iter().max_by(|one, other| likeness(one).total_cmp(&likeness(other))) {
        Some(nearest) if likeness(nearest) >= LIKENESS_MIN => {
            format!("unknown {kind} `{unknown}`; did you mean `{nearest}`?")
        }
        _ => format!("unknown {kind} `{unknown}`; here it can be {}", known.join(", ")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const WEB: &str = "name = \"web\"\ncommand = [\"serve\", \"${PORT}\"]\ninstances = 3\n[resources]\ncpu = 0.5\nmemory = \"128MiB\"\n";

    #[test]
    fn a_spec_is_the_same_however_it_was_saved_and_after_being_stored() {
        let spec = read_spec("web.toml", WEB).unwrap();
        let saved =
            format!("\u{feff}{}", WEB.replace('\n', "\r\n").replace("128MiB", "128 M").replace("0.5", "'500m'"));
        assert_eq!(read_spec("web.toml", &saved).unwrap(), spec);
        assert_eq!(serde_json::from_value::<Spec>(serde_json::to_value(&spec).unwrap()).unwrap(), spec);
    }

    #[test]
    fn a_whole_number_or_a_truth_value_stands_for_its_text() {
        let read = |lines: &str| read_spec("", &format!("{lines}\n{WEB}")).unwrap();
        assert_eq!(
            read("user = 1000\nenv = { A = 1, B = true }\nplacement.labels.rack = 7"),
            read("user = '1000'\nenv = { A = '1', B = 'true' }\nplacement.labels.rack = '7'")
        );
    }

    /// The spec id must be stable: if it changed, an upgrade would restart every instance of every service.
    #[test]
    fn the_id_stays_and_follows_only_what_a_process_sees() {
        let id = |text: &str, restarts| read_spec("", text).unwrap().id(restarts);
        assert_eq!(id(WEB, 0), "0e53cd90ad4f");
        assert_eq!(id(&format!("{}[update]\nparallel = 2", WEB.replace("= 3", "= 9")), 0), id(WEB, 0));
        assert!(id(WEB, 1) != id(WEB, 0) && id(&WEB.replace("serve", "other"), 0) != id(WEB, 0));
    }

    #[test]
    fn a_bad_spec_is_refused_with_its_file_line_and_cause() {
        for (old, new, expected) in [
            ("instances", "instanses", "w:3: unknown key `instanses`; did you mean `instances`?"),
            ("memory", "zzz", "w:6: unknown key `zzz`; here it can be cpu, memory"),
            ("= 3", "= -1", "w:3: instances: invalid value: integer `-1`"),
            ("= 3", "= 1000001", "w:3: instances: a service can have 1000000 instances"),
            ("= 3", "= ", "w:3: "),
            ("= 3", "= '3'", "w:3: instances: invalid type: string \"3\", expected a whole number"),
            ("\"serve\", ", "\"serve\", 80, ", "w:2: command: invalid type: integer `80`"),
            ("[resources]", "env = { A = 1.10 }\n[resources]", "w:4: env.A: invalid type: floating point"),
            ("[resources]", "health = { tcp = 'yes' }\n[resources]", "w:4: health.tcp: invalid type"),
            ("128MiB", "lots", "w:6: resources.memory: \"lots\" is not a size"),
            ("\"128MiB\"", "128", "w:6: resources.memory: it is under 1MiB"),
            ("\"web\"", "\"Web\"", "w:1: name: bad service name"),
            ("name = \"web\"", "", "w:1: the key `name` is missing"),
            ("name = \"web\"", "update.parallel = 2", "w:1: the key `name` is missing"),
            ("${PORT}", "${PROT}", "w:2: command: there is no variable \"PROT\""),
            ("[\"serve\", \"${PORT}\"]", "\"serve\"", "w:2: command: invalid type: string \"serve\", expected a list"),
            ("[\"serve\", \"${PORT}\"]", "[]", "w:2: command: it needs a program"),
            ("[resources]", "[health]\n[resources]", "w:4: health: give one of"),
            ("[resources]", "[env]\nPORT = '1'\n[resources]", "w:5: env.PORT: the agent sets it"),
            (
                "[resources]",
                "placement.policy = 'packed'\n[resources]",
                "w:4: placement.policy: unknown value `packed`; did you mean `pack`?",
            ),
        ] {
            let refusal = read_spec("w", &WEB.replace(old, new)).unwrap_err().to_string();
            assert!(refusal.starts_with(expected), "{refusal}");
        }
    }
}
