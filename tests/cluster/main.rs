//! Tests of the real binary in real processes, as a user would run it.

mod harness;

mod changes;
mod export;
mod faults;
mod formats;
mod images;
mod launch;
mod messages;
mod modes;
mod monitored_loop;
mod monitoring;
mod newcomer;
mod optimizers;
mod roles;
mod security;
mod showcase;
mod strays;
mod tables;
mod warm_start;
