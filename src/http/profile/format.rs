//! Writes stacks in pprof's format, with their functions named, so that a reader needs no copy of the binary.
//!
//! The pprof crate can do this too, but only by compiling a second release of prost and its code generator.

use std::collections::HashMap;
use std::time::Duration;

use pprof::{Frames, Report, Symbol};
use prost::Message;

/// The part of the format that a CPU profile needs. Text is given by its index in `strings`, whose first is empty.
#[derive(Message)]
struct Profile {
    #[prost(message, repeated, tag = "1")]
    sample_types: Vec<ValueType>,
    #[prost(message, repeated, tag = "2")]
    samples: Vec<Sample>,
    #[prost(message, repeated, tag = "4")]
    locations: Vec<Location>,
    #[prost(message, repeated, tag = "5")]
    functions: Vec<Function>,
    #[prost(string, repeated, tag = "6")]
    strings: Vec<String>,
    #[prost(int64, tag = "10")]
    duration_nanos: i64,
    #[prost(message, optional, tag = "11")]
    period_type: Option<ValueType>,
    #[prost(int64, tag = "12")]
    period: i64,
}

#[derive(Clone, Copy, Message)]
struct ValueType {
    #[prost(int64, tag = "1")]
    kind: i64,
    #[prost(int64, tag = "2")]
    unit: i64,
}

#[derive(Message)]
struct Sample {
    #[prost(uint64, repeated, tag = "1")]
    location_ids: Vec<u64>,
    #[prost(int64, repeated, tag = "2")]
    values: Vec<i64>,
}

#[derive(Message)]
struct Location {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(message, repeated, tag = "4")]
    lines: Vec<Line>,
}

#[derive(Message)]
struct Line {
    #[prost(uint64, tag = "1")]
    function_id: u64,
    #[prost(int64, tag = "2")]
    number: i64,
}

#[derive(Message)]
struct Function {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(int64, tag = "2")]
    name: i64,
    #[prost(int64, tag = "4")]
    file: i64,
}

#[derive(Default)]
struct Builder {
    profile: Profile,
    strings: HashMap<String, i64>,
    /// Function ids, by the string indexes of their name and file.
    functions: HashMap<(i64, i64), u64>,
}

pub fn encode(report: &Report, period: Duration, duration: Duration) -> Vec<u8> {
    let mut builder = Builder::default();
    builder.string(String::new());
    let [count, time] = [("samples", "count"), ("cpu", "nanoseconds")]
        .map(|(kind, unit)| ValueType { kind: builder.string(kind.into()), unit: builder.string(unit.into()) });

    let period = period.as_nanos() as i64;
    let sample = |(stack, &seen): (&Frames, &isize)| Sample {
        location_ids: stack.frames.iter().map(|symbols| builder.location(symbols)).collect(),
        values: vec![seen as i64, seen as i64 * period],
    };
    let samples = report.data.iter().map(sample).collect();
    let profile = Profile {
        sample_types: vec![count, time],
        samples,
        duration_nanos: duration.as_nanos() as i64,
        period_type: Some(time),
        period,
        ..builder.profile
    };
    profile.encode_to_vec()
}

impl Builder {
    fn string(&mut self, text: String) -> i64 {
        *self.strings.entry(text).or_insert_with_key(|text| {
            self.profile.strings.push(text.clone());
            self.profile.strings.len() as i64 - 1
        })
    }

    fn function(&mut self, name: String, file: String) -> u64 {
        let (name, file) = (self.string(name), self.string(file));
        *self.functions.entry((name, file)).or_insert_with(|| {
            let id = self.profile.functions.len() as u64 + 1;
            self.profile.functions.push(Function { id, name, file });
            id
        })
    }

    /// Adds a location and returns its id. It has one line for each function that is inlined there.
    fn location(&mut self, symbols: &[Symbol]) -> u64 {
        let line = |symbol: &Symbol| Line {
            function_id: self.function(symbol.name(), symbol.filename().into_owned()),
            number: symbol.lineno().into(),
        };
        let (lines, id) = (symbols.iter().map(line).collect(), self.profile.locations.len() as u64 + 1);
        self.profile.locations.push(Location { id, lines });
        id
    }
}
