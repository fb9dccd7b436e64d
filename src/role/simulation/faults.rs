//! The faults that a seed deals.

use std::time::Duration;

use super::scenario::Shape;
use super::world::{Occurrence, World};
use crate::control::Event;
use crate::storage::Storage;

const MAX_FAULTS: u64 = 8;

pub fn schedule(world: &mut World) {
    world.network.is_rough = true;
    world.only_leader_sees_disk = world.rng.below(4) == 0;
    let mut at = Duration::ZERO;
    for _ in 0..1 + world.rng.below(MAX_FAULTS) {
        // Faults in quick succession land inside recoveries.
        let longest = [100, 800, 2000][world.rng.below(3) as usize];
        at += world.millis(longest);
        world.after(at, Occurrence::Fault);
    }
}

impl World {
    /// Returns whether the fault found something to hit.
    pub fn strike(&mut self) -> bool {
        let slots = self.processes.len() as u64;
        let (slot, other) = (
            self.rng.below(slots) as usize,
            self.rng.below(slots) as usize,
        );
        let Some(life) = self.life(slot) else {
            return false;
        };
        let everyone: Vec<_> = (0..slots as usize)
            .filter_map(|slot| self.life(slot))
            .collect();
        let longest = [50, 1500, 6000][self.rng.below(3) as usize];
        let (time, kind) = (self.millis(longest), self.rng.below(15));
        let name = self.processes[slot].settings.me.identity;
        let now = self.now;
        let note = |what: &str| tracing::info!("{now:?} FAULT {what} ({name}, {time:?})");
        match kind {
            0..=2 => {
                note("kill");
                self.kill(life);
                self.after(time, Occurrence::Start(slot));
            }
            3 if self.is_dispensable(slot) => {
                note("kill for good");
                self.kill(life);
                self.processes[slot].is_retired = true;
            }
            3 | 4 => {
                note("freeze");
                self.freeze(slot, time);
            }
            5 | 6 => {
                note(&format!(
                    "partition from {}",
                    self.processes[other].settings.me.identity
                ));
                self.network.partition(slot, other, now + time);
            }
            7 => {
                note("reset a stream");
                let ends = self.network.ends_in(life);
                let Some(&end) = ends.iter().rev().nth(self.rng.below(3) as usize) else {
                    return false;
                };
                self.reset(end);
            }
            8 => {
                note("SIGTERM");
                self.after(Duration::ZERO, Occurrence::Event(life, Event::Terminate));
            }
            9 => {
                note("SIGTERM to all");
                for life in everyone {
                    let delay = self.millis(30);
                    self.after(delay, Occurrence::Event(life, Event::Terminate));
                }
            }
            10 => {
                note("block the next read");
                self.processes[slot].read_delay = time * 2;
            }
            11 => {
                note("slow the next use of the disk");
                self.processes[slot].disk_delay = time;
            }
            14 => {
                note("restart it while another sleeps, and then cannot hear of the new era");
                self.kill(life);
                self.after(Duration::ZERO, Occurrence::Start(slot));
                self.freeze(other, Duration::from_millis(600));
                self.network
                    .partition(other, 0, now + Duration::from_secs(2));
            }
            _ => {
                note("kill all, and resume on another cluster");
                // No other checkpoint could stand in for the best.
                if kind == 13 && !self.job.evaluate.keep_best {
                    self.damage_a_checkpoint();
                }
                self.replace_cluster();
            }
        }
        true
    }

    fn freeze(&mut self, slot: usize, time: Duration) {
        let thaw = &mut self.processes[slot].frozen_until;
        *thaw = (self.now + time).max(*thaw);
    }

    pub fn replace_cluster(&mut self) {
        let everyone: Vec<_> = (0..self.processes.len())
            .filter_map(|slot| self.life(slot))
            .collect();
        everyone.into_iter().for_each(|life| self.kill(life));
        let shape = Shape::draw(&mut self.rng);
        self.start_cluster(shape);
    }

    /// Whether the job can end without this process, which may be the leader.
    fn is_dispensable(&self, slot: usize) -> bool {
        let settings = &self.processes[slot].settings;
        let others = self
            .processes
            .iter()
            .filter(|process| process.settings.me != settings.me);
        let has_heir = others.into_iter().any(|process| {
            let heir = &process.settings;
            !process.is_retired && heir.join.is_none() && heir.works(&self.job)
        });
        let can_be_succeeded =
            !settings.is_chief || (!self.only_leader_sees_disk && self.has_trained);
        !settings.hosts_shard && has_heir && can_be_succeeded
    }

    fn damage_a_checkpoint(&mut self) {
        let files = self.disk.list("checkpoints/").unwrap();
        if let Some(file) = files.iter().rev().nth(self.rng.below(3) as usize) {
            tracing::info!("FAULT damage {}", file.name);
            self.disk.put(&file.name, b"damaged").unwrap();
        }
    }
}
