//! Writes stacks in pprof's format, with their functions named, so that a reader needs no copy of the binary.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use prost::Message;

use super::sampler::Stacks;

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
    #[prost(uint64, tag = "3")]
    address: u64,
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
    /// By name and file.
    functions: HashMap<(i64, i64), u64>,
}

pub fn encode(stacks: &Stacks, period: Duration, duration: Duration) -> Vec<u8> {
    let mut builder = Builder::default();
    builder.string(String::new());
    let [count, time] = [("samples", "count"), ("cpu", "nanoseconds")]
        .map(|(kind, unit)| ValueType { kind: builder.string(kind.into()), unit: builder.string(unit.into()) });
    let addresses: BTreeSet<_> = stacks.keys().flatten().collect();
    addresses.into_iter().for_each(|&address| builder.locate(address));
    // The debug information that was read is large, and seldom needed again.
    backtrace::clear_symbol_cache();

    let period = period.as_nanos() as i64;
    let sample = |(stack, &seen): (&Vec<usize>, &i64)| Sample {
        location_ids: stack.iter().map(|&address| address as u64).collect(),
        values: vec![seen, seen * period],
    };
    let profile = Profile {
        sample_types: vec![count, time],
        samples: stacks.iter().map(sample).collect(),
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

    /// The address serves as the location's id. It has a line for each function that is inlined there.
    fn locate(&mut self, address: usize) {
        let mut lines = Vec::new();
        backtrace::resolve(std::ptr::without_provenance_mut(address), |symbol| {
            let Some(name) = symbol.name() else { return };
            let file = symbol.filename().map(|file| file.display().to_string()).unwrap_or_default();
            let function_id = self.function(format!("{name:#}"), file);
            lines.push(Line { function_id, number: symbol.lineno().unwrap_or(0).into() });
        });
        self.profile.locations.push(Location { id: address as u64, address: address as u64, lines });
    }
}
