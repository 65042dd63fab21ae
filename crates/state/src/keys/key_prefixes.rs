//! Finds a key in a B-tree node while reading few of the node's keys. Each key lies elsewhere in memory, so a plain
//! binary search would wait for five memory reads at every level of the tree.

use std::cmp::Ordering;

/// A search aid for up to `N` sorted keys: the length of the prefix that all share, and each key's next four bytes.
#[derive(Clone)]
pub struct KeyPrefixes<const N: usize> {
    shared: usize,
    count: usize,
    heads: [u32; N],
}

impl<const N: usize> KeyPrefixes<N> {
    pub fn of<'a>(count: usize, key_at: impl Fn(usize) -> &'a [u8]) -> Self {
        let shared = count
            .checked_sub(1)
            .map_or(0, |last| key_at(0).iter().zip(key_at(last)).take_while(|(a, b)| a == b).count());
        Self { shared, count, heads: std::array::from_fn(|at| if at < count { head(key_at(at), shared) } else { 0 }) }
    }

    /// Accounts for a key inserted at position `at`. `key_at` must already include the new key.
    pub fn handle_insert<'a>(&mut self, at: usize, key_at: impl Fn(usize) -> &'a [u8]) {
        let neighbour = if at == 0 { 1 } else { at - 1 };
        if self.count == 0 || !key_at(at).starts_with(&key_at(neighbour)[..self.shared]) {
            return *self = Self::of(self.count + 1, key_at);
        }
        self.heads.copy_within(at..self.count, at + 1);
        (self.heads[at], self.count) = (head(key_at(at), self.shared), self.count + 1);
    }

    /// Finds `key`, with the same result as a slice's `binary_search`.
    pub fn search<'a>(&self, key: &[u8], key_at: impl Fn(usize) -> &'a [u8]) -> Result<usize, usize> {
        let (heads, wanted) = (&self.heads[..self.count], head(key, self.shared));
        let mut low = heads.iter().filter(|&&head| head < wanted).count();
        let mut high = low + heads[low..].iter().take_while(|&&head| head == wanted).count();
        let Some(last) = self.count.checked_sub(1) else { return Err(0) };
        // The four-byte heads are meaningful only if `key` has the shared prefix too.
        match key[..self.shared.min(key.len())].cmp(&key_at(low.min(last))[..self.shared]) {
            Ordering::Less => return Err(0),
            Ordering::Greater => return Err(self.count),
            Ordering::Equal => {}
        }
        while low < high {
            let middle = (low + high) / 2;
            match key_at(middle)[self.shared..].cmp(&key[self.shared..]) {
                Ordering::Less => low = middle + 1,
                Ordering::Greater => high = middle,
                Ordering::Equal => return Ok(middle),
            }
        }
        Err(low)
    }
}

fn head(key: &[u8], shared: usize) -> u32 {
    let rest = key.get(shared..).unwrap_or_default();
    u32::from_be_bytes(std::array::from_fn(|at| rest.get(at).copied().unwrap_or(0)))
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;
    use crate::testing::cases;

    /// Keys made of few distinct bytes, zero among them, so that long prefixes and equal heads are common.
    fn key() -> impl Strategy<Value = Vec<u8>> {
        (0..7usize, vec(prop::sample::select(&[0u8, 1, 255][..]), 0..7))
            .prop_map(|(ones, rest)| [vec![1; ones], rest].concat())
    }

    proptest! {
        #![proptest_config(cases(500))]

        #[test]
        fn it_finds_what_a_binary_search_finds(added in vec(key(), 0..12), probes in vec(key(), 12)) {
            let (mut keys, mut key_prefixes) = (Vec::<Vec<u8>>::new(), KeyPrefixes::<12>::of(0, |_| &[]));
            for new in &added {
                if let Err(at) = keys.binary_search(new) {
                    keys.insert(at, new.clone());
                    key_prefixes.handle_insert(at, |at| &keys[at]);
                }
                for probe in probes.iter().chain(&added) {
                    assert_eq!(key_prefixes.search(probe, |at| &keys[at]), keys.binary_search(probe), "{probe:?} in {keys:?}");
                }
            }
        }
    }
}
