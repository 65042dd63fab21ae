//! Who gets through a TLS port, and who does not.

mod clients;
mod common_name;
mod expiry;
mod peers;
pub mod pki;
mod set_up;
mod signers;
mod users;
mod zookeeper;

use quorate_host::tls::{ClientTlsSettings, Connector};
use quorate_log::url::Url;
use quorate_state::methods::RANGE;

use crate::support::cluster::Member;
use crate::support::connection::Connection;
use crate::support::ports::Port;
use crate::support::requests::key;
use crate::support::wait::in_time;

pub fn https(port: &Port) -> Url {
    Url { tls: true, ..port.url() }
}

/// A sole member with an https client URL, not yet started.
fn secure_member(flags: impl IntoIterator<Item = String>) -> Member {
    let mut member = Member::sole(&[]);
    member.flags.push(format!("--listen-client-urls={}", https(&member.client_port)));
    member.flags.extend(flags);
    member
}

pub async fn start_secure(flags: impl IntoIterator<Item = String>) -> Member {
    let mut member = secure_member(flags);
    member.start().await_log("ready to serve").await;
    member
}

/// Whether a read on a new connection succeeds.
pub async fn admits(member: &Member, client: ClientTlsSettings) -> bool {
    let (url, connector) = (https(&member.client_port), Connector::new(client).unwrap());
    let read = async { Connection::open_with(&url, &connector).await?.call(RANGE, key("any")).await };
    in_time("a verdict", read).await.is_ok()
}
