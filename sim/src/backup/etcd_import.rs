//! Writes the model's state as etcd would have stored it, imports that, and compares the result with the model.

use bytes::Bytes;
use prost::Message;
use quorate_state::backup::etcd_file;
use quorate_state::backup::restore::Backup;
use quorate_state::proto::authpb::{Role, User, UserAddOptions};
use quorate_state::proto::mvcc::KeyValue;
use quorate_state::proto::store::Identity;
use quorate_state::{LeaseId, Store};
use sha2::{Digest, Sha256};

use super::bbolt::{self, Buckets, FLAWS, Records};
use crate::Revision;
use crate::auth::model::Rights;
use crate::check::expect::{brief, ensure, same};
use crate::check::model::{Model, TTL_SECONDS_MAX};
use crate::dice::Dice;
use crate::store::totals::{Totals, is_retained};
use crate::store::{Run, contents, snapshots};

/// The id of a lease that etcd has lost while keys were attached to it.
const LOST_LEASE: i64 = 99;

/// A lease as etcd stores it.
#[derive(Clone, Copy, Message)]
struct Lease {
    #[prost(int64, tag = "1")]
    id: i64,
    #[prost(int64, tag = "2")]
    ttl: i64,
    #[prost(int64, tag = "3")]
    remaining_ttl: i64,
}

pub fn check(seed: u64) -> Result<(), String> {
    let dice = &mut Dice::new(!seed);
    let mut run = Run::new(Dice::new(dice.roll()), 12, dice.pick(&[0, 0, 0, 300]), false)?;
    run.play(50)?;
    let Run { mut model, commands, .. } = run;
    let is_bumped = dice.percent(20);
    model.restore(if is_bumped { 1000 } else { 0 });
    let leases = model.state.leases.iter().map(|(&id, lease)| Lease {
        id,
        ttl: lease.ttl_seconds,
        remaining_ttl: dice.pick(&[0, 1, 2, lease.ttl_seconds + 1]),
    });
    let leases = Vec::from_iter(leases);
    let mut buckets = key_buckets(dice, &model, is_bumped);
    buckets
        .insert("lease", leases.iter().map(|lease| (lease.id.to_be_bytes().into(), lease.encode_to_vec())).collect());
    buckets.extend(auth_buckets(&model.state.rights));

    let (file, mut progress) = (bbolt::write(dice, &buckets, None), 0);
    let imported = etcd_file::read(file.clone().into(), |bytes| progress += bytes).map_err(brief)?;
    ensure(progress > 0 || model.keys.is_empty(), "an import reports no progress")?;
    let loaded = Store::load(&snapshots::open(snapshots::write(&mut imported.freeze())?)?).map_err(brief)?;
    let totals = Totals::of(&model);
    for (store, is_swept) in [(&imported, model.state.compacted < 2), (&loaded, true)] {
        same("the compaction point", store.view().compacted().0, model.state.compacted)?;
        contents::compare_data(dice, store, &model, &commands.keys)?;
        totals.compare_estimates(store, is_swept)?;
        compare_times_and_logins(store, &leases, &model.state.rights)?;
    }
    let sealed = Bytes::from([&file[..], &Sha256::digest(&file)].concat());
    let status = Backup::read(sealed, false, drop).and_then(|backup| backup.status()).map_err(brief)?;
    same(
        "the status of etcd's snapshot",
        (status.revision.0, status.keys),
        (model.state.revision, model.keys.len() as i64),
    )?;
    check_flaws(dice, &buckets, model.state.revision)
}

fn change_id(revision: Revision, position: usize) -> Vec<u8> {
    [&revision.to_be_bytes()[..], b"_", &(position as u64).to_be_bytes()].concat()
}

/// The buckets `key` and `meta`. The last compaction may be only scheduled, with its changes still in the file.
fn key_buckets(dice: &mut Dice, model: &Model, is_bumped: bool) -> Buckets {
    let scheduled = model.state.compacted;
    let (finished, mut changes) = (dice.pick(&[-1, scheduled / 2, scheduled]).min(scheduled), Records::new());
    for (revision, change) in model.applied_changes.changes() {
        for (position, kv) in change.kvs.iter().enumerate().filter(|(_, kv)| is_retained(model, kv, finished)) {
            let (id, is_latest) = (change_id(revision, position), model.keys.get(&kv.key) == Some(kv));
            let (id, stored) = match kv.version {
                0 => ([&id[..], b"t"].concat(), KeyValue { key: kv.key.clone(), ..KeyValue::default() }),
                _ if is_latest && kv.lease == 0 && dice.percent(20) => {
                    (id, KeyValue { lease: LOST_LEASE, ..kv.clone() })
                }
                _ => (id, kv.clone()),
            };
            changes.insert(id, stored.encode_to_vec());
        }
    }
    changes.extend(is_bumped.then(|| (change_id(model.state.revision, 0), Vec::new())));
    let points = [("finishedCompactRev", finished), ("scheduledCompactRev", scheduled)].into_iter();
    let meta = points.filter(|&(_, point)| point >= 0).map(|(name, point)| (name.into(), change_id(point, 0)));
    Buckets::from([("key", changes), ("meta", meta.collect()), ("members", Records::new())])
}

fn auth_buckets(rights: &Rights) -> Buckets {
    let users = rights.users.iter().map(|(name, user)| {
        let (password, roles) = (user.password_hash.clone().unwrap_or_default(), user.roles.iter().cloned().collect());
        let options = Some(UserAddOptions { no_password: user.password_hash.is_none() });
        (name.clone().into(), User { name: name.clone().into(), password, roles, options }.encode_to_vec())
    });
    let roles = rights.roles.iter().map(|(name, permissions)| {
        (name.clone().into(), Role { name: name.clone().into(), key_permission: permissions.clone() }.encode_to_vec())
    });
    let settings =
        [("authEnabled", vec![rights.enabled.into()]), ("authRevision", rights.revision().to_be_bytes().into())];
    let settings = settings.into_iter().filter(|_| rights.revision() > 1).map(|(name, value)| (name.into(), value));
    Buckets::from([("auth", settings.collect()), ("authUsers", users.collect()), ("authRoles", roles.collect())])
}

/// A lease goes on with the time that etcd last noted, or else starts again. Tokens of earlier auth revisions are void.
fn compare_times_and_logins(store: &Store, leases: &[Lease], rights: &Rights) -> Result<(), String> {
    for &Lease { id, ttl, remaining_ttl } in leases {
        let found = store.leases().get(LeaseId(id)).map(|it| (it.ttl_seconds, store.leases().remaining_seconds(it)));
        let left = if remaining_ttl == 0 { ttl } else { remaining_ttl.min(ttl) };
        same("an imported lease's TTL and time left", found, Some((ttl, left - 1)))?;
    }
    let renewals = Vec::from_iter(store.leases().rows().map(|row| row.renewal));
    let seen = store.plan_step().0.renewals_seen;
    ensure(
        renewals.iter().all(|renewal| (1..=seen).contains(renewal)),
        "an imported lease would never start counting",
    )?;
    let is_valid = |revision| store.access(&Identity::by_token("root".to_owned(), revision)).is_ok();
    same("the tokens that are valid", [rights.revision() - 1, rights.revision()].map(is_valid), [!rights.enabled, true])
}

fn check_flaws(dice: &mut Dice, buckets: &Buckets, revision: Revision) -> Result<(), String> {
    for _ in 0..5 {
        let (flaw, mut flawed) = (dice.pick(&FLAWS), buckets.clone());
        if buckets["key"].len() > 4 {
            let outcome = etcd_file::read(bbolt::write(dice, buckets, Some(flaw)).into(), drop);
            ensure(outcome.is_err(), format!("a file with the flaw {flaw:?} is imported"))?;
        }
        let (bucket, key, value) = draw_bad_record(dice, revision + 1);
        flawed.entry(bucket).or_default().insert(key.clone(), value.clone());
        let outcome = etcd_file::read(bbolt::write(dice, &flawed, None).into(), drop);
        ensure(outcome.is_err(), format!("the record {key:?} = {value:?} in {bucket:?} is imported"))?;
    }
    Ok(())
}

/// A record that etcd would never write at the revision `next`, with its bucket and its key.
fn draw_bad_record(dice: &mut Dice, next: Revision) -> (&'static str, Vec<u8>, Vec<u8>) {
    let kv = KeyValue { key: "k".into(), create_revision: next, mod_revision: next, version: 1, ..KeyValue::default() };
    let change = |kv: KeyValue| ("key", change_id(next, 0), kv.encode_to_vec());
    let lease = |id, ttl| ("lease", vec![7], Lease { id, ttl, remaining_ttl: 0 }.encode_to_vec());
    match dice.below(13) {
        0 => change(KeyValue { mod_revision: next + 1, ..kv }),
        1 => change(KeyValue { version: dice.pick(&[0, -1, i64::MAX]), ..kv }),
        2 | 3 => change(KeyValue { create_revision: dice.pick(&[0, next + 1]), ..kv }),
        4 => change(KeyValue { key: Bytes::new(), ..kv }),
        5 => ("key", [change_id(next, 0), b"x".into()].concat(), kv.encode_to_vec()),
        6 => ("key", change_id(i64::MAX, 0), Vec::new()),
        7 => ("meta", "scheduledCompactRev".into(), vec![0; dice.pick(&[8, 17])]),
        8 => lease(0, 5),
        9 => lease(7, TTL_SECONDS_MAX + 1),
        10 => ("auth", "authEnabled".into(), vec![2]),
        11 => ("auth", "authRevision".into(), vec![1]),
        _ => (dice.pick(&["authUsers", "authRoles"]), "k".into(), vec![0xff]),
    }
}
