//! Streams that keep their order but can be slow, repeat a message, break, or go silent.

use std::collections::BTreeMap;
use std::time::Duration;

use super::world::{Life, Occurrence, World};
use crate::control::{Event, Now};
use crate::protocol::{LinkId, Message};

pub type End = (Life, LinkId);

struct Outlet {
    peer: End,
    /// When the last message sent from here arrives.
    busy_until: Now,
    /// All that is sent from here, or is still on its way, is lost.
    lost: bool,
}

#[derive(Default)]
pub struct Network {
    outlets: BTreeMap<End, Outlet>,
    accepted: LinkId,
    /// Pairs of processes that cannot reach each other, and until when.
    partitions: Vec<(usize, usize, Now)>,
    pub is_rough: bool,
}

impl Network {
    pub fn partition(&mut self, a: usize, b: usize, until: Now) {
        self.partitions.extend([(a, b, until), (b, a, until)]);
    }

    fn is_cut(&self, a: Life, b: Life, now: Now) -> bool {
        self.partitions
            .iter()
            .any(|&(x, y, until)| (x, y) == (a.slot, b.slot) && now < until)
    }

    pub fn ends_in(&self, life: Life) -> Vec<End> {
        self.outlets
            .range((life, 0)..=(life, LinkId::MAX))
            .map(|(end, _)| *end)
            .collect()
    }

    pub fn lose(&mut self, from: End) {
        self.outlets
            .entry(from)
            .and_modify(|outlet| outlet.lost = true);
    }

    pub fn is_lost(&self, from: End) -> bool {
        self.outlets.get(&from).is_none_or(|outlet| outlet.lost)
    }
}

impl World {
    pub fn dial(&mut self, from: End, address: &str) {
        let latency = self.millis(10);
        let Some(to) = self.listener(address) else {
            let refused = Event::Closed(from.1, "connection refused".into());
            return self.after(latency, Occurrence::Event(from.0, refused));
        };
        if self.network.is_cut(from.0, to, self.now) {
            return;
        }
        self.network.accepted += 2;
        let to = (to, self.network.accepted + 1);
        for (end, peer) in [(from, to), (to, from)] {
            let outlet = Outlet {
                peer,
                busy_until: self.now + latency,
                lost: false,
            };
            self.network.outlets.insert(end, outlet);
            self.after(latency, Occurrence::Event(end.0, Event::Opened(end.1)));
        }
    }

    pub fn send(&mut self, from: End, message: Message) {
        if self.network.is_rough && self.rng.below(25) == 0 {
            self.transmit(from, |link| Event::Message(link, message.clone()));
        }
        // Encoding every message would take most of the time.
        let message = match self.rng.below(8) {
            0 => Message::from_packet(message.into_packet()).unwrap(),
            _ => message,
        };
        self.transmit(from, |link| Event::Message(link, message));
    }

    pub fn close(&mut self, from: End) {
        self.transmit(from, |link| {
            Event::Closed(link, "closed by the peer".into())
        });
    }

    /// What is on its way from here is lost, and both ends learn that the stream broke.
    pub fn reset(&mut self, end: End) {
        let Some(peer) = self.network.outlets.get(&end).map(|outlet| outlet.peer) else {
            return;
        };
        self.network.lose(end);
        for (life, link) in [end, peer] {
            let latency = self.millis(40);
            self.after(
                latency,
                Occurrence::Event(life, Event::Closed(link, "reset".into())),
            );
        }
    }

    fn transmit(&mut self, from: End, event: impl FnOnce(LinkId) -> Event) {
        let is_late = self.network.is_rough && self.rng.below(200) == 0;
        let latency = self.millis(if is_late { 600 } else { 20 });
        let Some(peer) = self.network.outlets.get(&from).map(|outlet| outlet.peer) else {
            return;
        };
        if self.network.is_cut(from.0, peer.0, self.now) {
            return self.network.lose(from);
        }
        let Some(outlet) = self.network.outlets.get_mut(&from) else {
            return;
        };
        outlet.busy_until = outlet.busy_until.max(self.now + latency) + Duration::from_nanos(1);
        let delay = outlet.busy_until - self.now;
        self.after(delay, Occurrence::Arrival(from, peer.0, event(peer.1)));
    }
}
