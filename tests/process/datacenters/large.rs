//! A registry that takes many pages, messages and transactions to copy.

use quorate::client::{Keys, Operation, Txn};

use super::run;
use crate::discovery::client_of;
use crate::support::cluster::Member;
use crate::support::wait::eventually;

#[tokio::test]
async fn a_large_registry_is_whole_when_the_join_returns_and_can_go_at_once() {
    let (east, west) =
        tokio::join!(Member::start_sole(&["--datacenter=east"]), Member::start_sole(&["--datacenter=west"]));
    let (copy, source, all) = (client_of(&east).await, client_of(&west).await, || Keys::prefix("/quorate/registry/"));
    let record = format!(r#"{{"Addr":"10.0.0.1:80"}}{}"#, " ".repeat(1500));
    for batch in 0..20 {
        let puts = (0..128).map(|id| Operation::put(format!("/quorate/registry/web/west/{batch}-{id}"), &record));
        source.txn(puts.fold(Txn::new(), Txn::then)).await.unwrap();
    }
    run(&east, &format!("datacenter join {}", west.client_port.url())).await;
    let kvs = copy.list(all()).await.unwrap().kvs;
    assert!(kvs.len() == 20 * 128 && kvs.iter().all(|kv| kv.value == record), "{} records", kvs.len());

    source.delete(all()).await.unwrap();
    eventually("the copies to go", async || copy.list(all()).await.unwrap().kvs.is_empty().then_some(())).await;
}
