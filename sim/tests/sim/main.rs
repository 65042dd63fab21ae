//! The simulator's tests: a fixed set of seeds, scripted scenarios for the safety rules, and proof that
//! the checkers can fail.

mod alarms;
mod auth;
mod backup;
mod checkers;
mod consul;
mod datacenters;
mod discovery;
mod embed;
mod keys;
mod leadership;
mod leases;
mod locks;
mod membership;
mod peers;
mod repair;
mod seeds;
mod services;
mod storage;
mod support;
mod zookeeper;
