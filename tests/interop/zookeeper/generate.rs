//! Random requests, many of them wrong.
//!
//! These are left out, since ZooKeeper 3.8.0 has bugs there that 3.9 has not, and Quorate answers as 3.9 does:
//! - Two kinds of watch by one session on one path. The later replaces the earlier.
//! - checkWatches while another session watches the path. Its watch counts too.
//! - Removing a persistent watch by the kinds "data" and "children". Half of it goes.
//! - create2 in a multi. It gets no Stat.

use bytes::Bytes;
use quorate_sim::dice::Dice;
use quorate_state::proto::znode::step::Kind;
use quorate_state::proto::znode::{Create, SetAcl, SetData, Versioned};
use quorate_state::zookeeper::acl;
use quorate_state::zookeeper::acl::{Acl, Principal};
use quorate_state::zookeeper::wire::{Read, Request, flags, watch};

pub const LOGINS: [&str; 2] = ["ann:secret", "bob:sesame"];
/// The only path at which container znodes are created.
pub const CONTAINER: &str = "/box";
const PATHS: [&str; 14] =
    ["/a", "/a", "/a", "/b", "/b", "/a/x", "/a/x", "/a/y", "/b/x", "/a/x/é", "/a/0000000001", "/", CONTAINER, "/box/x"];
const ODD_PATHS: [&str; 16] = [
    "a",
    "a/b",
    "/a/",
    "//a",
    "/a//x",
    "/.",
    "/a/..",
    "/a/.x",
    "/a\u{1}",
    "/a\0",
    "/\u{e000}",
    "/\u{1f600}",
    "/zookeeper",
    "/zookeeper/config",
    "/zookeeper/quota",
    "/no/such",
];

/// The kind of watches that a session sets.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// The session is the only one that sets watches.
    SoleWatcher,
    OneShot,
    Persistent(i32),
    NoWatches,
}

pub struct Generator(pub Dice);

impl Generator {
    pub fn request(&mut self, role: Role) -> Request {
        let (path, is_one_shot) = (self.path(), matches!(role, Role::SoleWatcher | Role::OneShot));
        let (watch, kind) = (is_one_shot && self.0.percent(60), 1 + self.0.below(3) as i32);
        match (self.0.below(100), role) {
            (0..38, _) => match self.step(false) {
                Kind::Create(create) if create.ttl_ms.is_none() && self.0.percent(40) => {
                    Request::CreateWithStat(create)
                }
                step => Request::Step(step),
            },
            (38..46, _) => {
                Request::Multi((0..self.0.pick(&[0, 1, 2, 2, 3, 5])).map(|_| self.step(true).into()).collect())
            }
            (46..50, _) if !path.starts_with("/zookeeper") => {
                Request::Step(Kind::SetAcl(SetAcl { path, acl: self.acl(), version: self.version() }))
            }
            (50..60, _) => Read::Exists(path, watch).into(),
            (60..70, _) => Read::Children { path, watch, with_stat: self.0.percent(50) }.into(),
            (70..75, _) => Read::Acl(path).into(),
            (75..77, _) => Read::CountDescendants(path).into(),
            (77..79, _) => Read::Ephemerals(self.0.pick(&["/", "/a", "/a/", "/b/x", "x"]).to_owned()).into(),
            (79..82, _) => Read::Multi((0..1 + self.0.below(3)).map(|_| self.read_in_multi()).collect()).into(),
            (82, _) => self.0.pick(&[Read::WhoAmI, Read::Ping]).into(),
            (83, _) => Request::Sync(path),
            (84..86, Role::SoleWatcher) => Read::CheckWatches { path, kind }.into(),
            (86..88, Role::SoleWatcher | Role::OneShot) => Read::RemoveWatches { path, kind }.into(),
            (84..88, Role::Persistent(mode)) => Read::AddWatch { path: self.0.pick(&PATHS).to_owned(), mode }.into(),
            (88, Role::Persistent(_)) => Read::RemoveWatches { path, kind: watch::KIND_ANY }.into(),
            _ => Read::Data(path, watch).into(),
        }
    }

    pub fn some_paths(&mut self) -> Vec<String> {
        (0..self.0.below(4)).map(|_| self.0.pick(&PATHS).to_owned()).collect()
    }

    fn read_in_multi(&mut self) -> Read {
        let path = self.path();
        if self.0.percent(50) {
            Read::Data(path, false)
        } else {
            Read::Children { path, watch: false, with_stat: false }
        }
    }

    fn path(&mut self) -> String {
        if self.0.percent(8) { self.0.pick(&ODD_PATHS) } else { self.0.pick(&PATHS) }.to_owned()
    }

    fn version(&mut self) -> i32 {
        self.0.pick(&[-1, -1, -1, -1, -1, 0, 0, 1, 2, -2])
    }

    fn data(&mut self) -> Option<Bytes> {
        let length = self.0.pick(&[0, 1, 8, 20]);
        self.0.percent(85).then(|| (0..length).map(|_| self.0.roll() as u8).collect())
    }

    fn step(&mut self, is_in_multi: bool) -> Kind {
        let (path, version) = (self.path(), self.version());
        match self.0.below(20) {
            0..3 if is_in_multi => Kind::Check(Versioned { path, version }),
            0..10 => Kind::Create(self.create(path)),
            10..15 => Kind::Delete(Versioned { path, version }),
            _ => Kind::SetData(SetData { path, data: self.data(), version }),
        }
    }

    fn create(&mut self, path: String) -> Create {
        let (flags, ttl_ms) = match self.0.below(40) {
            _ if path == CONTAINER => (flags::CONTAINER, None),
            0 => (self.0.pick(&[7, -1, flags::TTL]), None),
            1 => (flags::TTL, Some(self.0.pick(&[0, -5, 1 << 40]))),
            2..5 => (self.0.pick(&[flags::TTL, flags::TTL_SEQUENTIAL]), Some(3_600_000)),
            5..18 => (self.0.pick(&[flags::EPHEMERAL, flags::SEQUENTIAL, flags::EPHEMERAL_SEQUENTIAL]), None),
            _ => (flags::PERSISTENT, None),
        };
        let acl = if self.0.percent(75) { vec![Acl::for_anyone(acl::ALL)] } else { self.acl() };
        Create { path, data: self.data(), acl, flags, ttl_ms }
    }

    fn acl(&mut self) -> Vec<Acl> {
        let digests = LOGINS.map(|login| Principal::by_password(login.as_bytes()).id);
        let sound = [
            ("world", "anyone"),
            ("world", "anyone"),
            ("auth", ""),
            ("digest", &digests[0]),
            ("digest", &digests[1]),
            ("ip", "127.0.0.1"),
            ("ip", "127.0.0.0/8"),
            ("ip", "10.0.0.0/8"),
            ("ip", "1.2.3.4/0"),
        ];
        let unsound = [
            ("world", "all"),
            ("digest", "ann"),
            ("digest", "ann:"),
            ("ip", "1.2.3"),
            ("ip", "1.2.3.4/33"),
            ("no", "x"),
        ];
        let entries = (0..self.0.pick(&[0, 1, 1, 1, 2, 2, 2, 3, 3, 3])).map(|_| {
            let (scheme, id) = if self.0.percent(6) { self.0.pick(&unsound) } else { self.0.pick(&sound) };
            Acl::new(if self.0.percent(50) { acl::ALL } else { self.0.below(32) as i32 }, scheme, id)
        });
        entries.collect()
    }
}
