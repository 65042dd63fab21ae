//! What the client commands print.

use std::io::{self, IsTerminal, Write};

use base64::prelude::{BASE64_STANDARD, Engine};
use clap::Args;
use serde_json::Value;

#[derive(Args, Clone, Copy)]
pub struct Output {
    /// Print JSON, one value on each line
    #[arg(long, global = true)]
    pub json: bool,
}

impl Output {
    pub fn print(self, json: impl FnOnce() -> Value, lines: impl IntoIterator<Item: AsRef<[u8]>>) -> io::Result<()> {
        let mut out = io::stdout().lock();
        if self.json {
            return writeln!(out, "{}", json());
        }
        // A pipe gets the exact bytes. A terminal gets escaped text, so that a stored value cannot control it.
        let (is_terminal, mut out) = (out.is_terminal(), io::BufWriter::new(out));
        for line in lines {
            if is_terminal { out.write_all(as_text(line.as_ref()).as_bytes()) } else { out.write_all(line.as_ref()) }?;
            out.write_all(b"\n")?;
        }
        out.flush()
    }
}

/// Lays out rows as aligned lines, the first being the headings. Control characters become spaces, so that no cell can
/// break its line.
pub fn table<const N: usize>(rows: impl IntoIterator<Item = [String; N]>) -> Vec<String> {
    let rows: Vec<_> = rows.into_iter().map(|row| row.map(|cell| cell.replace(char::is_control, " "))).collect();
    let widths: [usize; N] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0));
    let line = |row: &[String; N]| {
        String::from_iter(row.iter().zip(widths).map(|(cell, width)| format!("{cell:0$}  ", width.min(1000))))
    };
    rows.iter().map(|row| line(row).trim_end().to_owned()).collect()
}

/// Adds byte strings to a JSON object as text. One that is not UTF-8 goes in a field `<name>_base64` instead.
pub fn with_bytes<const N: usize>(mut object: Value, fields: [(&str, &[u8]); N]) -> Value {
    for (name, bytes) in fields {
        match str::from_utf8(bytes) {
            Ok(text) => object[name] = text.into(),
            Err(_) => object[format!("{name}_base64")] = BASE64_STANDARD.encode(bytes).into(),
        }
    }
    object
}

fn as_text(bytes: &[u8]) -> String {
    let mut text = String::new();
    for chunk in bytes.utf8_chunks() {
        for character in chunk.valid().chars() {
            if character.is_control() && !matches!(character, '\n' | '\t') {
                text.extend(character.escape_default());
            } else {
                text.push(character);
            }
        }
        text.extend(chunk.invalid().escape_ascii().map(char::from));
    }
    text
}

#[cfg(test)]
mod tests {
    #[test]
    fn control_bytes_never_reach_a_terminal() {
        assert_eq!(super::as_text(b"caf\xc3\xa9\n\x1b[2J\xff"), "café\n\\u{1b}[2J\\xff");
    }
}
