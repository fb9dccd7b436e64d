//! Computing, reading and saving, as actions and their results.

use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use bytes::Bytes;

use super::leader::Best;
use super::{Blueprint, Kit, Summary, Unit};
use crate::checkpoint::{Manifest, Record};
use crate::job::Job;
use crate::model::Pass;
use crate::protocol::{Brief, Chore, Era, Finding, Name, Outcome, Part, Tensors};
use crate::shard;
use crate::warm::Source;

pub enum Work {
    Shard(shard::Task),
    /// The number comes back with the result, which tells a late one from a wanted one.
    Member(u64, MemberWork),
    Leader(u64, LeaderWork),
    /// Does `model_dir` show a finished job: this one, or else the stored one with `sets`?
    SeeIfFinished {
        model_dir: String,
        job: Option<Box<Job>>,
        sets: Vec<String>,
    },
    /// Score the next checkpoint.
    Score {
        model_dir: String,
        data_root: Option<String>,
        after: Option<Name>,
    },
}

pub enum Done {
    Shard(shard::Done),
    Member(u64, Result<MemberDone, Outcome>),
    Leader(u64, Result<LeaderDone, Halt>),
    Finished(bool),
    Scored(Result<Scored>),
}

pub struct Scored {
    pub is_led: bool,
    /// Why the job failed, if its summary says so.
    pub failure: Option<Outcome>,
    /// The checkpoint, with its result unless it has gone.
    pub next: Option<(Name, Option<serde_json::Value>)>,
}

/// One batch's weights in the answers to a pull.
pub struct Pulled {
    /// One for each shard.
    pub answers: Arc<[Tensors]>,
    /// The frozen variables, which an earlier pull may have brought.
    pub frozen: Arc<Vec<f32>>,
    /// Which batch of the pull.
    pub position: usize,
}

pub enum MemberWork {
    Equip {
        brief: Box<Brief>,
        data_root: String,
    },
    /// `List` or `Survey`.
    Scan {
        chore: Chore,
        job: Box<Job>,
        data_root: String,
    },
    Read {
        kit: Arc<Kit>,
        steps: Range<u64>,
        lane: u32,
    },
    Compute {
        kit: Arc<Kit>,
        unit: Arc<Unit>,
        pulled: Pulled,
        step: u64,
        lane: u32,
    },
    ReadEval {
        kit: Arc<Kit>,
        batch: usize,
    },
    Evaluate {
        kit: Arc<Kit>,
        unit: Arc<Unit>,
        pulled: Pulled,
    },
}

pub enum MemberDone {
    Equipped(Arc<Kit>),
    Read(Vec<Arc<Unit>>),
    Computed(Computed),
    Found(Finding),
}

pub struct Computed {
    /// One for each shard.
    pub gradients: Vec<Tensors>,
    /// `None` for an empty lane.
    pub pass: Option<Pass>,
}

/// What a process knows when it sets out to lead.
#[derive(Clone)]
pub struct Opening {
    /// `None`: a new folder.
    pub model_dir: Option<String>,
    /// `None`: the job stored in `model_dir`.
    pub job: Option<Job>,
    /// Set when taking over: `model_dir` must hold this job.
    pub job_id: Option<String>,
    /// Where this process has the data, if it was told.
    pub data_root: Option<String>,
    pub has_data: bool,
    /// The same for all leaders of one running cluster.
    pub cluster: String,
}

pub struct Opened {
    pub model_dir: String,
    pub data_root: String,
    pub job_id: String,
    pub job: Job,
    /// `None` at a job's first start.
    pub stored: Option<Arc<Blueprint>>,
    /// The source of a warm start that is still to be made.
    pub source: Option<Box<Source>>,
    pub finished: bool,
}

/// All but `Open` and `Claim` use the folder and the generation of the term's claim.
pub enum LeaderWork {
    /// Changes nothing.
    Open(Box<Opening>),
    Claim {
        model_dir: String,
        record: Box<Record>,
        source: Option<Box<Source>>,
        is_new: bool,
        /// A worker that cannot take over can still work.
        is_takeover: bool,
        cluster: String,
    },
    FindCheckpoint {
        skip: Vec<Name>,
    },
    ReadPart {
        shard: usize,
        era: Era,
        part: Part,
    },
    WritePart {
        shard: usize,
        part: Part,
        bytes: Bytes,
    },
    Commit {
        manifest: Arc<Manifest>,
        keep: usize,
        best: Option<Name>,
    },
    Summarise {
        summary: Box<Summary>,
        manifest: Option<Arc<Manifest>>,
        best: Option<Box<Best>>,
    },
}

pub enum LeaderDone {
    Opened(Box<Opened>),
    Claimed {
        generation: u64,
        nonce: String,
    },
    Checkpoint(Option<Arc<Manifest>>),
    PartRead {
        shard: usize,
        era: Era,
        file: String,
        bytes: Bytes,
    },
    PartDamaged {
        era: Era,
        message: String,
    },
    PartWritten {
        shard: usize,
        file: String,
    },
    Committed(Arc<Manifest>),
    Summarised(serde_json::Value),
}

/// Why a term cannot go on.
pub enum Halt {
    /// Someone else leads, or should.
    Resign(String),
    Fail(Outcome),
}

impl From<Outcome> for Halt {
    fn from(outcome: Outcome) -> Self {
        Self::Fail(outcome)
    }
}
