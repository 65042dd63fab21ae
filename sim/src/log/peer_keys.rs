//! Checks that a MAC, a signature or a path of vouchers proves what it was made for, and nothing else.

use std::collections::{BTreeMap, BTreeSet};

use prost::Message;
use quorate_log::MemberId;
use quorate_log::peers::keys::{PROOF_FIELD_BYTES, SecretKey, file};
use quorate_log::proto::peer::Frame;
use quorate_log::proto::raft::{MemberRecord, PublicKey, Voucher};

use super::flipped;
use crate::check::expect::{ensure, same};
use crate::dice::Dice;

const CLUSTER_ID: u64 = 9;
const MEMBERS: usize = 5;
const VOUCHERS_MAX: usize = 128;

pub fn check(seed: u64) -> Result<(), String> {
    let dice = &mut Dice::new(seed);
    let keys = [(); MEMBERS].map(|()| SecretKey::from_random([(); 4].map(|()| dice.roll())));
    check_frames(&keys, dice)?;
    check_vouchers(&keys, dice)?;
    check_voucher_limit(dice)?;

    let stored = file::encode(&keys[0]);
    let read = |bytes: &[u8]| file::decode(bytes).map(|key| key.public());
    let copies = [&stored[..], &flipped(&stored, dice), &stored[..dice.below(stored.len())]];
    same("the key in a sound, a damaged and a cut file", copies.map(read), [Some(keys[0].public()), None, None])?;
    let challenges = [(0, 1, 1), (1, 1, 1), (0, 2, 1), (0, 1, 2)]
        .map(|(own, peer, salt): (usize, _, _)| keys[own].challenge_for(MemberId(peer), salt));
    same("the distinct challenges", BTreeSet::from(challenges).len(), challenges.len())
}

fn check_frames([sender, receiver, outsider, ..]: &[SecretKey; MEMBERS], dice: &mut Dice) -> Result<(), String> {
    let pair = |own: &SecretKey, peer: &SecretKey| own.pair_with(peer.public()).ok_or("a sound key is refused");
    let frame = Frame { cluster_id: CLUSTER_ID, from: 1, to: 2, call: dice.roll(), ..Frame::default() };
    let mut sent = frame.encode_to_vec();
    pair(sender, receiver)?.append_proof(&mut sent);
    same("a frame's length with its MAC", sent.len(), frame.encoded_len() + PROOF_FIELD_BYTES)?;
    same("the MAC's field", Frame::decode(&sent[..]).ok().map(|frame| frame.proof.len()), Some(32))?;
    let (shared, received) =
        (pair(receiver, sender)?, [&sent[..], &flipped(&sent, dice), &sent[..dice.below(sent.len())]]);
    same(
        "which of a sound, a changed and a cut frame pass",
        received.map(|it| shared.proves(it)),
        [true, false, false],
    )?;
    ensure(!pair(receiver, outsider)?.proves(&sent), "a frame passes for another sender's")?;
    // These are points of order four and one, with which anybody knows the shared secret.
    let weak = PublicKey { first: dice.within(0..2), ..PublicKey::default() };
    ensure(sender.pair_with(weak).is_none(), "a weak key is accepted")?;

    let mut urls = vec![format!("http://host:{}", dice.below(9999))];
    let (mut signature, mut signer, mut frame) = (sender.sign_urls(&frame, &urls).to_vec(), sender, frame);
    let change = dice.below(8);
    match change {
        0 => frame.cluster_id += 1,
        1 => frame.from += 1,
        2 => frame.to += 1,
        3 => urls.push("http://other:1".to_owned()),
        4 => signer = outsider,
        5 => signature.truncate(dice.below(64)),
        _ => {}
    }
    same(("URLs are signed", change), signer.public().has_signed_urls(&frame, &urls, &signature), change > 5)
}

/// Members meet at random. Each must then be able to prove its key to whoever knows a member that it has heard of.
fn check_vouchers(keys: &[SecretKey; MEMBERS], dice: &mut Dice) -> Result<(), String> {
    let id = |at: usize| MemberId(at as u64 + 1);
    let record = |at| MemberRecord { cluster_id: CLUSTER_ID, member_id: id(at).0, ..MemberRecord::default() };
    let mut records: [_; MEMBERS] = std::array::from_fn(record);
    let (mut met, mut heard_of) = (BTreeSet::new(), [(); MEMBERS].map(|()| BTreeSet::new()));
    for _ in 0..14 {
        let own = dice.below(MEMBERS);
        let peer = (own + 1 + dice.below(MEMBERS - 1)) % MEMBERS;
        let subject = if dice.percent(85) { own } else { dice.below(MEMBERS) };
        let given = keys[peer].vouch(CLUSTER_ID, id(peer), id(subject), keys[subject].public());
        let (before, passed_on) = (records[own].clone(), records[peer].vouchers.clone());
        same("a member has met a peer", before.has_voucher_from(id(peer)), met.contains(&(own, peer)))?;
        records[own].keep_vouchers(&given, &passed_on);
        if subject == own && met.insert((own, peer)) {
            let news = heard_of[peer].clone().into_iter().chain([id(peer)]);
            heard_of[own].extend(news.filter(|&other| other != id(own)));
        } else {
            same("the record after a needless voucher", &records[own], &before)?;
        }
        let vouchers = &records[own].vouchers;
        let subjects = BTreeMap::from_iter(vouchers.iter().map(|voucher| (voucher.signer(), voucher.subject())));
        same("the signers", Vec::from_iter(subjects.keys()), Vec::from_iter(&heard_of[own]))?;
        same("the number of vouchers", vouchers.len(), subjects.len())?;

        let (known, removed) = (dice.below(MEMBERS), id(dice.below(3 * MEMBERS)));
        let judge = MemberRecord {
            cluster_id: CLUSTER_ID + u64::from(dice.percent(10)),
            peer_keys: [(id(known).0, keys[known].public())].into(),
            removed: vec![removed.0],
            ..MemberRecord::default()
        };
        let claimed = if dice.percent(85) { own } else { peer };
        let mut path = std::iter::successors(Some(id(known)), |signer| subjects.get(signer).copied()).take(MEMBERS);
        let is_true = claimed == own && judge.cluster_id == CLUSTER_ID && heard_of[own].contains(&id(known));
        let is_proved = is_true && path.all(|signer| signer == id(own) || signer != removed);
        same("a key is vouched for", judge.is_vouched_for(id(own), keys[claimed].public(), vouchers), is_proved)?;
    }
    Ok(())
}

fn check_voucher_limit(dice: &mut Dice) -> Result<(), String> {
    let voucher = |signer, subject| Voucher { signer, subject, ..Voucher::default() };
    let passed_on = Vec::from_iter((3..).take(VOUCHERS_MAX - 2 + dice.below(4)).map(|signer| voucher(signer, 2)));
    let mut record = MemberRecord { member_id: 1, ..MemberRecord::default() };
    record.keep_vouchers(&voucher(2, 1), &passed_on);
    same("the vouchers kept", record.vouchers.len(), VOUCHERS_MAX.min(1 + passed_on.len()))
}
