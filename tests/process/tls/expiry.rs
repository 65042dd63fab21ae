//! `quorate status` warns that a certificate is about to expire, and notices when it is replaced.

use rcgen::date_time_ymd;

use super::pki::{Pki, params};
use crate::cluster::status::status;
use crate::support::cluster::Member;

#[tokio::test]
async fn an_expired_certificate_is_named_until_it_is_replaced() {
    let (pki, mut member) = (Pki::new(), Member::sole(&[]));
    let zookeeper = format!("--listen-zk-urls=zks://{}", member.zookeeper_port.address());
    member.flags.extend(pki.flags("", &pki.issue("server")).into_iter().chain([zookeeper]));
    member.start();
    member.client().await;

    let mut expired = params("server", "127.0.0.1");
    expired.not_after = date_time_ymd(2020, 1, 1);
    pki.sign("server", expired);
    let members = [member];
    let (code, text) = status(&members, &[]).await;
    assert!(code == 1 && text.contains("server.pem\" has expired"), "{text}");
    pki.issue("server");
    assert!(!status(&members, &[]).await.1.contains("certificate"));
}
