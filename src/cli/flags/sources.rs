//! Gathers the server's settings from the command line, `ETCD_*` variables and the configuration file, into
//! arguments in the one spelling that clap knows.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::Path;

use clap::{Arg, ArgAction, Args, Command};

use super::discovery::RegistryGuards;
use super::security::SecurityFlags;
use super::{Notes, ServerFlags, file, foreign, values};

const CONFIG_FILE: &str = "config-file";
/// These guard something, as all the TLS flags do.
const OTHER_SECURITY_FLAGS: [&str; 6] =
    ["cors", "host-whitelist", "auth-token", "auth-token-ttl", "bcrypt-cost", "zk-super-digest"];

struct Setting {
    value: String,
    /// The variable or the file, or nothing for the command line.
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
}

/// What is not a known flag is passed on, for clap to answer or refuse.
pub fn gather(arguments: Vec<OsString>, notes: &mut Notes) -> Result<Vec<OsString>, String> {
    gather_from(arguments, true, notes)
}

/// The same without the variables, which belong to the program that embeds a member.
pub fn gather_given(arguments: Vec<OsString>, notes: &mut Notes) -> Result<Vec<OsString>, String> {
    gather_from(arguments, false, notes)
}

fn gather_from(arguments: Vec<OsString>, reads_variables: bool, notes: &mut Notes) -> Result<Vec<OsString>, String> {
    let command = ServerFlags::augment_args(Command::new("quorate")).mut_args(allow_value).no_binary_name(true);
    let mut sources = Sources { command, notes };
    let (mut settings, others) = sources.command_line(arguments)?;
    if !others.is_empty() {
        return Ok(others);
    }
    if reads_variables {
        sources.add_environment(&mut settings)?;
    }
    settings.retain(|_, setting| !setting.value.is_empty());
    if let Some(path) = settings.remove(CONFIG_FILE) {
        let from_file = sources.file(&path.value).map_err(|problem| format!("in {:?}, {problem}", path.value))?;
        sources.set_aside(&settings, &from_file)?;
        settings = from_file;
    }
    settings.into_iter().filter_map(|(name, setting)| sources.argument(&name, setting).transpose()).collect()
}

impl Sources<'_> {
    fn arg(&self, name: &str) -> Option<&Arg> {
        self.command.get_arguments().find(|arg| arg.get_long() == Some(name))
    }

    /// etcd's flags lose their `experimental-` from one release to the next, so both spellings count.
    fn known(&self, spelling: &str) -> Option<String> {
        let name = spelling.strip_prefix("experimental-").unwrap_or(spelling);
        (self.arg(name).is_some() || foreign::find(name).is_some()).then(|| name.to_owned())
    }

    fn is_switch(&self, name: &str) -> bool {
        self.arg(name).is_some_and(Arg::is_require_equals_set)
            || foreign::find(name).is_some_and(|flag| flag.is_switch(name))
    }

    /// As in Go, one dash is as good as two, and the last value given wins.
    fn command_line(&self, arguments: Vec<OsString>) -> Result<(Settings, Vec<OsString>), String> {
        let not_text = |_| "an argument is not valid UTF-8".to_owned();
        let arguments = arguments.into_iter().map(|each| each.into_string().map_err(not_text));
        let mut arguments = arguments.collect::<Result<Vec<_>, _>>()?.into_iter();
        let mut settings = Settings::new();
        while let Some(argument) = arguments.next() {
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
            settings.insert(name, Setting { value, origin: None });
        }
        Ok((settings, Vec::new()))
    }

    /// An unknown variable is not fatal, since Kubernetes sets the likes of `ETCD_SERVICE_PORT`.
    fn add_environment(&mut self, settings: &mut Settings) -> Result<(), String> {
        for (variable, value) in std::env::vars_os().collect::<BTreeMap<_, _>>() {
            let variable = variable.to_string_lossy().into_owned();
            let Some(spelling) = variable.strip_prefix("ETCD_").filter(|_| !value.is_empty()) else { continue };
            let Some(name) = self.known(&spelling.to_ascii_lowercase().replace('_', "-")) else {
                self.notes.warn(format!("the variable {variable} is no setting, and has no effect"));
                continue;
            };
            let value = value.to_str().ok_or_else(|| format!("{variable} is not valid UTF-8"))?.trim().to_owned();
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

    fn file(&mut self, path: &str) -> Result<Settings, String> {
        let mut settings = Settings::new();
        for (key, mut value) in file::read(Path::new(path))? {
            let Some(name) = self.known(&key).filter(|name| name != CONFIG_FILE) else {
                self.notes.warn(format!("in {path:?}, {key:?} is no setting, and has no effect"));
                continue;
            };
            // etcd reads a bare number in its file as nanoseconds.
            let takes_duration =
                self.arg(&name).and_then(Arg::get_value_names).is_some_and(|names| names[0] == "DURATION");
            if takes_duration && value.parse::<u64>().is_ok() {
                value.push_str("ns");
            }
            let setting = Setting { value: value.clone(), origin: Some(format!("{path:?}")) };
            if settings.insert(name, setting).is_some_and(|earlier| earlier.value != value) {
                return Err(format!("{key} is set twice"));
            }
        }
        Ok(settings)
    }

    /// As in etcd, a file replaces flags and variables. But a guard that was asked for is never dropped.
    fn set_aside(&mut self, others: &Settings, from_file: &Settings) -> Result<(), String> {
        for (name, setting) in others {
            if from_file.get(name).is_none_or(|own| own.value != setting.value) {
                let what = setting.origin.clone().unwrap_or_else(|| format!("--{name}"));
                if is_about_security(name) {
                    return Err(format!("{what} would have no effect beside --config-file; move it into the file"));
                }
                self.notes.warn(format!("{what} has no effect beside --config-file"));
            }
        }
        Ok(())
    }

    /// A bad value from a variable or the file is reported here, while its origin is known.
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
    let guards = RegistryGuards::augment_args(SecurityFlags::augment_args(Command::new("tls")));
    OTHER_SECURITY_FLAGS.contains(&name) || guards.get_arguments().any(|arg| arg.get_long() == Some(name))
}
