//! Draws requests from all of ZooKeeper's protocol, valid or not.

use bytes::Bytes;
use quorate_state::proto::znode::step::Kind;
use quorate_state::proto::znode::{Acl, Create, SetAcl, SetData, Versioned};
use quorate_state::zookeeper::wire::{MultiStep, Read, Reply, Request, SetWatches, flags, op, watch};
use quorate_state::zookeeper::{Zxid, acl};

use super::ELECTION;
use super::identities::{ALICE, BOB, LOGINS, Login, SUBJECT};
use super::limits::FRAME_BYTES_MAX;
use crate::dice::Dice;

/// The znode whose ACL is seldom open.
const GUARDED: &str = "/a/z";
/// The parents of most znodes. They stay usable, since otherwise most requests would fail.
const PARENTS: [&str; 2] = ["/a", "/b"];
/// `/ab` begins with `/a`, and is not below it.
const PATHS: [&str; 9] = ["/a", "/a", "/b", "/ab", "/a/x", "/a/y", "/b/x", "/a/x/p", GUARDED];
const BUILT_IN_PATHS: [&str; 5] = ["/", "/", "/zookeeper", "/zookeeper/config", "/zookeeper/quota"];
/// Most of these are invalid. A sequence number makes some of those valid.
const ODD_PATHS: [&str; 13] =
    ["", "a", "a/x", "//a", "/b/", "/a//x", "/b/.", "/b/..", "/b/\0", "/b/\u{1}", "/b/\u{e000}", "/b/😀", "/b/é"];

/// A create's flags and TTL.
type Mode = (i32, Option<i64>);
/// The order matters, since some paths take only the first few.
const MODES: [Mode; 7] = [
    (flags::PERSISTENT, None),
    (flags::CONTAINER, None),
    (flags::TTL, Some(800)),
    (flags::EPHEMERAL, None),
    (flags::EPHEMERAL_SEQUENTIAL, None),
    (flags::TTL_SEQUENTIAL, Some(800)),
    (flags::SEQUENTIAL, None),
];
/// The modes on either side of each limit.
const ODD_MODES: [Mode; 12] = [
    (flags::TTL, None),
    (flags::TTL_SEQUENTIAL, None),
    (flags::TTL, Some(-1)),
    (flags::TTL, Some(0)),
    (flags::TTL, Some(1)),
    (flags::TTL, Some((1 << 40) - 1)),
    (flags::TTL, Some(1 << 40)),
    (flags::PERSISTENT, Some(-1)),
    (flags::PERSISTENT, Some(0)),
    (flags::CONTAINER, Some(800)),
    (-1, None),
    (7, None),
];

/// The schemes and ids of ACL entries.
const IDS: [(&str, &str); 12] = [
    ("world", "anyone"),
    ("world", "anyone"),
    ("world", "anyone"),
    ("auth", ""),
    ("auth", ""),
    ("digest", ALICE.id),
    ("digest", BOB.id),
    ("ip", "10.0.0.1"),
    ("ip", "10.0.1.0/24"),
    ("ip", "10.0.0.0/23"),
    ("ip", "fd00::/8"),
    ("x509", SUBJECT),
];
const INVALID_IDS: [(&str, &str); 8] = [
    ("world", "someone"),
    ("digest", "alice"),
    ("digest", "a:b:c"),
    ("ip", "nowhere"),
    ("ip", "10.0.0.0/33"),
    ("x509", "bob"),
    ("sasl", "alice"),
    ("super", ""),
];
const PERMISSIONS: [i32; 5] = [acl::READ, acl::WRITE, acl::CREATE, acl::DELETE, acl::ADMIN];
const NUMBERED_PATHS_MAX: usize = 4;

/// One client's source of requests.
pub struct Grammar {
    client: usize,
    write_percent: u64,
    writes: usize,
    /// The latest sequential znodes that the client has created, whose paths no draw would hit.
    numbered: Vec<String>,
}

pub fn log_in(login: Login) -> Request {
    Request::Auth { scheme: "digest".to_owned(), secret: login.secret.into() }
}

impl Grammar {
    pub fn new(client: usize, write_percent: u64) -> Self {
        Self { client, write_percent, writes: 0, numbered: Vec::new() }
    }

    /// `seen` is the last zxid that the client has seen.
    pub fn request(&mut self, dice: &mut Dice, seen: Zxid) -> Request {
        if dice.percent(self.write_percent) { self.write(dice) } else { self.read(dice, seen) }
    }

    /// Remembers the sequential znodes that a write has created. Masters are left alone, so the detector can read them.
    pub fn learn(&mut self, reply: &Reply) {
        match reply {
            Reply::Multi(steps) => steps.iter().flatten().for_each(|(_, reply)| self.learn(reply)),
            Reply::Path(path) | Reply::Created(path, _)
                if path.ends_with(char::is_numeric) && !path.starts_with(ELECTION) && !self.numbered.contains(path) =>
            {
                self.numbered.insert(0, path.clone());
                self.numbered.truncate(NUMBERED_PATHS_MAX);
            }
            _ => {}
        }
    }

    fn path(&self, dice: &mut Dice) -> String {
        match dice.below(100) {
            0..4 => dice.pick(&BUILT_IN_PATHS).to_owned(),
            4..9 => dice.pick(&ODD_PATHS).to_owned(),
            9..15 if !self.numbered.is_empty() => dice.pick(&self.numbered),
            _ => dice.pick(&PATHS).to_owned(),
        }
    }

    fn paths(&self, dice: &mut Dice) -> Vec<String> {
        (0..dice.pick(&[0, 0, 1, 2])).map(|_| self.path(dice)).collect()
    }

    fn read(&self, dice: &mut Dice, seen: Zxid) -> Request {
        let (path, watch) = (self.path(dice), dice.percent(60));
        // Kinds 0 and 6 are invalid.
        let kind = dice.pick(&[0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 5, 6]);
        Request::Read(match dice.below(100) {
            0..12 => return Request::Sync(path),
            12..14 if dice.percent(15) => return Request::Auth { scheme: "ip".to_owned(), secret: Bytes::new() },
            12..14 => return log_in(dice.pick(&LOGINS)),
            14..16 => Read::WhoAmI,
            16 => Read::Ping,
            17 => Read::Reconfig,
            18..21 if dice.percent(10) => Read::AddWatch { path, mode: dice.pick(&[-1, 2]) },
            18..21 => Read::AddWatch { path, mode: dice.pick(&[watch::MODE_PERSISTENT, watch::MODE_RECURSIVE]) },
            21..26 => Read::RemoveWatches { path, kind },
            26..29 => Read::CheckWatches { path, kind },
            29 => {
                let [data, exists, children] = [(); 3].map(|()| self.paths(dice));
                let [persistent, recursive] =
                    [(); 2].map(|()| Vec::from_iter(dice.percent(15).then(|| self.path(dice))));
                let seen = seen - dice.below(30) as Zxid;
                Read::SetWatches(Box::new(SetWatches { seen, data, exists, children, persistent, recursive }))
            }
            30..35 => Read::Ephemerals(dice.pick(&["", "", "/", " ", "/a", "/a/", path.as_str()]).to_owned()),
            35..41 => Read::Acl(path),
            41..44 => Read::CountDescendants(path),
            44..48 => Read::Multi((0..dice.below(5)).map(|_| self.read_in_multi(dice)).collect()),
            48..65 => Read::Exists(path, watch),
            65..82 => Read::Data(path, watch),
            _ => Read::Children { path, watch, with_stat: dice.percent(50) },
        })
    }

    /// The member must ignore the watch flag.
    fn read_in_multi(&self, dice: &mut Dice) -> Read {
        let (path, watch) = (self.path(dice), dice.percent(30));
        if dice.percent(50) { Read::Data(path, watch) } else { Read::Children { path, watch, with_stat: false } }
    }

    fn write(&mut self, dice: &mut Dice) -> Request {
        let path = self.path(dice);
        match dice.below(100) {
            0 => Request::CloseSession,
            1 => last_request(dice, path),
            2..8 => {
                self.writes += 1;
                let data = format!(r#"{{"id": "{}-{}", "hostname": "master"}}"#, self.client, self.writes);
                create_in_election("/json.info_", Some(data.into()), flags::EPHEMERAL_SEQUENTIAL)
            }
            8..11 => create_in_election("", None, flags::PERSISTENT),
            11..29 => {
                let length = dice.pick(&[0, 1, 1, 2, 2, 2, 3, 3, 3, 4]);
                Request::Multi((0..length).map(|_| self.multi_step(dice, &path)).collect())
            }
            29..39 => {
                let acl = draw_acl(dice, &path, 45);
                Request::Step(Kind::SetAcl(SetAcl { path, acl, version: version(dice) }))
            }
            _ => match self.step(dice, path) {
                // create2 has no field for a TTL.
                Kind::Create(create) if create.ttl_ms.is_none() && dice.percent(50) => Request::CreateWithStat(create),
                step => Request::Step(step),
            },
        }
    }

    /// Half of a multi's steps name `shared_path`, so that they depend on each other.
    fn multi_step(&mut self, dice: &mut Dice, shared_path: &str) -> MultiStep {
        let path = if dice.percent(50) { shared_path.to_owned() } else { self.path(dice) };
        let is_check = dice.percent(15);
        let kind =
            if is_check { Kind::Check(Versioned { path, version: version(dice) }) } else { self.step(dice, path) };
        MultiStep { kind, asks_for_stat: dice.percent(50) }
    }

    fn step(&mut self, dice: &mut Dice, path: String) -> Kind {
        match dice.below(20) {
            0..9 => {
                let ((flags, ttl_ms), acl) = (mode(dice, &path), draw_acl(dice, &path, 75));
                Kind::Create(Create { path, data: self.data(dice), acl, flags, ttl_ms })
            }
            9..14 => Kind::Delete(Versioned { path, version: version(dice) }),
            _ => Kind::SetData(SetData { path, data: self.data(dice), version: version(dice) }),
        }
    }

    fn data(&mut self, dice: &mut Dice) -> Option<Bytes> {
        self.writes += 1;
        match dice.below(20) {
            0 => None,
            1 => Some(Bytes::new()),
            _ => Some(format!("{}:{}", self.client, self.writes).into()),
        }
    }
}

fn create_in_election(suffix: &str, data: Option<Bytes>, flags: i32) -> Request {
    let (path, acl) = (format!("{ELECTION}{suffix}"), vec![Acl::for_anyone(acl::ALL)]);
    Request::Step(Kind::Create(Create { path, data, acl, flags, ttl_ms: None }))
}

/// A request after which the member closes the connection, except that a client with a certificate may use `x509`.
fn last_request(dice: &mut Dice, path: String) -> Request {
    match dice.below(7) {
        0 => Request::Sasl,
        // A check is served only within a multi.
        1 => Request::Unknown(dice.pick(&[op::CHECK, 999])),
        2 => Request::Multi(vec![Kind::SetAcl(SetAcl { path, acl: Vec::new(), version: -1 }).into()]),
        3 => Read::Multi(vec![Read::Exists(path, false)]).into(),
        4 => Request::Step(Kind::SetData(SetData { path, data: Some(vec![0; FRAME_BYTES_MAX].into()), version: -1 })),
        _ => Request::Auth { scheme: dice.pick(&["x509", "world"]).to_owned(), secret: Bytes::new() },
    }
}

fn version(dice: &mut Dice) -> i32 {
    dice.pick(&[-1, -1, -1, -1, -1, -1, 0, 0, 1, 2])
}

fn mode(dice: &mut Dice, path: &str) -> Mode {
    match path {
        _ if dice.percent(8) => dice.pick(&ODD_MODES),
        _ if PARENTS.contains(&path) => dice.pick(&MODES[..3]),
        // A persistent sequential znode is seldom deleted, and would keep `/a` from ever being empty.
        _ if path.starts_with("/a/") => dice.pick(&MODES[..6]),
        _ => dice.pick(&MODES),
    }
}

fn draw_acl(dice: &mut Dice, path: &str, open_percent: u64) -> Vec<Acl> {
    if dice.percent(if path == GUARDED { 10 } else { open_percent }) {
        return vec![Acl::for_anyone(acl::ALL)];
    }
    let mut entries: Vec<_> = (0..dice.pick(&[0, 1, 1, 1, 2, 2, 2, 3])).map(|_| acl_entry(dice)).collect();
    if dice.percent(10) {
        entries.extend(entries.first().cloned());
    }
    if path == "/" {
        entries.push(Acl::for_anyone(acl::ALL));
    } else if PARENTS.contains(&path) {
        // Everyone keeps ADMIN, so that a later setACL can give the missing permission back.
        entries.push(Acl::for_anyone(acl::ALL & !dice.pick(&PERMISSIONS[..4])));
    }
    entries
}

fn acl_entry(dice: &mut Dice) -> Acl {
    let (scheme, id) = if dice.percent(5) { dice.pick(&INVALID_IDS) } else { dice.pick(&IDS) };
    let permissions = if dice.percent(50) { acl::ALL & !dice.pick(&PERMISSIONS) } else { dice.below(32) as i32 };
    Acl::new(permissions, scheme, id)
}
