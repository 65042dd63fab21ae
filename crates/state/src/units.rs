//! Parses and formats durations, sizes and shares of a processor, as people write them.

use std::time::Duration;

const DURATION_MAX: Duration = Duration::from_secs(290 * 365 * 24 * 3600);

/// Parses a duration in Go's notation, such as `1h30m` or `0.5s`.
pub fn duration(text: &str) -> Result<Duration, String> {
    let bad = || "it is not a duration such as 500ms, 10s or 1h30m".to_owned();
    let is_numeral = |character: char| character.is_ascii_digit() || character == '.';
    let (mut rest, mut seconds) = (text.trim(), 0.0);
    if rest == "0" {
        return Ok(Duration::ZERO);
    }
    loop {
        let (number, tail) = rest.split_at(rest.find(|character| !is_numeral(character)).ok_or_else(bad)?);
        let (unit, tail) = tail.split_at(tail.find(is_numeral).unwrap_or(tail.len()));
        let unit = match unit {
            "ns" => 1e-9,
            "us" | "µs" | "μs" => 1e-6,
            "ms" => 1e-3,
            "s" => 1.0,
            "m" => 60.0,
            "h" => 3600.0,
            _ => return Err(bad()),
        };
        seconds += number.parse::<f64>().map_err(|_| bad())? * unit;
        rest = tail;
        if rest.is_empty() {
            let total = Duration::try_from_secs_f64(seconds).ok().filter(|total| *total <= DURATION_MAX);
            return total.ok_or_else(|| "it is too long a time".to_owned());
        }
    }
}

/// Parses a size into bytes. A bare letter is a binary unit, as in Docker: `128M` is `128MiB`, and `128MB` is less.
pub fn size(text: &str) -> Result<u64, String> {
    let text = text.trim();
    let (number, unit) =
        text.split_at(text.find(|each: char| !each.is_ascii_digit() && each != '.').unwrap_or(text.len()));
    let bad = || format!("{text:?} is not a size such as 128MiB or 1.5G");
    let (letter, base) = match unit.trim().to_ascii_lowercase().as_bytes() {
        [] | [b'b'] => (None, 1.0),
        &([letter] | [letter, b'i'] | [letter, b'i', b'b']) => (Some(letter), 1024.0),
        &[letter, b'b'] => (Some(letter), 1000.0),
        _ => return Err(bad()),
    };
    let power = letter.map_or(Some(0), |letter| b"kmgt".iter().position(|&known| known == letter).map(|at| at + 1));
    let bytes = number.parse::<f64>().map_err(|_| bad())? * f64::powi(base, power.ok_or_else(bad)? as i32);
    if bytes < 2_f64.powi(53) { Ok(bytes.round() as u64) } else { Err(format!("{text:?} is too large a size")) }
}

/// Parses a share of a processor, such as `0.5` or `500m`, into thousandths of a processor.
pub fn millicores(text: &str) -> Result<u64, String> {
    let (number, scale) = text.trim().strip_suffix('m').map_or((text.trim(), 1000.0), |number| (number, 1.0));
    match number.trim().parse::<f64>().map(|number| number * scale) {
        Ok(millis) if millis == 0.0 || (1.0..1e9).contains(&millis) => Ok(millis.round() as u64),
        _ => Err(format!("{text:?} is not a number of processors such as 2, 0.5 or 500m")),
    }
}

pub fn show_size(bytes: u64) -> String {
    let power = (bytes.max(1).ilog(1024) as usize).min(4);
    let scaled = (bytes as f64 * 10.0 / 1024_f64.powi(power as i32)).round() / 10.0;
    format!("{scaled}{}", ["B", "KiB", "MiB", "GiB", "TiB"][power])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn amounts_are_read_as_people_write_them() {
        let sizes = ["128M", "128MiB", "128mi", " 1 GiB", "1.5g", "2kB", "7"].map(|text| size(text).unwrap());
        assert_eq!(sizes, [128 << 20, 128 << 20, 128 << 20, 1 << 30, 3 << 29, 2000, 7]);
        assert!(["", "M", "-1M", "1X", "1Mx", "1..2G", "99999999T", "1é"].iter().all(|text| size(text).is_err()));
        assert_eq!(["2", "0.5", "250m", "0"].map(|text| millicores(text).unwrap()), [2000, 500, 250, 0]);
        assert!(["-1", "NaN", "inf", "0.0001", "half"].iter().all(|text| millicores(text).is_err()));
        assert_eq!([0, 128 << 20, 3 << 29].map(show_size), ["0B", "128MiB", "1.5GiB"]);
    }
}
