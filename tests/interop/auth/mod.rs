//! Logins and tokens, with etcd and its Go client.

pub(crate) mod jwt;
pub(crate) mod logins;
