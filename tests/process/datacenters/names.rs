//! No two linked clusters have a datacenter of the same name.

use quorate::client::{Instance, Keys};

use super::{await_link, refusal, run};
use crate::assert_mentions;
use crate::discovery::{LONG, client_of};
use crate::support::cluster::{Cluster, Member};
use crate::support::wait::eventually;

fn join(other: &Member) -> String {
    format!("datacenter join {}", other.client_port.url())
}

#[tokio::test]
async fn a_name_that_is_taken_is_refused_at_a_join_and_later() {
    let mut stretched = Cluster::new(2, &["--datacenter=east"]);
    stretched[1].flags = vec!["--datacenter=south".into()];
    let [west, twin] = [(); 2].map(|()| Member::start_sole(&["--datacenter=west"]));
    let ((), west, twin) = tokio::join!(stretched.start_all(), west, twin);
    let instance = |datacenter| Instance::new("web", "10.0.0.1:80").in_datacenter(datacenter);
    let _south = client_of(&stretched[0]).await.register(instance("south"), LONG).await.unwrap();
    let _west = client_of(&west).await.register(instance("west"), LONG).await.unwrap();

    assert_mentions(&refusal(&west, &join(&twin)).await, &["both clusters have a datacenter named west"]);
    assert_mentions(&run(&west, &join(&stretched[0])).await, &["linked to east, south"]);
    assert_eq!(run(&west, "resolve web --datacenter south").await, "10.0.0.1:80\n");
    assert_eq!(run(&stretched[1], "resolve web --datacenter west").await, "10.0.0.1:80\n");
    assert_mentions(
        &refusal(&twin, &join(&stretched[0])).await,
        &["the other cluster", "another link has a datacenter named west"],
    );
    assert_eq!(run(&twin, "datacenter list --json").await.trim(), r#"{"links":[],"local":["west"]}"#);

    stretched[1].stop().await;
    stretched[1].flags = vec!["--datacenter=west".into()];
    stretched.start_all().await;
    for member in [&stretched[0], &west] {
        eventually("a refusal", async || {
            run(member, "datacenter list").await.find("both clusters have a datacenter named west")
        })
        .await;
    }
    let client = client_of(&stretched[0]).await;
    eventually("the copy to go", async || {
        client.list(Keys::prefix("/quorate/registry/web/west/")).await.unwrap().kvs.is_empty().then_some(())
    })
    .await;

    stretched[1].stop().await;
    stretched[1].flags = vec!["--datacenter=north".into()];
    stretched.start_all().await;
    assert_eq!(await_link(&west, "up").await["datacenters"], serde_json::json!(["east", "north"]));
    assert_mentions(&refusal(&west, "resolve web --datacenter south").await, &["no healthy instance in south"]);
}
