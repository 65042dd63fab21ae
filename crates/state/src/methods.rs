//! The methods that a member serves: each one's path, its messages, and the service and function that serve it.

use std::marker::PhantomData;

use crate::proto::consul::{
    AddTokenResponse, Empty, HttpRequest, HttpResponse, NodeReport, ProbesRequest, ProbesResponse, RevokeTokenRequest,
    Token, TokensResponse,
};
use crate::proto::election::*;
use crate::proto::etcd::*;
use crate::proto::lock::*;
use crate::proto::own::*;
use crate::proto::znode::Import;

/// A gRPC method: its path, and the types of its request and response.
pub struct Method<Request, Response> {
    pub path: &'static str,
    messages: PhantomData<fn(Request) -> Response>,
}

impl<Request, Response> Method<Request, Response> {
    pub const fn at(path: &'static str) -> Self {
        Self { path, messages: PhantomData }
    }
}

/// Calls the macro `$with` with the table of all methods.
#[doc(hidden)]
#[macro_export]
macro_rules! each_method {
    ($with:ident) => {
        $with! {
            unary RANGE "/etcdserverpb.KV/Range" kv.range_to_send(RangeRequest) -> RangeResponse;
            replies RANGE_STREAM "/etcdserverpb.KV/RangeStream" kv.range_stream(RangeRequest) -> RangeStreamResponse;
            unary PUT "/etcdserverpb.KV/Put" kv.put(PutRequest) -> PutResponse;
            unary DELETE_RANGE "/etcdserverpb.KV/DeleteRange" kv.delete_range(DeleteRangeRequest) -> DeleteRangeResponse;
            unary TXN "/etcdserverpb.KV/Txn" kv.txn(TxnRequest) -> TxnResponse;
            unary COMPACT "/etcdserverpb.KV/Compact" kv.compact(CompactionRequest) -> CompactionResponse;
            duplex WATCH "/etcdserverpb.Watch/Watch" watches.watch_to_send(WatchRequest) -> WatchResponse;
            unary LEASE_GRANT "/etcdserverpb.Lease/LeaseGrant" leases.lease_grant(LeaseGrantRequest) -> LeaseGrantResponse;
            unary LEASE_REVOKE "/etcdserverpb.Lease/LeaseRevoke"
                leases.lease_revoke(LeaseRevokeRequest) -> LeaseRevokeResponse;
            duplex LEASE_KEEP_ALIVE "/etcdserverpb.Lease/LeaseKeepAlive"
                leases.lease_keep_alive(LeaseKeepAliveRequest) -> LeaseKeepAliveResponse;
            unary LEASE_TIME_TO_LIVE "/etcdserverpb.Lease/LeaseTimeToLive"
                leases.lease_time_to_live(LeaseTimeToLiveRequest) -> LeaseTimeToLiveResponse;
            unary LEASE_LEASES "/etcdserverpb.Lease/LeaseLeases"
                leases.lease_leases(LeaseLeasesRequest) -> LeaseLeasesResponse;
            unary MEMBER_LIST "/etcdserverpb.Cluster/MemberList" cluster.member_list(MemberListRequest) -> MemberListResponse;
            unary MEMBER_ADD "/etcdserverpb.Cluster/MemberAdd" cluster.member_add(MemberAddRequest) -> MemberAddResponse;
            unary MEMBER_REMOVE "/etcdserverpb.Cluster/MemberRemove"
                cluster.member_remove(MemberRemoveRequest) -> MemberRemoveResponse;
            unary MEMBER_UPDATE "/etcdserverpb.Cluster/MemberUpdate"
                cluster.member_update(MemberUpdateRequest) -> MemberUpdateResponse;
            unary MEMBER_PROMOTE "/etcdserverpb.Cluster/MemberPromote"
                cluster.member_promote(MemberPromoteRequest) -> MemberPromoteResponse;
            unary STATUS "/etcdserverpb.Maintenance/Status" maintenance.status(StatusRequest) -> StatusResponse;
            unary HASH_KV "/etcdserverpb.Maintenance/HashKV" maintenance.hash_kv(HashKvRequest) -> HashKvResponse;
            unary ALARM "/etcdserverpb.Maintenance/Alarm" maintenance.alarm(AlarmRequest) -> AlarmResponse;
            unary HASH "/etcdserverpb.Maintenance/Hash" maintenance.hash(HashRequest) -> HashResponse;
            unary DEFRAGMENT "/etcdserverpb.Maintenance/Defragment" maintenance.defragment(DefragmentRequest) -> DefragmentResponse;
            unary DOWNGRADE "/etcdserverpb.Maintenance/Downgrade" maintenance.downgrade(DowngradeRequest) -> DowngradeResponse;
            unary MOVE_LEADER "/etcdserverpb.Maintenance/MoveLeader"
                maintenance.move_leader(MoveLeaderRequest) -> MoveLeaderResponse;
            replies SNAPSHOT "/etcdserverpb.Maintenance/Snapshot" backup.snapshot(SnapshotRequest) -> SnapshotResponse;
            unary AUTHENTICATE "/etcdserverpb.Auth/Authenticate"
                auth.authenticate(AuthenticateRequest) -> AuthenticateResponse;
            unary AUTH_ENABLE "/etcdserverpb.Auth/AuthEnable" auth.auth_enable(AuthEnableRequest) -> AuthEnableResponse;
            unary AUTH_DISABLE "/etcdserverpb.Auth/AuthDisable" auth.auth_disable(AuthDisableRequest) -> AuthDisableResponse;
            unary AUTH_STATUS "/etcdserverpb.Auth/AuthStatus" auth.auth_status(AuthStatusRequest) -> AuthStatusResponse;
            unary USER_ADD "/etcdserverpb.Auth/UserAdd" auth.user_add(AuthUserAddRequest) -> AuthUserAddResponse;
            unary USER_GET "/etcdserverpb.Auth/UserGet" auth.user_get(AuthUserGetRequest) -> AuthUserGetResponse;
            unary USER_LIST "/etcdserverpb.Auth/UserList" auth.user_list(AuthUserListRequest) -> AuthUserListResponse;
            unary USER_DELETE "/etcdserverpb.Auth/UserDelete"
                auth.user_delete(AuthUserDeleteRequest) -> AuthUserDeleteResponse;
            unary USER_CHANGE_PASSWORD "/etcdserverpb.Auth/UserChangePassword"
                auth.user_change_password(AuthUserChangePasswordRequest) -> AuthUserChangePasswordResponse;
            unary USER_GRANT_ROLE "/etcdserverpb.Auth/UserGrantRole"
                auth.user_grant_role(AuthUserGrantRoleRequest) -> AuthUserGrantRoleResponse;
            unary USER_REVOKE_ROLE "/etcdserverpb.Auth/UserRevokeRole"
                auth.user_revoke_role(AuthUserRevokeRoleRequest) -> AuthUserRevokeRoleResponse;
            unary ROLE_ADD "/etcdserverpb.Auth/RoleAdd" auth.role_add(AuthRoleAddRequest) -> AuthRoleAddResponse;
            unary ROLE_GET "/etcdserverpb.Auth/RoleGet" auth.role_get(AuthRoleGetRequest) -> AuthRoleGetResponse;
            unary ROLE_LIST "/etcdserverpb.Auth/RoleList" auth.role_list(AuthRoleListRequest) -> AuthRoleListResponse;
            unary ROLE_DELETE "/etcdserverpb.Auth/RoleDelete"
                auth.role_delete(AuthRoleDeleteRequest) -> AuthRoleDeleteResponse;
            unary ROLE_GRANT_PERMISSION "/etcdserverpb.Auth/RoleGrantPermission"
                auth.role_grant_permission(AuthRoleGrantPermissionRequest) -> AuthRoleGrantPermissionResponse;
            unary ROLE_REVOKE_PERMISSION "/etcdserverpb.Auth/RoleRevokePermission"
                auth.role_revoke_permission(AuthRoleRevokePermissionRequest) -> AuthRoleRevokePermissionResponse;
            unary LOCK "/v3lockpb.Lock/Lock" locks.lock(LockRequest) -> LockResponse;
            unary UNLOCK "/v3lockpb.Lock/Unlock" locks.unlock(UnlockRequest) -> UnlockResponse;
            unary CAMPAIGN "/v3electionpb.Election/Campaign" locks.campaign(CampaignRequest) -> CampaignResponse;
            unary PROCLAIM "/v3electionpb.Election/Proclaim" locks.proclaim(ProclaimRequest) -> ProclaimResponse;
            unary LEADER "/v3electionpb.Election/Leader" locks.leader(LeaderRequest) -> LeaderResponse;
            unary RESIGN "/v3electionpb.Election/Resign" locks.resign(ResignRequest) -> ResignResponse;
            replies OBSERVE "/v3electionpb.Election/Observe" locks.observe(LeaderRequest) -> LeaderResponse;
            unary MEMBERS "/quorate.v1.Cluster/Members" cluster.list_members(MembersRequest) -> MembersResponse;
            unary OVERVIEW "/quorate.v1.Cluster/Overview" overview.overview(OverviewRequest) -> OverviewResponse;
            replies STALE_SNAPSHOT "/quorate.v1.Cluster/StaleSnapshot"
                backup.stale_snapshot(StaleSnapshotRequest) -> StaleSnapshotResponse;
            unary ADD_LINK "/quorate.v1.Datacenters/AddLink" datacenters.add_link(AddLinkRequest) -> LinkChangeResponse;
            unary LINKS "/quorate.v1.Datacenters/Links" datacenters.list_links(LinksRequest) -> LinksResponse;
            unary REMOVE_LINK "/quorate.v1.Datacenters/RemoveLink"
                datacenters.remove_link(RemoveLinkRequest) -> LinkChangeResponse;
            unary END_LINK "/quorate.v1.Datacenters/EndLink" datacenters.end_link(LinkLogin) -> LinkChangeResponse;
            duplex FOLLOW_REGISTRY "/quorate.v1.Datacenters/Follow" datacenters.follow(FollowRequest) -> FollowResponse;
            unary LIST_ZNODES "/quorate.v1.Znodes/List" zookeeper.list_znodes(ListZnodesRequest) -> ListZnodesResponse;
            unary IMPORT_ZNODES "/quorate.v1.Znodes/Import" zookeeper.import_znodes(Import) -> ImportZnodesResponse;
            unary CONSUL_CALL "/quorate.v1.Consul/Call" consul.call(HttpRequest) -> HttpResponse;
            unary CONSUL_REPORT "/quorate.v1.Consul/Report" consul.report(NodeReport) -> Empty;
            unary CONSUL_PROBES "/quorate.v1.Consul/Probes" consul.probes(ProbesRequest) -> ProbesResponse;
            unary CONSUL_ADD_TOKEN "/quorate.v1.Consul/AddToken" consul.add_token(Token) -> AddTokenResponse;
            unary CONSUL_LIST_TOKENS "/quorate.v1.Consul/ListTokens" consul.list_tokens(Empty) -> TokensResponse;
            unary CONSUL_REVOKE_TOKEN "/quorate.v1.Consul/RevokeToken" consul.revoke_token(RevokeTokenRequest) -> Empty;
            unary APPLY "/quorate.v1.Services/Apply" services.apply_specs(ApplyRequest) -> ChangesResponse;
            unary CONTROL "/quorate.v1.Services/Control" services.control_service(ControlRequest) -> ChangesResponse;
            unary SET_LOCK "/quorate.v1.Services/SetLock" services.set_service_lock(SetLockRequest) -> ChangesResponse;
            unary DRAIN "/quorate.v1.Services/Drain" services.drain_host(DrainRequest) -> ChangesResponse;
            unary FORGET "/quorate.v1.Services/Forget" services.forget_host(ForgetRequest) -> ChangesResponse;
            unary SERVICES "/quorate.v1.Services/Services" services.list_services(ServicesRequest) -> ServicesResponse;
            unary WAIT "/quorate.v1.Services/Wait" services.wait_for_service(WaitRequest) -> WaitResponse;
            unary HOSTS "/quorate.v1.Services/Hosts" services.list_hosts(HostsRequest) -> HostsResponse;
            replies LOGS "/quorate.v1.Services/Logs" services.service_logs(LogsRequest) -> LogsResponse;
            duplex AGENT_STREAM "/quorate.v1.Services/Attend" services.serve_agent(LogPiece) -> LogOrder;
        }
    };
}
pub use each_method;

macro_rules! constants {
    ($($shape:ident $name:ident $path:literal $service:ident.$function:ident($request:ty) -> $response:ty;)*) => {
        $(pub const $name: Method<$request, $response> = Method::at($path);)*
    };
}
each_method!(constants);
