//! Clients that are granted a lease, attach keys, renew it for a while, and then revoke it or let it expire.

use std::time::Duration;

use bytes::Bytes;
use quorate_state::proto::etcd::{
    DeleteRangeRequest, LeaseGrantRequest, LeaseKeepAliveRequest, LeaseRevokeRequest, PutRequest,
};

use crate::LeaseId;
use crate::workload::{Answer, Call, Client, Target};

pub const TTL_SECONDS_MAX: u64 = 4;

/// The key attached to `lease`. Only the lease's end deletes it, so the true history shows when the lease ended.
pub fn key_of(lease: LeaseId) -> Bytes {
    format!("l/{lease}").into()
}

pub(crate) async fn run<T: Target>(mut client: Client<T>) {
    for lease in client.id as LeaseId * 1_000_000.. {
        client.rest(Duration::from_millis(600)).await;
        if !client.is_working() {
            return;
        }
        client.switch_member();
        hold(&mut client, lease).await;
    }
}

async fn hold<T: Target>(client: &mut Client<T>, id: LeaseId) -> Option<()> {
    let ttl = client.dice.within(2..TTL_SECONDS_MAX + 1);
    client.call(Call::Grant(LeaseGrantRequest { id, ttl: ttl as i64 })).await.ok()?;
    let spare_key = Bytes::from(format!("l/{id}/spare"));
    for key in [key_of(id), spare_key.clone()] {
        let value = client.fresh_value();
        client.call(Call::Put(PutRequest { key, value, lease: id, ..PutRequest::default() })).await.ok()?;
    }
    for _ in 0..client.dice.below(4) {
        // Some renewals come just as the lease runs out.
        let wait = Duration::from_millis(ttl * client.dice.pick(&[300, 300, 900]));
        client.rest(wait).await;
        client.is_working().then(|| client.switch_member())?;
        if let Ok(Answer::Renew(renewed)) = client.call(Call::Renew(LeaseKeepAliveRequest { id })).await {
            (renewed.ttl > 0).then_some(())?;
        }
    }
    let last = match client.dice.below(5) {
        0 => Call::Revoke(LeaseRevokeRequest { id }),
        1 => Call::Delete(DeleteRangeRequest { key: spare_key, prev_kv: true, ..DeleteRangeRequest::default() }),
        _ => return Some(()),
    };
    client.call(last).await.ok().map(drop)
}
