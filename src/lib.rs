//! A distributed trainer for CPU clusters. `docs/architecture.md` has the map.

mod cli;
mod cluster;
mod data;
mod distributed;
mod engine;
mod export;
mod init;
mod job;
mod kernels;
mod model;
mod optim;
mod report;
mod runtime;
mod serve;
mod storage;
mod warm_start;
mod worker;

pub use cli::main;

/// Tensors are allocated and freed at every step; the system allocator would map them anew.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;
