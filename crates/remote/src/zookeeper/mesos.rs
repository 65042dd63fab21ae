//! Follows an election of Mesos masters.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use futures_util::{Stream, stream};
use quorate_rt::Runtime;
use quorate_state::locks::detector::Standing;
use quorate_state::zookeeper::mesos::Name;
use quorate_state::zookeeper::wire::{Read, Reply};
use quorate_state::zookeeper::{Code, mesos, path};
use tracing::warn;

use super::{Client, Connection, unreadable};
use crate::{Backoff, Error};

struct Follower<R> {
    client: Client,
    connection: Option<Connection<R>>,
    backoff: Backoff,
    /// The malformed children that have been warned about, for as long as they exist.
    reported: BTreeSet<String>,
}

/// An endless stream of the election's state, at first and after each change, or of why it cannot be observed.
pub fn observations<R: Runtime>(client: Client) -> impl Stream<Item = Result<Standing, Error>> + Send {
    let follower = Follower::<R> { client, connection: None, backoff: Backoff::default(), reported: BTreeSet::new() };
    stream::unfold(follower, |mut follower| async move { Some((follower.next().await, follower)) })
}

impl<R: Runtime> Follower<R> {
    /// The election's next state. An error drops the connection, so the next call reconnects.
    async fn next(&mut self) -> Result<Standing, Error> {
        let mut connection = match self.connection.take() {
            Some(mut connection) => {
                if connection.events.is_empty() {
                    connection.next().await?;
                }
                connection
            }
            None => self.backoff.after::<R, _>(self.client.connect()).await?,
        };
        // Read again if the children changed meanwhile, since the reads may show a state that never existed.
        let (names, children) = loop {
            connection.events.clear();
            if let Some(seen) = look(&mut connection, &self.client.ensemble.path).await?
                && connection.events.is_empty()
            {
                break seen;
            }
        };
        let (standing, mut faults) = mesos::standing(&children);
        let malformed = names.into_iter().filter(|name| Name::of(name) == Name::Malformed);
        faults.extend(malformed.map(|name| (name, "its name does not end in a number, so it is skipped".to_owned())));
        for (name, fault) in faults.iter().filter(|(name, _)| !self.reported.contains(*name)) {
            warn!("the znode {:?} is malformed: {fault}", path::child(&self.client.ensemble.path, name));
        }
        (self.reported, self.connection) = (faults.into_keys().collect(), Some(connection));
        Ok(standing)
    }
}

/// Reads all children's names and the contenders' data, and watches both. `None` if a change requires another read.
async fn look<R: Runtime>(
    connection: &mut Connection<R>,
    parent: &str,
) -> Result<Option<(Vec<String>, BTreeMap<String, Bytes>)>, Error> {
    let listing = Read::Children { path: parent.to_owned(), watch: true, with_stat: false };
    let names = match connection.call(&listing.into()).await?.outcome {
        Ok(Reply::Names(names)) => names,
        Ok(_) | Err(Code::NO_NODE) => {
            let exists = connection.call(&Read::Exists(parent.to_owned(), true).into()).await?.outcome;
            return Ok((exists == Err(Code::NO_NODE)).then(Default::default));
        }
        Err(code) => return Err(unreadable(parent, code)),
    };
    let contenders: Vec<_> = names.iter().filter(|name| matches!(Name::of(name), Name::Contender { .. })).collect();
    contenders.iter().for_each(|name| connection.send(&Read::Data(path::child(parent, name), true).into()));
    let mut children = BTreeMap::new();
    for &name in &contenders {
        match connection.next_answer().await?.outcome {
            Ok(Reply::Data(data, _)) => {
                _ = children.insert(name.clone(), Bytes::copy_from_slice(&data.unwrap_or_default()))
            }
            Ok(_) | Err(Code::NO_NODE) => {}
            Err(code) => return Err(unreadable(&path::child(parent, name), code)),
        }
    }
    Ok((children.len() == contenders.len()).then_some((names, children)))
}
