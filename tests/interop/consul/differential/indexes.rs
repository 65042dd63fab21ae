//! Compares indexes. The two servers count differently, but have to put changes in the same order.

use std::collections::BTreeMap;

use serde_json::Value;

const FIELDS: [&str; 2] = ["CreateIndex", "ModifyIndex"];

#[derive(Default)]
pub struct Indexes {
    /// Quorate's index for each of Consul's that a record has shown.
    of_records: BTreeMap<u64, u64>,
    /// For each path, the indexes in the headers of its last read, and Quorate's body.
    last_reads: BTreeMap<String, ([u64; 2], Value)>,
}

impl Indexes {
    /// Checks the indexes in two bodies against all earlier ones, and removes them.
    pub fn take_from(&mut self, consul: &mut Value, quorate: &mut Value) -> Result<(), String> {
        match (consul, quorate) {
            (Value::Array(consul), Value::Array(quorate)) => {
                consul.iter_mut().zip(quorate).try_for_each(|(consul, quorate)| self.take_from(consul, quorate))
            }
            (Value::Object(consul), Value::Object(quorate)) => {
                for field in FIELDS {
                    match [consul.remove(field), quorate.remove(field)].map(|index| index?.as_u64()) {
                        [None, None] | [Some(0), Some(0)] => {}
                        [Some(consul @ 1..), Some(quorate @ 1..)] => self.pair(consul, quorate)?,
                        both => return Err(format!("{field} is {both:?}")),
                    }
                }
                let mut fields = consul.iter_mut();
                fields.try_for_each(|(name, consul)| {
                    quorate.get_mut(name).map_or(Ok(()), |quorate| self.take_from(consul, quorate))
                })
            }
            (Value::String(consul), Value::String(quorate)) => {
                // A failed `check-index` ends with the key's index and the wanted one.
                const BEFORE: &str = "current modify index ";
                let [Some(theirs), Some(ours)] = [&*consul, &*quorate].map(|text| text.find(BEFORE)) else {
                    return Ok(());
                };
                let ends = [consul.split_off(theirs), quorate.split_off(ours)];
                let [theirs, ours] = ends.map(|end| end[BEFORE.len()..].split(' ').next().unwrap().parse().unwrap());
                self.in_failed_txn(theirs, ours)
            }
            _ => Ok(()),
        }
    }

    /// The index may be that of the transaction's own write, which Quorate gives out again. So it is not kept.
    fn in_failed_txn(&self, consul: u64, quorate: u64) -> Result<(), String> {
        let known = self.of_records.get(&consul).filter(|&&known| known != quorate);
        known.map_or(Ok(()), |known| Err(format!("Consul's index {consul} is {quorate} here, but was {known}")))
    }

    fn pair(&mut self, consul: u64, quorate: u64) -> Result<(), String> {
        let neighbours = [self.of_records.range(..=consul).next_back(), self.of_records.range(consul..).next()];
        for (other, ours) in neighbours.into_iter().flatten() {
            if consul.cmp(other) != quorate.cmp(ours) {
                return Err(format!("Consul's index {consul} is {quorate} here, but its {other} was {ours}"));
            }
        }
        self.of_records.insert(consul, quorate);
        Ok(())
    }

    /// Checks that Quorate's index of a read has not fallen, and has risen if the body has changed. Returns whether
    /// the two servers agree on whether it has moved.
    pub fn note_read(&mut self, path: &str, indexes: [u64; 2], body: &Value) -> Result<bool, String> {
        let Some((last, last_body)) = self.last_reads.insert(path.to_owned(), (indexes, body.clone())) else {
            return Ok(true);
        };
        if indexes[1] < last[1] + u64::from(*body != last_body) {
            return Err(format!("X-Consul-Index was {} with the body {last_body}", last[1]));
        }
        Ok((indexes[0] == last[0]) == (indexes[1] == last[1]))
    }
}
