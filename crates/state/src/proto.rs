//! The messages generated from `proto/`.

#![allow(clippy::all)]

use quorate_log::MemberId;

pub use self::quorate::{consul, store, v1 as own, znode};
pub use self::{etcdserverpb as etcd, mvccpb as mvcc, v3electionpb as election, v3lockpb as lock};
use crate::{LeaseId, Revision};

macro_rules! never_printed {
        ($($message:ident),*) => {$(
            impl std::fmt::Debug for $message {
                fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                    formatter.debug_struct(stringify!($message)).finish_non_exhaustive()
                }
            }
        )*};
    }

/// etcd's users, roles and permissions.
pub mod authpb {
    include!(concat!(env!("OUT_DIR"), "/authpb.rs"));
}

/// The requests and responses of etcd's v3 API.
pub mod etcdserverpb {
    include!(concat!(env!("OUT_DIR"), "/etcdserverpb.rs"));

    never_printed!(AuthenticateRequest, AuthenticateResponse, AuthUserAddRequest, AuthUserChangePasswordRequest);
}

/// etcd's key-value pairs and watch events.
pub mod mvccpb {
    include!(concat!(env!("OUT_DIR"), "/mvccpb.rs"));
}

/// The messages of etcd's Election service.
pub mod v3electionpb {
    include!(concat!(env!("OUT_DIR"), "/v3electionpb.rs"));
}

/// The messages of etcd's Lock service.
pub mod v3lockpb {
    include!(concat!(env!("OUT_DIR"), "/v3lockpb.rs"));
}

mod quorate {
    /// Quorate's own additions to the API.
    pub mod v1 {
        include!(concat!(env!("OUT_DIR"), "/quorate.v1.rs"));

        never_printed!(Link, LinkLogin);
    }

    /// The state behind Consul's API, and the calls that reach it.
    pub mod consul {
        include!(concat!(env!("OUT_DIR"), "/quorate.consul.rs"));

        never_printed!(AddTokenResponse, Header, HttpRequest);
    }

    /// The commands that change znodes, and their rows in a snapshot.
    pub mod znode {
        include!(concat!(env!("OUT_DIR"), "/quorate.znode.rs"));
    }

    /// The commands that change the store, the queries between members, and the blocks of snapshots.
    pub mod store {
        include!(concat!(env!("OUT_DIR"), "/quorate.store.rs"));
    }
}

quorate_log::typed_fields! {
    mvcc::KeyValue { create_revision: Revision, mod_revision: Revision, lease: LeaseId }
    etcd::ResponseHeader { revision: Revision }
    etcd::RangeRequest { revision: Revision }
    etcd::PutRequest { lease: LeaseId }
    etcd::WatchCreateRequest { start_revision: Revision }
    etcd::WatchResponse { compact_revision: Revision }
    etcd::AlarmMember { member_id: MemberId }
    etcd::AlarmRequest { member_id: MemberId }
    store::ChangeRow { revision: Revision }
}

/// The schema of all generated messages, as an encoded `FileDescriptorSet`.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));
