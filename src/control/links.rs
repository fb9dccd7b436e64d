//! Greeting, heartbeats and redialling, the same for every link.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use tracing::{debug, warn};

use super::io::{Io, is_accepted, is_local};
use super::waiting::Waiting;
use super::{Now, seconds};
use crate::cluster::Identity;
use crate::protocol::{Code, Hello, LinkId, Message, Outcome, PROTOCOL, Peer, Purpose, Refusal};

const BEATS_PER_SILENCE: f64 = 5.0;
const FIRST_REDIAL: Duration = Duration::from_millis(5);
const SLOWEST_REDIAL: Duration = Duration::from_millis(250);

/// A link that this process keeps up by dialling.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Line {
    Exchange(usize),
    Lead(usize),
    Follow,
    Ask,
}

pub enum Signal {
    Up(Line),
    Down(Line),
    Heard(Line, Message),
    /// The shard obeys another leader.
    Superseded,
    /// The line will not come up.
    Failed(Line, Outcome),
    /// To be answered with `accept` or `refuse`.
    Caller(LinkId, Box<Hello>),
    CallerGone(LinkId, Purpose),
    FromCaller(LinkId, Purpose, Message),
}

struct Dial {
    address: String,
    to: Option<Identity>,
    purpose: Purpose,
    link: Option<LinkId>,
    up: bool,
    next_try: Now,
    pause: Duration,
    waiting: Waiting,
    trouble: String,
    twin_since: Option<Now>,
}

impl Dial {
    fn name(&self) -> String {
        let to = self.to.map_or("the cluster".into(), |to| to.to_string());
        format!("{to} at {}", self.address)
    }
}

enum End {
    Dialled(Line),
    Ungreeted,
    Accepted(Box<Hello>),
}

struct Link {
    end: End,
    heard: Now,
    sent: Now,
    peer_silence_secs: f64,
}

pub struct Links {
    pub io: Io,
    pub signals: VecDeque<Signal>,
    me: Peer,
    incarnation: u64,
    dials: BTreeMap<Line, Dial>,
    links: BTreeMap<LinkId, Link>,
}

impl Links {
    pub fn new(io: Io, me: Peer, incarnation: u64) -> Self {
        let (dials, links) = Default::default();
        Self {
            io,
            signals: VecDeque::new(),
            me,
            incarnation,
            dials,
            links,
        }
    }

    pub fn dial(&mut self, line: Line, to: Option<Identity>, address: &str, purpose: Purpose) {
        self.hang_up(line);
        let dial = Dial {
            address: address.to_owned(),
            to,
            purpose,
            link: None,
            up: false,
            next_try: self.io.now,
            pause: FIRST_REDIAL,
            waiting: Waiting::default(),
            trouble: "no answer".into(),
            twin_since: None,
        };
        self.dials.insert(line, dial);
        self.redial();
    }

    pub fn dial_peer(&mut self, line: Line, peer: &Peer, purpose: Purpose) {
        self.dial(line, Some(peer.identity), &peer.address, purpose);
    }

    /// Raises no signal, and takes back those not yet seen.
    pub fn hang_up(&mut self, line: Line) {
        if let Some(link) = self.dials.remove(&line).and_then(|dial| dial.link) {
            self.links.remove(&link);
            self.io.close(link);
        }
        self.signals.retain(|signal| {
            !matches!(signal, Signal::Up(of) | Signal::Down(of) | Signal::Heard(of, _)
                | Signal::Failed(of, _) if *of == line)
        });
    }

    pub fn is_up(&self, line: Line) -> bool {
        self.dials.get(&line).is_some_and(|dial| dial.up)
    }

    /// Dropped if the line is down: whoever needs an answer starts again when it comes up.
    pub fn send(&mut self, line: Line, message: Message) {
        if let Some(link) = self
            .dials
            .get(&line)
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

    pub fn accept(&mut self, link: LinkId, hello: Box<Hello>) {
        if let Some(state) = self.links.get_mut(&link) {
            state.end = End::Accepted(hello);
            self.reply(link, Message::Welcome);
            self.beat(link);
        }
    }

    pub fn refuse(&mut self, link: LinkId, refusal: Refusal) {
        self.reply(link, Message::Refuse(refusal));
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
                self.beat(link);
            }
        }
    }

    fn is_greeted(&self, link: &Link) -> bool {
        match link.end {
            End::Dialled(line) => self.is_up(line),
            End::Ungreeted => false,
            End::Accepted(_) => true,
        }
    }

    fn beat(&mut self, link: LinkId) {
        if !is_local(link)
            && self
                .links
                .get(&link)
                .is_some_and(|link| self.is_greeted(link))
        {
            self.reply(
                link,
                Message::Beat {
                    silence_secs: self.io.timeouts.silence_secs,
                },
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
            },
        );
    }

    fn redial(&mut self) {
        let now = self.io.now;
        let mut started = Vec::new();
        for (&line, dial) in &mut self.dials {
            if dial.link.is_none() && now >= dial.next_try {
                let is_me = dial.to == Some(self.me.identity) && dial.address == self.me.address;
                let link = self.io.dial((!is_me).then_some(&dial.address));
                dial.link = Some(link);
                started.push((link, line));
            }
        }
        for (link, line) in started {
            self.track(link, End::Dialled(line));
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
                // A peer that is not running cannot notice that a twin has died.
                self.dial_of(link)
                    .into_iter()
                    .for_each(|(_, dial)| dial.twin_since = None);
                self.close(link, &format!("silent for {silence_secs} s"));
            } else {
                self.beat(link);
            }
        }
        self.redial();

        let is_down = |line| self.dials.get(&line).is_some_and(|dial| !dial.up);
        // A leader has two lines to each shard, and one wait speaks for both.
        let awaited: Vec<_> = (self.dials.keys().copied())
            .filter(|&line| is_down(line))
            .filter(|line| !matches!(*line, Line::Exchange(shard) if is_down(Line::Lead(shard))))
            .collect();
        for (&line, dial) in (self.dials.iter_mut()).filter(|(line, _)| awaited.contains(line)) {
            let whom = format!("{} ({})", dial.name(), dial.trouble);
            if let Err(outcome) = dial
                .waiting
                .check(now, self.io.peer_limit(), || whom.clone())
            {
                dial.waiting.end();
                self.signals.push_back(Signal::Failed(line, outcome));
            }
        }
    }

    /// Tells a frozen or cut-off peer from one that has closed its connection.
    fn mention_silence(&self, link: LinkId) {
        let peer = match self.links.get(&link).map(|link| &link.end) {
            Some(End::Accepted(hello)) => hello.from.to_string(),
            Some(End::Dialled(line)) if self.is_up(*line) => self.dials[line].name(),
            _ => return,
        };
        let secs = self.io.timeouts.silence_secs;
        warn!("{peer} has been silent for {secs} s (timeouts.silence_secs), so it counts as gone");
    }

    pub fn opened(&mut self, link: LinkId) {
        if is_accepted(link) {
            return self.track(link, End::Ungreeted);
        }
        let Some((_, dial)) = self.dial_of(link) else {
            return;
        };
        let (to, purpose) = (dial.to, dial.purpose.clone());
        let (from, incarnation) = (self.me.clone(), self.incarnation);
        let hello = Hello {
            protocol: PROTOCOL,
            from,
            incarnation,
            to,
            purpose,
        };
        self.reply(link, Message::Hello(Box::new(hello)));
    }

    fn dial_of(&mut self, link: LinkId) -> Option<(Line, &mut Dial)> {
        let End::Dialled(line) = self.links.get(&link)?.end else {
            return None;
        };
        Some((line, self.dials.get_mut(&line)?))
    }

    pub fn closed(&mut self, link: LinkId, reason: &str) {
        let now = self.io.now;
        if let Some((line, dial)) = self.dial_of(link) {
            (dial.link, dial.next_try) = (None, now + dial.pause);
            dial.pause = (dial.pause * 2).min(SLOWEST_REDIAL);
            dial.trouble = reason.to_owned();
            if std::mem::take(&mut dial.up) {
                debug!("lost the link to {}: {reason}", dial.name());
                self.signals.push_back(Signal::Down(line));
            }
        }
        if let Some(Link {
            end: End::Accepted(hello),
            ..
        }) = self.links.remove(&link)
        {
            debug!("lost the link from {}: {reason}", hello.from);
            self.signals
                .push_back(Signal::CallerGone(link, hello.purpose));
        }
    }

    pub fn denied(&mut self, link: LinkId, reason: String) {
        self.refused(link, Refusal::Mismatch(reason));
    }

    pub fn garbled(&mut self, link: LinkId, error: &str) {
        warn!("closing a link that does not speak protocol {PROTOCOL}: {error}");
        let reason =
            format!("it is an incompatible version ({error}); run one gradwell everywhere");
        if is_accepted(link) {
            self.refuse(link, Refusal::Mismatch(reason));
        } else {
            self.refused(link, Refusal::Mismatch(reason));
        }
    }

    pub fn heard(&mut self, link: LinkId) {
        if let Some(state) = self.links.get_mut(&link) {
            state.heard = self.io.now;
        }
    }

    pub fn message(&mut self, link: LinkId, message: Message) {
        let Some(state) = self.links.get_mut(&link) else {
            return;
        };
        state.heard = self.io.now;
        match (message, &state.end) {
            (Message::Beat { silence_secs }, _) => state.peer_silence_secs = silence_secs,
            (Message::Hello(hello), End::Ungreeted) => self.greeted(link, hello),
            (Message::Hello(_), _) | (_, End::Ungreeted) => {}
            (Message::Welcome, End::Dialled(_)) => self.welcomed(link),
            (Message::Refuse(refusal), End::Dialled(_)) => self.refused(link, refusal),
            (message, End::Dialled(line)) => self.signals.push_back(Signal::Heard(*line, message)),
            (message, End::Accepted(hello)) => {
                self.signals
                    .push_back(Signal::FromCaller(link, hello.purpose.clone(), message));
            }
        }
    }

    fn welcomed(&mut self, link: LinkId) {
        if let Some((line, dial)) = self.dial_of(link).filter(|(_, dial)| !dial.up) {
            (dial.up, dial.pause, dial.twin_since) = (true, FIRST_REDIAL, None);
            dial.waiting.end();
            self.beat(link);
            self.signals.push_back(Signal::Up(line));
        }
    }

    fn refused(&mut self, link: LinkId, refusal: Refusal) {
        let (now, silence) = (self.io.now, seconds(self.io.timeouts.silence_secs));
        let Some((line, dial)) = self.dial_of(link) else {
            return;
        };
        let name = dial.name();
        let fail = |reason: &str| {
            let message = format!("{name} refused this process: {reason}");
            Signal::Failed(line, Outcome::new(Code::BadInput, message))
        };
        let (signal, reason) = match &refusal {
            Refusal::Mismatch(reason) => (Some(fail(reason)), reason.as_str()),
            // The twin may be our own dead predecessor, whose link will soon count as silent.
            Refusal::Twin(reason) => {
                let lives = now - *dial.twin_since.get_or_insert(now) > silence * 2;
                (lives.then(|| fail(reason)), reason.as_str())
            }
            Refusal::Superseded => (Some(Signal::Superseded), "another process leads"),
            Refusal::NotYet => (None, "not ready"),
        };
        self.signals.extend(signal);
        self.close(link, reason);
    }

    fn greeted(&mut self, link: LinkId, hello: Box<Hello>) {
        let me = self.me.identity;
        if hello.protocol != PROTOCOL {
            let error = format!("protocols {} and {PROTOCOL}", hello.protocol);
            return self.garbled(link, &error);
        }
        if let Some(to) = hello.to.filter(|to| *to != me) {
            let reason = format!("it is {me}, not {to}; give every process the same cluster");
            return self.refuse(link, Refusal::Mismatch(reason));
        }
        let earlier = self
            .links
            .iter()
            .find_map(|(&link, state)| match &state.end {
                End::Accepted(other) if other.from.identity == hello.from.identity => {
                    let same_use = other.purpose == hello.purpose;
                    same_use.then(|| (link, other.incarnation, other.from.clone()))
                }
                _ => None,
            });
        match earlier {
            Some((old, incarnation, _)) if incarnation == hello.incarnation => {
                self.close(old, "replaced by a new link");
            }
            Some((_, _, twin)) if !matches!(hello.purpose, Purpose::Lead { .. }) => {
                let reason = format!(
                    "two processes have one identity, since {twin} is already running; give each \
                     its own task_index"
                );
                return self.refuse(link, Refusal::Twin(reason));
            }
            _ => {}
        }
        self.signals.push_back(Signal::Caller(link, hello));
    }
}
