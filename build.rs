//! Generates the message types from `proto/`, with no need for `protoc`.

use std::error::Error;
use std::path::Path;

use protox::prost::Message;

const SCHEMAS: [&str; 6] = ["mvcc.proto", "auth.proto", "etcd.proto", "raft.proto", "peer.proto", "store.proto"];

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=proto");
    let mut descriptors = protox::compile(SCHEMAS, ["proto"])?;
    prost_build::Config::new().bytes(["."]).btree_map(["."]).enable_type_names().compile_fds(descriptors.clone())?;

    // The JSON gateway reads these at run time, which spares compiling a serializer for every message.
    descriptors.file.iter_mut().for_each(|file| file.source_code_info = None);
    std::fs::write(Path::new(&std::env::var("OUT_DIR")?).join("descriptors.bin"), descriptors.encode_to_vec())?;
    Ok(())
}
