//! What the parts of a node act through.

use std::collections::VecDeque;

use super::{Action, Event, Now, Shown, Work};
use crate::job::TimeoutSpec;
use crate::protocol::{LinkId, Message};

/// Marks a link inside the process. Its two ends differ in the lowest bit.
const LOCAL: LinkId = 1 << 63;

#[derive(Default)]
pub struct Io {
    pub now: Now,
    pub timeouts: TimeoutSpec,
    pub actions: Vec<Action>,
    /// Events that the process sent to itself.
    pub looped: VecDeque<Event>,
    dials: u64,
}

impl Io {
    /// Without an address, the link leads back into this process and needs no socket.
    pub fn dial(&mut self, address: Option<&str>) -> LinkId {
        self.dials += 1;
        let link = self.dials * 2;
        if let Some(address) = address {
            self.actions.push(Action::Dial(link, address.to_owned()));
            return link;
        }
        self.looped
            .extend([Event::Opened(LOCAL | link | 1), Event::Opened(LOCAL | link)]);
        LOCAL | link
    }

    pub fn send(&mut self, link: LinkId, message: Message) {
        if is_local(link) {
            self.looped.push_back(Event::Message(link ^ 1, message));
        } else {
            self.actions.push(Action::Send(link, message));
        }
    }

    pub fn close(&mut self, link: LinkId) {
        if is_local(link) {
            self.looped
                .push_back(Event::Closed(link ^ 1, "closed".into()));
        } else {
            self.actions.push(Action::Close(link));
        }
    }

    pub fn run(&mut self, work: Work) {
        self.actions.push(Action::Run(work));
    }

    pub fn show(&mut self, shown: Shown) {
        self.actions.push(Action::Show(shown));
    }

    pub fn peer_limit(&self) -> (&'static str, f64) {
        ("peer_secs", self.timeouts.peer_secs)
    }
}

pub fn is_local(link: LinkId) -> bool {
    link & LOCAL != 0
}

pub fn is_accepted(link: LinkId) -> bool {
    link & 1 == 1
}
