//! Jute, ZooKeeper's serialization format: big-endian numbers, and a length before each string and list.

use bytes::{Buf, BufMut, Bytes, BytesMut};

use crate::proto::znode::{Acl, Principal};

const LENGTH_BYTES: usize = 4;
/// The length that encodes a null buffer, string or list.
const NULL: i32 = -1;

/// Why a frame cannot be decoded.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Malformed {
    #[error("a frame claims {0} bytes, which is beyond the limit")]
    Length(u32),
    #[error("a frame ends before its fields do")]
    Short,
    #[error("a frame has {0}")]
    Invalid(&'static str),
}

/// Takes the first frame off the buffer, if all of it has arrived. It allocates nothing for the claimed length.
pub fn take_frame(buffer: &mut BytesMut, bytes_max: usize) -> Result<Option<Bytes>, Malformed> {
    let Some(length) = buffer.first_chunk().copied().map(u32::from_be_bytes) else { return Ok(None) };
    if length as usize > bytes_max {
        return Err(Malformed::Length(length));
    } else if buffer.len() - LENGTH_BYTES < length as usize {
        return Ok(None);
    }
    buffer.advance(LENGTH_BYTES);
    Ok(Some(buffer.split_to(length as usize).freeze()))
}

pub(super) fn put_frame(out: &mut Vec<u8>, fill: impl FnOnce(&mut Vec<u8>)) {
    let start = out.len();
    out.put_u32(0);
    fill(out);
    let length = (out.len() - start - LENGTH_BYTES) as u32;
    out[start..start + LENGTH_BYTES].copy_from_slice(&length.to_be_bytes());
}

/// A value that can be encoded in, and decoded from, the Jute format.
pub(super) trait Jute: Sized {
    fn put(&self, out: &mut Vec<u8>);
    fn get(input: &mut Bytes) -> Result<Self, Malformed>;
}

pub(super) fn get<T: Jute>(input: &mut Bytes) -> Result<T, Malformed> {
    T::get(input)
}

/// Writes each value in turn.
macro_rules! put {
    ($out:expr $(, $value:expr)*) => {{ $($crate::zookeeper::wire::jute::Jute::put(&$value, $out);)* }};
}
pub(super) use put;

/// Implements `Jute` for a struct whose fields are encoded one after another.
macro_rules! record {
    ($name:ident: $($field:ident),*) => {
        impl $crate::zookeeper::wire::jute::Jute for $name {
            fn put(&self, out: &mut Vec<u8>) {
                put!(out $(, self.$field)*);
            }

            fn get(input: &mut Bytes) -> Result<Self, Malformed> {
                Ok(Self { $($field: get(input)?),* })
            }
        }
    };
}
pub(super) use record;

record!(Acl: permissions, scheme, id);
record!(Principal: scheme, id);

impl Jute for i32 {
    fn put(&self, out: &mut Vec<u8>) {
        out.put_i32(*self);
    }

    fn get(input: &mut Bytes) -> Result<Self, Malformed> {
        input.try_get_i32().map_err(|_| Malformed::Short)
    }
}

impl Jute for i64 {
    fn put(&self, out: &mut Vec<u8>) {
        out.put_i64(*self);
    }

    fn get(input: &mut Bytes) -> Result<Self, Malformed> {
        input.try_get_i64().map_err(|_| Malformed::Short)
    }
}

impl Jute for bool {
    fn put(&self, out: &mut Vec<u8>) {
        out.put_u8((*self).into());
    }

    fn get(input: &mut Bytes) -> Result<Self, Malformed> {
        input.try_get_u8().map(|byte| byte != 0).map_err(|_| Malformed::Short)
    }
}

/// Reads a length, or `None` for null. Every item takes at least a byte, so a length beyond the input is an error.
fn get_length(input: &mut Bytes) -> Result<Option<usize>, Malformed> {
    match get(input)? {
        NULL => Ok(None),
        ..0 => Err(Malformed::Invalid("a negative length")),
        length if length as usize > input.len() => Err(Malformed::Short),
        length => Ok(Some(length as usize)),
    }
}

fn put_bytes(bytes: &[u8], out: &mut Vec<u8>) {
    out.put_i32(bytes.len() as i32);
    out.put_slice(bytes);
}

impl Jute for Option<Bytes> {
    fn put(&self, out: &mut Vec<u8>) {
        match self {
            Some(bytes) => put_bytes(bytes, out),
            None => out.put_i32(NULL),
        }
    }

    fn get(input: &mut Bytes) -> Result<Self, Malformed> {
        Ok(get_length(input)?.map(|length| input.split_to(length)))
    }
}

/// Null decodes as the empty string, as some clients mean it. Invalid UTF-8 becomes U+FFFD, which no path may contain.
impl Jute for String {
    fn put(&self, out: &mut Vec<u8>) {
        put_bytes(self.as_bytes(), out);
    }

    fn get(input: &mut Bytes) -> Result<Self, Malformed> {
        let length = get_length(input)?.unwrap_or(0);
        let text = String::from_utf8_lossy(&input[..length]).into_owned();
        input.advance(length);
        Ok(text)
    }
}

impl<T: Jute> Jute for Vec<T> {
    fn put(&self, out: &mut Vec<u8>) {
        out.put_i32(self.len() as i32);
        self.iter().for_each(|item| item.put(out));
    }

    fn get(input: &mut Bytes) -> Result<Self, Malformed> {
        (0..get_length(input)?.unwrap_or(0)).map(|_| get(input)).collect()
    }
}
