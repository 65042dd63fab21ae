//! The logging flags: level, format and outputs.

#[cfg(feature = "cli")]
mod start;

use clap::{Args, ValueEnum};

use super::List;

#[derive(Args, Clone)]
#[command(next_help_heading = "Log")]
pub struct LogFlags {
    /// The least that is worth a line
    #[arg(long, value_name = "LEVEL", default_value = "info", ignore_case = true)]
    log_level: Level,
    /// Lines of text, or of JSON
    #[arg(long, value_name = "FORMAT", default_value = "text")]
    log_format: Format,
    /// Any of stderr, stdout and files to append to
    #[arg(long, value_name = "PLACES", default_value = "stderr")]
    log_outputs: List<String>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Level {
    Debug,
    Info,
    Warn,
    #[value(aliases = ["dpanic", "panic", "fatal"])]
    Error,
}

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    #[value(alias = "console")]
    Text,
    Json,
}

impl LogFlags {
    pub fn errors_only() -> Self {
        Self { log_level: Level::Error, log_format: Format::Text, log_outputs: List(Vec::new()) }
    }

    pub fn for_commands() -> Self {
        Self { log_level: Level::Info, ..Self::errors_only() }
    }

    pub fn with_debug(self, is_on: bool) -> Self {
        if is_on { Self { log_level: Level::Debug, ..self } } else { self }
    }
}
