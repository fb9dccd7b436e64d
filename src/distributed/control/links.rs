//! Greeting, heartbeats and redialling, the same for every link.

use std::collections::{BTreeMap, VecDeque};
use std::net::SocketAddr;
use std::time::Duration;

use tracing::{debug, warn};

use super::io::{Io, is_local};
use super::waiting::Waiting;
use super::{Now, seconds};
use crate::cluster::Identity;
use crate::distributed::protocol::{
    BUILD, Code, Empty, Hello, LinkEvent, LinkId, LinkKind, LinkMessage, Message, Outcome, Peer,
    Reason, Refusal, Service,
};

const BEATS_PER_SILENCE: f64 = 5.0;
const FIRST_REDIAL: Duration = Duration::from_millis(5);
const SLOWEST_REDIAL: Duration = Duration::from_millis(250);

/// A link that this process keeps up by dialling.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Target {
    /// These two name a shard.
    PushPull(usize),
    Control(usize),
    Follow,
    Discover,
}

impl Target {
    fn service(self) -> Service {
        match self {
            Self::PushPull(_) => Service::PushPull,
            Self::Control(_) => Service::Control,
            Self::Follow => Service::Follow,
            Self::Discover => Service::Discover,
        }
    }
}

pub enum Signal {
    Up(Target),
    Down(Target),
    Heard(Target, Message),
    /// The shard obeys another leader.
    Superseded,
    /// The shard belongs to another job, with this `model_dir`.
    OtherJob(Target, String, Outcome),
    /// The link will not come up.
    Failed(Target, Outcome),
    /// To be answered with `accept` or `refuse`.
    Caller(LinkId, Service, Hello),
    CallerGone(LinkId, Service),
    FromCaller(LinkId, Service, Message),
}

struct Dial {
    address: String,
    to: Option<Identity>,
    /// Of a leader that calls a shard.
    job_id: Option<String>,
    link: Option<LinkId>,
    up: bool,
    next_try: Now,
    pause: Duration,
    waiting: Waiting,
    last_error: String,
    duplicate_since: Option<Now>,
}

impl Dial {
    fn name(&self) -> String {
        let to = self.to.map_or("the cluster".into(), |to| to.to_string());
        format!("{to} at {}", self.address)
    }
}

enum End {
    Dialled(Target),
    Ungreeted(Service),
    Accepted(Service, Hello),
}

struct Link {
    end: End,
    heard: Now,
    sent: Now,
    peer_silence_secs: f64,
    peer_page: Option<SocketAddr>,
}

pub struct Links {
    pub io: Io,
    pub signals: VecDeque<Signal>,
    pub page: Option<SocketAddr>,
    me: Peer,
    incarnation: u64,
    dials: BTreeMap<Target, Dial>,
    links: BTreeMap<LinkId, Link>,
}

impl Links {
    pub fn new(io: Io, me: Peer, incarnation: u64) -> Self {
        let (dials, links) = Default::default();
        Self {
            io,
            signals: VecDeque::new(),
            page: None,
            me,
            incarnation,
            dials,
            links,
        }
    }

    pub fn dial(
        &mut self,
        target: Target,
        to: Option<Identity>,
        address: &str,
        job_id: Option<String>,
    ) {
        self.hang_up(target);
        let dial = Dial {
            address: address.to_owned(),
            to,
            job_id,
            link: None,
            up: false,
            next_try: self.io.now,
            pause: FIRST_REDIAL,
            waiting: Waiting::default(),
            last_error: "no answer".into(),
            duplicate_since: None,
        };
        self.dials.insert(target, dial);
        self.redial();
    }

    pub fn dial_peer(&mut self, target: Target, peer: &Peer, job_id: Option<String>) {
        self.dial(target, Some(peer.identity()), &peer.address, job_id);
    }

    /// Raises no signal, and takes back those not yet seen.
    pub fn hang_up(&mut self, target: Target) {
        if let Some(link) = self.dials.remove(&target).and_then(|dial| dial.link) {
            self.links.remove(&link);
            self.io.close(link);
        }
        self.signals.retain(|signal| {
            !matches!(signal, Signal::Up(of) | Signal::Down(of) | Signal::Heard(of, _)
                | Signal::Failed(of, _) if *of == target)
        });
    }

    pub fn is_up(&self, target: Target) -> bool {
        self.dials.get(&target).is_some_and(|dial| dial.up)
    }

    /// Dropped if the link is down: whoever needs an answer starts again when it comes up.
    pub fn send(&mut self, target: Target, message: Message) {
        if let Some(link) = self
            .dials
            .get(&target)
            .filter(|dial| dial.up)
            .and_then(|dial| dial.link)
        {
            self.reply(link, message);
        }
    }

    pub fn reply(&mut self, link: LinkId, message: Message) {
        if let Some(state) = self.links.get_mut(&link) {
            state.sent = self.io.now;
            self.io.send(link, message);
        }
    }

    pub fn accept(&mut self, link: LinkId, service: Service, hello: Hello) {
        if let Some(state) = self.links.get_mut(&link) {
            state.end = End::Accepted(service, hello);
            self.reply(link, LinkKind::Welcome(Empty {}).into());
            self.heartbeat(link);
            self.tell_page(link);
        }
    }

    fn tell_page(&mut self, link: LinkId) {
        if let Some(page) = self.page {
            self.reply(link, LinkKind::Page(page.to_string()).into());
        }
    }

    /// This process's own, then one for each link, the oldest first.
    pub fn pages(&self) -> Vec<(Peer, SocketAddr)> {
        let of_peer = |link: &Link| {
            let peer = match &link.end {
                End::Dialled(target) => {
                    let dial = self.dials.get(target)?;
                    Peer::new(dial.to?, &dial.address)
                }
                End::Accepted(_, hello) => hello.from.clone(),
                End::Ungreeted(_) => return None,
            };
            Some((peer, link.peer_page?))
        };
        let own = self.page.map(|page| (self.me.clone(), page));
        let others = self.links.values().filter_map(of_peer);
        own.into_iter().chain(others).collect()
    }

    pub fn refuse(&mut self, link: LinkId, refusal: Refusal) {
        self.reply(link, LinkKind::Refusal(refusal).into());
        self.close(link, "refused");
    }

    pub fn close(&mut self, link: LinkId, reason: &str) {
        if self.links.contains_key(&link) {
            self.io.close(link);
            self.closed(link, reason);
        }
    }

    pub fn set_timeouts(&mut self, timeouts: crate::job::TimeoutSpec) {
        if std::mem::replace(&mut self.io.timeouts, timeouts) != timeouts {
            for link in self.links.keys().copied().collect::<Vec<_>>() {
                self.heard(link);
                self.heartbeat(link);
            }
        }
    }

    fn is_greeted(&self, link: &Link) -> bool {
        match link.end {
            End::Dialled(target) => self.is_up(target),
            End::Ungreeted(_) => false,
            End::Accepted(..) => true,
        }
    }

    fn heartbeat(&mut self, link: LinkId) {
        if !is_local(link)
            && self
                .links
                .get(&link)
                .is_some_and(|link| self.is_greeted(link))
        {
            self.reply(
                link,
                LinkKind::Heartbeat(self.io.timeouts.silence_secs).into(),
            );
        }
    }

    fn track(&mut self, link: LinkId, end: End) {
        let (now, peer_silence_secs) = (self.io.now, self.io.timeouts.silence_secs);
        self.links.insert(
            link,
            Link {
                end,
                heard: now,
                sent: now,
                peer_silence_secs,
                peer_page: None,
            },
        );
    }

    fn redial(&mut self) {
        let now = self.io.now;
        let mut started = Vec::new();
        for (&target, dial) in &mut self.dials {
            if dial.link.is_none() && now >= dial.next_try {
                let is_me = dial.to == Some(self.me.identity()) && dial.address == self.me.address;
                let link = self
                    .io
                    .dial(target.service(), (!is_me).then_some(&dial.address));
                dial.link = Some(link);
                started.push((link, target));
            }
        }
        for (link, target) in started {
            self.track(link, End::Dialled(target));
        }
    }

    pub fn tick(&mut self) {
        let (now, silence_secs) = (self.io.now, self.io.timeouts.silence_secs);
        let remote = self.links.iter().filter(|(link, _)| !is_local(**link));
        let due: Vec<_> = remote
            .filter_map(|(&link, state)| {
                let beat = seconds(silence_secs.min(state.peer_silence_secs) / BEATS_PER_SILENCE);
                let silent = now - state.heard >= seconds(silence_secs);
                (silent || now - state.sent >= beat).then_some((link, silent))
            })
            .collect();
        for (link, silent) in due {
            if silent {
                self.mention_silence(link);
                // A peer that is not running cannot notice that a duplicate has died.
                self.dial_of(link)
                    .into_iter()
                    .for_each(|(_, dial)| dial.duplicate_since = None);
                self.close(link, &format!("silent for {silence_secs} s"));
            } else {
                self.heartbeat(link);
            }
        }
        self.redial();

        let is_down = |target| self.dials.get(&target).is_some_and(|dial| !dial.up);
        // A leader has two links to each shard, and one wait speaks for both.
        let awaited: Vec<_> = (self.dials.keys().copied())
            .filter(|&target| is_down(target))
            .filter(|target| !matches!(*target, Target::PushPull(shard) if is_down(Target::Control(shard))))
            .collect();
        for (&target, dial) in
            (self.dials.iter_mut()).filter(|(target, _)| awaited.contains(target))
        {
            let whom = format!("{} ({})", dial.name(), dial.last_error);
            if let Err(outcome) = dial
                .waiting
                .check(now, self.io.peer_limit(), || whom.clone())
            {
                dial.waiting.end();
                self.signals.push_back(Signal::Failed(target, outcome));
            }
        }
    }

    /// Tells a frozen or cut-off peer from one that has closed its connection.
    fn mention_silence(&self, link: LinkId) {
        let peer = match self.links.get(&link).map(|link| &link.end) {
            Some(End::Accepted(_, hello)) => hello.from.to_string(),
            Some(End::Dialled(target)) if self.is_up(*target) => self.dials[target].name(),
            _ => return,
        };
        let secs = self.io.timeouts.silence_secs;
        warn!("{peer} has been silent for {secs} s (timeouts.silence_secs), so it counts as gone");
    }

    pub fn handle(&mut self, event: LinkEvent) {
        match event {
            LinkEvent::Opened(link) => self.say_hello(link),
            LinkEvent::Accepted(link, service) => self.track(link, End::Ungreeted(service)),
            LinkEvent::Message(link, message) => self.message(link, message),
            LinkEvent::Heard(link) => self.heard(link),
            LinkEvent::Closed(link, reason) => self.closed(link, &reason),
            LinkEvent::Denied(link, why) => {
                self.refused(link, &Refusal::new(Reason::Mismatch, why))
            }
        }
    }

    fn say_hello(&mut self, link: LinkId) {
        let (from, incarnation) = (self.me.clone(), self.incarnation);
        let Some((target, dial)) = self.dial_of(link) else {
            return;
        };
        let hello = Hello {
            build: BUILD.into(),
            from,
            incarnation,
            to: dial.to.map(|to| Peer::new(to, &dial.address)),
            job_id: dial.job_id.clone(),
            holds_lease: target == Target::Control(0),
        };
        self.reply(link, LinkKind::Hello(hello).into());
    }

    fn dial_of(&mut self, link: LinkId) -> Option<(Target, &mut Dial)> {
        let End::Dialled(target) = self.links.get(&link)?.end else {
            return None;
        };
        Some((target, self.dials.get_mut(&target)?))
    }

    fn closed(&mut self, link: LinkId, reason: &str) {
        let now = self.io.now;
        if let Some((target, dial)) = self.dial_of(link) {
            (dial.link, dial.next_try) = (None, now + dial.pause);
            dial.pause = (dial.pause * 2).min(SLOWEST_REDIAL);
            dial.last_error = reason.to_owned();
            if std::mem::take(&mut dial.up) {
                debug!("lost the link to {}: {reason}", dial.name());
                self.signals.push_back(Signal::Down(target));
            }
        }
        if let Some(Link {
            end: End::Accepted(service, hello),
            ..
        }) = self.links.remove(&link)
        {
            debug!("lost the link from {}: {reason}", hello.from);
            self.signals.push_back(Signal::CallerGone(link, service));
        }
    }

    fn heard(&mut self, link: LinkId) {
        if let Some(state) = self.links.get_mut(&link) {
            state.heard = self.io.now;
        }
    }

    fn message(&mut self, link: LinkId, message: Message) {
        let Some(state) = self.links.get_mut(&link) else {
            return;
        };
        state.heard = self.io.now;
        match (message, &state.end) {
            (Message::Link(LinkMessage { kind: Some(kind) }), end) => match (kind, end) {
                (LinkKind::Heartbeat(silence_secs), _) => state.peer_silence_secs = silence_secs,
                (LinkKind::Page(page), _) => state.peer_page = page.parse().ok(),
                (LinkKind::Hello(hello), &End::Ungreeted(service)) => {
                    self.greeted(link, service, hello)
                }
                (LinkKind::Welcome(_), End::Dialled(_)) => self.welcomed(link),
                (LinkKind::Refusal(refusal), End::Dialled(_)) => self.refused(link, &refusal),
                _ => {}
            },
            (_, End::Ungreeted(_)) => {}
            (message, &End::Dialled(target)) => {
                self.signals.push_back(Signal::Heard(target, message))
            }
            (message, &End::Accepted(service, _)) => self
                .signals
                .push_back(Signal::FromCaller(link, service, message)),
        }
    }

    fn welcomed(&mut self, link: LinkId) {
        if let Some((target, dial)) = self.dial_of(link).filter(|(_, dial)| !dial.up) {
            (dial.up, dial.pause, dial.duplicate_since) = (true, FIRST_REDIAL, None);
            dial.waiting.end();
            self.heartbeat(link);
            self.tell_page(link);
            self.signals.push_back(Signal::Up(target));
        }
    }

    fn refused(&mut self, link: LinkId, refusal: &Refusal) {
        let (now, silence) = (self.io.now, seconds(self.io.timeouts.silence_secs));
        let Some((target, dial)) = self.dial_of(link) else {
            return;
        };
        let message = format!("{} refused this process: {}", dial.name(), refusal.message);
        let outcome = Outcome::new(Code::BadInput, message);
        let failed = match refusal.model_dir.clone() {
            Some(model_dir) => Signal::OtherJob(target, model_dir, outcome),
            None => Signal::Failed(target, outcome),
        };
        let signal = match refusal.reason() {
            Reason::Mismatch => Some(failed),
            // The duplicate may be our own dead predecessor, whose link will soon count as silent.
            Reason::Duplicate => {
                (now - *dial.duplicate_since.get_or_insert(now) > silence * 2).then_some(failed)
            }
            Reason::Superseded => Some(Signal::Superseded),
            Reason::NotYet => None,
        };
        self.signals.extend(signal);
        self.close(link, &refusal.message);
    }

    fn greeted(&mut self, link: LinkId, service: Service, hello: Hello) {
        let (me, from) = (self.me.identity(), hello.from.identity());
        if hello.build != BUILD {
            warn!("refused {from}, which is another build of gradwell");
            let message = format!(
                "it is build {BUILD} of gradwell, and this is {:.40}; run the same binary everywhere",
                hello.build
            );
            return self.refuse(link, Refusal::new(Reason::Mismatch, message));
        }
        if let Some(to) = hello.to.as_ref().map(Peer::identity).filter(|&to| to != me) {
            let message = format!("it is {me}, not {to}; give every process the same cluster");
            return self.refuse(link, Refusal::new(Reason::Mismatch, message));
        }
        let earlier = self.links.iter().find_map(|(&link, state)| {
            let End::Accepted(of, other) = &state.end else {
                return None;
            };
            let is_same =
                (*of, other.from.identity(), &other.job_id) == (service, from, &hello.job_id);
            is_same.then_some((link, other))
        });
        match earlier {
            Some((old, other)) if other.incarnation == hello.incarnation => {
                self.close(old, "replaced by a new link");
            }
            Some((_, other)) if service != Service::Control => {
                let message = format!(
                    "two processes have one identity, since {} is already running; give each its own task_index",
                    other.from
                );
                return self.refuse(link, Refusal::new(Reason::Duplicate, message));
            }
            _ => {}
        }
        self.signals.push_back(Signal::Caller(link, service, hello));
    }
}
