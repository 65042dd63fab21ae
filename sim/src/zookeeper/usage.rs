//! Counts which ZooKeeper requests, events and errors a run has used.

use quorate_remote::zookeeper::Incoming;
use quorate_state::proto::znode::step::Kind;
use quorate_state::zookeeper::Code;
use quorate_state::zookeeper::wire::{EventKind, Read, Reply, Request, flags, op, watch};

use super::check::Record;
use crate::journal::Usage;

/// Defines `USED`, and for each group a function that counts a value under its name.
macro_rules! names {
    ($($count:ident($type:ty) { $($value:pat => $name:literal,)* })*) => {
        /// What a sweep of 200 seeds must have used.
        pub const USED: &[&str] = &[$($(concat!("ZooKeeper ", $name),)*)*];

        $(fn $count(value: $type, usage: &mut Usage) {
            #[allow(unreachable_patterns)]
            let name = match value {
                $($value => concat!("ZooKeeper ", $name),)*
                _ => return,
            };
            *usage.entry(name).or_default() += 1;
        })*
    };
}

names! {
    count_op(i32) {
        op::CREATE => "create",
        op::CREATE_WITH_STAT => "create2",
        op::CREATE_CONTAINER => "createContainer",
        op::CREATE_TTL => "createTTL",
        op::DELETE => "delete",
        op::SET_DATA => "setData",
        op::SET_ACL => "setACL",
        op::MULTI => "multi",
        op::CLOSE_SESSION => "closeSession",
        op::EXISTS => "exists",
        op::GET_DATA => "getData",
        op::GET_ACL => "getACL",
        op::GET_CHILDREN => "getChildren",
        op::GET_CHILDREN_WITH_STAT => "getChildren2",
        op::COUNT_DESCENDANTS => "getAllChildrenNumber",
        op::GET_EPHEMERALS => "getEphemerals",
        op::MULTI_READ => "multiRead",
        op::SYNC => "sync",
        op::PING => "ping",
        op::AUTH => "addAuth",
        op::WHO_AM_I => "whoAmI",
        op::SET_WATCHES => "setWatches",
        op::SET_ALL_WATCHES => "setWatches2",
        op::CHECK_WATCHES => "checkWatches",
        op::REMOVE_WATCHES => "removeWatches",
    }
    count_op_in_multi(i32) {
        op::CREATE => "create in a multi",
        op::CREATE_WITH_STAT => "create2 in a multi",
        op::DELETE => "delete in a multi",
        op::SET_DATA => "setData in a multi",
        op::CHECK => "check in a multi",
        op::GET_DATA => "getData in a multiRead",
        op::GET_CHILDREN => "getChildren in a multiRead",
    }
    count_create_mode(i32) {
        flags::PERSISTENT => "persistent znode",
        flags::SEQUENTIAL => "persistent sequential znode",
        flags::EPHEMERAL => "ephemeral znode",
        flags::EPHEMERAL_SEQUENTIAL => "ephemeral sequential znode",
        flags::CONTAINER => "container znode",
        flags::TTL => "TTL znode",
        flags::TTL_SEQUENTIAL => "TTL sequential znode",
    }
    count_scheme(&str) {
        "world" => "ACL scheme world",
        "auth" => "ACL scheme auth",
        "digest" => "ACL scheme digest",
        "ip" => "ACL scheme ip",
        "x509" => "ACL scheme x509",
    }
    count_watch_mode(i32) {
        watch::MODE_PERSISTENT => "addWatch persistent",
        watch::MODE_RECURSIVE => "addWatch recursive",
    }
    count_event(EventKind) {
        EventKind::Created => "event NodeCreated",
        EventKind::Deleted => "event NodeDeleted",
        EventKind::DataChanged => "event NodeDataChanged",
        EventKind::ChildrenChanged => "event NodeChildrenChanged",
    }
    count_error(Code) {
        Code::ROLLED_BACK => "error ROLLED_BACK",
        Code::NOT_TRIED => "error NOT_TRIED",
        Code::MARSHALLING => "error MARSHALLING",
        Code::UNIMPLEMENTED => "error UNIMPLEMENTED",
        Code::BAD_ARGUMENTS => "error BAD_ARGUMENTS",
        Code::NO_NODE => "error NO_NODE",
        Code::NO_AUTH => "error NO_AUTH",
        Code::BAD_VERSION => "error BAD_VERSION",
        Code::EPHEMERAL_PARENT => "error EPHEMERAL_PARENT",
        Code::NODE_EXISTS => "error NODE_EXISTS",
        Code::NOT_EMPTY => "error NOT_EMPTY",
        Code::SESSION_EXPIRED => "error SESSION_EXPIRED",
        Code::INVALID_ACL => "error INVALID_ACL",
        Code::AUTH_FAILED => "error AUTH_FAILED",
        Code::NO_WATCHER => "error NO_WATCHER",
        Code::RECONFIG_DISABLED => "error RECONFIG_DISABLED",
        Code::QUOTA_EXCEEDED => "error QUOTA_EXCEEDED",
    }
}

/// Counts the requests that have succeeded, the errors of the others, and the events.
pub fn count_requests(record: &Record, usage: &mut Usage) {
    record.told_expired.iter().for_each(|_| count_error(Code::SESSION_EXPIRED, usage));
    for connection in &record.connections {
        for (_, incoming) in &connection.heard {
            if let Incoming::Event(event) = incoming {
                count_event(event.kind, usage);
            }
        }
        for ((_, request), (_, answer)) in connection.sent.iter().zip(connection.answers()) {
            match &answer.outcome {
                Ok(reply) => count_reply(request, reply, usage),
                Err(code) => count_error(*code, usage),
            }
        }
    }
}

fn count_reply(request: &Request, reply: &Reply, usage: &mut Usage) {
    count_op(request.op(), usage);
    if let Reply::Multi(steps) = reply {
        for step in steps {
            match step {
                Ok((op, _)) => count_op_in_multi(*op, usage),
                Err(code) => count_error(*code, usage),
            }
        }
    }
    match request {
        Request::Step(Kind::Create(create)) | Request::CreateWithStat(create) => count_create_mode(create.flags, usage),
        Request::Step(Kind::SetAcl(set)) => set.acl.iter().for_each(|entry| count_scheme(&entry.scheme, usage)),
        Request::Read(Read::AddWatch { mode, .. }) => count_watch_mode(*mode, usage),
        _ => {}
    }
}
