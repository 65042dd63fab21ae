//! A table of the served gRPC methods, for the code that treats them all alike.

use prost::Name;
use quorate_state::methods;
use quorate_state::methods::{Method, each_method};

/// Whether a method is unary, streams its responses (`Replies`), or streams both ways (`Duplex`).
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum CallKind {
    Unary,
    Replies,
    Duplex,
}

/// One entry in the table of served methods.
pub struct Listing {
    pub path: &'static str,
    pub shape: CallKind,
    /// Returns the full schema name of the request message. `response` does so for the response message.
    pub request: fn() -> String,
    pub response: fn() -> String,
}

impl Listing {
    /// Whether the method streams responses as things happen, for as long as the client stays.
    pub fn is_open_ended(&self) -> bool {
        match self.shape {
            CallKind::Unary => false,
            CallKind::Replies => [methods::OBSERVE.path, methods::LOGS.path].contains(&self.path),
            CallKind::Duplex => true,
        }
    }

    const fn of<In: Name, Out: Name>(method: &Method<In, Out>, shape: CallKind) -> Self {
        Self { path: method.path, shape, request: In::full_name, response: Out::full_name }
    }
}

macro_rules! shape {
    (unary) => {
        CallKind::Unary
    };
    (replies) => {
        CallKind::Replies
    };
    (duplex) => {
        CallKind::Duplex
    };
}

macro_rules! list {
    ($($shape:ident $name:ident $path:literal $service:ident.$function:ident($request:ty) -> $response:ty;)*) => {
        pub static METHODS: &[Listing] = &[$(Listing::of(&methods::$name, shape!($shape))),*];
    };
}
each_method!(list);

/// Returns a method's index in `METHODS`. The busiest come first, so a linear search is as quick as a hash.
pub fn position(path: &str) -> Option<usize> {
    METHODS.iter().position(|method| method.path == path)
}
