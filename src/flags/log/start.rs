//! Sets up the process's logger. Only the binary does: a program that embeds a member has its own.

use std::fs::OpenOptions;
use std::io::{self, IsTerminal};
use std::os::unix::fs::OpenOptionsExt;
use std::sync::Arc;

use tracing_subscriber::EnvFilter;
use tracing_subscriber::fmt::writer::{BoxMakeWriter, MakeWriterExt};

use super::{Format, Level, LogFlags};

impl LogFlags {
    /// Installs the logger. `QUORATE_LOG` overrides the level, in the syntax of `tracing`'s filters.
    pub fn start(&self) -> Result<(), String> {
        let level = match self.log_level {
            Level::Debug => "debug",
            Level::Info => "info",
            Level::Warn => "warn",
            Level::Error => "error",
        };
        // Other crates are off by default: openraft logs every failed call, and the engine logs what matters once.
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

/// Normalizes the name of a log output. The journal is `stderr`, since systemd passes standard error on to it.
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
