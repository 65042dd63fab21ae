//! The task that serves one connection with a session: it reads and processes requests, proposes writes, and replies.

use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use quorate_log::proposals::Priority;
use quorate_rt::Runtime;
use quorate_rt::reservation::{Direction, Reservation, Usage};
use quorate_rt::task::yield_now;
use quorate_state::proto::znode::Link;
use quorate_state::proto::znode::command::Kind;
use quorate_state::zookeeper::acl;
use quorate_state::zookeeper::acl::Principal;
use quorate_state::zookeeper::clients::{Input, Output, ReceivedRequest, id_of};
use quorate_state::zookeeper::session_renewal::SessionRenewal;
use quorate_state::zookeeper::wire::{Request, take_frame};
use tokio::sync::Notify;

use super::buffered_socket::BufferedSocket;
use super::handshake::{Admitted, caller_needing_leader};
use super::{ClientInfo, CloseReason, ZooKeeperService};

/// With this many bytes of requests queued, the connection is not read until some are answered.
const QUEUED_BYTES_ENOUGH: usize = 2 << 20;
/// With this many bytes unsent, no more requests are answered until the client has read some.
const UNSENT_BYTES_ENOUGH: usize = 256 << 10;
/// The memory that a piece of output costs in addition to its buffer.
const PIECE_OVERHEAD_BYTES: usize = 128;

/// The outcome of a write, renewal or sync that was sent to the cluster.
enum RequestOutcome {
    Written,
    Renewed,
    Synced,
    /// The request failed. A write may or may not have taken effect, which the protocol can express only by closing.
    Failed,
}

struct SessionTask<'a, R: Runtime> {
    service: &'a ZooKeeperService<R>,
    socket: &'a mut BufferedSocket,
    link: Link,
    usage: Usage,
    session_renewal: SessionRenewal,
    renewal_timer: Option<(Duration, Pin<Box<R::Sleep>>)>,
    pending_requests: FuturesUnordered<BoxFuture<'static, RequestOutcome>>,
    queued_bytes: usize,
    held: Option<Reservation>,
    has_synced: bool,
    has_failed: bool,
    /// The result to end with. Once it is set, nothing more is read, and the connection ends when all is answered.
    ending: Option<Result<(), CloseReason>>,
}

impl<R: Runtime> ZooKeeperService<R> {
    pub(super) async fn serve_session(
        &self,
        socket: &mut BufferedSocket,
        Admitted { link, session_renewal }: Admitted,
        client_info: ClientInfo,
    ) -> Result<(), CloseReason> {
        let by_address = client_info.address.map(|address| Principal::new(acl::IP, address.ip().to_string()));
        let principals = by_address.into_iter().chain(client_info.subject.map(|name| Principal::new(acl::X509, name)));
        let (notify, id) = (Arc::new(Notify::new()), id_of(link));
        let entered = self.member.engine().read(|state| {
            let (mut connection_table, store) = (state.connection_table(), state.store());
            if !store.alarms().stops(self.member.engine().id()) {
                connection_table.clients.open(link, client_info.address, principals.collect(), store.znodes());
                connection_table.notifiers.insert(id, notify.clone());
            }
        });
        entered.await.ok();
        let mut session_task = SessionTask {
            service: self,
            socket,
            link,
            usage: client_info.usage,
            session_renewal,
            renewal_timer: None,
            pending_requests: FuturesUnordered::new(),
            queued_bytes: 0,
            held: None,
            has_synced: false,
            has_failed: false,
            ending: None,
        };
        let outcome = session_task.run(&notify).await;
        let left = self.member.engine().read(|state| {
            let mut connection_table = state.connection_table();
            connection_table.clients.remove(id);
            connection_table.notifiers.remove(&id);
        });
        left.await.ok();
        outcome
    }
}

impl<R: Runtime> SessionTask<'_, R> {
    async fn run(&mut self, notify: &Notify) -> Result<(), CloseReason> {
        let mut stopping = pin!(self.service.member.stream_end(&caller_needing_leader()).fuse());
        loop {
            let (received, had_room) = (self.take_frames(), self.has_room());
            let Some(step) = self.process(received).await else { return Ok(()) };
            let (has_more, is_closed) = (step.has_more, step.is_closed);
            self.apply_output(step)?;
            let is_done = self.ending.is_some() && self.queued_bytes == 0;
            if is_closed || is_done || self.has_failed || self.session_renewal.is_lost(R::now()) {
                return self.ending.take().unwrap_or(Ok(()));
            }
            let mut notified = pin!(notify.notified());
            let events = std::future::poll_fn(|context| {
                let is_stopping = stopping.as_mut().poll(context).is_ready();
                if is_stopping {
                    self.ending.get_or_insert(Ok(()));
                }
                let has_events = self.poll_events(context) | notified.as_mut().poll(context).is_ready() | is_stopping;
                let can_go_on = (has_more || !had_room) && self.has_room();
                if has_events || can_go_on { Poll::Ready(()) } else { Poll::Pending }
            });
            events.await;
            if has_more {
                yield_now().await;
            }
        }
    }

    fn has_room(&self) -> bool {
        self.socket.unsent_bytes() < UNSENT_BYTES_ENOUGH
    }

    fn take_frames(&mut self) -> Vec<ReceivedRequest> {
        let mut received = Vec::new();
        let (at, bytes_max) = (R::now(), self.service.config.frame_bytes_max);
        while let Some(frame) = take_frame(&mut self.socket.input, bytes_max).transpose() {
            match frame.and_then(|frame| Ok((frame.len(), Request::decode(frame)?))) {
                Ok((bytes, (xid, request))) => received.push(ReceivedRequest { xid, request, bytes, at }),
                Err(malformed) => {
                    self.socket.input.clear();
                    self.ending = Some(Err(malformed.into()));
                }
            }
            self.session_renewal.handle_request();
        }
        received
    }

    async fn process(&mut self, received: Vec<ReceivedRequest>) -> Option<Output> {
        let service = self.service;
        let step = service.member.engine().read(|state| {
            let now = R::now();
            let input = Input {
                received,
                has_synced: std::mem::take(&mut self.has_synced),
                may_answer: self.has_room() && self.session_renewal.may_serve(now) && !self.has_failed,
                super_digest: service.config.super_digest.as_deref(),
                now,
                wall_clock: R::wall_clock(),
            };
            state.connection_table().clients.process(id_of(self.link), input, state.store().znodes())
        });
        let mut step = step.await.ok()?;
        step.damage.take().into_iter().for_each(|damage| service.member.engine().report(damage));
        Some(step)
    }

    fn apply_output(&mut self, step: Output) -> Result<(), CloseReason> {
        for writes in step.proposals {
            self.propose(Priority::Normal, Kind::Writes(writes), RequestOutcome::Written);
        }
        if step.wants_sync {
            let service = self.service.clone();
            self.pending_requests.push(
                async move {
                    service.member.catch_up(false).await.map_or(RequestOutcome::Failed, |()| RequestOutcome::Synced)
                }
                .boxed(),
            );
        }
        // A client that reads its replies is alive, though its pings may be stuck behind its other requests.
        if step.queued_bytes > 0 && self.has_room() {
            self.session_renewal.handle_request();
        }
        if self.session_renewal.poll_renew(R::now()) {
            self.propose(Priority::Urgent, Kind::Renew(self.link), RequestOutcome::Renewed);
        }
        if !step.output.is_empty() {
            let reservation = self
                .service
                .reservations
                .reserve_to_send(step.output.capacity() + PIECE_OVERHEAD_BYTES, Some(&self.usage));
            self.socket.send(reservation.map_err(|_| CloseReason::OutOfMemory)?.around(step.output));
        }
        self.queued_bytes = step.queued_bytes;
        self.held = None;
        let held = self.held.insert(self.service.reservations.open(Direction::Arriving, Some(&self.usage)));
        held.grow_to(self.socket.input.len() + self.queued_bytes).map_err(|_| CloseReason::OutOfMemory)
    }

    fn propose(&mut self, priority: Priority, kind: Kind, success: RequestOutcome) {
        let proposed = self.service.proposer.propose_as_member(priority, kind.into());
        self.pending_requests
            .push(proposed.map(|outcome| if outcome.is_ok() { success } else { RequestOutcome::Failed }).boxed());
    }

    /// Polls the socket, pending requests and renewal timer. Returns whether anything happened that needs processing.
    fn poll_events(&mut self, context: &mut Context<'_>) -> bool {
        self.has_failed |= matches!(self.socket.poll_send(context), Poll::Ready(Err(_)));
        let mut has_events = false;
        while let Poll::Ready(Some(outcome)) = self.pending_requests.poll_next_unpin(context) {
            match outcome {
                // Applying the write has already notified this task.
                RequestOutcome::Written => continue,
                RequestOutcome::Renewed => self.session_renewal.handle_renewed(),
                RequestOutcome::Synced => self.has_synced = true,
                RequestOutcome::Failed => self.has_failed = true,
            }
            has_events = true;
        }
        if self.ending.is_none()
            && self.queued_bytes < QUEUED_BYTES_ENOUGH
            && let Poll::Ready(is_open) = self.socket.poll_read(context)
        {
            self.ending = (!is_open).then_some(Ok(()));
            has_events = true;
        }
        has_events | self.poll_renewal_timer(context) | self.has_failed
    }

    fn poll_renewal_timer(&mut self, context: &mut Context<'_>) -> bool {
        let Some(due) = self.session_renewal.next_timeout() else { return false };
        self.renewal_timer.take_if(|(set_for, _)| *set_for != due);
        let (_, sleep) = self.renewal_timer.get_or_insert_with(|| (due, Box::pin(R::sleep_until(due))));
        let has_fired = sleep.as_mut().poll(context).is_ready();
        self.renewal_timer.take_if(|_| has_fired);
        has_fired
    }
}
