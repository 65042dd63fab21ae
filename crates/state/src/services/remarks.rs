//! Warnings about specs that are valid, but may not do what their author expects.

use super::spec::{STOP_TIMEOUT_DEFAULT, Spec};
use super::variables::unknown_variable;

pub fn remarks(spec: &Spec) -> Vec<String> {
    let path = spec.health.iter().flat_map(|health| &health.http).map(|path| ("health.http".to_owned(), path));
    let folder = spec.folder.iter().map(|folder| ("folder".to_owned(), folder));
    let texts = spec.env.iter().map(|(name, text)| (format!("env.{name}"), text)).chain(folder).chain(path);
    let mut remarks = Vec::from_iter(texts.filter_map(|(key, text)| {
        Some(format!(
            "{key}: ${{{}}} stays as typed, since only the agent's variables expand here",
            unknown_variable(text)?
        ))
    }));
    // An argument with whitespace may be a shell script, in which the shell does expand `$PORT`.
    let arguments = spec.command.iter().filter(|word| !word.contains(char::is_whitespace));
    let mut bare =
        arguments.chain(spec.env.values()).filter(|text| text.contains("$PORT") || text.contains("$QUORATE_"));
    remarks.extend(
        bare.next().map(|text| format!("{text:?} stays as typed, since a variable needs braces, as in ${{PORT}}")),
    );
    if spec.at_most_one && spec.stop_timeout > STOP_TIMEOUT_DEFAULT {
        remarks.push(
            "stop_timeout: at_most_one cuts it short if the host loses touch with the cluster, to a fifth of the agent's --ttl"
                .to_owned(),
        );
    }
    remarks
}
