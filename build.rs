//! Generates the message types from `proto/`, with no need for `protoc`.

use std::error::Error;

const SCHEMAS: [&str; 5] = ["mvcc.proto", "etcd.proto", "raft.proto", "peer.proto", "store.proto"];

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=proto");
    let descriptors = protox::compile(SCHEMAS, ["proto"])?;
    prost_build::Config::new().bytes(["."]).btree_map(["."]).compile_fds(descriptors)?;
    Ok(())
}
