//! Streams that keep their order but can be slow, repeat a message, break, or go silent.

use std::collections::BTreeMap;
use std::time::Duration;

use super::world::{Incarnation, Scheduled, World};
use crate::distributed::control::{Event, Now};
use crate::distributed::protocol::{LinkEvent, LinkId, Message, Service};

pub type End = (Incarnation, LinkId);

/// Encodes a message as its stream would, and decodes it.
type Wire = fn(Message) -> Message;

/// From the caller, and to it.
fn wires(service: Service) -> (Wire, Wire) {
    use crate::distributed::protocol::*;
    fn wire<E: Envelope>(message: Message) -> Message {
        let sent = E::wrap(message).expect("proto/ lets this stream carry the message");
        E::decode(&*sent.encode_to_vec()).unwrap().open().unwrap()
    }
    match service {
        Service::PushPull => (wire::<WorkerToShard>, wire::<ShardToWorker>),
        Service::Control => (wire::<LeaderToShard>, wire::<ShardToLeader>),
        Service::Follow => (wire::<WorkerToLeader>, wire::<LeaderToWorker>),
        Service::Discover => (wire::<DiscoverRequest>, wire::<DiscoverReply>),
    }
}

struct Direction {
    peer: End,
    wire: Wire,
    /// When the last message sent from here arrives.
    busy_until: Now,
    /// All that is sent from here, or is still on its way, is lost.
    lost: bool,
}

#[derive(Default)]
pub struct Network {
    directions: BTreeMap<End, Direction>,
    accepted: LinkId,
    /// Pairs of processes that cannot reach each other, and until when.
    partitions: Vec<(usize, usize, Now)>,
    pub is_rough: bool,
}

impl Network {
    pub fn partition(&mut self, a: usize, b: usize, until: Now) {
        self.partitions.extend([(a, b, until), (b, a, until)]);
    }

    fn is_cut(&self, a: Incarnation, b: Incarnation, now: Now) -> bool {
        self.partitions
            .iter()
            .any(|&(x, y, until)| (x, y) == (a.slot, b.slot) && now < until)
    }

    pub fn ends_in(&self, incarnation: Incarnation) -> Vec<End> {
        self.directions
            .range((incarnation, 0)..=(incarnation, LinkId::MAX))
            .map(|(end, _)| *end)
            .collect()
    }

    pub fn lose(&mut self, from: End) {
        self.directions
            .entry(from)
            .and_modify(|direction| direction.lost = true);
    }

    pub fn is_lost(&self, from: End) -> bool {
        self.directions
            .get(&from)
            .is_none_or(|direction| direction.lost)
    }
}

impl World {
    pub fn dial(&mut self, from: End, service: Service, address: &str) {
        let latency = self.millis(10);
        let Some(to) = self.listener(address) else {
            let refused = LinkEvent::Closed(from.1, "connection refused".into());
            return self.after(latency, Scheduled::Event(from.0, Event::Link(refused)));
        };
        if self.network.is_cut(from.0, to, self.now) {
            return;
        }
        self.network.accepted += 2;
        let to = (to, self.network.accepted + 1);
        let (up, down) = wires(service);
        for (end, peer, wire, event) in [
            (from, to, up, LinkEvent::Opened(from.1)),
            (to, from, down, LinkEvent::Accepted(to.1, service)),
        ] {
            let direction = Direction {
                peer,
                wire,
                busy_until: self.now + latency,
                lost: false,
            };
            self.network.directions.insert(end, direction);
            self.after(latency, Scheduled::Event(end.0, Event::Link(event)));
        }
    }

    pub fn send(&mut self, from: End, message: Message) {
        if self.network.is_rough && self.rng.below(25) == 0 {
            self.transmit(from, |link| LinkEvent::Message(link, message.clone()));
        }
        // Encoding every message would take most of the time.
        let message = match (self.rng.below(8), self.network.directions.get(&from)) {
            (0, Some(direction)) => (direction.wire)(message),
            _ => message,
        };
        self.transmit(from, |link| LinkEvent::Message(link, message));
    }

    pub fn close(&mut self, from: End) {
        self.transmit(from, |link| {
            LinkEvent::Closed(link, "closed by the peer".into())
        });
    }

    /// What is on its way from here is lost, and both ends learn that the stream broke.
    pub fn reset(&mut self, end: End) {
        let Some(peer) = self
            .network
            .directions
            .get(&end)
            .map(|direction| direction.peer)
        else {
            return;
        };
        self.network.lose(end);
        for (incarnation, link) in [end, peer] {
            let latency = self.millis(40);
            self.after(
                latency,
                Scheduled::Event(
                    incarnation,
                    Event::Link(LinkEvent::Closed(link, "reset".into())),
                ),
            );
        }
    }

    fn transmit(&mut self, from: End, event: impl FnOnce(LinkId) -> LinkEvent) {
        let is_late = self.network.is_rough && self.rng.below(200) == 0;
        let latency = self.millis(if is_late { 600 } else { 20 });
        let Some(peer) = self
            .network
            .directions
            .get(&from)
            .map(|direction| direction.peer)
        else {
            return;
        };
        if self.network.is_cut(from.0, peer.0, self.now) {
            return self.network.lose(from);
        }
        let Some(direction) = self.network.directions.get_mut(&from) else {
            return;
        };
        direction.busy_until =
            direction.busy_until.max(self.now + latency) + Duration::from_nanos(1);
        let delay = direction.busy_until - self.now;
        self.after(
            delay,
            Scheduled::Arrival(from, peer.0, Event::Link(event(peer.1))),
        );
    }
}
