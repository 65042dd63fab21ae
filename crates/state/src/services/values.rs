//! Serde helpers for spec values that may be written either as numbers or as text.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use serde::de::{Error, Visitor};
use serde::{Deserialize, Deserializer, Serializer};

use crate::units;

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

/// Serde for an amount of CPU, which is written in processors and held in millicores.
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

/// Serde for a duration, rounded to whole milliseconds. A bare number means seconds.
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

/// Serde for an optional duration, whose key is left out of the JSON unless it is set.
pub mod optional_time {
    use super::*;

    pub fn serialize<S: Serializer>(given: &Option<Duration>, serializer: S) -> Result<S::Ok, S::Error> {
        match given {
            Some(given) => time::serialize(given, serializer),
            None => serializer.serialize_none(),
        }
    }

    pub fn deserialize<'a, D: Deserializer<'a>>(deserializer: D) -> Result<Option<Duration>, D::Error> {
        time::deserialize(deserializer).map(Some)
    }
}

/// Text that may also be written as an integer or a boolean. A float is refused, since `1.10` would become `1.1`.
struct Text(String);

impl<'a> Deserialize<'a> for Text {
    fn deserialize<D: Deserializer<'a>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(TextVisitor).map(Self)
    }
}

struct TextVisitor;

impl Visitor<'_> for TextVisitor {
    type Value = String;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("text in quotes")
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<String, E> {
        Ok(text.to_owned())
    }

    fn visit_i64<E: Error>(self, number: i64) -> Result<String, E> {
        Ok(number.to_string())
    }

    fn visit_u64<E: Error>(self, number: u64) -> Result<String, E> {
        Ok(number.to_string())
    }

    fn visit_bool<E: Error>(self, value: bool) -> Result<String, E> {
        Ok(value.to_string())
    }
}

pub fn optional_text<'a, D: Deserializer<'a>>(deserializer: D) -> Result<Option<String>, D::Error> {
    Ok(Option::<Text>::deserialize(deserializer)?.map(|text| text.0))
}

pub fn text_table<'a, D: Deserializer<'a>>(deserializer: D) -> Result<BTreeMap<String, String>, D::Error> {
    Ok(BTreeMap::<String, Text>::deserialize(deserializer)?.into_iter().map(|(key, text)| (key, text.0)).collect())
}
