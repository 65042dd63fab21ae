//! `quorate zk import` from real ZooKeeper.

use std::process::Command;

use quorate_state::proto::znode::Create;
use quorate_state::zookeeper::acl::Acl;
use quorate_state::zookeeper::wire::{Hello, Read, Reply, Stat, flags};
use quorate_state::zookeeper::{Code, acl};

use super::ZooKeeper;
use crate::support::cluster::{Cluster, Member};
use crate::support::logins::{CHEAP_HASHES, add_user, enable_auth, password_of};
use crate::support::process::{Process, output_of, quorate};
use crate::support::zookeeper::{Session, TIMEOUT_MS, create, create_as, delete, hello, set, znode};

fn import(source: &ZooKeeper, path: &str, target: &Member, flags: &[&str]) -> Command {
    let mut command = quorate();
    command.args(["zk", "import", &format!("zk://{}{path}", source.port.address())]);
    command.args(["--endpoints", &target.client_port.url().to_string()]).args(flags);
    command
}

async fn refusal(mut command: Command) -> String {
    Process::spawn(&mut command).failure().await
}

#[tokio::test]
async fn an_ensemble_moves_in_with_its_numbers_and_acls() {
    let (real, cluster) = (ZooKeeper::start().await, Cluster::start_with_zookeeper(3, &[CHEAP_HASHES]).await);
    let (mut source, mut target) = (real.session().await, cluster[2].session().await);
    source.log_in("ann:secret").await;
    target.log_in("ann:secret").await;
    let guarded = |path, acl| create_as(Create { acl, ..znode(path, "text", flags::PERSISTENT) });
    let ann = Acl::new(acl::ALL, "auth", "");
    let mut requests =
        vec![create("/app", "one"), set("/app", "two"), set("/", "root"), create("/big", vec![7; 1_000_000])];
    requests.extend((0..3000).map(|_| create_as(znode("/app/job-", "", flags::SEQUENTIAL))));
    requests.extend([delete("/app/job-0000002999"), create_as(Create { data: None, ..znode("/app/null", "", 0) })]);
    requests.push(create_as(Create {
        acl: vec![Acl::new(acl::ALL, "digest", "zed:zzz")],
        ..znode("/lock", "", flags::EPHEMERAL)
    }));
    requests
        .extend([guarded("/app/masked", vec![Acl::for_anyone(acl::READ), ann.clone()]), guarded("/secret", vec![ann])]);
    for request in requests {
        source.ok(request).await;
    }

    let login = "--source-auth=ann:secret";
    assert!(refusal(import(&real, "", &cluster[0], &[])).await.contains(r#""/secret": it or its ACL is unreadable"#));
    assert!(refusal(import(&real, "/app", &cluster[0], &[])).await.contains(r#""/app/masked": its ACL is masked"#));
    assert_eq!(target.get("/app").await, Err(Code::NO_NODE));
    target.ok(create("/mine", "")).await;
    assert!(refusal(import(&real, "", &cluster[0], &[login])).await.contains(r#""/mine" that differs"#));
    target.ok(delete("/mine")).await;

    add_user(&cluster[0].client().await, "guest", &["/"]).await;
    enable_auth(&cluster[0].client().await).await;
    let [guest, root] = ["guest", "root"].map(|user| format!("--user={user}:{}", password_of(user)));
    assert!(refusal(import(&real, "", &cluster[0], &[login, &guest])).await.contains("permission denied"));
    let mut run = Process::spawn(&mut import(&real, "", &cluster[0], &[login, &root]));
    assert!(run.exit().await.success() && run.stdout().starts_with("Copied and verified 3005 znodes"));
    assert!(run.stderr().contains("reading") && run.stderr().contains("writing"));

    for path in ["/app", "/app/job-0000000007", "/app/null", "/app/masked", "/secret", "/big"] {
        assert_eq!(target.get(path).await, source.get(path).await, "{path}");
        assert_eq!(target.ok(Read::Acl(path.into())).await, source.ok(Read::Acl(path.into())).await, "{path}");
    }
    assert_eq!(
        (target.get("/").await.unwrap().0.unwrap(), target.get("/lock").await),
        ("root".into(), Err(Code::NO_NODE))
    );
    assert_eq!(cluster[1].session().await.get("/secret").await, Err(Code::NO_AUTH));
    let last_zxid_seen = source.call(&Read::Ping.into()).await.unwrap().zxid + (3 << 32);
    let mut moved =
        Session::try_open(&cluster[1].zookeeper_port, &Hello { last_zxid_seen, ..hello(TIMEOUT_MS) }).await.unwrap();
    let next = create_as(znode("/app/job-", "", flags::SEQUENTIAL));
    assert_eq!(moved.ok(next).await, Reply::Path("/app/job-0000003002".to_owned()));

    source.ok(delete("/app/null")).await;
    let printed = output_of(&mut import(&real, "/app", &cluster[0], &[login, &root, "--overwrite", "--json"])).await;
    assert_eq!(serde_json::from_str::<serde_json::Value>(&printed).unwrap()["znodes"], 3001);
    // The copy has given out one more sequence number than the source.
    let (data, stat) = source.get("/app").await.unwrap();
    let (copied, copied_stat) = target.get("/app").await.unwrap();
    let expected = Stat { child_version: stat.child_version + 2, pzxid: copied_stat.pzxid, ..stat };
    assert_eq!((copied, copied_stat), (data, expected));
    assert!(matches!(target.get("/app").await, Ok((_, Stat { children: 3000, .. }))));

    source.ok(create("/deep", "a")).await;
    source.ok(create("/deep/er", "b")).await;
    output_of(&mut import(&real, "/deep/er", &cluster[0], &[&root])).await;
    assert_eq!(target.get("/deep").await, source.get("/deep").await);
}
