//! A distributed trainer for CPU clusters. `docs/architecture.md` has the map.

mod checkpoint;
mod cli;
mod cluster;
mod data;
mod job;
mod kernels;
mod model;
mod optim;
mod plan;
mod protocol;
mod rpc;
mod shard;
mod storage;
