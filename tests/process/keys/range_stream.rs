//! `RangeStream`, which returns the result of a `Range` in pieces.

use futures_util::TryStreamExt;
use quorate_state::methods::{RANGE, RANGE_STREAM};
use quorate_state::proto::etcd::range_request::{SortOrder, SortTarget};
use quorate_state::proto::etcd::{RangeRequest, RangeResponse};
use tonic::Code;

use crate::support::cluster::Member;
use crate::support::requests::{assert_fails, key, prefix, put};

#[tokio::test]
async fn the_pieces_of_a_streamed_range_add_up_to_the_range() {
    let member = Member::start_sole(&[]).await;
    let client = member.client().await;
    for number in 0..60_u8 {
        put(&client, &format!("k/{}", number % 45), vec![number.wrapping_mul(37); 100 << 10]).await;
    }
    let pieces_of = async |request| {
        let pieces = client.stream(RANGE_STREAM, futures_util::stream::iter([request])).await?;
        pieces.map_ok(|piece| piece.range_response.unwrap()).try_collect::<Vec<_>>().await
    };

    let all = || prefix("k/");
    let by_value =
        |order: SortOrder| RangeRequest { sort_order: order.into(), sort_target: SortTarget::Value.into(), ..all() };
    for (request, is_large) in [
        (all(), true),
        (RangeRequest { limit: 30, ..all() }, true),
        (RangeRequest { limit: 45, ..all() }, true),
        (RangeRequest { revision: 30, ..all() }, true),
        (RangeRequest { min_mod_revision: 20, max_create_revision: 40, limit: 25, ..all() }, true),
        (by_value(SortOrder::Descend), true),
        (RangeRequest { limit: 20, ..by_value(SortOrder::None) }, true),
        (RangeRequest { keys_only: true, ..all() }, false),
        (RangeRequest { count_only: true, ..all() }, false),
        (key("k/7"), false),
        (prefix("absent/"), false),
    ] {
        let mut pieces = pieces_of(request.clone()).await.unwrap();
        assert_eq!(pieces.len() > 1, is_large, "{request:?}");
        let kvs = pieces.iter_mut().flat_map(|piece| std::mem::take(&mut piece.kvs)).collect();
        let joined = RangeResponse { kvs, ..pieces.pop().unwrap() };
        assert!(joined == client.call(RANGE, request.clone()).await.unwrap(), "{request:?}");
        assert!(pieces.iter().all(|piece| *piece == RangeResponse::default()), "only the last piece has a header");
    }

    assert_fails(pieces_of(key("")).await, Code::InvalidArgument, "etcdserver: key is not provided");
    let future = pieces_of(RangeRequest { revision: 1000, ..all() }).await;
    assert_fails(future, Code::OutOfRange, "etcdserver: mvcc: required revision is a future revision");
}
