//! A relay in front of the members' peer ports, which holds back what chosen members send to chosen others.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::sync::Arc;

use quorate_rt::signal::Signal;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

/// The protobuf tag of a frame's `from` field.
const FROM_FIELD: u8 = 0x19;

#[derive(Clone, Default)]
pub struct Relay {
    /// The blocked links, as pairs of sender and receiver.
    blocked: Arc<Signal<BTreeSet<(usize, usize)>>>,
    held: Arc<Signal<usize>>,
}

impl Relay {
    pub async fn serve(&self, to: usize, front: SocketAddr, back: SocketAddr, member_ids: Vec<u64>) {
        let (listener, relay) = (TcpListener::bind(front).await.unwrap(), self.clone());
        tokio::spawn(async move {
            while let Ok((sender, _)) = listener.accept().await {
                tokio::spawn(relay.clone().carry(sender, to, back, member_ids.clone()));
            }
        });
    }

    pub fn block(&self, links: impl IntoIterator<Item = (usize, usize)>) {
        self.blocked.update(|blocked| *blocked = links.into_iter().collect());
    }

    /// How often a connection has been held back.
    pub fn times_held(&self) -> usize {
        self.held.get()
    }

    /// Relays one connection. All members connect from one address, so the id in its frames identifies the sender.
    async fn carry(
        self,
        mut sender: TcpStream,
        to: usize,
        back: SocketAddr,
        member_ids: Vec<u64>,
    ) -> std::io::Result<()> {
        let mut receiver = TcpStream::connect(back).await?;
        sender.set_nodelay(true).and(receiver.set_nodelay(true))?;
        let ((mut frames, mut sender), (mut acknowledgements, mut receiver)) = (sender.split(), receiver.split());
        let forward = async {
            let (mut buffer, mut from) = (vec![0; 64 << 10], None);
            while let length @ 1.. = frames.read(&mut buffer).await? {
                let names = |id: &u64| {
                    buffer[..length].windows(9).any(|field| field[0] == FROM_FIELD && field[1..] == id.to_le_bytes())
                };
                from = from.or_else(|| member_ids.iter().position(names));
                if let Some(from) = from.filter(|&from| self.blocked.borrow().contains(&(from, to))) {
                    self.held.update(|times| *times += 1);
                    self.blocked.wait_until(|blocked| !blocked.contains(&(from, to))).await;
                }
                receiver.write_all(&buffer[..length]).await?;
            }
            Ok(())
        };
        tokio::select! {
            ended = forward => ended,
            ended = tokio::io::copy(&mut acknowledgements, &mut sender) => ended.map(drop),
        }
    }
}
