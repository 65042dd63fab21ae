#[path = "../../../examples/balanced_calls.rs"]
#[allow(dead_code, reason = "its main is for people")]
mod example;

use std::time::Duration;

use quorate::client::{Channel, Client, Instance, Resolver};
use tonic::Code;
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_client::HealthClient;

use crate::support::cluster::Member;
use crate::support::ports::Port;
use crate::support::wait::in_time;
use crate::tls::pki::{Pki, params};

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn no_call_of_the_example_fails_through_a_rebalance_or_a_graceful_exit() {
    let member = Member::start_sole(&[]).await;
    let tally = in_time("the example", example::run(&member.client_port.url().to_string(), 10)).await.unwrap();
    assert!(tally.failures.is_empty() && tally.answers_by_port.len() >= 10, "{tally:#?}");
}

/// Makes a gRPC health check. Members serve those too, so they can stand in for a service's instances.
async fn check(channel: &Channel) -> Result<(), tonic::Status> {
    HealthClient::new(channel.clone()).check(HealthCheckRequest::default()).await.map(drop)
}

#[tokio::test]
async fn a_call_passes_over_servers_that_are_down_or_have_another_tls_name() {
    let (pki, mut member, closed) = (Pki::new(), Member::sole(&[]), Port::reserve());
    let (address, own) = (member.client_port.address().to_string(), pki.issue("client"));
    member.flags = pki.flags("", &pki.sign("server", params("server", "web.test")));
    member.flags.push(format!("--listen-client-urls=https://{address}"));
    member.start().await_log("ready to serve").await;

    let builder = Resolver::builder().scheme("mine").ca_file(&pki.ca_file).identity(&own.cert_file, &own.key_file);
    let resolver = builder.build().unwrap();
    resolver.add(Instance::new("web", closed.address().to_string())).unwrap();
    resolver.add(Instance::new("web", &address).with_id("misnamed").with_tls_name("other.test")).unwrap();
    let channel = resolver.channel("mine://web.dc1").await.unwrap();
    let refused = check(&channel).await.unwrap_err();
    assert_eq!(refused.code(), Code::Unavailable);
    crate::assert_mentions(refused.message(), &[&closed.address().to_string(), "other.test"]);

    resolver.add(Instance::new("web", &address).with_tls_name("web.test")).unwrap();
    check(&channel).await.unwrap();
    assert!(resolver.channel("quorate://web.dc1").await.is_err());
    let misnamed =
        Client::builder([address]).ca_file(&pki.ca_file).identity(own.cert_file, own.key_file).connect().await;
    assert!(misnamed.unwrap_err().to_string().contains("certificate"));
}

#[tokio::test]
async fn a_call_keeps_its_timeout_and_later_ones_leave_the_frozen_server() {
    let (mut frozen, sound) = (Member::start_sole(&[]).await, Member::start_sole(&[]).await);
    let resolver = Resolver::builder().rebalance_interval(Some(Duration::MAX)).build().unwrap();
    resolver.add(Instance::new("web", frozen.client_port.address().to_string())).unwrap();
    let channel = resolver.channel("quorate://web.dc1").await.unwrap();
    check(&channel).await.unwrap();
    resolver.add(Instance::new("web", sound.client_port.address().to_string())).unwrap();
    frozen.freeze().await;
    let mut request = tonic::Request::new(HealthCheckRequest::default());
    request.set_timeout(Duration::from_millis(200));
    let late = in_time("the timeout", HealthClient::new(channel.clone()).check(request)).await.unwrap_err();
    assert_eq!(late.code(), Code::DeadlineExceeded);
    in_time("the other server", check(&channel)).await.unwrap();
}
