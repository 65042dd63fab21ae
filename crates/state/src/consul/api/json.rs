//! Reads the JSON of requests as Consul does: a field's name matches in any case, with or without underscores, and
//! `null` counts as absent.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::consul::Refusal;
use crate::units;

pub fn undecodable(cause: impl std::fmt::Display) -> Refusal {
    Refusal::bad(format!("Request decode failed: {cause}"))
}

/// One JSON object of a request.
#[derive(Clone, Default)]
pub struct Fields(Map<String, Value>);

impl Fields {
    pub fn of_body(body: &[u8]) -> Result<Self, Refusal> {
        serde_json::from_slice::<Option<_>>(body).map(|fields| Self(fields.unwrap_or_default())).map_err(undecodable)
    }

    pub fn get(&self, name: &str) -> Option<&Value> {
        let letters = |name| str::bytes(name).filter(|&byte| byte != b'_').map(|byte| byte.to_ascii_lowercase());
        let mut named = self.0.iter().filter(|(given, _)| letters(given).eq(letters(name)));
        named.find(|(_, value)| !value.is_null()).map(|(_, value)| value)
    }

    pub fn has(&self, name: &str) -> bool {
        self.get(name).is_some()
    }

    /// A field as a `T`, or the default of `T` if it is absent.
    pub fn value<T: DeserializeOwned + Default>(&self, name: &str) -> Result<T, Refusal> {
        let value = self.get(name).map(T::deserialize).transpose();
        value.map(Option::unwrap_or_default).map_err(|error| undecodable(format!("{name}: {error}")))
    }

    pub fn text(&self, name: &str) -> Result<String, Refusal> {
        self.value(name)
    }

    pub fn texts(&self, name: &str) -> Result<Vec<String>, Refusal> {
        self.value(name)
    }

    pub fn map(&self, name: &str) -> Result<BTreeMap<String, String>, Refusal> {
        self.value(name)
    }

    pub fn object(&self, name: &str) -> Result<Option<Self>, Refusal> {
        Ok(self.value::<Option<_>>(name)?.map(Self))
    }

    pub fn objects(&self, name: &str) -> Result<Vec<Self>, Refusal> {
        Ok(self.value::<Vec<Option<_>>>(name)?.into_iter().flatten().map(Self).collect())
    }

    /// A duration in Go's notation, or a number of nanoseconds. An empty text counts as absent.
    pub fn duration(&self, name: &str) -> Result<Option<Duration>, Refusal> {
        match self.get(name) {
            None => Ok(None),
            Some(Value::String(text)) if text.is_empty() => Ok(None),
            Some(Value::String(text)) => {
                units::duration(text).map(Some).map_err(|cause| undecodable(format!("{name}: {cause}")))
            }
            Some(value) => match value.as_f64().filter(|nanos| *nanos >= 0.0) {
                Some(nanos) => Ok(Some(Duration::from_nanos(nanos as u64))),
                None => Err(undecodable(format!("{name}: it is not a duration"))),
            },
        }
    }
}

impl From<Map<String, Value>> for Fields {
    fn from(fields: Map<String, Value>) -> Self {
        Self(fields)
    }
}
