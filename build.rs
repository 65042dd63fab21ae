//! Generates the message types from `proto/`, with no need for `protoc`, and lists the console's files.

use std::error::Error;
use std::path::Path;

use protox::prost::Message;

const SCHEMAS: [&str; 12] = [
    "mvcc.proto",
    "auth.proto",
    "etcd.proto",
    "etcd_auth.proto",
    "lock.proto",
    "election.proto",
    "znode.proto",
    "quorate.proto",
    "services.proto",
    "raft.proto",
    "peer.proto",
    "store.proto",
];

const CONSOLE: &str = "src/adapters/http/console/assets";

/// These hold a password or a token, so `core::proto` gives them a `Debug` that shows no field.
const SECRET_MESSAGES: [&str; 4] = [
    ".etcdserverpb.AuthenticateRequest",
    ".etcdserverpb.AuthenticateResponse",
    ".etcdserverpb.AuthUserAddRequest",
    ".etcdserverpb.AuthUserChangePasswordRequest",
];

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=proto");
    let mut descriptors = protox::compile(SCHEMAS, ["proto"])?;
    prost_build::Config::new()
        .bytes(["."])
        .btree_map(["."])
        .skip_debug(SECRET_MESSAGES)
        .enable_type_names()
        .compile_fds(descriptors.clone())?;

    // The JSON gateway reads these at run time, which spares compiling a serializer for every message.
    descriptors.file.iter_mut().for_each(|file| file.source_code_info = None);
    std::fs::write(Path::new(&std::env::var("OUT_DIR")?).join("descriptors.bin"), descriptors.encode_to_vec())?;
    list_console_files()
}

fn list_console_files() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed={CONSOLE}");
    let mut names =
        std::fs::read_dir(CONSOLE)?.map(|entry| entry.map(|entry| entry.file_name())).collect::<Result<Vec<_>, _>>()?;
    names.sort();
    let entry =
        |name| format!(r#"({name:?}, include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/{CONSOLE}/", {name:?}))),"#);
    let list = format!("&[{}]", String::from_iter(names.iter().map(entry)));
    Ok(std::fs::write(Path::new(&std::env::var("OUT_DIR")?).join("console.rs"), list)?)
}
