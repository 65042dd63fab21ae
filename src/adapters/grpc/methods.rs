//! The methods of the etcd v3 API: each one's path, its messages, and the function of a member that serves it.

use std::marker::PhantomData;

use crate::core::proto::etcd::*;

pub struct Method<Request, Response> {
    pub path: &'static str,
    messages: PhantomData<fn(Request) -> Response>,
}

impl<Request, Response> Method<Request, Response> {
    pub const fn at(path: &'static str) -> Self {
        Self { path, messages: PhantomData }
    }
}

/// Calls `$with!` on the whole table.
macro_rules! each_method {
    ($with:ident) => {
        $with! {
            unary RANGE "KV/Range" range(RangeRequest) -> RangeResponse;
            replies RANGE_STREAM "KV/RangeStream" range_stream(RangeRequest) -> RangeStreamResponse;
            unary PUT "KV/Put" put(PutRequest) -> PutResponse;
            unary DELETE_RANGE "KV/DeleteRange" delete_range(DeleteRangeRequest) -> DeleteRangeResponse;
            unary TXN "KV/Txn" txn(TxnRequest) -> TxnResponse;
            unary COMPACT "KV/Compact" compact(CompactionRequest) -> CompactionResponse;
            duplex WATCH "Watch/Watch" watch(WatchRequest) -> WatchResponse;
            unary LEASE_GRANT "Lease/LeaseGrant" lease_grant(LeaseGrantRequest) -> LeaseGrantResponse;
            unary LEASE_REVOKE "Lease/LeaseRevoke" lease_revoke(LeaseRevokeRequest) -> LeaseRevokeResponse;
            duplex LEASE_KEEP_ALIVE "Lease/LeaseKeepAlive"
                lease_keep_alive(LeaseKeepAliveRequest) -> LeaseKeepAliveResponse;
            unary LEASE_TIME_TO_LIVE "Lease/LeaseTimeToLive"
                lease_time_to_live(LeaseTimeToLiveRequest) -> LeaseTimeToLiveResponse;
            unary LEASE_LEASES "Lease/LeaseLeases" lease_leases(LeaseLeasesRequest) -> LeaseLeasesResponse;
            unary MEMBER_LIST "Cluster/MemberList" member_list(MemberListRequest) -> MemberListResponse;
            unary MEMBER_ADD "Cluster/MemberAdd" member_add(MemberAddRequest) -> MemberAddResponse;
            unary MEMBER_REMOVE "Cluster/MemberRemove" member_remove(MemberRemoveRequest) -> MemberRemoveResponse;
            unary MEMBER_UPDATE "Cluster/MemberUpdate" member_update(MemberUpdateRequest) -> MemberUpdateResponse;
            unary MEMBER_PROMOTE "Cluster/MemberPromote" member_promote(MemberPromoteRequest) -> MemberPromoteResponse;
            unary STATUS "Maintenance/Status" status(StatusRequest) -> StatusResponse;
            unary HASH_KV "Maintenance/HashKV" hash_kv(HashKvRequest) -> HashKvResponse;
            unary ALARM "Maintenance/Alarm" alarm(AlarmRequest) -> AlarmResponse;
            unary HASH "Maintenance/Hash" hash(HashRequest) -> HashResponse;
            unary DEFRAGMENT "Maintenance/Defragment" defragment(DefragmentRequest) -> DefragmentResponse;
            unary DOWNGRADE "Maintenance/Downgrade" downgrade(DowngradeRequest) -> DowngradeResponse;
            unary MOVE_LEADER "Maintenance/MoveLeader" move_leader(MoveLeaderRequest) -> MoveLeaderResponse;
            replies SNAPSHOT "Maintenance/Snapshot" snapshot(SnapshotRequest) -> SnapshotResponse;
        }
    };
}
pub(crate) use each_method;

macro_rules! constants {
    ($($shape:ident $name:ident $path:literal $function:ident($request:ty) -> $response:ty;)*) => {
        $(pub const $name: Method<$request, $response> = Method::at(concat!("/etcdserverpb.", $path));)*
    };
}
each_method!(constants);
