//! What the parts of a process act through.

use std::collections::VecDeque;

use super::{Action, Now, Telemetry, Work};
use crate::distributed::protocol::{LinkEvent, LinkId, Message, Outcome, Service};
use crate::job::TimeoutSpec;

/// Marks a link inside the process. Its two ends differ in the lowest bit.
const LOCAL: LinkId = 1 << 63;

#[derive(Default)]
pub struct Io {
    pub now: Now,
    pub timeouts: TimeoutSpec,
    pub actions: Vec<Action>,
    /// Why the process stops, if no signal asked for it.
    pub failure: Option<Outcome>,
    /// Events that the process sent to itself.
    pub looped: VecDeque<LinkEvent>,
    dials: u64,
}

impl Io {
    /// Without an address, the link leads back into this process and needs no socket.
    pub fn dial(&mut self, service: Service, address: Option<&str>) -> LinkId {
        self.dials += 1;
        let link = self.dials * 2;
        if let Some(address) = address {
            self.actions
                .push(Action::Dial(link, service, address.to_owned()));
            return link;
        }
        self.looped.extend([
            LinkEvent::Accepted(LOCAL | link | 1, service),
            LinkEvent::Opened(LOCAL | link),
        ]);
        LOCAL | link
    }

    pub fn send(&mut self, link: LinkId, message: Message) {
        if is_local(link) {
            self.looped.push_back(LinkEvent::Message(link ^ 1, message));
        } else {
            self.actions.push(Action::Send(link, message));
        }
    }

    pub fn close(&mut self, link: LinkId) {
        if is_local(link) {
            self.looped
                .push_back(LinkEvent::Closed(link ^ 1, "closed".into()));
        } else {
            self.actions.push(Action::Close(link));
        }
    }

    pub fn run(&mut self, work: Work) {
        self.actions.push(Action::Run(work));
    }

    pub fn show(&mut self, shown: Telemetry) {
        self.actions.push(Action::Show(shown));
    }

    pub fn peer_limit(&self) -> (&'static str, f64) {
        ("peer_secs", self.timeouts.peer_secs)
    }
}

pub fn is_local(link: LinkId) -> bool {
    link & LOCAL != 0
}
