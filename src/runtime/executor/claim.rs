//! Taking `model_dir` for a term, and from whom it may be taken.

use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result, bail, ensure};
use parking_lot::RwLock;
use tracing::warn;

use super::Executor;
use super::leader::failing;
use crate::distributed::checkpoint::{CheckpointId, Claim, ModelDir};
use crate::distributed::control::{Claiming, Halt, LastLeader, LeaderDone, saved_best};
use crate::distributed::protocol::{Code, Members, Outcome};
use crate::model::Record;
use crate::report::is_of_curves;
use crate::storage::LockGuard;

/// A term's claim on `model_dir`.
pub struct ClaimedDir {
    pub term: u64,
    claimed: ModelDir,
    /// Where the last checkpoint goes if the claimed folder is lost.
    refuge: OnceLock<ModelDir>,
    pub generation: u64,
    pub record: Record,
    /// Shared while a part is written, which would fail if its checkpoint were deleted meanwhile.
    pub parts: RwLock<()>,
    nonce: String,
    _hold: LockGuard,
}

pub fn superseded() -> Halt {
    Halt::Resign("model_dir has a later claim".into())
}

impl ClaimedDir {
    pub fn model_dir(&self) -> &ModelDir {
        self.refuge.get().unwrap_or(&self.claimed)
    }

    /// Whether the claim is still there. If not, writing on would leave checkpoints without a job,
    /// or among those of another.
    pub fn is_in_place(&self) -> Result<bool, Halt> {
        if self.refuge.get().is_some() {
            return Ok(true);
        }
        let last = self.claimed.last_generation();
        if last.map_err(failing(Code::Failed))? > Some(self.generation) {
            return Err(superseded());
        }
        Ok(self.claimed.has_claim(self.generation, &self.nonce))
    }

    /// `delete` gets the end of this leader's checkpoints. The job goes on if it fails.
    pub fn make_room(&self, delete: impl FnOnce(CheckpointId) -> Result<()>) {
        let _alone = self.parts.write();
        warn_if_kept(delete(CheckpointId::after(self.generation)));
    }
}

fn warn_if_kept(deleted: Result<()>) {
    if let Err(error) = deleted {
        warn!("files that are no longer needed were not deleted: {error:#}");
    }
}

impl Executor {
    /// The shards still hold the whole job, so if it is about to be saved, a folder beside the lost
    /// one takes it. Shards find no claim there, and send their parts through the leader.
    pub(super) fn lose_claim(&self, lost: &ClaimedDir, is_saving: bool) -> Result<LeaderDone> {
        let place = lost.claimed.describe();
        let cause = format!("{place} was deleted or replaced while the job ran, or cannot be read");
        let advice = || format!("{cause}; put it back and start the job again");
        ensure!(is_saving, advice());
        let path = format!("{}.rescued-{:.8}", place.trim_end_matches('/'), lost.nonce);
        let refuge = self.model_dir(&path);
        refuge.put_record(&lost.record).with_context(advice)?;
        lost.refuge.get_or_init(|| refuge);
        Ok(LeaderDone::Moved { path, cause })
    }

    pub(super) fn claim(&self, term: u64, claiming: &Claiming) -> Result<LeaderDone, Halt> {
        let Claiming {
            opened,
            resolved,
            members,
            ..
        } = claiming;
        let (model_dir, bad_input) = (self.model_dir(&opened.model_dir), failing(Code::BadInput));
        let survey = opened.survey.parse().map_err(&bad_input)?;
        let model = resolved.model.parse().map_err(&bad_input)?;
        let (id, data_root) = (opened.job_id.clone(), opened.data_root.clone());
        let mut record = Record::new(id, resolved.job.clone(), survey, model, data_root);
        let claim = Claim {
            leader: format!("process {}", std::process::id()),
            cluster: claiming.cluster.clone(),
            member: claiming.me.to_string(),
            incarnation: claiming.incarnation,
            nonce: self.random_name(),
        };
        let latest = model_dir.latest_claim().map_err(&bad_input)?;
        let holder = latest.filter(|(.., is_locked)| *is_locked);
        if let Some((_, holder, _)) = &holder {
            yield_to_stranger(&model_dir, holder, &claim, members)?;
        }
        let stored = model_dir.record().map_err(&bad_input)?;
        let replaces = opened.is_new && stored.is_some();
        if last_leader(&model_dir).map_err(&bad_input)? != opened.found
            || (replaces && !model_dir.is_untrained().map_err(&bad_input)?)
        {
            let reason = "another process has led the job in model_dir meanwhile";
            return Err(Halt::Resign(reason.into()));
        }
        // A killed leader may have left no room even for a claim.
        let claimed = model_dir.claim(&claim).or_else(|error| {
            let last = opened.found.generation.filter(|_| holder.is_none());
            last.map(|last| model_dir.remove_leftovers(last))
                .and_then(Result::ok)
                .ok_or(error)?;
            model_dir.claim(&claim)
        });
        let (generation, hold) = claimed.map_err(&bad_input)?;
        // Two jobs may have passed the checks above at the same moment. The later one yields.
        if let Some(rival) = model_dir.locked_claim(generation - 1).map_err(&bad_input)? {
            yield_to_stranger(&model_dir, &rival, &claim, members)?;
        }
        warn_if_kept(model_dir.remove_leftovers(generation - 1));
        record.first_generation = match &stored {
            Some(_) if replaces => generation,
            stored => stored.as_ref().map_or(0, |stored| stored.first_generation),
        };
        let first_generation = record.first_generation;
        let write = || {
            if replaces {
                model_dir.remove_files(is_of_curves)?;
                model_dir.mark_best(None)?;
                model_dir.prune(CheckpointId::after(generation), 0)?;
            }
            if record.job.evaluate.keep_best && model_dir.best()?.is_none() {
                keep_best(&model_dir)?;
            }
            let decisions = self.first_decisions(&model_dir, &record, opened.is_new)?;
            model_dir.remove_summary()?;
            if stored.as_ref() != Some(&record) {
                model_dir.put_record(&record)?;
            }
            Ok(decisions)
        };
        let decisions = write().map_err(&bad_input)?;
        let mut claimed = self.claimed.lock();
        if claimed.as_ref().is_none_or(|claimed| claimed.term < term) {
            *claimed = Some(Arc::new(ClaimedDir {
                term,
                claimed: model_dir,
                refuge: OnceLock::new(),
                generation,
                record,
                parts: RwLock::default(),
                nonce: claim.nonce.clone(),
                _hold: hold,
            }));
        }
        let nonce = claim.nonce;
        Ok(LeaderDone::Claimed {
            generation,
            first_generation,
            nonce,
            decisions,
        })
    }
}

/// Pruning spares only what `best.json` names, which a run without `keep_best` may have deleted.
fn keep_best(model_dir: &ModelDir) -> Result<()> {
    let best = model_dir
        .latest(&[])?
        .and_then(|latest| saved_best(&latest.hooks));
    match best {
        Some(name) if model_dir.checkpoints()?.contains(&name) => model_dir.mark_best(best),
        _ => Ok(()),
    }
}

pub fn last_leader(model_dir: &ModelDir) -> Result<LastLeader> {
    Ok(LastLeader {
        has_finished: model_dir.final_step()?.is_some(),
        generation: model_dir.last_generation()?,
    })
}

fn in_use(model_dir: &ModelDir, claim: &Claim) -> String {
    format!(
        "{} is in use by another job, led by {}; stop that job, or choose another --model_dir",
        model_dir.describe(),
        claim.leader
    )
}

/// What can be told before any shard has answered.
pub fn refuse_other_cluster(model_dir: &ModelDir, cluster: &str) -> Result<()> {
    match model_dir.latest_claim()? {
        Some((_, claim, true)) if claim.cluster != cluster => bail!(in_use(model_dir, &claim)),
        _ => Ok(()),
    }
}

/// A frozen leader still holds its claim, and may be superseded if it is known to be of our cluster.
/// Equal addresses do not show that, since two containers may have them.
fn yield_to_stranger(
    model_dir: &ModelDir,
    holder: &Claim,
    ours: &Claim,
    members: &Members,
) -> Result<(), Halt> {
    let (is_alike, message) = (holder.cluster == ours.cluster, in_use(model_dir, holder));
    if is_alike && members.iter().any(|member| member == holder.incarnation) {
        Ok(())
    } else if is_alike && holder.member != ours.member {
        // It may be ours, and frozen since before the rest of us were started.
        Err(Halt::Resign(message))
    } else {
        Err(Outcome::new(Code::BadInput, message).into())
    }
}
