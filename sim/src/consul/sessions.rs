//! Clients that create a session, contend for locks with it, and then destroy it or let it expire.

use quorate_state::proto::consul::key_operation::Verb;
use quorate_state::proto::consul::{KeyOperation, Session};
use serde_json::Value;

use super::client::Client;
use super::keys::draw_mode;
use super::registrations::NODE_CHECK;
use super::requests::{self, Request, Subject};
use crate::cluster::program_link::{FaultsEnded, rest};
use crate::env::runtime::dice;

/// The shortest TTL that a session can have.
pub const TTL_SECONDS: u64 = 10;
const LOCKS: [&str; 2] = ["lock/0", "lock/1"];

/// A session with the shortest TTL and no checks, on the client's node.
pub fn plain_session(client: &Client) -> Session {
    let ((datacenter, node), name) = (client.node(), dice(|dice| dice.roll()).to_string());
    Session { name, datacenter, node, ttl: format!("{TTL_SECONDS}s"), ttl_ms: TTL_SECONDS * 1000, ..Session::default() }
}

pub async fn create(client: &Client, session: Session) -> Option<String> {
    Some(client.call(requests::create_session(session)).await.success()?["ID"].as_str()?.to_owned())
}

/// An `acquire` or a `release`.
pub fn lock_request(verb: Verb, key: &str, session: &str) -> Request {
    let (key, session, value) = (key.to_owned(), session.to_owned(), dice(|dice| dice.roll()).to_string().into());
    requests::write(KeyOperation { verb: verb.into(), key, session, value, ..KeyOperation::default() })
}

/// `known` gets the id of each session. `before_call` picks the member or the token for each request.
pub async fn contend(
    faults_ended: &FaultsEnded,
    mut client: Client,
    known: &parking_lot::Mutex<Vec<String>>,
    before_call: impl Fn(&mut Client),
) {
    loop {
        rest(faults_ended, 500).await;
        before_call(&mut client);
        let (checks, delay_ms, deletes_keys, lock) = dice(|dice| {
            let checks = dice.pick(&[None, None, Some("serfHealth"), Some(NODE_CHECK)]);
            (checks, dice.pick(&[0, 1000, 2500]), dice.percent(30), dice.pick(&LOCKS))
        });
        let (node_checks, lock_delay_ns) = (checks.map(str::to_owned).into_iter().collect(), delay_ms * 1_000_000);
        let session = Session { node_checks, lock_delay_ns, deletes_keys, ..plain_session(&client) };
        let Some(id) = create(&client, session).await else { continue };
        known.lock().push(id.clone());
        let mut holds = false;
        for _ in 0..dice(|dice| dice.below(10)) {
            rest(faults_ended, 400).await;
            before_call(&mut client);
            // It may be another client's, and may be about to expire.
            let other = dice(|dice| dice.pick(&known.lock()));
            let (verb, request) = match dice(|dice| dice.below(10)) {
                0 => (None, requests::renew_session(&id)),
                1 => (None, requests::renew_session(&other)),
                2 => (None, requests::read(Subject::Session(other), dice(draw_mode), None)),
                3 if !holds => (None, lock_request(Verb::Unlock, lock, &id)),
                3..6 if holds => (Some(Verb::Unlock), lock_request(Verb::Unlock, lock, &id)),
                _ => (Some(Verb::Lock), lock_request(Verb::Lock, lock, &id)),
            };
            if client.call(request).await.success() == Some(&Value::Bool(true)) {
                holds = verb.map_or(holds, |verb| verb == Verb::Lock);
            }
        }
        // A session that is left to expire keeps its lock for most of a run.
        if dice(|dice| dice.percent(if holds { 85 } else { 40 })) {
            client.call(requests::destroy_session(&id)).await;
        }
    }
}
