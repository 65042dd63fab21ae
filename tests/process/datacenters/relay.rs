//! A TCP relay that stands for the network between two clusters.

use std::sync::Arc;

use quorate_rt::signal::Signal;
use quorate_rt::task::unless;
use tokio::net::{TcpListener, TcpStream};

use crate::support::ports::Port;

pub struct Relay {
    pub port: Port,
    is_cut: Arc<Signal<bool>>,
}

impl Relay {
    pub async fn to(target: &Port) -> Self {
        let (relay, target) = (Self { port: Port::reserve(), is_cut: Arc::default() }, target.address());
        let (listener, is_cut) = (TcpListener::bind(relay.port.address()).await.unwrap(), relay.is_cut.clone());
        tokio::spawn(async move {
            while let Ok((mut client, _)) = listener.accept().await {
                let is_cut = is_cut.clone();
                tokio::spawn(async move {
                    let carry = async {
                        tokio::io::copy_bidirectional(&mut client, &mut TcpStream::connect(target).await?).await
                    };
                    unless(carry, is_cut.wait_until(|&is_cut| is_cut)).await;
                });
            }
        });
        relay
    }

    /// While the relay is cut, it closes every connection.
    pub fn set_cut(&self, is_cut: bool) {
        self.is_cut.update(|now| *now = is_cut);
    }
}
