//! What is set aside before two answers are compared.
//!
//! | Set aside | Why |
//! | --- | --- |
//! | Cluster id, member id and term, once seen to be there | They belong to one server |
//! | The seconds that a lease has left | They follow the clock, so only their range is checked |
//! | The order of leases, and of a lease's keys | etcd's comes from timers and a hash map |
//! | The id of a lease that the server names | It is random |
//! | How events are grouped into responses, with those headers | It follows timing; whole revisions are checked |
//! | The revision on a reply about a watch that starts in the past | etcd's is ahead of the events still to come |

use quorate_state::proto::etcd::*;
use tonic::{Code, Status};

pub type Outcome<T> = Result<T, (Code, String)>;

pub trait Answer: prost::Message + Default + PartialEq + std::fmt::Debug + 'static {
    fn header(&mut self) -> &mut ResponseHeader;

    fn normalise_body(&mut self) {}

    fn normalised(mut self) -> Self {
        let header = self.header();
        *header = ResponseHeader {
            cluster_id: header.cluster_id.min(1),
            member_id: header.member_id.min(1),
            raft_term: header.raft_term.min(1),
            revision: header.revision,
        };
        self.normalise_body();
        self
    }
}

pub fn outcome<T: Answer>(result: Result<T, Status>) -> Outcome<T> {
    result.map(T::normalised).map_err(|status| (status.code(), status.message().to_owned()))
}

macro_rules! answers {
    ($($response:ty { $($body:item)? })*) => {
        $(impl Answer for $response {
            fn header(&mut self) -> &mut ResponseHeader {
                self.header.as_mut().expect("every response has a header")
            }

            $($body)?
        })*
    };
}

answers! {
    RangeResponse {}
    PutResponse {}
    DeleteRangeResponse {}
    TxnResponse {}
    CompactionResponse {}
    WatchResponse {}
    MemberListResponse {}
    AuthEnableResponse {}
    AuthDisableResponse {}
    AuthStatusResponse {}
    AuthUserAddResponse {}
    AuthUserGetResponse {}
    AuthUserListResponse {}
    AuthUserDeleteResponse {}
    AuthUserChangePasswordResponse {}
    AuthUserGrantRoleResponse {}
    AuthUserRevokeRoleResponse {}
    AuthRoleAddResponse {}
    AuthRoleGetResponse {}
    AuthRoleListResponse {}
    AuthRoleDeleteResponse {}
    AuthRoleGrantPermissionResponse {}
    AuthRoleRevokePermissionResponse {}
    LeaseGrantResponse {}
    LeaseRevokeResponse {}
    LeaseKeepAliveResponse {}
    LeaseTimeToLiveResponse {
        fn normalise_body(&mut self) {
            self.keys.sort();
            if (1..=self.granted_ttl).contains(&self.ttl) {
                self.ttl = self.granted_ttl;
            }
        }
    }
    LeaseLeasesResponse {
        fn normalise_body(&mut self) {
            self.leases.sort_by_key(|lease| lease.id);
        }
    }
}
