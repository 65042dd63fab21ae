//! Removes from HTTP/2 header blocks each `:authority` that h2 would refuse.
//!
//! gRPC clients put their target there unchanged: a socket's path, a list of endpoints, or nothing. h2 refuses anything
//! but a host and port, but accepts a request with no authority at all. This weakens no check, since a client could
//! always leave the field out.
//!
//! Other fields are skipped without being decoded (RFC 7541 has the format). A removed field may have entered the
//! client's dynamic table and not h2's, so indexes are lowered to match. h2's table then holds no more bytes than the
//! client's, and so has every entry that the client can still refer to.

use std::borrow::Cow;

use http::uri::Authority;

const NAME: &[u8] = b":authority";
/// The index of `:authority` in HPACK's static table, where its value is empty.
const AUTHORITY_INDEX: usize = 1;
const NEWEST_INDEX: usize = 62;

/// The characters of HPACK's Huffman code by code length, up to the longest that an authority can contain.
/// The code is canonical, so this order gives the codes themselves.
const CHARACTERS: [&[u8]; 14] = [
    b"",
    b"",
    b"",
    b"",
    b"",
    b"012aceiost",
    b" %-./3456789=A_bdfghlmnpru",
    b":BCDEFGHIJKLMNOPQRSTUVWYjkqvwxyz",
    b"&*,;XZ",
    b"",
    b"!\"()?",
    b"'+|",
    b"#>",
    b"\0$@[]~",
];

/// Which entries of the client's HPACK dynamic table are authorities, and which were removed.
/// Each entry has one bit, the newest lowest. The table's 4,096 bytes hold at most 128 entries.
#[derive(Clone, Copy, Default)]
pub struct Table {
    authorities: u128,
    removed: u128,
}

impl Table {
    /// Returns the rewritten header block, or `None` if it needs no change. A malformed block is left for h2 to refuse.
    pub fn repair(&mut self, block: &[u8]) -> Option<Vec<u8>> {
        let (mut rest, mut mended, mut copied) = (block, Vec::new(), 0);
        while let Some(&first) = rest.first() {
            let start = block.len() - rest.len();
            let (index_bits, has_value, enters_table) = match first {
                0x80.. => (7, false, false),
                0x40.. => (6, true, true),
                0x20.. => {
                    // A dynamic table size update.
                    integer(&mut rest, 5)?;
                    continue;
                }
                _ => (4, true, false),
            };
            let index = integer(&mut rest, index_bits)?;
            let after_index = block.len() - rest.len();
            let entry = index.checked_sub(NEWEST_INDEX).and_then(|age| 1u128.checked_shl(age.try_into().ok()?));
            let is_in = |entries: u128| entry.is_some_and(|entry| entries & entry != 0);
            let is_authority = match index {
                0 => Text::take(&mut rest)?.is_authority_name(),
                _ => index == AUTHORITY_INDEX || is_in(self.authorities),
            };
            let is_removed = if has_value {
                let value = Text::take(&mut rest)?;
                is_authority && value.decode().is_none_or(|value| Authority::try_from(&*value).is_err())
            } else {
                index == AUTHORITY_INDEX || is_in(self.removed)
            };
            let new_index = match entry {
                Some(_) if is_in(self.removed) => AUTHORITY_INDEX,
                Some(entry) => index - (self.removed & (entry - 1)).count_ones() as usize,
                None => index,
            };
            if is_removed {
                mended.extend_from_slice(&block[copied..start]);
                copied = block.len() - rest.len();
            } else if new_index != index {
                mended.extend_from_slice(&block[copied..start]);
                put_integer(&mut mended, first, index_bits, new_index);
                copied = after_index;
            }
            if enters_table {
                self.authorities = self.authorities << 1 | u128::from(is_authority);
                self.removed = self.removed << 1 | u128::from(is_removed);
            }
        }
        (copied > 0).then(|| {
            mended.extend_from_slice(&block[copied..]);
            mended
        })
    }
}

/// Reads an HPACK integer, which begins in the low `bits` of the first byte.
fn integer(rest: &mut &[u8], bits: u32) -> Option<usize> {
    let full = (1 << bits) - 1;
    let mut value = usize::from(*rest.split_off_first()?) & full;
    if value < full {
        return Some(value);
    }
    for shift in [0, 7, 14, 21] {
        let byte = *rest.split_off_first()?;
        value += usize::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Some(value);
        }
    }
    None
}

/// Writes an HPACK integer that begins in the low `bits` of the first byte. The higher bits come from `first`.
fn put_integer(block: &mut Vec<u8>, first: u8, bits: u32, value: usize) {
    let full = (1usize << bits) - 1;
    block.push(first & !(full as u8) | value.min(full) as u8);
    if let Some(mut more) = value.checked_sub(full) {
        while more >= 0x80 {
            block.push(more as u8 | 0x80);
            more >>= 7;
        }
        block.push(more as u8);
    }
}

struct Text<'a> {
    bytes: &'a [u8],
    is_huffman: bool,
}

impl<'a> Text<'a> {
    fn take(rest: &mut &'a [u8]) -> Option<Self> {
        let (is_huffman, length) = (*rest.first()? >= 0x80, integer(rest, 7)?);
        Some(Self { bytes: rest.split_off(..length)?, is_huffman })
    }

    fn is_authority_name(&self) -> bool {
        /// The Huffman code of a colon, which only the names of pseudo-headers begin with.
        const COLON: u8 = 0x5c;
        let may_be = !self.is_huffman || self.bytes.first().is_some_and(|byte| byte >> 1 == COLON);
        may_be && self.decode().is_some_and(|name| *name == *NAME)
    }

    /// Decodes the string. Returns `None` at a Huffman code that is longer than any in an authority.
    fn decode(&self) -> Option<Cow<'a, [u8]>> {
        if !self.is_huffman {
            return Some(self.bytes.into());
        }
        // `rank` is the place of the bits so far among the codes of their length.
        let (mut text, mut bits, mut rank) = (Vec::with_capacity(2 * self.bytes.len()), 0, 0);
        for bit in self.bytes.iter().flat_map(|byte| (0..8).rev().map(move |shift| byte >> shift & 1)) {
            (bits, rank) = (bits + 1, 2 * rank + usize::from(bit));
            let characters = CHARACTERS.get(bits)?;
            if let Some(&character) = characters.get(rank) {
                text.push(character);
                (bits, rank) = (0, 0);
            } else {
                rank -= characters.len();
            }
        }
        Some(text.into())
    }
}
