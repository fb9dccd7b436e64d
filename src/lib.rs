//! A distributed trainer for CPU clusters. `docs/architecture.md` has the map.

mod checkpoint;
mod cli;
mod cluster;
mod control;
mod data;
mod export;
mod job;
mod kernels;
mod model;
mod optim;
mod pictures;
mod plan;
mod protocol;
mod report;
mod role;
mod rpc;
mod shard;
mod storage;
mod warm;

pub use cli::main;

/// Tensors are allocated and freed at every step; the system allocator would map them anew.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;
