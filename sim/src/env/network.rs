//! The simulated network: the links between hosts, and between clients and hosts.

use std::collections::BTreeMap;
use std::time::Duration;

use quorate_log::proto::peer::frame::Body;
use quorate_log::proto::peer::{Append, Frame, Hello, reply, request};
use quorate_rt::Lane;

use super::Host;
use super::runtime::{dice, elapsed};

/// The least time between the arrivals of two frames on one lane, which keeps them in order.
const FRAME_SPACING: Duration = Duration::from_micros(20);

/// One end of a network link.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum End {
    Member(Host),
    /// All clients together. Their links to the hosts are cut independently of the links between hosts.
    Clients,
}

/// The loss, duplication and delay that apply to all traffic during a network fault.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct LinkFaults {
    pub loss_percent: u64,
    pub duplicate_percent: u64,
    /// Each frame is delayed independently by up to this much, so frames are reordered.
    pub jitter: Duration,
    /// Frames to the hosts with odd numbers take this much longer, and stay in order.
    pub lag: Duration,
}

/// Decides from a frame and its sender whether to drop the frame.
pub type FrameFilter = Box<dyn Fn(Host, &Frame) -> bool>;

/// A frame that a member has sent, whether it arrives or not.
#[derive(Clone, Debug)]
pub struct Sent {
    pub at: Duration,
    pub from: Host,
    pub to: Host,
    pub lane: Lane,
    pub bytes: usize,
    pub frame: Frame,
}

pub fn request_in(frame: &Frame) -> Option<&request::Kind> {
    if let Some(Body::Request(request)) = &frame.body { request.kind.as_ref() } else { None }
}

pub fn reply_in(frame: &Frame) -> Option<&reply::Kind> {
    if let Some(Body::Reply(reply)) = &frame.body { reply.kind.as_ref() } else { None }
}

pub fn append_in(frame: &Frame) -> Option<&Append> {
    if let Some(request::Kind::Append(append)) = request_in(frame) { Some(append) } else { None }
}

pub fn hello_in(frame: &Frame) -> Option<&Hello> {
    if let Some(Body::Hello(hello)) = &frame.body { Some(hello) } else { None }
}

pub struct Network {
    pub latency: Duration,
    /// How many faults block each direction of a link. Blocked frames vanish, and the sender is not told.
    blocked: BTreeMap<(End, End), u32>,
    pub link_faults: LinkFaults,
    /// The bandwidth of each lane between two members.
    pub bytes_per_second: u32,
    /// A filter with which a scripted scenario drops chosen frames. It is given the sender and the frame.
    pub drops: Option<FrameFilter>,
    /// All frames so far, if a scenario has asked for them.
    pub sent: Option<Vec<Sent>>,
    last_arrival: BTreeMap<(Host, Host, Lane), Duration>,
}

impl Network {
    pub fn new(latency: Duration) -> Self {
        Self {
            latency,
            blocked: BTreeMap::new(),
            link_faults: LinkFaults::default(),
            drops: None,
            sent: None,
            bytes_per_second: 100 << 20,
            last_arrival: BTreeMap::new(),
        }
    }

    pub fn block(&mut self, from: End, to: End) {
        *self.blocked.entry((from, to)).or_default() += 1;
    }

    pub fn unblock(&mut self, from: End, to: End) {
        self.blocked.entry((from, to)).and_modify(|faults| *faults = faults.saturating_sub(1));
    }

    /// Unblocks the links whose two ends are both `healthy`, and ends all loss, duplication and delay.
    pub fn heal(&mut self, healthy: impl Fn(End) -> bool) {
        self.blocked.retain(|&(from, to), _| !(healthy(from) && healthy(to)));
        self.link_faults = LinkFaults::default();
    }

    pub fn is_open(&self, from: End, to: End) -> bool {
        self.blocked.get(&(from, to)).is_none_or(|&faults| faults == 0)
    }

    /// The delay of a message between a client and a member, or `None` if it is lost. TCP never duplicates one.
    pub fn client_delay(&self, from: End, to: End) -> Option<Duration> {
        dice(|dice| {
            let arrives = self.is_open(from, to) && !dice.percent(self.link_faults.loss_percent / 8);
            arrives.then(|| dice.around(self.latency) + dice.around(self.link_faults.jitter / 4))
        })
    }

    /// The delays of a frame and of its duplicate. Each is `None` if that copy does not arrive.
    pub fn frame_delays(&mut self, from: Host, to: Host, lane: Lane, bytes: usize) -> [Option<Duration>; 2] {
        let LinkFaults { loss_percent, duplicate_percent, jitter, lag } = self.link_faults;
        if !self.is_open(End::Member(from), End::Member(to)) || dice(|dice| dice.percent(loss_percent)) {
            return [None, None];
        }
        let (now, last) = (elapsed(), self.last_arrival.entry((from, to, lane)).or_default());
        dice(|dice| {
            *last = (now + dice.around(self.latency) + lag * (to % 2) as u32).max(*last + FRAME_SPACING)
                + Duration::from_secs(bytes as u64) / self.bytes_per_second;
            let held = if dice.percent(50) { jitter * dice.within(0..100) as u32 / 100 } else { Duration::ZERO };
            let echo = dice.percent(duplicate_percent).then(|| dice.millis(0..3000));
            [Some(*last - now + held), echo]
        })
    }
}
