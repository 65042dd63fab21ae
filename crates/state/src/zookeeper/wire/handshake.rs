//! The session handshake, which is the first frame in each direction.

use bytes::Bytes;

use super::jute::{Malformed, get, put, put_frame};
use crate::zookeeper::{SessionId, Zxid};

pub const PASSWORD_BYTES: usize = 16;
const PROTOCOL_VERSION: i32 = 0;

/// ZooKeeper's ConnectRequest. It does not derive `Debug`, because it holds the session's password.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Hello {
    pub last_zxid_seen: Zxid,
    pub timeout_ms: i32,
    /// The session to resume, or zero for a new session.
    pub session: SessionId,
    pub password: Bytes,
    /// Whether the client accepts a read-only server. Old clients omit the flag, and expect none in the response.
    pub accepts_read_only: Option<bool>,
}

#[derive(Clone, Default, PartialEq, Eq)]
pub struct ConnectResponse {
    /// The negotiated session timeout. Zero means that the session has expired.
    pub timeout_ms: i32,
    pub session: SessionId,
    pub password: Bytes,
    pub is_read_only: Option<bool>,
}

fn get_password(input: &mut Bytes) -> Result<Bytes, Malformed> {
    Ok(Bytes::copy_from_slice(&get::<Option<Bytes>>(input)?.unwrap_or_default()))
}

impl Hello {
    pub fn encode(&self, out: &mut Vec<u8>) {
        put_frame(out, |out| {
            put!(
                out,
                PROTOCOL_VERSION,
                self.last_zxid_seen,
                self.timeout_ms,
                self.session,
                Some(self.password.clone())
            );
            self.accepts_read_only.into_iter().for_each(|flag| put!(out, flag));
        });
    }

    pub fn decode(mut frame: Bytes) -> Result<Self, Malformed> {
        let input = &mut frame;
        get::<i32>(input)?;
        Ok(Self {
            last_zxid_seen: get(input)?,
            timeout_ms: get(input)?,
            session: get(input)?,
            password: get_password(input)?,
            accepts_read_only: get(input).ok(),
        })
    }

    /// The answer for a session that has ended, or a wrong password.
    pub fn refusal(&self) -> ConnectResponse {
        let password = Bytes::from_static(&[0; PASSWORD_BYTES]);
        ConnectResponse { timeout_ms: 0, session: 0, password, is_read_only: self.accepts_read_only.map(|_| false) }
    }
}

impl ConnectResponse {
    pub fn encode(&self, out: &mut Vec<u8>) {
        put_frame(out, |out| {
            put!(out, PROTOCOL_VERSION, self.timeout_ms, self.session, Some(self.password.clone()));
            self.is_read_only.into_iter().for_each(|flag| put!(out, flag));
        });
    }

    pub fn decode(mut frame: Bytes) -> Result<Self, Malformed> {
        let input = &mut frame;
        get::<i32>(input)?;
        Ok(Self {
            timeout_ms: get(input)?,
            session: get(input)?,
            password: get_password(input)?,
            is_read_only: get(input).ok(),
        })
    }
}
