//! The members that follow this leader, and what each has been told.

use std::collections::{BTreeMap, BTreeSet};

use tracing::info;

use crate::cluster::Identity;
use crate::control::Now;
use crate::control::links::Links;
use crate::control::node::role_works;
use crate::protocol::{Brief, Chore, Era, LinkId, Message, Orders, Peer, Report, Share};

const MAX_NAMED: usize = 4;

pub struct Follower {
    pub peer: Peer,
    pub report: Report,
    pub share: Share,
    /// When the share last changed.
    pub shared_at: Now,
    pub chore: Option<(u64, Chore)>,
    /// False until it is briefed, and for a member that only leads.
    pub works: bool,
    pub warned_idle: bool,
    /// Its share is a copy of another's.
    pub is_backup: bool,
    /// What puts its clock on the same scale as the others', while it has work.
    pub clock_offset: Option<i64>,
    pub clock_limit: Option<u64>,
    briefed: bool,
    sent: Orders,
}

impl Follower {
    pub fn can_train(&self) -> bool {
        self.works && self.report.ready && self.report.reaches_shards && !self.report.stuck_reading
    }

    pub fn has_confirmed_orders(&self) -> bool {
        self.report.version == self.sent.version
    }
}

#[derive(Default)]
pub struct Crew {
    pub followers: BTreeMap<LinkId, Follower>,
    pub seen: BTreeSet<Identity>,
    /// Those that left because of an error.
    pub troubled: BTreeSet<Identity>,
    brief: Option<Brief>,
}

impl Crew {
    pub fn join(&mut self, link: LinkId, peer: Peer) {
        self.seen.insert(peer.identity);
        self.troubled.remove(&peer.identity);
        let follower = Follower {
            peer,
            report: Report::default(),
            share: Share::Nothing,
            shared_at: Now::ZERO,
            chore: None,
            works: false,
            warned_idle: false,
            is_backup: false,
            clock_offset: None,
            clock_limit: None,
            briefed: false,
            sent: Orders::default(),
        };
        self.followers.insert(link, follower);
    }

    pub fn remove(&mut self, link: LinkId) -> Option<Follower> {
        self.followers.remove(&link)
    }

    pub fn part(&mut self, link: LinkId, quietly: bool) {
        if let Some(follower) = self.remove(link).filter(|_| !quietly) {
            info!(
                "{} has left, and handed its work back",
                follower.peer.identity
            );
        }
    }

    pub fn hang_up(&mut self, links: &mut Links) {
        for link in std::mem::take(&mut self.followers).into_keys() {
            links.close(link, "no longer leading");
        }
    }

    pub fn has_worker(&self) -> bool {
        self.followers.values().any(|follower| follower.works)
    }

    pub fn trainers(&self) -> usize {
        self.followers
            .values()
            .filter(|follower| follower.can_train())
            .count()
    }

    /// Names those that have work.
    pub fn busy(&self) -> String {
        let busy = self
            .followers
            .values()
            .filter(|f| f.share != Share::Nothing || f.chore.is_some());
        let mut names: Vec<_> = busy.map(|follower| follower.peer.to_string()).collect();
        if names.len() > MAX_NAMED {
            let more = names.split_off(MAX_NAMED).len();
            names.push(format!("{more} more"));
        }
        if names.is_empty() {
            "a worker that reaches its data and every shard".into()
        } else {
            names.join(", ")
        }
    }

    pub fn set_brief(&mut self, brief: Brief) {
        self.brief = Some(brief);
        for follower in self.followers.values_mut() {
            follower.briefed = false;
        }
    }

    pub fn send_briefs(&mut self, links: &mut Links) {
        let Some(brief) = &self.brief else { return };
        for (&link, follower) in self.followers.iter_mut().filter(|(_, f)| !f.briefed) {
            follower.briefed = true;
            follower.works = role_works(follower.peer.identity.role, &brief.job);
            links.reply(link, Message::Brief(Box::new(brief.clone())));
        }
    }

    pub fn send_orders(&mut self, era: Option<Era>, links: &mut Links) {
        for (&link, follower) in &mut self.followers {
            let Follower {
                sent,
                share,
                chore,
                clock_limit,
                ..
            } = follower;
            let clock_limit = *clock_limit;
            if (sent.era, sent.clock_limit, &sent.share, &sent.chore)
                != (era, clock_limit, share, chore)
            {
                let (version, share, chore) = (sent.version + 1, share.clone(), chore.clone());
                *sent = Orders {
                    version,
                    era,
                    share,
                    clock_limit,
                    chore,
                };
                links.reply(link, Message::Orders(Box::new(sent.clone())));
            }
        }
    }
}
