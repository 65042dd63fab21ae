//! A spec's amounts, which may be numbers or text.

use std::fmt;
use std::time::Duration;

use serde::de::{Error, Visitor};
use serde::{Deserializer, Serializer};

use crate::core::units;

struct Amount<T>(&'static str, fn(&str) -> Result<T, String>);

impl<T> Visitor<'_> for Amount<T> {
    type Value = T;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.0)
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<T, E> {
        (self.1)(text).map_err(E::custom)
    }

    fn visit_i64<E: Error>(self, number: i64) -> Result<T, E> {
        self.visit_str(&number.to_string())
    }

    fn visit_u64<E: Error>(self, number: u64) -> Result<T, E> {
        self.visit_str(&number.to_string())
    }

    fn visit_f64<E: Error>(self, number: f64) -> Result<T, E> {
        self.visit_str(&number.to_string())
    }
}

pub mod cpu {
    use super::*;

    pub fn serialize<S: Serializer>(millis: &u64, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_f64(*millis as f64 / 1000.0)
    }

    pub fn deserialize<'a, D: Deserializer<'a>>(deserializer: D) -> Result<u64, D::Error> {
        deserializer.deserialize_any(Amount("a number of processors, such as 0.5", units::millicores))
    }
}

pub fn size<'a, D: Deserializer<'a>>(deserializer: D) -> Result<u64, D::Error> {
    deserializer.deserialize_any(Amount("a size, such as \"128MiB\"", units::size))
}

/// In whole milliseconds. A bare number is seconds.
pub mod time {
    use super::*;

    pub fn serialize<S: Serializer>(time: &Duration, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&format_args!("{}ms", time.as_millis()))
    }

    pub fn deserialize<'a, D: Deserializer<'a>>(deserializer: D) -> Result<Duration, D::Error> {
        let read = |text: &str| units::duration(text).or_else(|bad| units::duration(&format!("{text}s")).or(Err(bad)));
        let time = deserializer.deserialize_any(Amount("a time, such as \"10s\"", read))?;
        Ok(Duration::from_millis((time.as_secs_f64() * 1000.0).round() as u64))
    }
}
