//! Imports run one way, and the core is pure. The simulator can run only what keeps to these rules.

mod source;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use self::source::Source;

/// A layer may use itself and those of a lower rank.
const RANKS: [(&str, u8); 7] =
    [("cli", 5), ("api", 4), ("adapters", 3), ("remote", 2), ("node", 2), ("engine", 1), ("core", 0)];

/// The rest of `std` reaches the world, or holds locks and tasks.
const PURE_STD: &[&str] = &[
    "array",
    "borrow",
    "boxed",
    "cell",
    "char",
    "clone",
    "cmp",
    "collections",
    "convert",
    "default",
    "error",
    "fmt",
    "hint",
    "iter",
    "marker",
    "mem",
    "num",
    "ops",
    "option",
    "ptr",
    "rc",
    "result",
    "slice",
    "str",
    "string",
    "time",
    "vec",
];

const IMPURE_WORDS: &[&str] = &[
    "async",
    "await",
    "Future",
    "futures_util",
    "tokio",
    "thread_local",
    "parking_lot",
    "Instant",
    "SystemTime",
    "UNIX_EPOCH",
    "rand",
    "getrandom",
    "RandomState",
    "HashMap",
    "HashSet",
    "hashbrown",
    "libc",
    "memmap2",
    "println",
    "eprintln",
];

fn rank(layer: &str) -> Option<u8> {
    RANKS.iter().find(|(name, _)| *name == layer).map(|&(_, rank)| rank)
}

fn broken_rule(layer: &str, name: &[&str]) -> Option<&'static str> {
    let below_adapters = rank(layer) < rank("adapters");
    match name {
        ["madsim", ..] => Some("only the simulator's crate names madsim"),
        ["openraft", ..] if layer != "engine" => Some("only the engine names openraft"),
        ["crate", other, ..] if *other != layer && rank(other).is_none_or(|other| Some(other) >= rank(layer)) => {
            Some("imports run one way")
        }
        _ if layer == "core" && is_impure(name) => Some("the core is pure"),
        ["tokio", "sync", ..] => None,
        // These are traits and buffers, and reach nothing by themselves.
        ["tokio", "io", "AsyncRead" | "AsyncReadExt" | "AsyncWrite" | "AsyncWriteExt", ..] => None,
        ["tokio" | "tonic" | "hyper" | "hyper_util", ..] if below_adapters => Some("real I/O belongs to the adapters"),
        _ => None,
    }
}

fn is_impure(name: &[&str]) -> bool {
    match name {
        ["std", "sync", "Arc" | "Weak", ..] | ["std", "net", "IpAddr" | "Ipv4Addr" | "SocketAddr", ..] => false,
        ["std", module, ..] if !PURE_STD.contains(module) => true,
        _ => name.iter().any(|word| IMPURE_WORDS.contains(word)),
    }
}

/// Each is the name at fault, and the rule.
fn violations(module: &[String], source: &Source) -> Vec<(String, &'static str)> {
    let judge = |name: &Vec<String>| {
        let rule = broken_rule(&module[1], &name.iter().map(String::as_str).collect::<Vec<_>>())?;
        Some((name.join("::"), rule))
    };
    source.names.iter().filter_map(judge).collect()
}

fn file_of(module: &[String]) -> PathBuf {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("src").join(module[1..].join("/"));
    let candidates = [path.join("lib.rs"), path.join("mod.rs"), path.with_extension("rs")];
    candidates.into_iter().find(|file| file.is_file()).unwrap_or_else(|| panic!("{module:?} has no file"))
}

#[test]
fn the_sources_keep_to_the_layers() {
    let parse = |module: &[String]| Source::parse(module, &std::fs::read_to_string(file_of(module)).unwrap());
    let mut unread = parse(&["crate".to_owned()]).children;
    let (mut read, mut found) = (BTreeSet::new(), Vec::new());
    while let Some(module) = unread.pop() {
        assert!(rank(&module[1]).is_some(), "{} is not a layer", module[1]);
        let (source, name) = (parse(&module), module.join("::"));
        found.extend(violations(&module, &source).iter().map(|(used, rule)| format!("{name} names {used}: {rule}")));
        unread.extend(source.children);
        read.insert(name);
    }
    assert!(found.is_empty(), "\n{}", found.join("\n"));
    assert!(read.contains("crate::core::wal::recovery"), "nested modules were missed: {read:?}");
}

#[test]
fn only_the_simulator_depends_on_madsim() {
    let mut lines = include_str!("../../../Cargo.toml").lines().filter(|line| !line.starts_with('#'));
    assert_eq!(lines.find(|line| line.replace("cfg(madsim)", "").contains("madsim")), None);
}

fn names_at_fault(module: &str, text: &str) -> Vec<String> {
    let module: Vec<_> = ["crate"].into_iter().chain(module.split("::")).map(str::to_owned).collect();
    violations(&module, &Source::parse(&module, text)).into_iter().map(|(name, _)| name).collect()
}

#[test]
fn each_kind_of_violation_is_caught() {
    for (module, text, expected) in [
        ("core::log", "use crate::engine::Engine;", "crate::engine::Engine"),
        ("engine", "use crate::{core::Term, node::{self}};", "crate::node"),
        ("node::kv", "fn f() { super::super::adapters::disk::open() }", "crate::adapters::disk::open"),
        ("node", "mod inner { use super::super::remote::Retry; }", "crate::remote::Retry"),
        ("api", "macro_rules! m { () => { $crate::cli::main() } }", "crate::cli::main"),
        ("engine", "use crate::*;", "crate::*"),
        ("node", "use openraft as raft;", "openraft"),
        ("cli", "fn f(_: ::openraft::Vote) {}", "openraft::Vote"),
        ("adapters", "#[cfg(madsim)] fn f() {}", "madsim"),
        ("node", "use tonic::Status;", "tonic::Status"),
        ("remote", "use hyper::Body;", "hyper::Body"),
        ("engine", "use tokio::{sync::Notify, time::sleep};", "tokio::time::sleep"),
        ("core", "use tokio::sync::Notify;", "tokio::sync::Notify"),
        ("core", "use std::net::TcpStream;", "std::net::TcpStream"),
        ("core", "use std::{fmt, fs};", "std::fs"),
        ("core", "use std::time::*; fn f() { Instant::now(); }", "Instant::now"),
        ("core", "fn f() { std::thread::spawn(g); }", "std::thread::spawn"),
        ("core", "use std::sync::{Arc, Mutex};", "std::sync::Mutex"),
        ("core", "async fn f() {}", "async"),
        ("core", "fn f() -> u64 { rand::random::<u64>() }", "rand::random"),
        ("core", "use std::collections::HashMap as Map;", "std::collections::HashMap"),
        ("core", "#[cfg(test)] mod tests {} struct S(HashSet<u8>);", "HashSet"),
    ] {
        assert_eq!(names_at_fault(module, text), [expected], "{text}");
    }
}

#[test]
fn what_keeps_to_the_rules_passes() {
    for (module, text) in [
        ("core::wal", "use super::log::Log; use std::{sync::Arc, time::Duration};"),
        ("core", "/// No HashMap.\nconst WHY: &str = \"async\"; // std::fs"),
        ("core", "#[cfg(test)] mod tests { use std::collections::HashMap; }"),
        ("engine", "use {crate::core::Term, openraft::Raft, tokio::sync::oneshot}; pub(crate) fn f() {}"),
        ("adapters", "use {crate::node::Node, tokio::net::TcpStream, tonic::Status};"),
    ] {
        assert_eq!(names_at_fault(module, text), [""; 0], "{text}");
    }
}
