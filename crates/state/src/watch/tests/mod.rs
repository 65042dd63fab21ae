mod client;
mod guarantees;
mod matcher;
mod stories;
