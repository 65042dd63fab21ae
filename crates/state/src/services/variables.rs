//! The variables that a spec's command may name, and how they are replaced.

use std::collections::BTreeMap;

pub(crate) const VARIABLES: [&str; 8] = [
    "PORT",
    "QUORATE_INSTANCE",
    "QUORATE_INSTANCE_COUNT",
    "QUORATE_SERVICE",
    "QUORATE_FENCING_TOKEN",
    "QUORATE_HOST",
    "QUORATE_ADDRESS",
    "QUORATE_DATACENTER",
];

/// The variable with the instance's process id. Only the health, pause and resume commands get it.
pub const PID_VARIABLE: &str = "QUORATE_PID";

pub(crate) fn substitute(mut text: &str, variables: &BTreeMap<String, String>) -> String {
    let mut filled = String::new();
    while let Some((before, after)) = text.split_once("${") {
        let known =
            variables.iter().find_map(|(name, value)| Some((value, after.strip_prefix(name)?.strip_prefix('}')?)));
        let (pieces, rest) = match (known, before.strip_suffix('$')) {
            (Some((value, rest)), None) => ([before, value], rest),
            (Some(_), Some(unescaped)) => ([unescaped, "${"], after),
            (None, _) => ([before, "${"], after),
        };
        filled.extend(pieces);
        text = rest;
    }
    filled + text
}

/// The name in the first `${NAME}` that `Run::fill_in` would leave unexpanded.
pub(crate) fn unknown_variable(text: &str) -> Option<&str> {
    let names = text.split("${").skip(1).filter_map(|after| Some(after.split_once('}')?.0));
    names.into_iter().find(|name| !VARIABLES.contains(name))
}

/// Expands `${NAME}` and `$$` in one word of a command. Other dollars stay, and values are not expanded again.
pub(crate) fn expand<'a>(mut word: &str, value: impl Fn(&str) -> Option<&'a str>) -> Result<String, String> {
    let mut expanded = String::new();
    while let Some((before, after)) = word.split_once('$') {
        let (piece, rest) = match after.strip_prefix('{') {
            Some(inner) => {
                let (name, rest) = inner.split_once('}').ok_or("a ${ is not closed; write $$ for a dollar")?;
                (
                    value(name).ok_or_else(|| {
                        format!("there is no variable {name:?}; set it in [env], or write $$ for a dollar")
                    })?,
                    rest,
                )
            }
            None => ("$", after.strip_prefix('$').unwrap_or(after)),
        };
        expanded.extend([before, piece]);
        word = rest;
    }
    Ok(expanded + word)
}

pub(crate) fn check_command(command: &[String], env: &BTreeMap<String, String>) -> Result<(), String> {
    if command.first().is_none_or(|program| program.is_empty()) {
        return Err("it needs a program".to_owned());
    } else if command.iter().any(|word| word.contains('\0')) {
        return Err("it has a zero byte".to_owned());
    }
    let value = |name: &str| (VARIABLES.contains(&name) || env.contains_key(name)).then_some("");
    command.iter().try_for_each(|word| expand(word, value).map(drop))
}

pub(crate) fn check_variable(name: &str, value: &str) -> Result<(), &'static str> {
    if VARIABLES.contains(&name) || name == PID_VARIABLE {
        Err("the agent sets it")
    } else if name.is_empty() || name.contains(['=', '\0']) || value.contains('\0') {
        Err("no variable can have that name or value")
    } else {
        Ok(())
    }
}
