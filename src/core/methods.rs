//! The methods that a member serves: each one's path, its messages, and the function of a member that serves it.

use std::marker::PhantomData;

use crate::core::proto::election::*;
use crate::core::proto::etcd::*;
use crate::core::proto::lock::*;
use crate::core::proto::own::*;
use crate::core::proto::znode::Import;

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
#[doc(hidden)]
#[macro_export]
macro_rules! each_method {
    ($with:ident) => {
        $with! {
            unary RANGE "/etcdserverpb.KV/Range" range_to_send(RangeRequest) -> RangeResponse;
            replies RANGE_STREAM "/etcdserverpb.KV/RangeStream" range_stream(RangeRequest) -> RangeStreamResponse;
            unary PUT "/etcdserverpb.KV/Put" put(PutRequest) -> PutResponse;
            unary DELETE_RANGE "/etcdserverpb.KV/DeleteRange" delete_range(DeleteRangeRequest) -> DeleteRangeResponse;
            unary TXN "/etcdserverpb.KV/Txn" txn(TxnRequest) -> TxnResponse;
            unary COMPACT "/etcdserverpb.KV/Compact" compact(CompactionRequest) -> CompactionResponse;
            duplex WATCH "/etcdserverpb.Watch/Watch" watch_to_send(WatchRequest) -> WatchResponse;
            unary LEASE_GRANT "/etcdserverpb.Lease/LeaseGrant" lease_grant(LeaseGrantRequest) -> LeaseGrantResponse;
            unary LEASE_REVOKE "/etcdserverpb.Lease/LeaseRevoke"
                lease_revoke(LeaseRevokeRequest) -> LeaseRevokeResponse;
            duplex LEASE_KEEP_ALIVE "/etcdserverpb.Lease/LeaseKeepAlive"
                lease_keep_alive(LeaseKeepAliveRequest) -> LeaseKeepAliveResponse;
            unary LEASE_TIME_TO_LIVE "/etcdserverpb.Lease/LeaseTimeToLive"
                lease_time_to_live(LeaseTimeToLiveRequest) -> LeaseTimeToLiveResponse;
            unary LEASE_LEASES "/etcdserverpb.Lease/LeaseLeases"
                lease_leases(LeaseLeasesRequest) -> LeaseLeasesResponse;
            unary MEMBER_LIST "/etcdserverpb.Cluster/MemberList" member_list(MemberListRequest) -> MemberListResponse;
            unary MEMBER_ADD "/etcdserverpb.Cluster/MemberAdd" member_add(MemberAddRequest) -> MemberAddResponse;
            unary MEMBER_REMOVE "/etcdserverpb.Cluster/MemberRemove"
                member_remove(MemberRemoveRequest) -> MemberRemoveResponse;
            unary MEMBER_UPDATE "/etcdserverpb.Cluster/MemberUpdate"
                member_update(MemberUpdateRequest) -> MemberUpdateResponse;
            unary MEMBER_PROMOTE "/etcdserverpb.Cluster/MemberPromote"
                member_promote(MemberPromoteRequest) -> MemberPromoteResponse;
            unary STATUS "/etcdserverpb.Maintenance/Status" status(StatusRequest) -> StatusResponse;
            unary HASH_KV "/etcdserverpb.Maintenance/HashKV" hash_kv(HashKvRequest) -> HashKvResponse;
            unary ALARM "/etcdserverpb.Maintenance/Alarm" alarm(AlarmRequest) -> AlarmResponse;
            unary HASH "/etcdserverpb.Maintenance/Hash" hash(HashRequest) -> HashResponse;
            unary DEFRAGMENT "/etcdserverpb.Maintenance/Defragment" defragment(DefragmentRequest) -> DefragmentResponse;
            unary DOWNGRADE "/etcdserverpb.Maintenance/Downgrade" downgrade(DowngradeRequest) -> DowngradeResponse;
            unary MOVE_LEADER "/etcdserverpb.Maintenance/MoveLeader"
                move_leader(MoveLeaderRequest) -> MoveLeaderResponse;
            replies SNAPSHOT "/etcdserverpb.Maintenance/Snapshot" snapshot(SnapshotRequest) -> SnapshotResponse;
            unary AUTHENTICATE "/etcdserverpb.Auth/Authenticate"
                authenticate(AuthenticateRequest) -> AuthenticateResponse;
            unary AUTH_ENABLE "/etcdserverpb.Auth/AuthEnable" auth_enable(AuthEnableRequest) -> AuthEnableResponse;
            unary AUTH_DISABLE "/etcdserverpb.Auth/AuthDisable" auth_disable(AuthDisableRequest) -> AuthDisableResponse;
            unary AUTH_STATUS "/etcdserverpb.Auth/AuthStatus" auth_status(AuthStatusRequest) -> AuthStatusResponse;
            unary USER_ADD "/etcdserverpb.Auth/UserAdd" user_add(AuthUserAddRequest) -> AuthUserAddResponse;
            unary USER_GET "/etcdserverpb.Auth/UserGet" user_get(AuthUserGetRequest) -> AuthUserGetResponse;
            unary USER_LIST "/etcdserverpb.Auth/UserList" user_list(AuthUserListRequest) -> AuthUserListResponse;
            unary USER_DELETE "/etcdserverpb.Auth/UserDelete"
                user_delete(AuthUserDeleteRequest) -> AuthUserDeleteResponse;
            unary USER_CHANGE_PASSWORD "/etcdserverpb.Auth/UserChangePassword"
                user_change_password(AuthUserChangePasswordRequest) -> AuthUserChangePasswordResponse;
            unary USER_GRANT_ROLE "/etcdserverpb.Auth/UserGrantRole"
                user_grant_role(AuthUserGrantRoleRequest) -> AuthUserGrantRoleResponse;
            unary USER_REVOKE_ROLE "/etcdserverpb.Auth/UserRevokeRole"
                user_revoke_role(AuthUserRevokeRoleRequest) -> AuthUserRevokeRoleResponse;
            unary ROLE_ADD "/etcdserverpb.Auth/RoleAdd" role_add(AuthRoleAddRequest) -> AuthRoleAddResponse;
            unary ROLE_GET "/etcdserverpb.Auth/RoleGet" role_get(AuthRoleGetRequest) -> AuthRoleGetResponse;
            unary ROLE_LIST "/etcdserverpb.Auth/RoleList" role_list(AuthRoleListRequest) -> AuthRoleListResponse;
            unary ROLE_DELETE "/etcdserverpb.Auth/RoleDelete"
                role_delete(AuthRoleDeleteRequest) -> AuthRoleDeleteResponse;
            unary ROLE_GRANT_PERMISSION "/etcdserverpb.Auth/RoleGrantPermission"
                role_grant_permission(AuthRoleGrantPermissionRequest) -> AuthRoleGrantPermissionResponse;
            unary ROLE_REVOKE_PERMISSION "/etcdserverpb.Auth/RoleRevokePermission"
                role_revoke_permission(AuthRoleRevokePermissionRequest) -> AuthRoleRevokePermissionResponse;
            unary LOCK "/v3lockpb.Lock/Lock" lock(LockRequest) -> LockResponse;
            unary UNLOCK "/v3lockpb.Lock/Unlock" unlock(UnlockRequest) -> UnlockResponse;
            unary CAMPAIGN "/v3electionpb.Election/Campaign" campaign(CampaignRequest) -> CampaignResponse;
            unary PROCLAIM "/v3electionpb.Election/Proclaim" proclaim(ProclaimRequest) -> ProclaimResponse;
            unary LEADER "/v3electionpb.Election/Leader" leader(LeaderRequest) -> LeaderResponse;
            unary RESIGN "/v3electionpb.Election/Resign" resign(ResignRequest) -> ResignResponse;
            replies OBSERVE "/v3electionpb.Election/Observe" observe(LeaderRequest) -> LeaderResponse;
            unary MEMBERS "/quorate.v1.Cluster/Members" list_members(MembersRequest) -> MembersResponse;
            unary OVERVIEW "/quorate.v1.Cluster/Overview" overview(OverviewRequest) -> OverviewResponse;
            replies STALE_SNAPSHOT "/quorate.v1.Cluster/StaleSnapshot"
                stale_snapshot(StaleSnapshotRequest) -> StaleSnapshotResponse;
            unary LIST_ZNODES "/quorate.v1.Znodes/List" list_znodes(ListZnodesRequest) -> ListZnodesResponse;
            unary IMPORT_ZNODES "/quorate.v1.Znodes/Import" import_znodes(Import) -> ImportZnodesResponse;
            unary APPLY "/quorate.v1.Services/Apply" apply_specs(ApplyRequest) -> ChangesResponse;
            unary CONTROL "/quorate.v1.Services/Control" control_service(ControlRequest) -> ChangesResponse;
            unary SET_LOCK "/quorate.v1.Services/SetLock" set_service_lock(SetLockRequest) -> ChangesResponse;
            unary DRAIN "/quorate.v1.Services/Drain" drain_host(DrainRequest) -> ChangesResponse;
            unary FORGET "/quorate.v1.Services/Forget" forget_host(ForgetRequest) -> ChangesResponse;
            unary SERVICES "/quorate.v1.Services/Services" list_services(ServicesRequest) -> ServicesResponse;
            unary WAIT "/quorate.v1.Services/Wait" wait_for_service(WaitRequest) -> WaitResponse;
            unary HOSTS "/quorate.v1.Services/Hosts" list_hosts(HostsRequest) -> HostsResponse;
            replies LOGS "/quorate.v1.Services/Logs" service_logs(LogsRequest) -> LogsResponse;
            duplex AGENT_STREAM "/quorate.v1.Services/Attend" serve_agent(LogPiece) -> LogOrder;
        }
    };
}
pub use each_method;

macro_rules! constants {
    ($($shape:ident $name:ident $path:literal $function:ident($request:ty) -> $response:ty;)*) => {
        $(pub const $name: Method<$request, $response> = Method::at($path);)*
    };
}
each_method!(constants);
