//! ZooKeeper's port under TLS, where a certificate's subject can stand in an ACL.

use std::sync::Arc;

use quorate::client::Detector;
use quorate_host::tls::{Connector, KeyPair};
use quorate_log::url::Url;
use quorate_remote::zookeeper::{Connection, ConnectionError};
use quorate_rt::Dial;
use quorate_state::proto::znode::Create;
use quorate_state::zookeeper::acl::Acl;
use quorate_state::zookeeper::wire::{Read, Reply, flags};
use quorate_state::zookeeper::{Code, acl};
use rcgen::DnType;

use super::pki::{Pki, params};
use crate::support::cluster::Member;
use crate::support::zookeeper::{Session, create, create_as, hello, znode};

#[tokio::test]
async fn a_certificate_is_a_login() {
    let (pki, mut member) = (Pki::new(), Member::sole(&[]));
    let url = format!("zks://{}", member.zookeeper_port.address());
    member.flags.extend(pki.flags("", &pki.issue("server")).into_iter().chain([format!("--listen-zk-urls={url}")]));
    member.start();
    member.client().await;
    let open = async |identity: Option<KeyPair>| {
        let connector: Arc<Connector> = Connector::new(pki.client(identity)).unwrap();
        let socket = connector.dial(Url { tls: true, ..member.zookeeper_port.url() }).await?;
        Ok::<_, ConnectionError>(Session(Connection::open(socket, &hello(40_000)).await?))
    };
    assert!(open(None).await.is_err() && Session::try_open(&member.zookeeper_port, &hello(4000)).await.is_err());

    let mut names = params("ann", "127.0.0.1");
    names.distinguished_name.push(DnType::OrganizationName, "Pets, Inc.");
    let (mut ann, bob) = (open(Some(pki.sign("ann", names))).await.unwrap(), pki.issue("bob"));
    ann.ok(create_as(Create { acl: vec![Acl::new(acl::ALL, "auth", "")], ..znode("/own", "", flags::PERSISTENT) }))
        .await;
    let Reply::Acl(stored, _) = ann.ok(Read::Acl("/own".into())).await else { panic!("an ACL was asked for") };
    assert_eq!(stored, [Acl::new(acl::ALL, "x509", r"O=Pets\, Inc.,CN=ann")]);
    assert_eq!(open(Some(bob.clone())).await.unwrap().get("/own").await, Err(Code::NO_AUTH));

    ann.ok(create("/json.info_7", r#"{"id": "m", "hostname": "master"}"#)).await;
    let detector = Detector::mesos(url).ca_file(&pki.ca_file).identity(bob.cert_file, bob.key_file).build().unwrap();
    assert_eq!(detector.leader().await.unwrap().unwrap().master.unwrap().address(), "master:5050");
}
