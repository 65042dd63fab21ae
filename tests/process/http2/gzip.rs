//! Calls compressed with gzip. Regression: they were all refused.

use std::io::{Read, Write};

use bytes::Bytes;
use flate2::Compression;
use flate2::read::GzDecoder;
use flate2::write::GzEncoder;
use prost::Message;
use quorate_state::methods::{PUT, RANGE, WATCH};
use quorate_state::proto::etcd::watch_request::RequestUnion;
use quorate_state::proto::etcd::{RangeResponse, WatchCreateRequest, WatchRequest, WatchResponse};
use tonic::Code;

use super::{Client, Replies, framed, member_and_proxy, with_prefix};
use crate::support::requests::{get, key, pair, prefix};

const GZIP: &[(&str, &[u8])] = &[("grpc-encoding", b"gzip")];

fn deflated(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn compressed(message: &impl Message) -> Bytes {
    with_prefix(1, &deflated(&message.encode_to_vec()))
}

async fn next_inflated<M: Message + Default>(replies: &mut Replies) -> M {
    let ((is_compressed, bytes), mut inflated) = (replies.next_raw().await.unwrap(), Vec::new());
    assert!(is_compressed && replies.headers["grpc-encoding"] == "gzip");
    GzDecoder::new(&bytes[..]).read_to_end(&mut inflated).unwrap();
    M::decode(&inflated[..]).unwrap()
}

#[tokio::test]
async fn a_call_in_gzip_is_answered_in_gzip() {
    for server in &member_and_proxy(&[]).await {
        let client = Client::of(server).await;
        let (response, mut requests) = client.open(WATCH.path, GZIP).await;
        let create = RequestUnion::CreateRequest(WatchCreateRequest { key: "k/0".into(), ..Default::default() });
        let create = WatchRequest { request_union: Some(create) };
        // A stream may mix compressed and plain messages, and frames may end anywhere.
        let both = [compressed(&create), framed(&create)].concat();
        both.chunks(3).for_each(|piece| requests.send_data(piece.to_vec().into(), false).unwrap());
        let mut watch = Replies::of(response).await;
        assert!(watch.next::<WatchResponse>().await.created && watch.next::<WatchResponse>().await.created);

        for (number, bytes) in [1000, 1 << 20, 1 << 20, 1 << 20, 1 << 20, 1 << 20].into_iter().enumerate() {
            let (name, value) = (format!("k/{number}"), vec![b'v'; bytes]);
            assert_eq!(client.call(PUT.path, GZIP, compressed(&pair(&name, &value))).await.status().await.0, Code::Ok);
            let mut replies = client.call(RANGE.path, GZIP, compressed(&key(&name))).await;
            assert_eq!(next_inflated::<RangeResponse>(&mut replies).await.kvs[0].value, value);
            assert_eq!(replies.status().await.0, Code::Ok);
        }
        assert_eq!(next_inflated::<WatchResponse>(&mut watch).await.events.len(), 1);

        // A member sends this large response in pieces.
        let (is_compressed, all) =
            client.call(RANGE.path, GZIP, compressed(&prefix("k/"))).await.next_raw().await.unwrap();
        assert!(is_compressed || RangeResponse::decode(&all[..]).unwrap().kvs.len() == 6);
        let only_plain = [GZIP[0], ("grpc-accept-encoding", b"identity")];
        let mut replies = client.call(RANGE.path, &only_plain, compressed(&key("k/0"))).await;
        assert_eq!(replies.next::<RangeResponse>().await.kvs[0].value.len(), 1000);
    }
}

#[tokio::test]
async fn bad_compression_is_refused_with_etcds_codes() {
    let (good, megabyte) = (compressed(&pair("key", "value")), deflated(&vec![0; 1 << 20]));
    let cut = with_prefix(1, &good[5..good.len() - 1]);
    let (deflate, plain): (&[(&str, &[u8])], &[_]) = (&[("grpc-encoding", b"deflate")], &[]);
    let cases = [
        (GZIP, with_prefix(1, &megabyte.repeat(200)), Code::ResourceExhausted, "after decompression larger than max"),
        (GZIP, cut, Code::Internal, "failed to read decompressed data"),
        (GZIP, with_prefix(1, b"not gzip at all"), Code::Internal, "failed to read decompressed data"),
        (deflate, good.clone(), Code::Unimplemented, "Decompressor is not installed for grpc-encoding \"deflate\""),
        (plain, good, Code::Internal, "compressed"),
    ];
    for server in &member_and_proxy(&[]).await {
        let client = Client::of(server).await;
        for (metadata, body, expected, words) in cases.clone() {
            let (code, message) = client.call(PUT.path, metadata, body).await.status().await;
            assert!(code == expected && message.contains(words), "{code}: {message}");
        }
        assert_eq!(get(&server.client().await, "key").await, None);
    }
}
