//! A link between clusters that have TLS, client certificates and auth.

use quorate::client::{Client, Error, Instance, Keys};
use quorate_host::tls::{Connector, KeyPair};
use quorate_state::proto::own::Link;
use rcgen::{CertificateParams, DistinguishedName};

use super::refusal;
use crate::assert_mentions;
use crate::discovery::LONG;
use crate::support::cluster::Member;
use crate::support::connection::Connection;
use crate::support::logins::{CHEAP_HASHES, add_user, enable_auth, password_of};
use crate::support::process::{Process, output_of, quorate};
use crate::tls::pki::Pki;
use crate::tls::{https, start_secure};

struct Site {
    member: Member,
    pki: Pki,
    /// A certificate that opens the port, and is no login.
    nameless: KeyPair,
}

fn nameless(pki: &Pki) -> KeyPair {
    let mut params = CertificateParams::new(["link".to_owned()]).unwrap();
    params.distinguished_name = DistinguishedName::new();
    pki.sign("nameless", params)
}

impl Site {
    /// Starts a member with a CA of its own, which accepts the clients of `clients`.
    async fn start(name: &str, clients: &Pki) -> Self {
        let pki = Pki::new();
        let mut flags = clients.flags("", &pki.issue("server"));
        flags.extend([format!("--datacenter={name}"), CHEAP_HASHES.to_owned(), "--log-level=debug".to_owned()]);
        let site = Self { member: start_secure(flags).await, nameless: nameless(clients), pki };
        let connector = Connector::new(site.pki.client(Some(site.nameless.clone()))).unwrap();
        let connection = Connection::open_with(&https(&site.member.client_port), &connector).await.unwrap();
        add_user(&connection, "reader", &["/"]).await;
        enable_auth(&connection).await;
        site
    }

    async fn client(&self, user: &str) -> Client {
        let builder = Client::builder([https(&self.member.client_port).to_string()]).ca_file(&self.pki.ca_file);
        builder
            .identity(&self.nameless.cert_file, &self.nameless.key_file)
            .login(user, password_of(user))
            .connect()
            .await
            .unwrap()
    }

    fn command(&self, user: &str, words: &str) -> std::process::Command {
        let mut command = quorate();
        command.args(words.split(' ')).env("QUORATE_ENDPOINTS", https(&self.member.client_port).to_string());
        command.env("QUORATE_CACERT", &self.pki.ca_file).env("QUORATE_USER", format!("{user}:{}", password_of(user)));
        command.env("QUORATE_CERT", &self.nameless.cert_file).env("QUORATE_KEY", &self.nameless.key_file);
        command
    }
}

#[tokio::test]
async fn administrators_link_two_secured_clusters_and_no_other_user_sees_the_secrets() {
    let clients = Pki::new();
    let (mut east, mut west) = (Site::start("east", &clients).await, Site::start("west", &clients).await);
    let (east_root, west_root) = (east.client("root").await, west.client("root").await);
    let _east = east_root.register(Instance::new("web", "10.0.0.1:80").in_datacenter("east"), LONG).await.unwrap();
    let _west = west_root.register(Instance::new("web", "10.0.1.1:80").in_datacenter("west"), LONG).await.unwrap();
    west_root.put("/quorate/secret/west/a", "not for east").await.unwrap();
    let join = |remote_user: &str, shown: Option<&KeyPair>| {
        let (url, ca) = (https(&west.member.client_port), west.pki.ca_file.display());
        let shown = shown
            .map(|pair| format!(" --link-cert {} --link-key {}", pair.cert_file.display(), pair.key_file.display()));
        let login = format!("{remote_user}:{}", password_of(remote_user));
        format!("datacenter join {url} --remote-cacert {ca} --remote-user {login}{}", shown.unwrap_or_default())
    };
    for (user, words, expected) in [
        ("reader", join("root", Some(&east.nameless)), "this cluster: etcdserver: permission denied"),
        ("root", join("reader", Some(&east.nameless)), "the other cluster: etcdserver: permission denied"),
        ("root", join("root", None), "a member cannot reach https://"),
        ("root", join("root", Some(&clients.issue("root"))), "it has the common name"),
    ] {
        assert_mentions(&Process::spawn(&mut east.command(user, &words)).failure().await, &[expected]);
    }
    let mut unverified = east.command("root", &format!("{} --insecure-skip-tls-verify", join("root", None)));
    assert_mentions(
        &Process::spawn(unverified.env_remove("QUORATE_CACERT")).failure().await,
        &["a link always verifies"],
    );
    let stored = async |client: &Client| client.list(Keys::prefix("quorate-links/")).await.map(|listing| listing.kvs);
    assert_eq!((stored(&east_root).await, stored(&west_root).await), (Ok(vec![]), Ok(vec![])));

    output_of(&mut east.command("root", &join("root", Some(&east.nameless)))).await;
    assert_eq!(output_of(&mut east.command("reader", "resolve web --datacenter west")).await, "10.0.1.1:80\n");
    assert_eq!(output_of(&mut west.command("reader", "resolve web --datacenter east")).await, "10.0.0.1:80\n");
    assert_eq!(east_root.get("/quorate/secret/west/a").await, Ok(None));
    assert!(matches!(stored(&east.client("reader").await).await, Err(Error::Refused { .. })));
    let record = stored(&east_root).await.unwrap().pop().unwrap().value;
    assert!(!String::from_utf8_lossy(&record).contains("sesame"));
    let link = <Link as prost::Message>::decode(&record[..]).unwrap();
    assert_mentions(
        &Process::spawn(&mut west.command("reader", "datacenter leave east")).failure().await,
        &["permission denied"],
    );

    output_of(&mut west.command("root", "datacenter leave east")).await;
    for (root, copy) in [(&east_root, "web/west/"), (&west_root, "web/east/")] {
        assert_eq!(stored(root).await, Ok(vec![]));
        assert_eq!(root.list(Keys::prefix(format!("/quorate/registry/{copy}"))).await.unwrap().kvs, []);
    }
    for log in [east.member.process().stderr(), west.member.process().stderr()] {
        let escaped = format!("{:?}", link.secret);
        assert!(
            !log.contains("sesame") && !log.contains("PRIVATE KEY") && !log.contains(&escaped[2..escaped.len() - 1])
        );
    }
}

#[tokio::test]
async fn a_link_without_tls_is_refused_before_anything_is_sent() {
    let member = Member::start_sole(&[]).await;
    let own = member.client_port.url();
    let plain = format!("datacenter join {own} --advertise-endpoints http://east.invalid:2379");
    assert_mentions(&refusal(&member, &plain).await, &["http://east.invalid:2379 has no TLS"]);
}
