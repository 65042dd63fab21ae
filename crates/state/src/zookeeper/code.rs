//! ZooKeeper's error codes.

use std::fmt;

/// A ZooKeeper error code. It is not an enum, since a peer may send any number.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Code(pub i32);

macro_rules! codes {
    ($($name:ident $number:literal $text:literal,)*) => {
        impl Code {
            $(pub const $name: Self = Self($number);)*
        }

        impl fmt::Display for Code {
            fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                match self.0 {
                    $($number => formatter.write_str($text),)*
                    other => write!(formatter, "error {other}"),
                }
            }
        }
    };
}

codes! {
    ROLLED_BACK 0 "a later step has failed",
    NOT_TRIED -2 "an earlier step has failed",
    MARSHALLING -5 "a request is malformed",
    UNIMPLEMENTED -6 "the operation is unknown",
    BAD_ARGUMENTS -8 "an argument is invalid",
    NO_NODE -101 "there is no such znode",
    NO_AUTH -102 "its ACL does not allow that",
    BAD_VERSION -103 "the version differs",
    EPHEMERAL_PARENT -108 "an ephemeral znode can have no children",
    NODE_EXISTS -110 "the znode exists",
    NOT_EMPTY -111 "the znode has children",
    SESSION_EXPIRED -112 "the session has expired",
    INVALID_ACL -114 "the ACL is invalid",
    AUTH_FAILED -115 "the credentials are refused",
    NO_WATCHER -121 "there is no such watch",
    RECONFIG_DISABLED -123 "reconfig is disabled",
    QUOTA_EXCEEDED -125 "there is no room",
}

impl fmt::Debug for Code {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} ({self})", self.0)
    }
}

impl std::error::Error for Code {}
