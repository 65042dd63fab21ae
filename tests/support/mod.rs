//! Runs real `quorate` processes on loopback.
//!
//! The machine may be heavily loaded, so tests wait for conditions and never assert that something was quick.

#![allow(dead_code, reason = "each test binary uses its own part of the harness")]

pub mod backups;
pub mod cluster;
pub mod connection;
pub mod consul;
pub mod files;
pub mod http;
pub mod json;
pub mod logins;
pub mod network;
pub mod ports;
pub mod process;
pub mod proxy;
pub mod requests;
pub mod services;
pub mod wait;
pub mod writers;
pub mod zookeeper;
