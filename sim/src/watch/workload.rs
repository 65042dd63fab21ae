//! Watchers that resume where they left off, on any member, and sometimes read slowly.

use std::time::Duration;

use futures_util::StreamExt;
use quorate_rt::Runtime;
use quorate_rt::task::within;
use quorate_state::proto::etcd::watch_request::RequestUnion;
use quorate_state::proto::etcd::{
    RangeRequest, WatchCancelRequest, WatchCreateRequest, WatchProgressRequest, WatchRequest, WatchResponse,
};
use tokio::sync::mpsc;

use crate::Revision;
use crate::dice::Dice;
use crate::keys::workload::prefix;
use crate::workload::{Client, ProxyWatch, Target, WatchSession};

/// After this long without a response the client asks for progress, and after twice as long it reconnects.
const SILENCE: Duration = Duration::from_millis(700);
/// How many `SILENCE` periods a proxy's client waits before it reconnects. It waits longer than a direct client, so
/// that the proxy has to resume the watch for it.
const PROXY_SILENCES: usize = 12;

/// Chooses the parts of a watch request that must be equal for the proxy to share the watch.
pub(crate) fn topic(dice: &mut Dice) -> WatchCreateRequest {
    let RangeRequest { key, range_end, .. } = prefix(dice.pick(&["", "r/", "r/0/", "l/", "~", "~b/"]));
    WatchCreateRequest {
        range_end,
        key: if key.is_empty() { vec![0].into() } else { key },
        filters: dice.pick(&[vec![], vec![], vec![], vec![0], vec![1]]),
        prev_kv: dice.percent(60),
        ..WatchCreateRequest::default()
    }
}

pub(crate) async fn run<T: Target>(
    mut client: Client<T>,
    slot: usize,
    topic: WatchCreateRequest,
    proxy: Option<ProxyWatch>,
) {
    let dice = &mut client.dice;
    let mut request = WatchCreateRequest {
        start_revision: dice.pick(&[0, 1]),
        progress_notify: dice.percent(50),
        watch_id: dice.pick(&[0, 7]),
        fragment: dice.percent(50),
        ..topic
    };
    let mut resumed = false;
    loop {
        resumed |= follow(&mut client, &mut request, resumed, Some(slot), proxy.as_ref()).await;
        T::Runtime::sleep(client.dice.millis(1..300)).await;
        client.switch_member();
        if client.is_working() && client.dice.percent(15) {
            (request.start_revision, resumed) = (0, false);
        }
    }
}

/// Follows one watch on one connection, and advances `request.start_revision`. Returns whether the watch was created.
pub(crate) async fn follow<T: Target>(
    client: &mut Client<T>,
    request: &mut WatchCreateRequest,
    resumed: bool,
    slot: Option<usize>,
    proxy: Option<&ProxyWatch>,
) -> bool {
    let (target, shared) = (client.workload.target.clone(), client.workload.shared.clone());
    let (requests, mut queue) = mpsc::unbounded_channel();
    let send = |request| requests.send(WatchRequest { request_union: Some(request) }).ok();
    send(RequestUnion::CreateRequest(request.clone()));
    let queued = futures_util::stream::poll_fn(move |context| queue.poll_recv(context));
    let (mut responses, silences_max) = match proxy {
        Some(proxy) => (proxy(client.login.token(), queued.boxed()), PROXY_SILENCES),
        None => (target.watch(client.member, &client.login, queued), 2),
    };
    let session = {
        let watches = &mut shared.history.lock().watches;
        watches.push(WatchSession {
            member: proxy.is_none().then_some(client.member),
            login: client.login.clone(),
            began: target.now(),
            cancelled_at: None,
            request: request.clone(),
            resumed,
            responses: Vec::new(),
        });
        watches.len() - 1
    };
    let (mut created, mut silences) = (false, 0);
    while silences < silences_max {
        let response = match within::<T::Runtime, _>(SILENCE, responses.next()).await {
            Some(Some(response)) => response,
            Some(None) => break,
            None => {
                silences += 1;
                send(RequestUnion::ProgressRequest(WatchProgressRequest {}));
                continue;
            }
        };
        (created, silences) = (true, 0);
        request.start_revision = next_start(&response, request.start_revision);
        if let Some(slot) = slot {
            shared.watched_through.update(|all| all[slot] = request.start_revision - 1);
        }
        // A response to a progress request names no watch.
        let watch_id = if response.watch_id < 0 { request.watch_id } else { response.watch_id };
        let ends = response.canceled || (client.is_working() && client.dice.percent(1));
        shared.history.lock().watches[session].responses.push((target.now(), response));
        if ends {
            break;
        }
        if client.is_working() && client.dice.below(200) == 0 {
            shared.history.lock().watches[session].cancelled_at.get_or_insert(target.now());
            send(RequestUnion::CancelRequest(WatchCancelRequest { watch_id }));
        } else if client.dice.percent(10) {
            send(RequestUnion::ProgressRequest(WatchProgressRequest {}));
        }
        if client.is_working() && client.dice.percent(3) {
            T::Runtime::sleep(client.dice.millis(100..2500)).await;
        }
    }
    created
}

fn next_start(response: &WatchResponse, start: Revision) -> Revision {
    let current = response.header.unwrap_or_default().revision;
    match response.events.last().and_then(|event| event.kv.as_ref()) {
        _ if response.compact_revision > 0 => response.compact_revision,
        _ if response.canceled => start,
        _ if response.created && start > 0 => start,
        // The rest of the revision is still to come.
        Some(kv) if response.fragment => kv.mod_revision,
        Some(kv) => kv.mod_revision + 1,
        None => current + 1,
    }
}
