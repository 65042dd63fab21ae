//! `quorate grpc-proxy start`, in front of real members.

mod calls;
mod members;
mod namespace;
mod set_up;
mod watches;
