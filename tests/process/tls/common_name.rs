//! What a listener tells the member about a client's certificate.

use quorate::grpc::server::caller::caller_of;
use quorate_host::listener::{ListenerSettings, Listeners, Port};
use quorate_host::tls::{Acceptor, ClientRules, Connector, Identity, Protocols, ServerTlsSettings};
use quorate_host::workers::Spawner;
use quorate_state::methods::RANGE;
use tonic::Status;

use super::https;
use super::pki::Pki;
use crate::support::connection::Connection;
use crate::support::ports;
use crate::support::requests::key;

#[tokio::test]
async fn requests_carry_the_common_name_only_under_certificate_auth() {
    let pki = Pki::new();
    let connector = Connector::new(pki.client(Some(pki.issue("app")))).unwrap();
    for (name_is_user, expected) in [(true, "app"), (false, "nobody")] {
        let rules = ClientRules {
            ca_file: pki.ca_file.clone(),
            crl_file: None,
            allowed_common_names: Vec::new(),
            allowed_hostnames: Vec::new(),
            check_origin: false,
            name_is_user,
        };
        let identity = Identity::Given(pki.issue("server"));
        let acceptor =
            Acceptor::new(ServerTlsSettings { identity, clients: Some(rules), protocols: Protocols::default() });
        let reserved = ports::Port::reserve();
        let (url, listeners) = (
            https(&reserved),
            Listeners::new(ListenerSettings::default(), Some(acceptor.unwrap()), 1, Spawner::here()),
        );
        let port = Port::bind_all(std::slice::from_ref(&url), false).unwrap().remove(0);
        let echo = |_, request| {
            let name = caller_of(&request, None).common_name;
            std::future::ready(Status::aborted(name.as_deref().unwrap_or("nobody")).into_http())
        };
        listeners.serve(&port, echo).unwrap();
        let client = Connection::open_with(&url, &connector).await.unwrap();
        assert_eq!(client.call(RANGE, key("any")).await.unwrap_err().message(), expected);
    }
}
