//! What neither the simulator nor the comparison with ZooKeeper reaches.

mod codec;
mod names;
mod state;
