//! Tests of the real binary in real processes, as a user would run it.

mod harness;

mod export;
mod faults;
mod launch;
mod monitored_loop;
mod optimizers;
mod roles;
mod showcase;
mod strays;
