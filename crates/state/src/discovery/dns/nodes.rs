//! The nodes of Consul's catalog, for names of the form `name.node.consul`.

use crate::consul::catalog::Catalog;
use crate::discovery::registry::Instance;

/// The node called `name` as an instance whose id is its name. If there is none, a node whose name lies below `name`.
pub fn catalog_nodes(catalog: &Catalog, datacenter: &str, name: &str) -> Vec<Instance> {
    let suffix = format!(".{name}");
    let below = || catalog.nodes(datacenter).find(|entry| entry.node().name.to_ascii_lowercase().ends_with(&suffix));
    let found = catalog.node(datacenter, name).or_else(below).map(|entry| {
        let node = entry.node();
        // A node has no port, and its records show none.
        let address =
            if node.address.contains(':') { format!("[{}]:1", node.address) } else { format!("{}:1", node.address) };
        Instance::new("node", address).with_id(&node.name).in_datacenter(datacenter)
    });
    found.into_iter().collect()
}
