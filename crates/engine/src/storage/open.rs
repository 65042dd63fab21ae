//! Opens a data folder: initializes it or recovers it, and carries on with a repair.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;
use quorate_log::proto::raft::entry::Payload;
use quorate_log::proto::raft::{Entry, LogId, MemberRecord, Repair, Vote};
use quorate_log::storage::damage::{Damage, Problem};
use quorate_log::storage::{member_record, snapshot, wal};
use quorate_log::versions::PROTOCOL;
use quorate_rt::{Disk, Durability, Event, Runtime};
use tracing::warn;

use super::file_tasks::run_file_tasks;
use super::folder::{DATA_FOLDERS, Folder, is_data};
use super::forced_cluster::{force_cluster, is_forced};
use super::segments::Segments;
use super::set_aside::{DamagedFiles, mark_for_repair, set_aside};
use super::{Identity, Snapshots, Wal, rebuilt};
use crate::config::{Bootstrap, Config};
use crate::fault::Fault;
use crate::halt::Halt;
use crate::machine::StateMachine;

#[derive(Clone)]
pub struct Storage {
    pub disk: Arc<dyn Disk>,
    pub identity: Identity,
    pub wal: Wal,
    pub snapshots: Snapshots,
    /// What is left of the files that a repair has set aside, for as long as the member may rebuild them.
    pub damaged: Arc<Mutex<Option<DamagedFiles>>>,
    /// Whether the member has run on this folder before.
    pub is_restart: bool,
}

impl Storage {
    /// Opens the data folder, and returns it with the state loaded from the newest snapshot, if there is one.
    pub async fn open<R: Runtime, M: StateMachine>(
        disk: Arc<dyn Disk>,
        config: &Config,
        halt: &Halt,
    ) -> Result<(Self, Option<M::Loaded>), Fault> {
        let folder = Folder(disk);
        let identity = Identity::new(folder.clone(), identify::<R>(&folder, config, M::KIND).await?);
        let wal_is_marked = check_wal_owner(&folder, &identity).await?;
        let forced = is_forced(config, &identity.record());
        if forced && identity.record().has_lost_its_files() {
            return Err(Fault::NothingToForce);
        } else if config.force_new_cluster && !forced {
            warn!(
                "--force-new-cluster is ignored, since the last start had it too or a restore has just made the cluster; \
                 to force a new cluster again, start once without it, and then with it"
            );
        }
        for name in DATA_FOLDERS {
            folder.create_folder(name).await?;
            // A killed process may have renamed a file without syncing its folder.
            folder.sync(name).await?;
        }
        identity.rewrite().await?;
        if !wal_is_marked {
            folder.create(&format!("{}/{}", wal::FOLDER, owner_mark(&identity))).await?;
            folder.sync(wal::FOLDER).await?;
        }

        rebuilt::put_in_place::<R>(&folder, &identity).await?;
        if identity.record().repair() != Repair::SetAside {
            match Self::recover::<R, M>(&folder, &identity, config, halt).await {
                Err(Fault::Damaged(damage)) if forced => return Err(Fault::DamagedWhenForced(damage)),
                Err(Fault::Damaged(damage)) => mark_for_repair(&identity, damage, (0, 0)).await?,
                opened => return opened,
            }
        }
        R::observe(Event::RepairBegun);
        set_aside::<R>(&folder, &identity).await?;
        Self::recover::<R, M>(&folder, &identity, config, halt).await
    }

    /// Recovers the snapshot and the WAL. It changes no file until all of them have been found intact.
    async fn recover<R: Runtime, M: StateMachine>(
        folder: &Folder,
        identity: &Identity,
        config: &Config,
        halt: &Halt,
    ) -> Result<(Self, Option<M::Loaded>), Fault> {
        let record = identity.record().clone();
        let snapshots = Snapshots::open(folder).await?;
        let current = snapshots.current();
        let covered = current.as_ref().and_then(|file| file.meta().last);
        let forced = is_forced(config, &record);
        if let Some(file) = current.clone().filter(|_| forced) {
            // Values are otherwise verified only when they are read, and by then no peer could repair them.
            R::blocking(move || file.scrub(0, usize::MAX)).await?;
        }

        let (mut views, mut last_file) = (BTreeMap::new(), None);
        for number in folder.list(wal::FOLDER).await?.iter().filter_map(|name| wal::segment_number(name)) {
            let (file, bytes) = folder.open(&wal::segment_path(number)).await?;
            views.insert(number, bytes.clone());
            last_file = Some((file, bytes));
        }
        if views.keys().next_back().copied().unwrap_or(0) < record.newest_segment {
            return Err(Damage::new(wal::segment_path(record.newest_segment), 0, Problem::Missing).into());
        }
        let (loaded, recovered) = futures_util::future::join(
            R::blocking(move || current.as_ref().map(M::load).transpose()),
            R::blocking(move || wal::recover(record.folder_id, &views)),
        )
        .await;
        let (loaded, recovered) = (loaded?, recovered?);
        let (end, log) = (recovered.log.end(), Wal::new(recovered.log));
        log.align_with(covered).map_err(|problem| Damage::new(snapshot::FOLDER, 0, problem))?;

        let wal_end = recovered.tail.as_ref().map_or((0, 0), |tail| (tail.segment, tail.last_write.end as u64));
        let (mut previous_length, is_restart) = (0, record.newest_segment > 0);
        if let (Some(tail), Some((file, bytes))) = (recovered.tail, last_file) {
            if tail.torn {
                warn!(file = file.path, offset = tail.last_write.end, "cut off a write that was never finished");
                R::observe(Event::TornTailCut);
            }
            // After a failed sync the kernel marks these pages clean, so a sync alone would not write them.
            let again = Bytes::copy_from_slice(&bytes[tail.last_write.clone()]);
            file.write(tail.last_write.start, again, Durability::Synced).await?;
            previous_length = tail.last_write.end;
        }
        snapshots.tidy::<R>().await?;
        // Begin the run before the WAL grows, or an older copy could seem to have advanced as far as its original.
        identity.update(|record| begin_run::<R>(record, wal_end, config.protocol)).await?;
        // A crash may have kept purged segments from being deleted. They may hold the only record of that purge, so it
        // is recorded again, which also has them deleted.
        let is_stale =
            |&purged: &LogId| recovered.segments.values().next().is_some_and(|&it| it <= Some(purged.index()));
        let unfinished_purge = log.log().purged().filter(is_stale);
        unfinished_purge.into_iter().for_each(|purged| log.purge(purged));
        let (mut segments, file_tasks) =
            Segments::begin(folder, identity, config.limits, recovered.segments, (previous_length, end)).await?;
        let is_founder =
            record.newest_segment == 0 && record.membership_index() == 0 && record.repair() == Repair::None;
        if is_founder && log.log().last().is_none() {
            // Every founder writes the same first entry, so none has to win an election to begin.
            log.append([Entry { term: 0, index: 0, payload: record.membership.map(Payload::Membership) }], drop);
        } else if forced {
            force_cluster::<R, M>(config, identity, &snapshots, &log).await?;
        }
        log.write_once(&mut segments).await?;
        let opened = |record: &mut MemberRecord| {
            (record.newest_segment, record.force_is_spent) = (segments.newest(), config.force_new_cluster);
        };
        identity.update(opened).await?;
        let damaged = Arc::new(Mutex::new(DamagedFiles::read::<R>(folder, identity).await?));

        halt.spawn::<R>(log.clone().run_writer::<R>(segments));
        halt.spawn::<R>(run_file_tasks::<R>(
            folder.clone(),
            identity.clone(),
            log.clone(),
            config.timing.heartbeat,
            file_tasks,
        ));
        let (disk, identity) = (folder.0.clone(), identity.clone());
        Ok((Self { disk, identity, wal: log, snapshots, damaged, is_restart }, loaded))
    }
}

fn begin_run<R: Runtime>(record: &mut MemberRecord, wal_end: (u64, u64), protocol: u32) {
    if protocol >= 2 {
        record.begin_run(R::random(), wal_end);
    } else {
        (record.runs, record.peer_states, record.caught_up_at) = Default::default();
    }
}

/// Reads the member record, or builds one for a new folder. It writes nothing, so a wrong folder is refused untouched.
async fn identify<R: Runtime>(folder: &Folder, config: &Config, machine: &str) -> Result<MemberRecord, Fault> {
    let names = folder.list("").await?;
    if let Some(mut record) = Identity::read(folder, &names).await? {
        if record.machine != machine {
            return Err(Fault::OtherMachine);
        }
        // A member may change its name or its peer URLs. If both differ, the folder is taken to be another member's,
        // unless this one is starting its own cluster: restores are often made without the member's flags.
        let is_alone = record.membership.as_ref().is_some_and(|membership| membership.members.len() == 1);
        let starts_afresh = is_forced(config, &record) || (is_alone && record.newest_segment == 0);
        let moved =
            record.member().is_some_and(|member| !member.peer_urls.iter().any(|url| config.peer_urls.contains(url)));
        if moved && record.name != config.name && !starts_afresh {
            return Err(Fault::OtherMember(record.name));
        } else if moved && is_alone {
            warn!("the cluster has another peer URL for this member; run `etcdctl member update` before adding others");
        }
        let displaced_by = if is_forced(config, &record) { 0 } else { record.displaced_by };
        check_may_start(&MemberRecord { displaced_by, ..record.clone() })?;
        if record.restored.is_some() && record.first_term() == 0 {
            // The skip of revisions after a restore uses the first entry's term as its clock.
            let clock = Vote { term: R::wall_clock().as_millis() as u64, ..Vote::default() };
            record.vote = record.vote.filter(|vote| vote.term() >= clock.term()).or(Some(clock));
        }
        record.name.clone_from(&config.name);
        return Ok(record);
    }
    if names.iter().any(|name| name == "member") && folder.list("member").await?.iter().any(|name| name == "snap") {
        return Err(Fault::EtcdFolder);
    }
    for name in DATA_FOLDERS {
        if folder.list(name).await?.iter().any(|name| is_data(name)) {
            let was_in_use = names.iter().any(|name| DATA_FOLDERS.contains(&name.as_str()));
            let missing = Damage::new(member_record::COPIES[0], 0, Problem::Missing);
            return Err(if was_in_use { Fault::IdentityLost(missing) } else { Fault::OtherWal });
        }
    }
    check_wal_is_not_anothers(folder, None).await?;
    let given = match &config.bootstrap {
        Bootstrap::Found(founding) => MemberRecord {
            cluster_id: founding.cluster_id,
            member_id: founding.member.id,
            membership: Some(founding.membership.clone()),
            machine: machine.to_owned(),
            is_founder: true,
            ..MemberRecord::default()
        },
        Bootstrap::Join { .. } if config.force_new_cluster => {
            let reason =
                "--force-new-cluster has no data to go on from; take the flag off to join, or check --data-dir";
            return Err(Fault::CannotFound(reason.to_owned()));
        }
        Bootstrap::Join { others, join_listener } => join_listener.wait::<R>(others, config).await?,
        Bootstrap::Impossible(reason) => return Err(Fault::CannotFound(reason.clone())),
    };
    if given.machine != machine {
        return Err(Fault::OtherMachine);
    }
    Ok(MemberRecord { folder_id: R::random().max(1), name: config.name.clone(), ..given })
}

/// Fails if the record shows that the member may no longer take part in its cluster.
pub fn check_may_start(record: &MemberRecord) -> Result<(), Fault> {
    match record {
        MemberRecord { refused_by: peer @ 1.., .. } => Err(Fault::Wiped(*peer)),
        MemberRecord { displaced_by: cluster @ 1.., .. } => Err(Fault::Displaced(*cluster)),
        _ if record.removed.contains(&record.member_id) => Err(Fault::Removed),
        _ if record.cluster_version > PROTOCOL => Err(Fault::Outdated(record.cluster_version)),
        _ => Ok(()),
    }
}

fn owner_mark(identity: &Identity) -> String {
    wal::owner_mark(identity.record().folder_id)
}

/// Checks that the WAL's folder is this member's, and returns whether its owner mark exists. A wrong `--wal-dir` must
/// not be taken for damage: given to all members, it would make them all move their data aside.
async fn check_wal_owner(folder: &Folder, identity: &Identity) -> Result<bool, Fault> {
    let mark = owner_mark(identity);
    let marked = check_wal_is_not_anothers(folder, Some(&mark)).await?;
    if marked || identity.record().newest_segment == 0 { Ok(marked) } else { Err(Fault::WalElsewhere(mark)) }
}

async fn check_wal_is_not_anothers(folder: &Folder, own_mark: Option<&str>) -> Result<bool, Fault> {
    let mut marks = folder.list(wal::FOLDER).await?;
    // etcd's segments end in `.wal` too, but are named differently, so they show another owner.
    marks.retain(|name| {
        name.ends_with(wal::OWNER_SUFFIX) || (name.ends_with(".wal") && wal::segment_number(name).is_none())
    });
    if marks.iter().all(|mark| Some(mark.as_str()) == own_mark) { Ok(!marks.is_empty()) } else { Err(Fault::OtherWal) }
}
