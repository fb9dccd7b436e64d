//! Computing, reading and saving, as actions and their results.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;

use super::leader::Best;
use super::{Computed, Minibatch, Pulled, ResolvedJob, Summary, Workload};
use crate::distributed::checkpoint::Manifest;
use crate::distributed::follow::Decision;
use crate::distributed::protocol::{
    Blob, CheckpointId, Era, JobAssignment, ListedFile, Members, Message, Outcome, Part, Peer,
    Segment, Watch,
};
use crate::distributed::ps;
use crate::job::{DataRoot, Job};

pub enum Work {
    Shard(ps::ShardWork),
    /// The number comes back with the result, which tells a late one from a wanted one.
    Worker(u64, WorkerWork),
    Leader(u64, LeaderWork),
    /// Does `model_dir` show a finished job: this one, or else the stored one with `sets`?
    SeeIfFinished {
        model_dir: String,
        job: Option<Box<Job>>,
        sets: Vec<String>,
        data_root: Option<DataRoot>,
        /// A process that has not seen the job run may have been started to repair its model, or
        /// for new files.
        is_newcomer: bool,
    },
    /// Score the next checkpoint.
    Score {
        model_dir: String,
        data_root: Option<DataRoot>,
        after: Option<CheckpointId>,
    },
}

pub enum Done {
    Shard(ps::Done),
    Worker(u64, Result<WorkerDone, Outcome>),
    Leader(u64, Result<LeaderDone, Halt>),
    Finished(bool),
    Scored(Result<Scored, Outcome>),
}

pub struct Scored {
    pub is_led: bool,
    /// Why the job failed, if its summary says so.
    pub failure: Option<Outcome>,
    /// The checkpoint, with its result unless it has gone.
    pub next: Option<(CheckpointId, Option<serde_json::Value>)>,
}

pub enum WorkerWork {
    ListFiles(JobAssignment),
    SurveyFile(JobAssignment, String),
    SurveyFirstFile(JobAssignment, ListedFile),
    /// Before the job has a survey there is no workload, and nothing to survey.
    Watch(JobAssignment, Option<Arc<dyn Workload>>, Watch),
    DescribeModel(JobAssignment),
    FirstValues(JobAssignment),
    /// Checks this machine's data against the survey, and builds the model.
    Prepare(JobAssignment),
    Read {
        workload: Arc<dyn Workload>,
        segment: Option<Arc<Segment>>,
        steps: Range<u64>,
        lane: u32,
    },
    Compute {
        input: Arc<dyn Minibatch>,
        pulled: Pulled,
        step: u64,
        lane: u32,
        /// The job counts on this process to answer, or to push and pull, meanwhile.
        needs_free_loop: bool,
    },
    ReadEval(Arc<dyn Workload>, usize),
    Evaluate(Arc<dyn Minibatch>, Pulled),
}

pub enum WorkerDone {
    Prepared(Arc<dyn Workload>),
    Read(Vec<Arc<dyn Minibatch>>),
    Computed(Computed),
    /// What an auxiliary task gives.
    Found(Blob),
}

/// What a process knows when it sets out to lead.
#[derive(Clone)]
pub struct Opening {
    /// `None`: a new folder.
    pub model_dir: Option<String>,
    /// `None`: the job stored in `model_dir`.
    pub job: Option<Job>,
    /// `--set`, for the stored job.
    pub sets: Vec<String>,
    /// A worker that cannot take over can still work.
    pub is_takeover: bool,
    /// If set, `model_dir` must hold this job.
    pub job_id: Option<String>,
    /// Whether a new job may begin in `model_dir`, if nothing was trained there.
    pub may_begin: bool,
    /// Whether the shards are in a job, which may have steps that no checkpoint has yet.
    pub is_running: Option<bool>,
    /// Where this process has the data, if it was told.
    pub data_root: Option<DataRoot>,
    pub has_data: bool,
    /// The same for all leaders of one running cluster.
    pub cluster: String,
}

#[derive(Clone)]
pub struct Opened {
    pub model_dir: String,
    pub data_root: DataRoot,
    pub job_id: String,
    pub job: Job,
    pub is_new: bool,
    /// Empty for a new job, unless that replays another.
    pub survey: Blob,
    /// `None` until the model is described.
    pub resolved: Option<Arc<ResolvedJob>>,
    pub finished: bool,
    /// All this holds only while no other leader has come or finished.
    pub found: LastLeader,
}

/// What `model_dir` shows of its last leader.
#[derive(Clone, Copy, PartialEq)]
pub struct LastLeader {
    pub generation: Option<u64>,
    pub has_finished: bool,
}

pub struct Claiming {
    pub opened: Opened,
    pub resolved: Arc<ResolvedJob>,
    pub is_takeover: bool,
    pub cluster: String,
    pub me: Peer,
    pub incarnation: u64,
    /// The processes that are known to be of this cluster.
    pub members: Members,
}

/// Those before `Claim` change nothing, and those after it use the claim's folder and generation.
pub enum LeaderWork {
    Open(Box<Opening>),
    MergeSurveys(Box<Job>, Vec<Blob>),
    /// From the job, its survey and its model's description.
    Resolve(JobAssignment),
    Claim(Box<Claiming>),
    FindCheckpoint {
        skip: Vec<CheckpointId>,
        /// A worker's, after `NeedsFirstValues`.
        first_values: Option<Blob>,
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
    /// Stores them from this number on. With none, it reads what an earlier leader has added.
    Decide(usize, Vec<Decision>),
    FindHeldSteps,
    /// Makes room for the next checkpoint. None may be under way.
    Prune {
        keep: usize,
    },
    Commit {
        manifest: Arc<Manifest>,
        keep: usize,
        best: Option<CheckpointId>,
    },
    Summarise {
        summary: Box<Summary>,
        manifest: Option<Arc<Manifest>>,
        best: Option<Box<Best>>,
        /// The parts of an unfinished checkpoint must then stay.
        is_committing: bool,
    },
}

pub enum LeaderDone {
    Opened(Box<Opened>),
    /// `model_dir` has a job of this id, but no step of it. The shards must say whether it runs.
    Untrained(String),
    Merged(Blob),
    /// The followed files make no survey yet: for this reason, or since they have no rows.
    NotMerged(Option<String>),
    /// The model and a warm start may have filled in keys of the job.
    Resolved(Arc<ResolvedJob>),
    Claimed {
        generation: u64,
        /// An era of an earlier generation is of a job that this one has replaced.
        first_generation: u64,
        nonce: String,
        /// On the followed files.
        decisions: Vec<Decision>,
    },
    /// What `model_dir` has from that number on, which another leader may have written.
    Decided(usize, Vec<Decision>),
    /// Every kept checkpoint holds the steps before this one.
    HeldSteps(u64),
    Checkpoint {
        latest: Option<Arc<Manifest>>,
        /// It is marked as the job's best.
        is_best: bool,
    },
    /// There is none, and only the model's own code knows how it begins.
    NeedsFirstValues,
    /// A part has been read or written for this shard.
    ForShard(usize, Box<Message>),
    PartDamaged {
        era: Era,
        message: String,
    },
    /// `model_dir` is lost, so the work was not done. All later work goes to this folder.
    Moved {
        path: String,
        cause: String,
    },
    Pruned,
    Committed(Arc<Manifest>),
    /// Not committed, since parts that it would share with earlier checkpoints are lost.
    ChainLost,
    Summarised(serde_json::Value),
    /// Unlike other failures, this one ends the wait for the summary.
    NotSummarised(Outcome),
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

impl JobAssignment {
    pub fn root(&self) -> DataRoot {
        DataRoot {
            folder: self.data_root.clone().into(),
            is_explicit: self.data_root_is_explicit,
        }
    }
}
