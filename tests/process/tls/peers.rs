//! TLS on the peer port. The clusters have two members, so a write needs both.

use super::https;
use super::pki::{Pki, params};
use crate::support::cluster::Cluster;
use crate::support::requests::{get, put};

fn secure_pair(flags: impl Fn(&str) -> Vec<String>) -> Cluster {
    let mut cluster = Cluster::new(2, &[]);
    for member in cluster.iter_mut() {
        let url = https(&member.peer_port);
        member.founders = member.founders.replace("http://", "https://");
        member.flags = vec![format!("--listen-peer-urls={url}"), format!("--initial-advertise-peer-urls={url}")];
        member.flags.extend(flags(&member.name));
    }
    cluster
}

async fn assert_replicates(cluster: &mut Cluster) {
    cluster.start_all().await;
    let large = vec![7; 1 << 20];
    put(&cluster[0].client().await, "key", &large).await;
    assert!(get(&cluster[1].client().await, "key").await.unwrap() == large);
}

#[tokio::test]
async fn members_replicate_with_self_signed_certificates() {
    assert_replicates(&mut secure_pair(|_| vec!["--peer-auto-tls".to_owned()])).await;
}

#[tokio::test]
async fn a_member_is_kept_out_until_its_certificate_has_an_allowed_name() {
    let pki = Pki::new();
    let mut cluster =
        secure_pair(|name| [pki.flags("peer-", &pki.issue(name)), vec!["--peer-cert-allowed-cn=m0".into()]].concat());
    cluster[1].start();
    cluster[0].start().await_log("common name \"m1\" is not an allowed one").await;
    pki.sign("m1", params("m0", "127.0.0.1"));
    assert_replicates(&mut cluster).await;
}

#[tokio::test]
async fn a_member_has_to_come_from_an_address_in_its_certificate_unless_told_otherwise() {
    let pki = Pki::new();
    let outgoing = pki.sign("outgoing", params("outgoing", "127.0.0.9"));
    let mut cluster = secure_pair(|name| {
        let mut flags = pki.flags("peer-", &pki.issue(name));
        flags.push(format!("--peer-client-cert-file={}", outgoing.cert_file.display()));
        flags.push(format!("--peer-client-key-file={}", outgoing.key_file.display()));
        flags
    });
    cluster[1].start();
    cluster[0].start().await_log("does not name that address").await;
    cluster.kill_all().await;
    cluster.iter_mut().for_each(|member| member.flags.push("--experimental-peer-skip-client-san-verification".into()));
    assert_replicates(&mut cluster).await;
}
