//! Gathers the server's settings from the command line, `ETCD_*` variables and the configuration file, into
//! arguments in the one spelling that clap knows.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::Path;

use clap::{Arg, ArgAction, Args, Command};

use super::bootstrap::ServiceSecurityFlags;
use super::data_dir::DataDirSettings;
use super::security::SecurityFlags;
use super::spelling::Suggestion;
use super::{Notes, ServerFlags, data_dir, file, foreign, leniency, spelling, values};

const CONFIG_FILE: &str = "config-file";
const FEATURE_GATES: &str = "feature-gates";
/// The flags that count as security settings, in addition to all the TLS flags.
const OTHER_SECURITY_FLAGS: [&str; 6] =
    ["cors", "host-whitelist", "auth-token", "auth-token-ttl", "bcrypt-cost", "zk-super-digest"];

struct Setting {
    value: String,
    /// The variable or file that the value came from, or `None` for the command line.
    origin: Option<String>,
}

type Settings = BTreeMap<String, Setting>;

/// Lets a flag that needs no value take one, as in `--auto-tls=false`.
pub fn allow_value(arg: Arg) -> Arg {
    if !matches!(arg.get_action(), ArgAction::SetTrue) {
        return arg;
    }
    let arg =
        if arg.get_default_values().is_empty() { arg.default_value("false").hide_default_value(true) } else { arg };
    let arg = arg.action(ArgAction::Set).num_args(0..=1).require_equals(true).default_missing_value("true");
    arg.value_name("BOOL").value_parser(values::switch)
}

struct Sources<'a> {
    command: Command,
    notes: &'a mut Notes,
    unknown: Vec<Unknown>,
}

/// A key in the file, or a variable, that matches no setting.
struct Unknown {
    /// How messages refer to the key or variable.
    subject: String,
    spelling: String,
    value: Option<String>,
}

/// Merges the arguments, variables and configuration file into arguments for clap. An unknown flag is passed on, for
/// clap to answer or refuse.
pub fn gather(arguments: Vec<OsString>, notes: &mut Notes) -> Result<Vec<OsString>, String> {
    gather_from(arguments, true, notes)
}

/// Like `gather`, but ignores the environment, which belongs to the program that embeds a member.
pub fn gather_given(arguments: Vec<OsString>, notes: &mut Notes) -> Result<Vec<OsString>, String> {
    gather_from(arguments, false, notes)
}

fn gather_from(arguments: Vec<OsString>, reads_variables: bool, notes: &mut Notes) -> Result<Vec<OsString>, String> {
    let command = ServerFlags::augment_args(Command::new("quorate")).mut_args(allow_value).no_binary_name(true);
    let mut sources = Sources { command, notes, unknown: Vec::new() };
    let (mut settings, others) = sources.command_line(arguments)?;
    if !others.is_empty() {
        return Ok(others);
    }
    if reads_variables {
        sources.add_environment(&mut settings)?;
    }
    settings.retain(|_, setting| !setting.value.is_empty());
    let has_file = settings.contains_key(CONFIG_FILE);
    if let Some(path) = settings.remove(CONFIG_FILE) {
        let mut from_file = sources.file(&path.value).map_err(|problem| format!("in {:?}, {problem}", path.value))?;
        keep_data_dir_and_cluster_state(&mut settings, &mut from_file)?;
        sources.check_overridden_by_file(&settings, &from_file)?;
        settings = from_file;
    }
    sources.report_unknown(|name| settings.contains_key(name) || (has_file && name == CONFIG_FILE))?;
    settings.into_iter().filter_map(|(name, setting)| sources.argument(&name, setting).transpose()).collect()
}

/// Carries `data-dir` and `initial-cluster-state` over to the file's settings, where dropping them would make the
/// member found an empty cluster.
fn keep_data_dir_and_cluster_state(others: &mut Settings, from_file: &mut Settings) -> Result<(), String> {
    let [given, file] = [&*others, &*from_file].map(|settings| {
        let [data_dir, name] = ["data-dir", "name"].map(|flag| settings.get(flag).map(|setting| &setting.value[..]));
        DataDirSettings { data_dir, name }
    });
    if data_dir::is_kept(&given, &file)? {
        from_file.extend(others.remove_entry("data-dir"));
    }
    if !from_file.contains_key("initial-cluster-state") {
        from_file.extend(others.remove_entry("initial-cluster-state"));
    }
    Ok(())
}

impl Sources<'_> {
    fn arg(&self, name: &str) -> Option<&Arg> {
        self.command.get_arguments().find(|arg| arg.get_long() == Some(name))
    }

    /// Returns a known flag's usual name. etcd drops `experimental-` between releases, so both spellings are accepted.
    fn known(&self, spelling: &str) -> Option<String> {
        let name = spelling.strip_prefix("experimental-").unwrap_or(spelling);
        // etcd 3.5's configuration file uses this spelling.
        let name = if name == "snapshot-catch-up-entries" { "snapshot-catchup-entries" } else { name };
        (self.arg(name).is_some() || foreign::find(name).is_some()).then(|| name.to_owned())
    }

    fn is_switch(&self, name: &str) -> bool {
        self.arg(name).is_some_and(Arg::is_require_equals_set)
            || foreign::find(name).is_some_and(|flag| flag.is_switch(name))
    }

    fn normalize_value(&mut self, name: &str, value: &str, is_in_file: bool) -> String {
        let flag = self.command.get_arguments().find(|arg| arg.get_long() == Some(name));
        flag.map_or_else(|| value.to_owned(), |flag| leniency::normalize_value(flag, value, is_in_file, self.notes))
    }

    fn is_default(&self, name: &str, value: &str) -> bool {
        let is = |default: &str| {
            default == value || (self.is_switch(name) && values::switch(default) == values::switch(value))
        };
        self.arg(name)
            .is_some_and(|flag| flag.get_default_values().iter().any(|default| default.to_str().is_some_and(is)))
    }

    /// Parses the command line. As in Go, one dash is as good as two, and the last value given wins.
    fn command_line(&mut self, arguments: Vec<OsString>) -> Result<(Settings, Vec<OsString>), String> {
        let not_text = |_| "an argument is not valid UTF-8".to_owned();
        let arguments = arguments.into_iter().map(|each| each.into_string().map_err(not_text));
        let mut arguments = arguments.collect::<Result<Vec<_>, _>>()?.into_iter();
        let mut settings = Settings::new();
        while let Some(argument) = arguments.next() {
            if argument == "--" && arguments.len() == 0 {
                break;
            }
            let flag = argument.strip_prefix("--").or_else(|| argument.strip_prefix('-')).unwrap_or_default();
            let (spelling, value) = flag.split_once('=').map_or((flag, None), |(name, value)| (name, Some(value)));
            let Some(name) = self.known(spelling) else {
                let other = match spelling {
                    "help" | "version" => format!("--{spelling}"),
                    _ if argument.starts_with('-') => argument,
                    _ => {
                        return Err(format!(
                            "{argument:?} is no flag; a switch takes its value as in --auto-tls=false"
                        ));
                    }
                };
                return Ok((settings, vec![other.into()]));
            };
            let value = match value {
                Some(value) => value.to_owned(),
                None if self.is_switch(&name) => "true".to_owned(),
                None => {
                    let value = arguments.next().filter(|value| !value.starts_with("--"));
                    value.ok_or_else(|| format!("--{spelling} needs a value"))?
                }
            };
            let value = match settings.get(&name) {
                Some(earlier) if name == FEATURE_GATES => format!("{},{value}", earlier.value),
                _ => self.normalize_value(&name, &value, false),
            };
            settings.insert(name, Setting { value, origin: None });
        }
        Ok((settings, Vec::new()))
    }

    /// Adds the `ETCD_*` variables. An unknown one is not fatal, since Kubernetes sets the likes of
    /// `ETCD_SERVICE_PORT`.
    fn add_environment(&mut self, settings: &mut Settings) -> Result<(), String> {
        for (variable, value) in std::env::vars_os().collect::<BTreeMap<_, _>>() {
            let variable = variable.to_string_lossy().into_owned();
            let Some(spelling) = variable.strip_prefix("ETCD_").filter(|_| !value.is_empty()) else { continue };
            let Some(name) = self.known(&spelling.to_ascii_lowercase().replace('_', "-")) else {
                let (subject, value) = (format!("the variable {variable}"), value.into_string().ok());
                self.unknown.push(Unknown { subject, spelling: spelling.to_owned(), value });
                continue;
            };
            let value = value.to_str().ok_or_else(|| format!("{variable} is not valid UTF-8"))?.trim();
            let value = self.normalize_value(&name, value, false);
            match settings.get(&name) {
                None => _ = settings.insert(name, Setting { value, origin: Some(variable) }),
                Some(first) if first.value == value => {}
                Some(first) => {
                    let winner = first.origin.clone().unwrap_or_else(|| format!("--{name}"));
                    if is_about_security(&name) {
                        return Err(format!("{winner} and {variable} disagree; remove one of them"));
                    }
                    self.notes.warn(format!("{variable} has no effect, since {winner} is given"));
                }
            }
        }
        Ok(())
    }

    /// Returns the flag that a key of the file sets, and its rank. The spelling that etcd reads outranks the others.
    fn flag_of(&self, key: &str) -> Option<(String, u8)> {
        let Some((section, key)) = key.split_once('.') else {
            let name = self.known(key).filter(|name| name != CONFIG_FILE)?;
            let rank = 1 + u8::from(name != key);
            return Some((name, rank));
        };
        if let Some(name) = file::flag_of(section, key).and_then(|name| self.known(&name)) {
            return Some((name, 3));
        }
        // Accept a flag's own name in its section, such as `peer-client-cert-auth` in an old etcd sample file.
        let name = self.known(key).filter(|name| is_about_security(name))?;
        let fits = (section == file::CLIENT_SECTION && !name.starts_with("peer-"))
            || (section == file::PEER_SECTION && !name.starts_with("client-"));
        fits.then_some((name, 0))
    }

    fn file(&mut self, path: &str) -> Result<Settings, String> {
        let (mut warnings, mut known) = (Vec::new(), Vec::new());
        for file::Entry { key, value } in file::read(Path::new(path), &mut warnings)? {
            let top = key.split('.').next().unwrap_or_default();
            match (self.flag_of(&key), value) {
                (Some((name, rank)), Some(value)) => {
                    known.push((rank, self.normalize_value(&name, &value, true), name, key))
                }
                (Some((name, _)), None) if self.arg(&name).is_some() => {
                    return Err(format!("{key} has to be a value, or a list of values"));
                }
                _ if self.arg(top).is_some() && top != key => {
                    return Err(format!("{top} has to be a value, or a list of values"));
                }
                (_, value) => {
                    let shown = if top == key { format!("{key:?}") } else { key.escape_debug().to_string() };
                    self.unknown.push(Unknown { subject: format!("in {path:?}, {shown}"), spelling: key, value });
                }
            }
        }
        known.sort_by_key(|&(rank, ..)| rank);
        let mut settings = Settings::new();
        for (_, value, name, key) in known.into_iter().filter(|(_, value, ..)| !value.is_empty()) {
            let setting = Setting { value: value.clone(), origin: Some(format!("{path:?}")) };
            if settings.insert(name.clone(), setting).is_some_and(|earlier| earlier.value != value) {
                warnings.push(format!("--{name} is set twice, and only {key} has any effect"));
            }
        }
        warnings.iter().for_each(|warning| self.notes.warn(format!("in {path:?}, {warning}")));
        Ok(settings)
    }

    /// Warns of unknown keys and variables, which etcd ignores. One that is surely a typo for a missing security or
    /// folder setting is an error.
    fn report_unknown(&mut self, is_set: impl Fn(&str) -> bool) -> Result<(), String> {
        let known: Vec<_> =
            super::names().into_iter().map(|name| (name.clone(), name)).chain(file::security_keys()).collect();
        for Unknown { subject, spelling, value } in std::mem::take(&mut self.unknown) {
            let is_missed = |guess: &Suggestion| {
                guess.is_vital(is_set("data-dir"))
                    && !is_set(&guess.flag)
                    && value.as_ref().is_some_and(|value| !self.is_default(&guess.flag, value))
            };
            let hint = match spelling::guess(&spelling, &known).filter(|guess| guess.key != spelling) {
                Some(guess) if is_missed(&guess) => {
                    return Err(format!(
                        "{subject} is no setting, and the member would start without {}; correct it or remove it",
                        guess.key
                    ));
                }
                guess => guess.map(|guess| format!("; {} is one", guess.key)).unwrap_or_default(),
            };
            self.notes.warn(format!("{subject} is no setting, and has no effect{hint}"));
        }
        Ok(())
    }

    /// Warns of the flags and variables that the file overrides, as in etcd. Losing a security setting is an error.
    fn check_overridden_by_file(&mut self, others: &Settings, from_file: &Settings) -> Result<(), String> {
        for (name, setting) in others {
            if from_file.get(name).is_none_or(|own| own.value != setting.value) {
                let what = setting.origin.clone().unwrap_or_else(|| format!("--{name}"));
                if is_about_security(name) && !self.is_default(name, &setting.value) {
                    return Err(format!("{what} would have no effect beside --config-file; move it into the file"));
                }
                self.notes.warn(format!("{what} has no effect beside --config-file"));
            }
        }
        Ok(())
    }

    /// Turns a setting into an argument for clap. A bad value from a variable or the file is reported here, while its
    /// origin is known.
    fn argument(&mut self, name: &str, Setting { value, origin }: Setting) -> Result<Option<OsString>, String> {
        let located =
            |problem: String| origin.as_ref().map_or(problem.clone(), |origin| format!("in {origin}, {problem}"));
        if let Some(flag) = foreign::find(name) {
            self.notes.inform(flag.judge(name, &value).map_err(located)?);
            return Ok(None);
        }
        let argument = format!("--{name}={value}");
        if origin.is_some()
            && let Err(error) = self.command.try_get_matches_from_mut([&argument])
        {
            let error = error.to_string();
            return Err(located(error.lines().next().unwrap_or_default().trim_start_matches("error: ").to_owned()));
        }
        Ok(Some(argument.into()))
    }
}

fn is_about_security(name: &str) -> bool {
    let guards = ServiceSecurityFlags::augment_args(SecurityFlags::augment_args(Command::new("tls")));
    OTHER_SECURITY_FLAGS.contains(&name) || guards.get_arguments().any(|arg| arg.get_long() == Some(name))
}
