//! `quorate inspect`.

use quorate_state::methods::HASH_KV;
use quorate_state::proto::etcd::HashKvRequest;
use serde_json::Value;

use crate::assert_mentions;
use crate::support::cluster::Member;
use crate::support::files;
use crate::support::process::{Process, output_of, quorate};
use crate::support::requests::put;

#[tokio::test]
async fn it_verifies_a_stopped_members_files_and_changes_none() {
    let mut member = Member::start_sole(&[]).await;
    let (client, folder) = (member.client().await, member.data_dir.clone());
    put(&client, "key", "marker").await;
    put(&client, "other", "").await;
    let hash = client.call(HASH_KV, HashKvRequest::default()).await.unwrap().hash;
    let failure = async |folder| Process::spawn(quorate().arg("inspect").arg(folder)).failure().await;
    assert_mentions(&failure(folder.clone()).await, &["a member is running on it"]);
    assert_mentions(&failure(folder.join("snap")).await, &["no data folder"]);
    assert_mentions(&failure(folder.join("missing")).await, &["No such file"]);
    assert!(!folder.join("missing").exists());

    member.stop().await;
    std::fs::write(folder.join("member.1"), "rot").unwrap();
    std::fs::write(folder.join("key.0"), "rot").unwrap();
    let before = files::contents(&folder);
    let facts: Value = output_of(quorate().args(["inspect", "--json"]).arg(&folder)).await.parse().unwrap();
    assert_eq!([&facts["revision"], &facts["keys"], &facts["hash"]], [3, 2, hash].map(Value::from).each_ref());
    assert_mentions(facts["blemishes"][0].as_str().unwrap(), &["member.1"]);
    assert_mentions(facts["blemishes"][1].as_str().unwrap(), &["key.0"]);
    assert_eq!(files::contents(&folder), before);
    std::fs::write(folder.join("key.1"), "rot").unwrap();
    assert_mentions(&failure(folder.clone()).await, &["key.0 is damaged", "and so is its other copy"]);

    let elsewhere =
        Process::spawn(quorate().arg("inspect").arg(&folder).arg("--wal-dir").arg(folder.join("snap"))).failure().await;
    assert_mentions(&elsewhere, &["check --wal-dir"]);

    let (file, _) = files::damage(&folder, "wal", "marker");
    assert_mentions(&failure(folder).await, &[&format!("{} is damaged at offset", file.display())]);
}
