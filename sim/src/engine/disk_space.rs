//! Checks a sole member on a small disk: its limit on the state, its reserve, and that it frees space in time.

use std::time::Duration;

use futures_util::future::try_join_all;
use quorate_log::storage::space::MIN_FREE_BYTES;
use quorate_rt::task::unless;
use quorate_rt::{Disk, Space, Volume};

use super::control::{self, covered, engine, ms, state, timing, until, write};
use super::machine::{Command, estimate};
use super::{Report, Verdict, ensure_in, run_on};
use crate::check::expect::{require, same};
use crate::cluster;
use crate::dice::Dice;
use crate::env::Host;
use crate::env::disk::SimDisk;
use crate::env::runtime::{jump_clock, on_host, pause_for};
use crate::faults::kinds::CrashKind;
use crate::run::plan::Setup;

const HOST: Host = 0;
const RESERVE_BYTES: u64 = 256 << 10;
/// The space that a member leaves free beside its reserve, for the file system.
const SLACK_BYTES: u64 = 128 << 10;
const DAMAGED: &str = "damaged-1/0000000000000001.wal";
const DIVERGED: &str = "diverged-1/0000000000000001.wal";
/// A removed file counts as the member's for two seconds, and a rise of the limit takes two measurements.
const SETTLING_TIME: Duration = ms(3000);

pub fn run(dice: &mut Dice) -> Report {
    let mut setup = Setup { log_volumes: u8::from(dice.percent(40)), ..Setup::plain(1) };
    (setup.limits.reserve_bytes, setup.limits.snapshot_piece_bytes) = (RESERVE_BYTES, 32 << 10);
    (setup.limits.catch_up_entries, setup.limits.segment_bytes) = (dice.pick(&[0, 5000]), 1 << 20);
    run_on(setup, dice, "disk space", async |dice| {
        let (disk, capacity) = (cluster::disk(HOST), dice.within(1200 << 10..2400 << 10));
        let log_capacity = disk.has_separate_wal_volume().then(|| dice.within(700 << 10..1200 << 10));
        let member = Member { disk, capacity, log_capacity };
        member.restart_with_old_files().await?;
        member.check_at_rest(0).await?;
        require!(member.disk.lengths().contains_key(DAMAGED), "damaged files are deleted while there is space");
        if dice.percent(25) {
            // The member's clock jumps, so the deadlines of writes have to be by that clock.
            return on_host(Some(HOST), member.abandon_a_snapshot(dice)).await;
        }
        let percent = dice.pick(&[2, 30, 60, 92]);
        let state_bytes = member.limit() * percent / 100;
        write(HOST, &Command::new(state_bytes, 0)).await?;
        control::take_snapshot(HOST).await?;
        if (30..=60).contains(&percent) {
            member.keep_a_snapshot_mapped(state_bytes).await?;
        }
        member.check_at_rest(state_bytes).await?;
        member.write_more_than_fits(&Command::new(state_bytes, dice.pick(&[3500, 9000, 20_000]))).await?;
        member.check_at_rest(state_bytes).await?;
        let files = member.disk.lengths();
        require!(
            files.contains_key(DIVERGED) && (percent < 92 || !files.contains_key(DAMAGED)),
            "a full member keeps {files:?}"
        );
        member.live_on_the_reserve(state_bytes).await?;
        member.exceed_a_quota().await
    })
}

struct Member {
    disk: SimDisk,
    capacity: u64,
    log_capacity: Option<u64>,
}

fn reported_limit() -> u64 {
    engine(HOST).map_or(0, |member| member.snapshot_bytes_max().get())
}

/// The state may take half of the member's share of the disk, less a margin.
fn limit_for(share: u64) -> u64 {
    (share - (share / 8).max(RESERVE_BYTES)) / 2
}

impl Member {
    fn set_capacity(&self, capacity: u64) {
        self.disk
            .condition(|condition| (condition.capacity, condition.log_capacity) = (Some(capacity), self.log_capacity));
    }

    async fn restart_with_old_files(&self) -> Verdict {
        control::take_down(HOST, CrashKind::Killed);
        for volume in [Volume::Data, Volume::Log] {
            self.disk.reserve(volume, 0).await.map_err(|error| error.to_string())?;
        }
        self.set_capacity(self.capacity);
        self.disk.put_file(DAMAGED, &vec![0; self.capacity as usize / 4]);
        self.disk.put_file(DIVERGED, &[0; 10_000]);
        control::await_all_caught_up().await
    }

    /// The limit that the files give. The member's share is the disk less the files that it can never free.
    fn limit(&self) -> u64 {
        let mut files = self.disk.lengths();
        let newest_segment = files.keys().rfind(|path| path.starts_with("wal/") && path.ends_with(".wal")).cloned();
        files.retain(|path, _| {
            let can_be_freed =
                path.ends_with(".snap") || (path.ends_with(".wal") && Some(path) != newest_segment.as_ref());
            self.disk.volume_of(path) == Volume::Data && (path == DIVERGED || !can_be_freed)
        });
        limit_for(self.capacity - files.values().sum::<u64>())
    }

    /// Checks the limit and the reserves of an idle member, and that it takes no further snapshot.
    async fn check_at_rest(&self, state_bytes: u64) -> Verdict {
        pause_for(timing().election + ms(500)).await;
        until("the limit has settled", SETTLING_TIME, || reported_limit() == self.limit()).await.ok();
        same("the limit on the state", reported_limit(), self.limit())?;
        let for_snapshot = (Volume::Data, RESERVE_BYTES + estimate(state_bytes) * 17 / 16);
        for (volume, wanted) in
            [for_snapshot].into_iter().chain(self.log_capacity.map(|_| (Volume::Log, RESERVE_BYTES)))
        {
            let Space { free_bytes, reserved_bytes } = self.disk.space_on(volume);
            let possible = wanted.min(reserved_bytes + free_bytes.saturating_sub(SLACK_BYTES));
            ensure_in("the reserve", reserved_bytes, possible - possible / 30..=possible + possible / 30)?;
        }
        let begun = state(HOST, |state| state.times_frozen)?;
        pause_for(5 * timing().heartbeat).await;
        same("the snapshots that an idle member has begun", state(HOST, |state| state.times_frozen)?, begun)
    }

    /// A removed file's space is not free while it is mapped. That lowers the limit only if it lasts.
    async fn keep_a_snapshot_mapped(&self, state_bytes: u64) -> Verdict {
        let file = engine(HOST)?.stored().0;
        write(HOST, &Command::new(state_bytes, 0)).await?;
        control::take_snapshot(HOST).await?;
        let has_fallen = || reported_limit() < self.limit() - state_bytes / 4;
        let waited = until("the limit falls", SETTLING_TIME, has_fallen).await?;
        drop(file);
        ensure_in("the wait for a removed file's space", waited, ms(1500)..)
    }

    /// Writes from three clients at once.
    async fn write_bytes(&self, command: &Command, bytes: u64) -> Verdict {
        let client = async |_| {
            for _ in 0..bytes / 3 / command.padding.len() as u64 {
                write(HOST, command).await?;
                pause_for(ms(command.padding.len() as u64 / 200)).await;
            }
            Verdict::Ok(())
        };
        try_join_all((0..3).map(client)).await.map(drop)
    }

    /// No write fails, the limit hardly moves, segments stay small, and each snapshot frees a good part of the room.
    async fn write_more_than_fits(&self, command: &Command) -> Verdict {
        let (log_room, begun) = (self.log_capacity.unwrap_or(self.capacity), state(HOST, |state| state.times_frozen)?);
        let segment_bytes_max = (log_room / 32).max(4 * command.padding.len() as u64);
        let least_share = self.capacity - 20_000 - if self.log_capacity.is_some() { 0 } else { 2 * segment_bytes_max };
        // A write that is under way counts both as part of its file and as free space.
        let (most_share, mut problem) = (self.capacity + (64 << 10), Ok(()));
        let watch = async {
            while problem.is_ok() {
                let largest = self
                    .disk
                    .lengths()
                    .into_iter()
                    .filter(|(path, _)| path.starts_with("wal/"))
                    .map(|(_, bytes)| bytes)
                    .max();
                problem = ensure_in(
                    "the limit during writes",
                    reported_limit(),
                    limit_for(least_share)..limit_for(most_share),
                )
                .and(ensure_in("the largest segment", largest.unwrap_or(0), ..=segment_bytes_max));
                pause_for(timing().heartbeat).await;
            }
        };
        unless(watch, self.write_bytes(command, log_room)).await.transpose()?;
        problem?;
        let room =
            self.log_capacity.unwrap_or((self.capacity * 3 / 4).saturating_sub(2 * estimate(command.state_bytes)));
        let freed_min = (room.saturating_sub(RESERVE_BYTES) / 4).max(24 << 10);
        ensure_in(
            "the snapshots for a diskful of writes",
            (state(HOST, |state| state.times_frozen)? - begun) as u64,
            1..=log_room / freed_min + 2,
        )
    }

    /// Another program takes all free space. The member starts and writes, and does not give up its whole reserve.
    async fn live_on_the_reserve(&self, state_bytes: u64) -> Verdict {
        control::take_down(HOST, CrashKind::PowerCut);
        self.disk.fill_up();
        let before = self.disk.space_on(Volume::Data).reserved_bytes;
        control::await_all_caught_up().await?;
        let Space { free_bytes, reserved_bytes } = self.disk.space_on(Volume::Data);
        ensure_in("the reserve after a start", reserved_bytes, before.min(RESERVE_BYTES) / 4..)?;
        ensure_in("the space that it has left to others", free_bytes, SLACK_BYTES / 4..)?;
        self.write_bytes(&Command::new(state_bytes, 9000), RESERVE_BYTES).await?;
        let left = self.disk.condition(|condition| condition.capacity).unwrap_or_default();
        let has_fallen = || reported_limit() <= limit_for(left.max(RESERVE_BYTES));
        until("the limit fits what others have left", 3 * SETTLING_TIME, has_fallen).await?;
        self.set_capacity(self.capacity);
        let Space { free_bytes, reserved_bytes } = self.disk.space_on(Volume::Data);
        if free_bytes + reserved_bytes >= estimate(state_bytes) + 2 * MIN_FREE_BYTES {
            return self.check_at_rest(state_bytes).await;
        }
        // The writes have ignored the limit, and left no room for a snapshot. Deleting data has to get the member out.
        write(HOST, &Command::new(state_bytes / 2, 0)).await?;
        self.check_at_rest(state_bytes / 2).await
    }

    /// A user's quota does not show as a lack of space, so the member gives up a reserve for its next start.
    async fn exceed_a_quota(&self) -> Verdict {
        self.disk.condition(|condition| condition.full += 1);
        drop(control::propose(&engine(HOST)?, &Command::new(0, 80_000)));
        until("the member stops", SETTLING_TIME, || engine(HOST).is_err()).await?;
        let mut volumes = [Volume::Data].into_iter().chain(self.log_capacity.map(|_| Volume::Log));
        require!(volumes.any(|volume| self.disk.space_on(volume).reserved_bytes == 0), "it has kept its reserve");
        Ok(())
    }

    /// A snapshot of unknown size is tried, and abandoned. The next try waits for a minute, or for much more space.
    async fn abandon_a_snapshot(&self, dice: &mut Dice) -> Verdict {
        // An operator may delete the damaged files, which the member counts again every ten seconds.
        self.disk.delete_file(DAMAGED);
        jump_clock(HOST, ms(10_000));
        self.check_at_rest(0).await?;
        let earlier_bytes = dice.pick(&[0, self.capacity / 4]);
        if earlier_bytes > 0 {
            write(HOST, &Command::new(earlier_bytes, 0)).await?;
            control::take_snapshot(HOST).await?;
            pause_for(timing().election).await;
        }
        let (begun, earlier) = (state(HOST, |state| state.times_frozen)?, covered(HOST));
        let expect_tries = async |count| {
            pause_for(2 * timing().election).await;
            let has_partial_file = self.disk.lengths().contains_key("snap/own.tmp");
            same(
                "the tries, and what they have left",
                (state(HOST, |state| state.times_frozen)? - begun, has_partial_file, covered(HOST)),
                (count, false, earlier),
            )
        };
        write(HOST, &Command { hides_size: true, ..Command::new(self.capacity + (100 << 10), 0) }).await?;
        engine(HOST)?.request_snapshot();
        expect_tries(1).await?;
        self.set_capacity(self.capacity + (earlier_bytes / 10).max(dice.within(0..24 << 10)));
        jump_clock(HOST, ms(50_000));
        expect_tries(1).await?;
        jump_clock(HOST, ms(10_000));
        expect_tries(2).await?;
        self.set_capacity(self.capacity + earlier_bytes + (400 << 10));
        until("the snapshot is taken", 3 * timing().election, || covered(HOST) > earlier).await.map(drop)
    }
}
