//! What follows a restore or `--force-new-cluster`, including operators' mistakes.

mod founding;
mod numbers;
mod starts;

use std::path::Path;

use quorate_state::methods::{MEMBER_ADD, MEMBER_LIST};
use quorate_state::proto::etcd::{MemberAddRequest, MemberListRequest};

use crate::support::cluster::Member;
use crate::support::wait::eventually;

const FORCE: &str = "--force-new-cluster";

async fn wipe(member: &mut Member) {
    if member.is_running() {
        member.kill().await;
    }
    std::fs::remove_dir_all(&member.data_dir).unwrap();
}

async fn restore_over(members: &mut [Member], file: &Path, flags: &[&str]) {
    for member in members.iter_mut() {
        wipe(member).await;
        member.restore(file, flags).await;
    }
    members.iter_mut().for_each(|member| _ = member.start());
}

async fn voters(member: &Member) -> usize {
    eventually("the members", async || {
        let list = member.client().await.call(MEMBER_LIST, MemberListRequest { linearizable: true }).await.ok()?;
        Some(list.members.iter().filter(|member| !member.is_learner).count())
    })
    .await
}

/// Adds a member to the cluster of `beside`, and returns it once it is a voter.
async fn add_voter(beside: &Member, name: &str) -> Member {
    let (mut member, before) =
        (Member::new(name.to_owned(), &["--initial-cluster-state=existing"]), voters(beside).await);
    member.founders = format!("{},{name}={}", beside.founders, member.peer_port.url());
    let request = MemberAddRequest { peer_ur_ls: vec![member.peer_port.url().to_string()], is_learner: false };
    eventually("an addition", async || beside.client().await.call(MEMBER_ADD, request.clone()).await.ok()).await;
    member.start();
    eventually("a promotion", async || (voters(beside).await > before).then_some(())).await;
    member
}
