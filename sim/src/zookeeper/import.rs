//! A scenario that imports an ensemble's znodes over an older copy of them, while faults strike.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use futures_util::future::{join, join_all};
use quorate_log::url::Url;
use quorate_remote::zookeeper::import::Importer;
use quorate_remote::{Client, Error, Settings, zookeeper};
use quorate_rt::task::within;
use quorate_rt::{Dial, Io, Runtime, Socket};
use quorate_state::zookeeper::acl::Acl;
use quorate_state::zookeeper::ensemble::Ensemble;
use quorate_state::zookeeper::wire::{ConnectResponse, Read, Reply, Request, Stat, take_frame};
use quorate_state::zookeeper::{Code, Zxid, acl, path};
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, duplex};

use super::SimDial;
use crate::cluster::direct_calls::rest;
use crate::cluster::hosts;
use crate::cluster::link::{SimLink, client_url};
use crate::env::runtime::{Sim, dice, elapsed, pause_for};
use crate::journal::{self, Path};
use crate::run::plan::FAULT_PHASE_DURATION;
use crate::workload::Mix;
use crate::{Outcome, Plan, simulate};

const TOP: &str = "/app";
const SOURCE_ZXID: Zxid = 7 << 32;
const HEALTHY_IMPORT_TIME_MAX: Duration = Duration::from_secs(200);

type Tree = BTreeMap<String, (Option<Bytes>, Stat)>;

/// Generates a random tree, large enough that importing it takes several commands.
fn draw_tree() -> Tree {
    let mut paths = vec![TOP.to_owned()];
    for _ in 0..40 {
        paths.push(dice(|dice| path::child(&paths[dice.below(paths.len())], &dice.below(4).to_string())));
    }
    let mut tree: Tree = paths.into_iter().map(|path| (path, Default::default())).collect();
    for path in Vec::from_iter(tree.keys().cloned()) {
        let [czxid, version, departed, fill] = dice(|dice| [(); 4].map(|()| dice.below(200) as i32));
        let (children, data_bytes) = (children_of(&tree, &path).len() as i32, dice(|dice| dice.pick(&[0, 9, 40_000])));
        let stat = Stat {
            czxid: czxid.into(),
            mzxid: (czxid + version).into(),
            pzxid: (czxid + departed).into(),
            ctime_ms: dice(|dice| dice.below(1 << 40)) as i64,
            version,
            child_version: children + 2 * departed,
            children,
            data_bytes,
            ..Stat::default()
        };
        tree.insert(path, (Some(vec![fill as u8; data_bytes as usize].into()), stat));
    }
    tree
}

fn children_of(tree: &Tree, parent: &str) -> Vec<String> {
    let children = tree.keys().filter(|path| path::parent(path) == Some(parent));
    children.map(|path| path[parent.len() + 1..].to_owned()).collect()
}

/// A fake ZooKeeper ensemble that serves a fixed tree.
struct Source(Tree);

impl Dial for Source {
    fn dial(self: Arc<Self>, _: Url) -> Io<'static, Socket> {
        let (near, far) = duplex(1 << 20);
        Sim::spawn(async move { _ = self.serve(far).await });
        Box::pin(async { Ok(Box::new(near) as Socket) })
    }
}

impl Source {
    async fn serve(&self, mut socket: DuplexStream) -> std::io::Result<()> {
        let (mut input, mut is_greeted) = (BytesMut::new(), false);
        while socket.read_buf(&mut input).await? > 0 {
            let mut output = Vec::new();
            while let Some(frame) = take_frame(&mut input, usize::MAX).expect("the importer sends sound frames") {
                if std::mem::replace(&mut is_greeted, true) {
                    let (xid, request) = Request::decode(frame).expect("and sound requests");
                    Reply::encode(&self.answer(request), xid, SOURCE_ZXID, &mut output);
                } else {
                    ConnectResponse { timeout_ms: 10_000, session: 1, ..ConnectResponse::default() }
                        .encode(&mut output);
                }
            }
            socket.write_all(&output).await?;
        }
        Ok(())
    }

    fn answer(&self, request: Request) -> Result<Reply, Code> {
        let znode = |path: &str| self.0.get(path).cloned().ok_or(Code::NO_NODE);
        match request {
            Request::Read(Read::Exists(path, _)) => znode(&path).map(|(_, stat)| Reply::Stat(stat)),
            Request::Read(Read::Data(path, _)) => znode(&path).map(|(data, stat)| Reply::Data(data, stat)),
            Request::Read(Read::Acl(path)) => {
                znode(&path).map(|(_, stat)| Reply::Acl(vec![Acl::for_anyone(acl::ALL)], stat))
            }
            Request::Read(Read::Children { path, .. }) => Ok(Reply::Names(children_of(&self.0, &path))),
            Request::Sync(path) => Ok(Reply::Path(path)),
            _ => Ok(Reply::Empty),
        }
    }
}

fn client_over(dial: Arc<dyn Dial>) -> zookeeper::Client {
    let ensemble = Ensemble { servers: hosts().map(client_url).collect(), logins: Vec::new(), path: TOP.to_owned() };
    zookeeper::Client { ensemble, dial, timeout: Duration::from_secs(6) }
}

/// Imports `tree`, and retries until that succeeds.
async fn import(tree: &Tree) {
    let source = client_over(Arc::new(Source(tree.clone())));
    let settings = Settings { timeout: Duration::from_secs(1), ..Settings::default() };
    let target =
        Client::<Sim>::new(Arc::new(SimLink), hosts().map(client_url).collect(), settings).expect("there are hosts");
    let importer =
        Importer { source: &source, target: &target, overwrites: true, allows_stale: false, progress: &|_, _, _| {} };
    while importer.run().await.is_err() {
        rest(200).await;
    }
}

/// Reads the imported tree and the current zxid from the cluster, as a ZooKeeper client sees them.
async fn look() -> Result<(Tree, Zxid), Error> {
    let mut connection = client_over(Arc::new(SimDial)).connect::<Sim>().await?;
    let (mut tree, mut unread) = (Tree::new(), vec![TOP.to_owned()]);
    while let Some(path) = unread.pop() {
        connection.send(&Read::Children { path: path.clone(), watch: false, with_stat: false }.into());
        connection.send(&Read::Data(path.clone(), false).into());
        if let [Ok(Reply::Names(names)), Ok(Reply::Data(data, stat))] =
            [connection.next_answer().await?.outcome, connection.next_answer().await?.outcome]
        {
            unread.extend(names.iter().map(|name| path::child(&path, name)));
            tree.insert(path, (data, stat));
        }
    }
    Ok((tree, connection.call(&Request::CloseSession).await?.zxid))
}

/// Checks that an import which says that it is done has left an exact copy, and a zxid above the source's.
async fn import_and_compare() {
    let tree = draw_tree();
    rest(15_000).await;
    import(&tree).await;
    loop {
        if let Ok((seen, zxid)) = look().await {
            let wrong = tree.keys().chain(seen.keys()).find(|&path| tree.get(path) != seen.get(path));
            if wrong.is_some() || zxid <= SOURCE_ZXID {
                journal::violate(
                    "true import",
                    format!("after the import the zxid is {zxid:#x}, and {wrong:?} differs"),
                );
            }
            journal::reach(Path::ImportCompared);
        }
        rest(6000).await;
    }
}

pub fn import_under_faults(seed: u64) -> Outcome {
    let mut plan = Plan { mix: Mix::NONE, ..Plan::with_spares(seed, 0) };
    let quorate_node::Config { quota_bytes, request_bytes_max, .. } = quorate_node::Config::default();
    plan.setup.node = quorate_node::Config { quota_bytes, request_bytes_max, ..plan.setup.node };
    plan.setup.largest_item_bytes = 300 << 10;
    simulate(plan, |plan, _| async move {
        import(&draw_tree()).await;
        // The importer checks its copy and is tried again, so a wrong copy may show only as an import without end.
        if within::<Sim, _>(HEALTHY_IMPORT_TIME_MAX, import(&draw_tree())).await.is_none() {
            return journal::violate("true import", "with no fault, an import over an older copy does not end".into());
        }
        let start = elapsed();
        let injections = plan.faults.iter().map(async |(_, fault)| {
            pause_for((start + fault.at).saturating_sub(elapsed())).await;
            fault.inject().await;
        });
        within::<Sim, _>(FAULT_PHASE_DURATION, join(join_all(injections), import_and_compare())).await;
    })
}
