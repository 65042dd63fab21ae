//! The port for ZooKeeper's clients.

use std::io;

use quorate_host::listener::{Listeners, Port};
use quorate_host::runtime::Tokio;
use quorate_node::Node;
use quorate_node::zookeeper::ClientInfo;

pub fn serve(listeners: &Listeners, port: &Port, node: Node<Tokio>) -> io::Result<()> {
    let number = port.number();
    listeners.serve_sockets(port, "ZooKeeper", move |socket, address, certified| {
        let (node, usage) = (node.clone(), Default::default());
        let client = ClientInfo { address, port: number, subject: certified.subject, usage };
        async move { node.zookeeper.serve(socket, client).await }
    })
}
