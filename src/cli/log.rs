//! The log: its level, its form and where it goes.

use std::fs::OpenOptions;
use std::io::{self, IsTerminal};
use std::os::unix::fs::OpenOptionsExt;
use std::sync::Arc;

use clap::{Args, ValueEnum};
use tracing_subscriber::EnvFilter;
use tracing_subscriber::fmt::writer::{BoxMakeWriter, MakeWriterExt};

use super::flags::List;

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

    /// `QUORATE_LOG` overrides the level, in the syntax of `tracing`'s filters.
    pub fn start(&self) -> Result<(), String> {
        let level = match self.log_level {
            Level::Debug => "debug",
            Level::Info => "info",
            Level::Warn => "warn",
            Level::Error => "error",
        };
        // openraft reports every failed call. The engine says what matters once.
        let filter =
            EnvFilter::try_from_env("QUORATE_LOG").unwrap_or_else(|_| EnvFilter::new(format!("off,quorate={level}")));
        let mut places: Vec<_> = self.log_outputs.iter().map(|place| canonical(place)).collect();
        places.sort_unstable();
        places.dedup();
        let writers = places.iter().map(|place| open(place)).collect::<Result<Vec<_>, _>>()?;
        let writer = writers.into_iter().reduce(|all, next| BoxMakeWriter::new(all.and(next)));
        let colours = places.iter().all(|place| *place == "stderr") && io::stderr().is_terminal();
        let logger = tracing_subscriber::fmt().log_internal_errors(false).with_env_filter(filter).with_target(false);
        let logger = logger.with_writer(writer.unwrap_or_else(|| BoxMakeWriter::new(io::stderr)));
        match self.log_format {
            Format::Text => logger.with_ansi(colours).init(),
            Format::Json => logger.json().flatten_event(true).with_current_span(false).with_span_list(false).init(),
        }
        Ok(())
    }
}

/// systemd passes standard error on to its journal.
fn canonical(place: &str) -> &str {
    if matches!(place, "default" | "systemd/journal") { "stderr" } else { place.trim_start_matches("file://") }
}

fn open(place: &str) -> Result<BoxMakeWriter, String> {
    match place {
        "stderr" => Ok(BoxMakeWriter::new(io::stderr)),
        "stdout" => Ok(BoxMakeWriter::new(io::stdout)),
        path => match OpenOptions::new().append(true).create(true).mode(0o640).open(path) {
            Ok(file) => Ok(BoxMakeWriter::new(Arc::new(file))),
            Err(error) => Err(format!("--log-outputs: cannot open {path:?}: {error}")),
        },
    }
}
