//! Tests of the real binary in real processes, as a user would run it.

mod harness;

mod changes;
mod check;
mod export;
mod faults;
mod first_model;
mod follow;
mod formats;
mod images;
mod launch;
mod messages;
mod modes;
mod monitored_loop;
mod monitoring;
mod mounts;
mod newcomer;
mod optimizers;
mod page;
mod pytorch;
mod readers;
mod released;
mod restarts;
mod roles;
mod s3;
mod scores;
mod security;
mod serve;
mod showcase;
mod strays;
mod tables;
mod terminal;
mod warm_start;
