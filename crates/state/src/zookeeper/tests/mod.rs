//! Tests of what neither the simulator nor the comparison with ZooKeeper covers.

mod codec;
mod names;
mod state;
