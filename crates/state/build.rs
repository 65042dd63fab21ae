//! Generates the message types from `proto/`, with no need for `protoc`.

use std::error::Error;
use std::path::Path;

use protox::prost::Message;

/// Messages that hold a password or a token. `proto.rs` gives them a `Debug` that shows no field.
const SECRET_MESSAGES: [&str; 9] = [
    ".quorate.v1.Link",
    ".quorate.v1.LinkLogin",
    ".quorate.consul.AddTokenResponse",
    ".quorate.consul.Header",
    ".quorate.consul.HttpRequest",
    ".etcdserverpb.AuthenticateRequest",
    ".etcdserverpb.AuthenticateResponse",
    ".etcdserverpb.AuthUserAddRequest",
    ".etcdserverpb.AuthUserChangePasswordRequest",
];

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=proto");
    let mut schemas =
        std::fs::read_dir("proto")?.map(|entry| Ok(entry?.path())).collect::<std::io::Result<Vec<_>>>()?;
    schemas.retain(|path| path.extension().is_some_and(|extension| extension == "proto"));
    schemas.sort();
    let mut descriptors = protox::compile(schemas, ["proto"])?;
    prost_build::Config::new()
        .bytes(["."])
        .btree_map(["."])
        .type_attribute(".quorate.znode.Acl", "#[derive(PartialOrd, Ord)]")
        .message_attribute(".quorate.consul.Scope", "#[derive(PartialOrd, Ord)]")
        .message_attribute(".quorate.consul.TimerKey", "#[derive(PartialOrd, Ord)]")
        // It would make every command, and so every put, twice as large in memory.
        .boxed(".quorate.store.Command.action.consul")
        .skip_debug(SECRET_MESSAGES)
        .enable_type_names()
        .compile_fds(descriptors.clone())?;

    // The JSON gateway reads the descriptors at run time, which spares compiling a serializer for every message.
    descriptors.file.iter_mut().for_each(|file| file.source_code_info = None);
    std::fs::write(Path::new(&std::env::var("OUT_DIR")?).join("descriptors.bin"), descriptors.encode_to_vec())?;
    Ok(())
}
