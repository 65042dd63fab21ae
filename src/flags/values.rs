//! Parsers for lists, durations and other values, in the forms that etcd accepts.

use std::net::{SocketAddr, ToSocketAddrs};
use std::ops::Deref;
use std::str::FromStr;
use std::time::Duration;

use quorate_state::discovery::registry::{BadInput, names};
pub use quorate_state::units::duration;

/// A comma-separated list. Spaces around items and empty items are ignored.
#[derive(Clone, Debug)]
pub struct List<T>(pub Vec<T>);

impl<T: FromStr> FromStr for List<T> {
    type Err = T::Err;

    fn from_str(text: &str) -> Result<Self, T::Err> {
        text.split(',')
            .map(str::trim)
            .filter(|item| !item.is_empty())
            .map(str::parse)
            .collect::<Result<_, _>>()
            .map(Self)
    }
}

impl<T> Deref for List<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.0
    }
}

/// Parses a time above zero, given as a number of seconds or as a duration.
pub fn seconds(text: &str) -> Result<Duration, String> {
    let time = duration(text).or_else(|_| duration(&format!("{}s", text.trim())));
    time.ok().filter(|time| !time.is_zero()).ok_or_else(|| "it is not a number of seconds above zero".to_owned())
}

/// Parses a whole number as Go and YAML 1.1 write it: `10_000`, `0x10`, `010` in octal, or `8.5e+09` as Helm does.
pub fn integer(text: &str) -> Option<i128> {
    let text = text.trim().replace('_', "").to_ascii_lowercase();
    let (sign, unsigned) = text.strip_prefix('-').map_or((1, text.trim_start_matches('+')), |rest| (-1, rest));
    let mut radixes = [("0x", 16), ("0o", 8), ("0b", 2), ("0", 8), ("", 10)].into_iter();
    let exact = radixes.find_map(|(prefix, radix)| u64::from_str_radix(unsigned.strip_prefix(prefix)?, radix).ok());
    let whole = || unsigned.parse::<f64>().ok().filter(|it| it.fract() == 0.0 && (0.0..=u64::MAX as f64).contains(it));
    exact.or_else(|| whole().map(|number| number as u64)).map(|number| sign * i128::from(number))
}

pub fn switch(text: &str) -> Result<bool, String> {
    match text.trim().to_ascii_lowercase().as_str() {
        "true" | "t" | "1" | "yes" | "y" | "on" => Ok(true),
        "false" | "f" | "0" | "no" | "n" | "off" => Ok(false),
        _ => Err("it is neither true nor false".to_owned()),
    }
}

pub fn datacenter(text: &str) -> Result<String, BadInput> {
    names::datacenter(text.trim()).map(|()| text.trim().to_owned())
}

/// Resolves `host:port`. It prefers a name's IPv4 address, and an empty host means every address.
pub fn socket_address(text: &str) -> Result<SocketAddr, String> {
    let (host, port) = text.trim().rsplit_once(':').ok_or("it has no port; write host:port")?;
    let port = port.parse().map_err(|_| format!("the port {port:?} is not a number up to 65535"))?;
    let host = if host.is_empty() { "0.0.0.0" } else { host.trim_matches(['[', ']']) };
    let found = (host, port).to_socket_addrs().ok().and_then(|all| all.min_by_key(SocketAddr::is_ipv6));
    found.ok_or_else(|| format!("the host {host:?} has no address"))
}
