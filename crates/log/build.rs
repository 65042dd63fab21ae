//! Generates the message types from `proto/`, with no need for `protoc`.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    let descriptors = protox::compile(["raft.proto", "peer.proto"], ["proto"])?;
    Ok(prost_build::Config::new().bytes(["."]).btree_map(["."]).compile_fds(descriptors)?)
}
