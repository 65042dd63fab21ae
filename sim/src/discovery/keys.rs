//! A writer and a watcher that leave all retrying to the client.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::StreamExt;
use quorate_remote::{Error, RETRY_INTERVAL};
use quorate_state::methods;
use quorate_state::proto::etcd::{PutRequest, WatchCreateRequest};

use super::check::{WRITER_KEY, Watched, Written};
use super::{Shared, record};
use crate::cluster::program_link::{ProgramLink, rest};
use crate::env::runtime::pause_for;
use crate::journal::{self, Path};

pub async fn write(shared: Arc<Shared>) {
    let program_link = ProgramLink::open(&shared.faults_ended);
    for number in 0.. {
        rest(&shared.faults_ended, 400).await;
        let value = Bytes::from(format!("scribe {number}"));
        record(|record| record.writes.push((value.clone(), Written::InDoubt)));
        let put = PutRequest { key: WRITER_KEY.into(), value, ..PutRequest::default() };
        let written = match program_link.client.write(methods::PUT, put).await {
            Ok(response) => Written::At(response.header.unwrap_or_default().revision),
            Err(Error::OutcomeUnknown(_)) => {
                journal::reach(Path::ClientWriteInDoubt);
                Written::InDoubt
            }
            Err(_) => Written::Not,
        };
        record(|record| record.writes[number].1 = written);
    }
}

pub async fn watch(shared: Arc<Shared>) {
    let program_link = ProgramLink::open(&shared.faults_ended);
    loop {
        let create = WatchCreateRequest { key: WRITER_KEY.into(), ..WatchCreateRequest::default() };
        if let Ok((start, mut responses)) = program_link.client.watch(create).await {
            record(|record| record.watches.push(Watched { start: start.0, events: Vec::new() }));
            while let Some(Ok(response)) = responses.next().await {
                let kvs = response.events.into_iter().filter_map(|event| event.kv);
                record(|record| record.watches.last_mut().expect("it has just been added").events.extend(kvs));
            }
            // No events are expected until the next watch has been created.
            record(|record| record.watches.push(Watched { start: i64::MAX, events: Vec::new() }));
        }
        pause_for(RETRY_INTERVAL).await;
    }
}
