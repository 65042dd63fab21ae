use super::*;
use crate::MemberId;
use crate::proto::raft::MemberRecord;

const CLUSTER: u64 = 7;

fn secret(id: u64) -> SecretKey {
    SecretKey::from_random([id; 4])
}

fn pair(own: u64, peer: u64) -> PairKey {
    secret(own).pair_with(secret(peer).public()).unwrap()
}

fn record(id: u64, known: &[u64]) -> MemberRecord {
    let peer_keys = known.iter().map(|&peer| (peer, secret(peer).public())).collect();
    MemberRecord { cluster_id: CLUSTER, member_id: id, peer_keys, ..MemberRecord::default() }
}

/// Has each member meet only the one before it, and returns the last member's record.
fn succession(ids: std::ops::RangeInclusive<u64>) -> MemberRecord {
    let join = |earlier: MemberRecord, mut next: MemberRecord| {
        let (signer, id) = (earlier.member_id, next.member_id);
        next.keep_vouchers(
            &secret(signer).vouch(CLUSTER, MemberId(signer), MemberId(id), secret(id).public()),
            &earlier.vouchers,
        );
        next
    };
    ids.map(|id| record(id, &[])).reduce(join).unwrap()
}

#[test]
fn a_proof_is_a_field_of_the_frame_and_covers_every_bit() {
    let frame = Frame { from: 1, to: 2, call: 3, ..Frame::default() };
    let mut encoded = frame.encode_to_vec();
    pair(1, 2).append_proof(&mut encoded);
    let decoded = Frame::decode(&encoded[..]).unwrap();
    assert_eq!((decoded.proof.len(), Frame { proof: Bytes::new(), ..decoded }), (blake3::OUT_LEN, frame));
    assert!(pair(2, 1).proves(&encoded) && !pair(2, 3).proves(&encoded) && !pair(3, 1).proves(&encoded));
    for bit in 0..encoded.len() * 8 {
        let mut altered = encoded.clone();
        altered[bit / 8] ^= 1 << (bit % 8);
        assert!(!pair(2, 1).proves(&altered) && !pair(2, 1).proves(&encoded[..bit / 8]), "bit {bit}");
    }
    assert!(!pair(2, 1).proves(&[encoded, Frame { call: 4, ..Frame::default() }.encode_to_vec()].concat()));
}

#[test]
fn a_key_of_small_order_gives_no_pair_key() {
    for weak in [PublicKey::default(), PublicKey { first: 1, ..PublicKey::default() }] {
        assert!(secret(1).pair_with(weak).is_none());
    }
}

#[test]
fn signed_urls_hold_for_one_sender_and_one_receiver() {
    let (frame, urls) = (Frame { from: 1, to: 2, ..Frame::default() }, ["http://a:1".to_owned()]);
    let signature = secret(1).sign_urls(&frame, &urls);
    let holds = |id, frame: &Frame, urls: &[String]| secret(id).public().has_signed_urls(frame, urls, &signature);
    assert!(holds(1, &frame, &urls) && !holds(2, &frame, &urls) && !holds(1, &frame, &["http://b:1".to_owned()]));
    assert!(!holds(1, &Frame { to: 3, ..frame.clone() }, &urls) && !holds(1, &Frame { from: 3, ..frame }, &urls));
}

#[test]
fn vouchers_lead_from_any_earlier_member_that_is_not_known_to_be_removed() {
    let (vouchers, key) = (succession(1..=4).vouchers, secret(4).public());
    assert!((1..=3).all(|known| record(9, &[known]).is_vouched_for(MemberId(4), key, &vouchers)));
    let sleeper = record(9, &[1]);
    assert!(!record(9, &[8]).is_vouched_for(MemberId(4), key, &vouchers));
    assert!(
        !sleeper.is_vouched_for(MemberId(4), secret(5).public(), &vouchers)
            && !sleeper.is_vouched_for(MemberId(5), key, &vouchers)
    );
    assert!(!MemberRecord { cluster_id: CLUSTER + 1, ..sleeper.clone() }.is_vouched_for(MemberId(4), key, &vouchers));
    for removed in 1..=3 {
        assert!(!MemberRecord { removed: vec![removed], ..sleeper.clone() }.is_vouched_for(
            MemberId(4),
            key,
            &vouchers
        ));
    }
    assert!(!sleeper.is_vouched_for(MemberId(4), key, &[secret(4).vouch(CLUSTER, MemberId(1), MemberId(4), key)]));
}

#[test]
fn vouchers_are_bounded_and_those_of_the_latest_members_stay() {
    let last = vouchers::VOUCHERS_MAX as u64 + 10;
    let vouchers = succession(1..=last).vouchers;
    assert_eq!(vouchers.len(), vouchers::VOUCHERS_MAX);
    let convinces = |known| record(0, &[known]).is_vouched_for(MemberId(last), secret(last).public(), &vouchers);
    assert_eq!([9, 10].map(convinces), [false, true]);
}

#[test]
fn any_damage_to_a_key_file_is_noticed() {
    let sound = file::encode(&secret(1));
    assert_eq!(file::decode(&sound).map(|key| key.public()), Some(secret(1).public()));
    for at in 0..sound.len() {
        let mut altered = sound.clone();
        altered[at] ^= 1;
        assert!(file::decode(&altered).is_none() && file::decode(&sound[..at]).is_none());
    }
}
