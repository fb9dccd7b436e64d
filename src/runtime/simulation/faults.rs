//! The faults that a seed deals.

use std::time::Duration;

use anyhow::{Result, ensure};

use super::scenario::Shape;
use super::world::{Incarnation, Scheduled, World};
use crate::distributed::control::Event;
use crate::storage::Storage;

const MAX_FAULTS: u64 = 8;
/// Longer than most jobs take, and shorter than anyone waits for a peer.
const LONG_FREEZE: Duration = Duration::from_secs(9);

#[derive(Clone, Copy, PartialEq)]
pub enum Fault {
    Any,
    /// SIGTERM to all, during which a worker is killed. Alone, it must cost no step.
    KillWhileStopping,
}

pub fn schedule(world: &mut World, fault: Fault) {
    if fault != Fault::Any {
        let at = Duration::from_millis(800) + world.millis(1500);
        return world.after(at, Scheduled::Fault(fault));
    }
    world.network.is_rough = true;
    let sharing = world.rng.below(4);
    (world.only_leader_sees_disk, world.all_have_job) = (sharing == 0, sharing == 1);
    let mut at = Duration::ZERO;
    for _ in 0..1 + world.rng.below(MAX_FAULTS) {
        // Faults in quick succession land inside recoveries.
        let longest = [100, 800, 2000][world.rng.below(3) as usize];
        at += world.millis(longest);
        world.after(at, Scheduled::Fault(fault));
    }
}

impl World {
    /// Returns whether the fault found something to hit.
    pub fn strike(&mut self, fault: Fault) -> Result<bool> {
        let slots = self.slots.len() as u64;
        let (slot, other) = (
            self.rng.below(slots) as usize,
            self.rng.below(slots) as usize,
        );
        let Some(incarnation) = self.incarnation(slot) else {
            return Ok(false);
        };
        let everyone: Vec<_> = (0..slots as usize)
            .filter_map(|slot| self.incarnation(slot))
            .collect();
        let longest = [50, 1500, 6000][self.rng.below(3) as usize];
        let (time, kind) = (self.millis(longest), self.rng.below(22));
        let name = self.slots[slot].settings.me.identity();
        let now = self.now;
        let note = |what: &str| tracing::info!("{now:?} FAULT {what} ({name}, {time:?})");
        let is_worker = self.slots[slot].settings.works(&self.job);
        match kind {
            _ if fault == Fault::KillWhileStopping => {
                if !self.is_dispensable(slot) {
                    return Ok(false);
                }
                note("SIGTERM to all, and a kill");
                // A sync step is shown once the shards hold its lanes, which a successor cannot know.
                self.owed_steps = self
                    .shown_step
                    .saturating_sub(self.job.train.is_sync().into());
                self.kill_while_stopping(incarnation, everyone);
            }
            0..=2 => {
                note("kill");
                self.kill(incarnation);
                self.after(time, Scheduled::Start(slot));
            }
            3 if self.is_dispensable(slot) => {
                note("kill for good");
                self.kill(incarnation);
                self.slots[slot].is_retired = true;
            }
            3 | 4 => {
                note("freeze");
                self.freeze(slot, time);
            }
            5 | 6 => {
                note(&format!(
                    "partition from {}",
                    self.slots[other].settings.me.identity()
                ));
                self.network.partition(slot, other, now + time);
            }
            7 => {
                note("reset a stream");
                let ends = self.network.ends_in(incarnation);
                let Some(&end) = ends.iter().rev().nth(self.rng.below(3) as usize) else {
                    return Ok(false);
                };
                self.reset(end);
            }
            8 => {
                note("SIGTERM");
                self.after(
                    Duration::ZERO,
                    Scheduled::Event(incarnation, Event::Terminate),
                );
            }
            9 => {
                note("SIGTERM to all");
                self.terminate(everyone, Duration::ZERO);
            }
            10 => {
                note("block the next read");
                self.slots[slot].read_delay = time * 2;
            }
            11 => {
                note("slow the next use of the disk");
                self.slots[slot].disk_delay = time;
            }
            14 => {
                note("restart a shard while a worker sleeps, and then cannot hear of the new era");
                let Some((host, other)) = self.shard_and_worker() else {
                    return Ok(false);
                };
                self.kill(host);
                self.after(Duration::ZERO, Scheduled::Start(host.slot));
                self.freeze(other, Duration::from_millis(600));
                self.network
                    .partition(other, 0, now + Duration::from_secs(2));
            }
            15 => {
                note("SIGTERM to all, and a kill");
                self.kill_while_stopping(incarnation, everyone);
            }
            16 if is_worker && self.is_dispensable(slot) => {
                note("its steps hang");
                (self.slots[slot].hangs, self.slots[slot].is_retired) = (true, true);
            }
            16 => {
                note("slow the next step of every worker");
                (self.slots.iter_mut()).for_each(|state| state.step_delay = time);
            }
            17 if self.is_dispensable(slot) => {
                note("freeze until the job is likely over");
                self.freeze(slot, LONG_FREEZE);
                self.slots[slot].is_retired = true;
            }
            17 | 18 => {
                note("kill all, and start them again");
                if let Some(leader) = self.incarnation(0).filter(|_| self.is_dispensable(0)) {
                    note("but not the first leader");
                    self.kill(leader);
                    self.slots[0].is_retired = true;
                }
                for incarnation in everyone {
                    self.after(Duration::ZERO, Scheduled::Kill(incarnation));
                }
            }
            19 => {
                note("start a cluster with the same addresses on another network");
                return self.start_twin();
            }
            20 => {
                // With decisions, the last evaluation of the shorter job would change the bits.
                let may_shorten = !self.job.evaluate.decides() && !self.job.follows();
                let leader = self.incarnation(0).filter(|_| may_shorten);
                let Some(leader) = leader.filter(|_| !self.all_have_job) else {
                    return Ok(false);
                };
                note("restart the first leader with one epoch");
                self.kill(leader);
                self.slots[0].settings.job = Some(self.job.with_sets(&["train.epochs=1".into()])?);
                self.is_shortened = true;
                self.after(time, Scheduled::Start(0));
            }
            21 => {
                note("SIGTERM to all, while a worker's push cannot reach one shard");
                let Some((host, worker)) = self.shard_and_worker() else {
                    return Ok(false);
                };
                (self.network).partition(worker, host.slot, now + Duration::from_millis(200));
                self.terminate(everyone, Duration::from_millis(150));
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
        Ok(true)
    }

    /// A running process that hosts a shard, and the slot of another that works and is not the first leader.
    fn shard_and_worker(&mut self) -> Option<(Incarnation, usize)> {
        let (count, first) = (self.slots.len(), self.rng.below(64) as usize);
        let mut slots = (0..count).map(|offset| (first + offset) % count);
        let host = (slots.clone()).find(|&slot| self.slots[slot].settings.hosts_shard)?;
        let is_follower = |slot: usize| slot != 0 && self.slots[slot].settings.works(&self.job);
        let worker = slots.find(|&slot| slot != host && is_follower(slot))?;
        Some((self.incarnation(host)?, worker))
    }

    fn terminate(&mut self, everyone: Vec<Incarnation>, after: Duration) {
        for incarnation in everyone {
            let delay = after + self.millis(30);
            self.after(delay, Scheduled::Event(incarnation, Event::Terminate));
        }
    }

    fn kill_while_stopping(&mut self, victim: Incarnation, everyone: Vec<Incarnation>) {
        self.terminate(everyone, Duration::ZERO);
        let delay = self.millis(60);
        self.after(delay, Scheduled::Kill(victim));
    }

    /// It runs to its end while this cluster stands still, and must not get a claim.
    fn start_twin(&mut self) -> Result<bool> {
        let Some((generation, _, true)) = self.model_dir().latest_claim()? else {
            return Ok(false);
        };
        let (seed, disk) = (self.rng.next_u64(), self.disk.clone());
        let ending = World::new(seed, &self.job, &self.data_root, self.shape, disk).run();
        ensure!(
            self.model_dir().last_generation()? == Some(generation)
                && ending
                    .as_ref()
                    .is_err_and(|error| error.to_string().contains(" exited with ")),
            "a second cluster was not turned away: {ending:?}"
        );
        Ok(true)
    }

    fn freeze(&mut self, slot: usize, time: Duration) {
        let thaw = &mut self.slots[slot].frozen_until;
        *thaw = (self.now + time).max(*thaw);
    }

    pub fn replace_cluster(&mut self) {
        let everyone: Vec<_> = (0..self.slots.len())
            .filter_map(|slot| self.incarnation(slot))
            .collect();
        everyone
            .into_iter()
            .for_each(|incarnation| self.kill(incarnation));
        let shape = Shape::draw(&mut self.rng);
        self.start_cluster(shape);
    }

    /// Whether the job can end without this process, which may be the leader.
    fn is_dispensable(&self, slot: usize) -> bool {
        let settings = &self.slots[slot].settings;
        let others = self
            .slots
            .iter()
            .filter(|state| state.settings.me != settings.me);
        let has_heir = others.into_iter().any(|state| {
            let heir = &state.settings;
            !state.is_retired && heir.join.is_none() && heir.works(&self.job)
        });
        let can_be_succeeded = !settings.is_chief
            || self.all_have_job
            || (!self.only_leader_sees_disk && self.shown_step > 0);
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
