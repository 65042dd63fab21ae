//! The WAL's slow file work, which a task of its own does so that it never delays an acknowledgement.

use std::time::Duration;

use quorate_log::storage::wal;
use quorate_rt::{Event, Runtime};
use tokio::sync::mpsc;

use super::folder::Folder;
use super::identity::Identity;
use super::pace::{Pace, STEP_BYTES};
use super::segments::{FileTask, SpareSegment};
use super::wal::Wal;
use crate::fault::Fault;

pub async fn run_file_tasks<R: Runtime>(
    folder: Folder,
    identity: Identity,
    wal: Wal,
    heartbeat: Duration,
    mut queue: mpsc::UnboundedReceiver<FileTask>,
) -> Result<(), Fault> {
    while let Some(task) = queue.recv().await {
        match task {
            FileTask::Prepare { capacity, ready } => {
                let mut pace = Pace::begin::<R>(&wal, heartbeat);
                let (mut spare, mut began) = (SpareSegment::create(&folder, capacity).await?, R::now());
                while spare.zero_more(STEP_BYTES).await? {
                    // Only half counts, since the file is needed once the log has grown by half a segment.
                    pace.pause_after_step::<R>(began, STEP_BYTES / 2).await;
                    began = R::now();
                }
                drop(ready.send(spare));
            }
            FileTask::Note { newest } => identity.update(|record| record.newest_segment = newest).await?,
            FileTask::Delete { number } => {
                folder.remove(&wal::segment_path(number)).await?;
                // Sync after each removal, or a power cut could undo them out of order and leave a gap.
                folder.sync(wal::FOLDER).await?;
                R::observe(Event::SegmentDeleted);
            }
        }
    }
    Ok(())
}
