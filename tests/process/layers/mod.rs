//! Layering rules that Cargo cannot enforce: the pure crates use no impure part of `std`, the crates that the simulator
//! runs use no part of tokio that needs its runtime, and no files import each other in a cycle.

mod circles;
mod source;

use self::source::{Name, Source, read_crate};

const PURE_CRATES: [&str; 2] = ["log", "state"];
const SIMULATED_CRATES: [&str; 4] = ["rt", "engine", "node", "remote"];

/// The modules of `std` that pure crates may use. The others reach the outside world, or hold locks and tasks.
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

fn broken_rule(package: &str, module: &[String], name: &[&str]) -> Option<&'static str> {
    match name {
        ["openraft", ..] if module.get(1).is_none_or(|first| first != "raft") => Some("only `raft` names openraft"),
        _ if PURE_CRATES.contains(&package) => is_impure(name).then_some("this crate is pure"),
        ["tokio", "sync", ..] => None,
        // These traits do no I/O by themselves.
        ["tokio", "io", "AsyncRead" | "AsyncReadExt" | "AsyncWrite" | "AsyncWriteExt", ..] => None,
        // Cargo turns a feature on for every crate once `host` asks for it.
        ["tokio", ..] => Some("real I/O belongs to `host`"),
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

/// Each name in `source` that breaks a rule, with that rule.
fn violations(package: &str, module: &[String], source: &Source) -> Vec<(String, &'static str)> {
    let judge = |name: &Name| {
        let rule = broken_rule(package, module, &name.iter().map(String::as_str).collect::<Vec<_>>())?;
        Some((name.join("::"), rule))
    };
    source.names.iter().filter_map(judge).collect()
}

#[test]
fn the_crates_below_the_adapters_reach_nothing_by_themselves() {
    let mut found = Vec::new();
    for package in PURE_CRATES.into_iter().chain(SIMULATED_CRATES) {
        let modules = read_crate(&format!("crates/{package}/src/lib.rs"));
        assert!(modules.len() > 1, "the modules of {package} were missed");
        for (module, source) in modules {
            let describe = |(name, rule)| format!("in {package}, {} names {name}: {rule}", module.join("::"));
            found.extend(violations(package, &module, &source).into_iter().map(describe));
        }
    }
    assert!(found.is_empty(), "\n{}", found.join("\n"));
}

#[test]
fn only_the_simulator_depends_on_madsim() {
    let packages = include_str!("../../../Cargo.lock").split("[[package]]");
    let users = packages.filter(|package| package.contains("\n \"madsim\",")).map(|package| package.split('"').nth(1));
    assert_eq!(Vec::from_iter(users), [Some("quorate-sim")]);
}

fn names_at_fault(path: &str, text: &str) -> Vec<String> {
    let mut module: Name = path.split("::").map(str::to_owned).collect();
    let package = std::mem::replace(&mut module[0], "crate".to_owned());
    violations(&package, &module, &Source::parse(&module, text)).into_iter().map(|(name, _)| name).collect()
}

#[test]
fn each_kind_of_violation_is_caught() {
    for (module, text, expected) in [
        ("engine::leadership", "use openraft as raft;", "openraft"),
        ("engine", "fn f(_: ::openraft::Vote) {}", "openraft::Vote"),
        ("engine", "use tokio::{sync::Notify, time::sleep};", "tokio::time::sleep"),
        ("state", "use tokio::sync::Notify;", "tokio::sync::Notify"),
        ("state", "use std::net::TcpStream;", "std::net::TcpStream"),
        ("state", "use std::{fmt, fs};", "std::fs"),
        ("state", "use std::time::*; fn f() { Instant::now(); }", "Instant::now"),
        ("state", "fn f() { std::thread::spawn(g); }", "std::thread::spawn"),
        ("state", "use std::sync::{Arc, Mutex};", "std::sync::Mutex"),
        ("state", "async fn f() {}", "async"),
        ("state", "fn f() -> u64 { rand::random::<u64>() }", "rand::random"),
        ("state", "use std::collections::HashMap as Map;", "std::collections::HashMap"),
        ("state", "#[cfg(test)] mod tests {} struct S(HashSet<u8>);", "HashSet"),
    ] {
        assert_eq!(names_at_fault(module, text), [expected], "{text}");
    }
}

#[test]
fn what_keeps_to_the_rules_passes() {
    for (module, text) in [
        ("log::storage", "use super::url::Url; use std::{sync::Arc, time::Duration};"),
        ("state", "/// No HashMap.\nconst WHY: &str = \"async\"; // std::fs"),
        ("state", "#[cfg(test)] mod tests { use std::collections::HashMap; }"),
        ("engine::raft::types", "use {openraft::Raft, tokio::sync::oneshot}; pub(crate) fn f() {}"),
    ] {
        assert_eq!(names_at_fault(module, text), [""; 0], "{text}");
    }
}
