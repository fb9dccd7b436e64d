//! The rules of push and pull on one loaded shard. They are why a step counts once.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Result, ensure};
use tracing::debug;

use super::flaw::{self, Flaw};
use super::update::{self, Update};
use super::{Output, ShardWork, Store};
use crate::cluster::memory_bytes;
use crate::distributed::protocol::{
    Answer, Empty, Era, Ledger, LinkId, Load, Message, PartialSteps, Push, Reply, Request,
    ShardWeights, TableIds,
};
use crate::job::Mode;

pub struct Exchange {
    pub era: Era,
    pub store: Arc<Store>,
    pub ledger: Ledger,
    pub partial: Vec<PartialSteps>,
    /// `None` when open.
    admit: Option<Ledger>,
    mode: Mode,
    pub rate_factor: f32,
    /// Sync: the pushes for the step after the ledger's last.
    lanes: Vec<Option<Push>>,
    applying: usize,
    /// At most one request for each link, so a slow shard holds its workers back.
    waiting: BTreeMap<LinkId, Request>,
}

impl Exchange {
    pub fn new(load: &Load, store: Arc<Store>) -> Self {
        Self {
            era: load.era,
            store,
            ledger: load.ledger.clone(),
            partial: load.partial.clone(),
            admit: Some(Ledger::default()),
            mode: if load.sync { Mode::Sync } else { Mode::Async },
            rate_factor: 1.0,
            lanes: vec![None; load.lanes as usize],
            applying: 0,
            waiting: BTreeMap::new(),
        }
    }

    pub fn is_settled(&self) -> bool {
        self.admit.is_some() && self.applying == 0
    }

    pub fn set_admission(&mut self, admit: Option<Ledger>, out: &mut Vec<Output>) {
        self.admit = admit;
        self.advance(out);
    }

    pub fn applied(&mut self, out: &mut Vec<Output>) {
        self.applying -= 1;
        self.advance(out);
    }

    /// A push that waits outlives its link: other shards may have it, and a cut then needs it here.
    pub fn link_closed(&mut self, link: LinkId) {
        match self.waiting.get_mut(&link) {
            Some(request) if self.mode == Mode::Async && request.push.is_some() => {
                request.pull = None;
            }
            _ => drop(self.waiting.remove(&link)),
        }
    }

    pub fn request(&mut self, link: LinkId, mut request: Request, out: &mut Vec<Output>) {
        if request.era != self.era && !flaw::is(Flaw::NoEraCheck) {
            return out.push(reply(link, request.id, Answer::WrongEra(Empty {})));
        }
        if let Some(push) = request.push.as_mut().filter(|_| request.bf16) {
            update::widen_bf16(&mut push.gradient, &self.store);
        }
        if let Err(error) = self.check(&request) {
            return out.push(reply(
                link,
                request.id,
                Answer::Invalid(format!("{error:#}")),
            ));
        }
        if self
            .waiting
            .get(&link)
            .is_some_and(|later| later.id > request.id)
        {
            return;
        }
        self.waiting.remove(&link);
        let completed = self.mode == Mode::Sync && self.hold_lane(&request);
        if let Some(request) = self.serve(link, request, out) {
            self.waiting.insert(link, request);
        }
        if completed {
            self.advance(out);
        }
    }

    fn check(&self, request: &Request) -> Result<()> {
        let pushed = request.push.iter().map(|push| &push.gradient.ids);
        let pulled = request.pull.iter().flat_map(|pull| &pull.ids);
        ensure!(
            pushed.chain(pulled).all(TableIds::is_well_formed),
            "the ends of the tables do not fit the ids"
        );
        if let Some(push) = &request.push {
            ensure!(
                (push.lane as usize) < self.lanes.len(),
                "no lane {}",
                push.lane
            );
            ensure!(push.step < u64::MAX, "no step {}", push.step);
            if push.examples > 0 {
                self.store
                    .check(&update::view(&push.gradient, &self.store, 1.0))?;
            }
        }
        if let Some(pull) = &request.pull {
            let mut floats = 0;
            for ids in pull.ids.iter().map(TableIds::tables) {
                self.store.check_ids(&ids)?;
                let tables = self.store.layout().tables.iter().zip(ids);
                floats += tables.map(|(t, ids)| t.dim * ids.len()).sum::<usize>();
            }
            let (bytes, limit) = ((floats * size_of::<f32>()) as u64, memory_bytes() / 4);
            ensure!(
                bytes <= limit,
                "a pull of {bytes} bytes is above {limit}, a quarter of the shard's memory; lower \
                 train.batch_size or add ps"
            );
        }
        Ok(())
    }

    /// Keeps the first copy of a lane. Returns whether it was the last one missing.
    fn hold_lane(&mut self, request: &Request) -> bool {
        let Some(push) = &request.push else {
            return false;
        };
        let place = &mut self.lanes[push.lane as usize];
        if push.step != self.ledger.count() || place.is_some() {
            debug!("ignored a repeat of step {}, lane {}", push.step, push.lane);
            return false;
        }
        debug!("holding step {}, lane {}", push.step, push.lane);
        *place = Some(push.clone());
        self.has_all_lanes()
    }

    fn has_all_lanes(&self) -> bool {
        self.lanes.iter().all(Option::is_some)
    }

    fn admits(&self, step: u64) -> bool {
        let budget = self.store.budget();
        // A full shard still takes what the leader's last cut needs.
        let is_wanted = self
            .admit
            .as_ref()
            .map_or(!budget.is_full(), |admit| admit.contains(step));
        is_wanted && !budget.has_copied_too_much()
    }

    /// Serves whatever no longer has to wait.
    pub fn advance(&mut self, out: &mut Vec<Output>) {
        let leader_commits = self.admit.is_some() || flaw::is(Flaw::EagerCommit);
        if self.mode == Mode::Sync && leader_commits {
            self.commit(out);
        }
        for (link, request) in std::mem::take(&mut self.waiting) {
            if let Some(request) = self.serve(link, request, out) {
                self.waiting.insert(link, request);
            }
        }
    }

    /// Gives the request back if it must wait.
    fn serve(&mut self, link: LinkId, request: Request, out: &mut Vec<Output>) -> Option<Request> {
        match self.mode {
            Mode::Async => self.serve_async(link, request, out),
            Mode::Sync => self.serve_sync(link, request, out),
        }
    }

    fn serve_async(
        &mut self,
        link: LinkId,
        mut request: Request,
        out: &mut Vec<Output>,
    ) -> Option<Request> {
        let mut update = None;
        if let Some(step) = request.push.as_ref().map(|push| push.step) {
            if self.ledger.contains(step) && !flaw::is(Flaw::NoLedgerCheck) {
                debug!("ignored a repeat of step {step}");
            } else if self.admits(step) {
                update = Some(self.record(step, request.push.take().into_iter().collect()));
            } else {
                return Some(request);
            }
        }
        self.answer(link, request, update, out);
        None
    }

    fn serve_sync(
        &mut self,
        link: LinkId,
        request: Request,
        out: &mut Vec<Output>,
    ) -> Option<Request> {
        let step = self.ledger.count();
        let Some(pulled) = request.pull.as_ref().map(|pull| pull.step) else {
            let past = request.push.as_ref().is_none_or(|push| push.step < step);
            if !past && !self.has_all_lanes() {
                return Some(request);
            }
            self.answer(link, request, None, out);
            return None;
        };
        if pulled < step {
            out.push(reply(link, request.id, Answer::MoveOn(step)));
        } else if pulled == step && self.applying == 0 {
            self.answer(link, request, None, out);
        } else {
            // Naming the next step proves that every shard holds all lanes of this one.
            if pulled == step + 1 {
                self.commit(out);
            }
            return Some(request);
        }
        None
    }

    fn commit(&mut self, out: &mut Vec<Output>) {
        let step = self.ledger.count();
        if self.has_all_lanes() && self.admits(step) {
            let pushes = self.lanes.iter_mut().filter_map(Option::take).collect();
            let update = self.record(step, pushes);
            out.push(self.task(Some(update), None));
        }
    }

    fn record(&mut self, step: u64, pushes: Vec<Push>) -> Update {
        debug!("applying step {step}");
        let staleness = match (self.mode, &pushes[..]) {
            (Mode::Async, [push]) => self.ledger.count().saturating_sub(push.pulled_at),
            _ => 0,
        };
        self.ledger.add(step..step + 1);
        self.applying += 1;
        let earlier = self.partial.iter().filter(|it| it.steps.contains(step));
        let earlier = earlier.filter(|_| !flaw::is(Flaw::NoPartialCheck));
        Update {
            applied_by: earlier
                .map(|it| (it.index as usize, it.count as usize))
                .collect(),
            number: self.ledger.count(),
            rate_factor: self.rate_factor,
            staleness,
            pushes,
        }
    }

    fn answer(
        &self,
        link: LinkId,
        request: Request,
        update: Option<Update>,
        out: &mut Vec<Output>,
    ) {
        out.push(if update.is_none() && request.pull.is_none() {
            reply(link, request.id, Answer::Done(ShardWeights::default()))
        } else {
            self.task(
                update,
                Some(update::Caller {
                    link,
                    id: request.id,
                    steps: self.ledger.count(),
                    wire: request.wire(),
                    pull: request.pull,
                }),
            )
        });
    }

    fn task(&self, update: Option<Update>, caller: Option<update::Caller>) -> Output {
        let (era, store) = (self.era, self.store.clone());
        Output::Run(ShardWork::Serve(update::Serve {
            era,
            store,
            update,
            caller,
        }))
    }
}

pub fn reply(link: LinkId, id: u64, answer: Answer) -> Output {
    Output::Send(
        link,
        Message::Reply(Reply {
            id,
            steps: 0,
            held_micros: 0,
            answer: Some(answer),
        }),
    )
}
