//! Tests of the real binary in real processes, as a user would run it.

mod harness;

mod export;
mod optimizers;
mod roles;
