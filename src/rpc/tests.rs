use std::time::{Duration, Instant};

use bytes::Bytes;
use proptest::prelude::*;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinHandle;
use tokio::time::timeout;
use tokio_stream::StreamExt;

use super::frames::{Assembly, FRAME_BYTES, Outgoing};
use super::link::{FLUSH_TIMEOUT, MAX_GREETING_BYTES, MAX_QUEUED_PACKETS};
use super::proto::Frame;
use super::socket::Socket;
use super::*;
use crate::protocol::Blob;

const PATIENCE: Duration = Duration::from_secs(30);
const DIALLED: u64 = 2;
const ROOMY: u64 = 1 << 40;

/// The first size is the head's. No two parts, and no two frames of a part, look alike.
fn packet(sizes: &[usize]) -> Packet {
    let mut parts = sizes
        .iter()
        .enumerate()
        .map(|(part, &size)| Bytes::from_iter((0..size).map(|at| ((at + part) % 251) as u8)));
    let head = parts.next().unwrap();
    let blobs = parts.map(Blob::from_bytes).collect();
    Packet { head, blobs }
}

struct End {
    network: Network,
    events: mpsc::Receiver<NetEvent>,
    link: u64,
}

impl End {
    fn new(secret: &str) -> Self {
        let (network, events) = Network::new(Secret::new(secret), false);
        let link = DIALLED;
        Self {
            network,
            events,
            link,
        }
    }

    async fn listening(secret: &str) -> (Self, String) {
        let end = Self::new(secret);
        let bound = end.network.listen("localhost:0").await.unwrap();
        assert!(bound.ip().is_loopback());
        (end, format!("localhost:{}", bound.port()))
    }

    fn dialling(secret: &str, address: &str) -> Self {
        let end = Self::new(secret);
        end.network.dial(DIALLED, address);
        end
    }

    async fn event(&mut self) -> NetEvent {
        timeout(PATIENCE, self.events.recv())
            .await
            .unwrap()
            .unwrap()
    }

    async fn news(&mut self) -> NetEvent {
        loop {
            match self.event().await {
                NetEvent::Heard { .. } => {}
                event => return event,
            }
        }
    }

    async fn opened(mut self) -> Self {
        match self.news().await {
            NetEvent::Opened { link } => self.link = link,
            other => panic!("expected Opened, got {other:?}"),
        }
        self
    }

    async fn receive(&mut self) -> Packet {
        match self.news().await {
            NetEvent::Packet { link, packet } if link == self.link => packet,
            other => panic!("expected a packet, got {other:?}"),
        }
    }

    async fn closed(&mut self) -> String {
        match self.news().await {
            NetEvent::Closed { link, reason } if link == self.link => reason,
            other => panic!("expected Closed, got {other:?}"),
        }
    }

    fn send(&self, packet: &Packet) {
        self.network.send(self.link, packet.clone());
    }
}

async fn pair() -> (End, End) {
    let (server, address) = End::listening("s").await;
    let client = End::dialling("s", &address).opened().await;
    greeted(client, server).await
}

/// Only an answered caller may send large packets.
async fn greeted(mut client: End, server: End) -> (End, End) {
    let server = server.opened().await;
    server.send(&packet(&[1]));
    client.receive().await;
    (client, server)
}

/// A pair linked through a relay that passes on only the client's first `limit` bytes. Then it
/// hands over both sockets: keeping them is a frozen peer, dropping them a dead one.
async fn pair_with_fault(limit: u64) -> (End, End, JoinHandle<(TcpStream, Socket)>) {
    let (server, address) = End::listening("").await;
    let relay = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let client = End::dialling("", &relay.local_addr().unwrap().to_string());
    let sockets = tokio::spawn(async move {
        let (mut near, _) = relay.accept().await.unwrap();
        let mut far = socket::connect(&address, &Network::new(None, false).0)
            .await
            .unwrap();
        let (near_in, mut near_out) = near.split();
        let (mut far_in, mut far_out) = tokio::io::split(&mut far);
        let mut near_in = near_in.take(limit);
        tokio::select! {
            _ = tokio::io::copy(&mut near_in, &mut far_out) => {}
            _ = tokio::io::copy(&mut far_in, &mut near_out) => {}
        }
        (near, far)
    });
    let (client, server) = greeted(client.opened().await, server).await;
    (client, server, sockets)
}

fn frames_of(packet: &Packet) -> Vec<Frame> {
    let (queue, packets) = mpsc::channel(1);
    queue.try_send(packet.clone()).unwrap();
    drop(queue);
    let runtime = tokio::runtime::Builder::new_current_thread().build();
    runtime.unwrap().block_on(Outgoing::new(packets).collect())
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 64,
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_packet_takes_the_fewest_frames_and_appears_with_the_last(
        sizes in prop::collection::vec(
            prop_oneof![Just(0), 1..40_usize, Just(FRAME_BYTES), 0..3 * FRAME_BYTES], 1..6),
    ) {
        let sent = packet(&sizes);
        let mut frames = frames_of(&sent);
        prop_assert_eq!(frames.len(), sizes.iter().sum::<usize>().div_ceil(FRAME_BYTES).max(1));
        let last = frames.pop().unwrap();
        let mut assembly = Assembly::default();
        for frame in frames {
            prop_assert_eq!(frame.chunks.iter().map(Bytes::len).sum::<usize>(), FRAME_BYTES);
            prop_assert!(assembly.add(frame, || ROOMY).unwrap().is_none());
        }
        prop_assert!(assembly.add(last, || ROOMY).unwrap() == Some(sent));
    }
}

#[test]
fn frames_that_contradict_their_sizes_are_errors() {
    let frame = |sizes: &[u64], chunks: &[&'static str]| Frame {
        sizes: sizes.to_vec(),
        chunks: chunks.iter().copied().map(Bytes::from).collect(),
        ..Frame::default()
    };
    for bad in [
        frame(&[], &["a"]),
        frame(&[1], &["ab"]),
        frame(&[1], &["a", "b"]),
        frame(&[1], &[""]),
        frame(&[1, ROOMY], &["a"]),
        frame(&[ROOMY / 2], &["a"]),
        frame(&[1, u64::MAX, 1], &["a"]),
        Frame {
            shared_at: 64,
            ..frame(&[1, 1], &["a"])
        },
    ] {
        assert!(Assembly::default().add(bad, || ROOMY).is_err());
    }
    let mut assembly = Assembly::default();
    let far_beyond_memory = assembly.add(frame(&[1 << 36], &["a"]), || ROOMY);
    assert!(far_beyond_memory.unwrap().is_none());
    assert!(assembly.add(frame(&[1], &["a"]), || ROOMY).is_err());
}

#[tokio::test]
async fn packets_of_any_size_arrive_whole_and_in_order_both_ways() {
    let (mut client, mut server) = pair().await;
    assert_eq!((client.link, server.link % 2), (DIALLED, 1));
    let packets = [&[0][..], &[3, 0, 8], &[5, 40 << 20, 12], &[5 << 20]].map(packet);
    packets.iter().for_each(|one| client.send(one));
    for sent in &packets {
        let received = server.receive().await;
        assert!(received == *sent);
        for blob in &received.blobs {
            assert_eq!(blob.values::<f32>().len(), blob.bytes().len() / 4);
        }
        server.send(&received);
        assert!(client.receive().await == *sent);
    }
}

#[tokio::test]
async fn only_the_first_large_tensors_between_neighbours_cross_the_socket() {
    for tcp_only in [false, true] {
        let (server, address) = End::listening("").await;
        let mut client = End::new("");
        client.network = client.network.with_tcp_only(tcp_only);
        client.network.dial(DIALLED, &address);
        let (client, mut server) = greeted(client.opened().await, server).await;
        let sent = packet(&[3, 4 * FRAME_BYTES, 0, 8]);
        client.send(&sent);
        assert!(server.receive().await == sent);
        client.send(&sent);
        let came_in_pieces = match server.event().await {
            NetEvent::Packet { packet, .. } => packet != sent,
            _ => true,
        };
        assert_eq!(came_in_pieces, tcp_only);
    }
}

#[tokio::test]
async fn either_side_can_shut_down_without_losing_what_it_sent() {
    let (large, last) = (packet(&[1, 24 << 20]), packet(&[9]));
    let ((client, server), (other_client, other_server)) = (pair().await, pair().await);
    for (mut leaving, mut staying) in [(client, server), (other_server, other_client)] {
        leaving.send(&large);
        leaving.send(&last);
        staying.send(&large);
        leaving.network.shutdown().await;
        leaving.send(&last);
        assert!(staying.receive().await == large && staying.receive().await == last);
        assert_eq!(staying.closed().await, "the peer closed the connection");
        assert!(leaving.events.try_recv().is_err());
    }
}

#[tokio::test]
async fn a_packet_sent_and_closed_during_the_dial_still_arrives() {
    let (server, address) = End::listening("").await;
    let client = End::dialling("", &address);
    client.send(&packet(&[4]));
    client.network.close(DIALLED);
    assert_eq!(server.opened().await.receive().await, packet(&[4]));
}

#[tokio::test]
async fn a_death_closes_the_link_and_half_a_packet_is_never_delivered() {
    let (mut client, mut server, sockets) = pair_with_fault(1 << 20).await;
    client.send(&packet(&[1, 4 << 20]));
    let link = server.link;
    assert_eq!(server.event().await, NetEvent::Heard { link });
    drop(sockets.await);
    server.closed().await;
    client.closed().await;
}

#[tokio::test]
async fn closing_a_link_to_a_frozen_peer_frees_its_socket_in_bounded_time() {
    let (client, _server, sockets) = pair_with_fault(1 << 20).await;
    let size = 64 << 20;
    client.send(&packet(&[1, size]));
    let (mut near, _far) = sockets.await.unwrap();
    timeout(FLUSH_TIMEOUT + PATIENCE, client.network.shutdown())
        .await
        .unwrap();
    let mut rest = Vec::new();
    let ended = timeout(PATIENCE, near.read_to_end(&mut rest)).await;
    assert!(ended.is_ok() && rest.len() < size);
}

#[tokio::test]
async fn a_receiver_that_takes_nothing_holds_the_sender_back_until_its_queue_overflows() {
    let (mut client, server) = pair().await;
    let one = packet(&[1, 64 << 10]);
    let mut sent = 0;
    while client.events.is_empty() {
        client.send(&one);
        sent += 1;
        assert!(
            sent < 2 * MAX_QUEUED_PACKETS,
            "the receiver buffers without bound"
        );
        tokio::task::yield_now().await;
    }
    assert!(client.closed().await.contains("packets unread"));
    assert!(sent > MAX_QUEUED_PACKETS);
    assert_eq!(server.events.len(), MAX_WAITING_EVENTS);
}

#[tokio::test]
async fn a_caller_that_has_had_no_answer_may_send_only_small_packets() {
    let (server, address) = End::listening("").await;
    let mut client = End::dialling("", &address).opened().await;
    client.send(&packet(&[1, MAX_GREETING_BYTES as usize]));
    assert!(
        server
            .opened()
            .await
            .closed()
            .await
            .contains("above the limit")
    );
    assert!(client.closed().await.contains("above the limit"));
}

#[tokio::test]
async fn only_callers_with_the_secret_are_heard() {
    let (server, address) = End::listening("sésame\n").await;
    for wrong in ["", "sesame"] {
        let mut client = End::dialling(wrong, &address);
        client.send(&packet(&[1]));
        assert!(matches!(
            client.news().await,
            NetEvent::Denied { link: DIALLED, .. }
        ));
    }
    assert!(server.events.is_empty());
    End::dialling("sésame", &address).opened().await;
}

#[test]
fn a_token_file_must_hold_a_secret_which_debug_hides() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let empty = Secret::load(Some(file.path())).unwrap_err();
    assert!(empty.to_string().contains("is empty"));
    std::fs::write(&file, "hunter2\n").unwrap();
    let secret = Secret::load(Some(file.path())).unwrap().unwrap();
    assert_eq!(secret.reveal(), "hunter2");
    assert!(!format!("{secret:?}").contains("hunter2"));
}

#[tokio::test]
async fn listening_beyond_loopback_needs_a_secret_but_no_name() {
    let refused = End::new("").network.listen("0.0.0.0:0").await.unwrap_err();
    assert!(refused.to_string().contains("GRADWELL_TOKEN"));
    let server = End::new("s");
    let bound = server.network.listen("not-yet.invalid:0").await.unwrap();
    assert!(bound.ip().is_unspecified());
    let address = format!("127.0.0.1:{}", bound.port());
    End::dialling("s", &address).opened().await;
    assert!(local_ip_towards(&address).unwrap().is_loopback());
}

#[tokio::test]
async fn a_port_is_refused_while_in_use_and_free_at_once_afterwards() {
    let (server, address) = End::listening("").await;
    let mut client = End::dialling("", &address).opened().await;
    let second = End::new("");
    let refused = second.network.listen(&address).await.unwrap_err();
    assert!(refused.to_string().contains("already in use"));
    server.network.shutdown().await;
    client.closed().await;
    second.network.listen(&address).await.unwrap();
    client.network.dial(DIALLED, &address);
    client.opened().await;
}

#[tokio::test]
async fn a_failed_dial_says_why() {
    let silent = tokio::net::TcpSocket::new_v4().unwrap();
    silent.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let address = silent.local_addr().unwrap().to_string();
    assert_eq!(
        End::dialling("", &address).closed().await,
        "connection refused"
    );

    let web_server = silent.listen(1).unwrap();
    let mut client = End::dialling("", &address);
    let (mut stream, _) = web_server.accept().await.unwrap();
    stream
        .write_all(b"HTTP/1.1 400 Bad Request\r\n\r\n")
        .await
        .unwrap();
    drop(stream);
    assert!(client.closed().await.contains("no gradwell answered"));
}

/// With `--nocapture` this prints the transport's speed to an echo on another thread.
#[tokio::test]
#[ignore = "a measurement"]
async fn round_trips_never_stall() {
    let (tell, address) = tokio::sync::oneshot::channel();
    let echo = async move {
        let (server, address) = End::listening("").await;
        tell.send(address).unwrap();
        let mut server = server.opened().await;
        server.send(&packet(&[1]));
        while let NetEvent::Packet { link, packet } = server.news().await {
            server.network.send(link, packet);
        }
    };
    let mut builder = tokio::runtime::Builder::new_current_thread();
    std::thread::spawn(move || builder.enable_all().build().unwrap().block_on(echo));
    let mut client = End::dialling("", &address.await.unwrap()).opened().await;
    client.receive().await;
    for (size, trips) in [(64, 20_000), (2 << 20, 500), (64 << 20, 10)] {
        let sent = packet(&[32, size]);
        let mut times = Vec::new();
        for _ in 0..trips {
            let start = Instant::now();
            client.send(&sent);
            assert_eq!(client.receive().await.blobs[0].bytes().len(), size);
            times.push(start.elapsed());
        }
        times.sort();
        let rate = 1.0 / times[trips / 2].as_secs_f64();
        let gigabytes = 2.0 * rate * size as f64 / 1e9;
        println!("{size} bytes, median: {rate:.0} round trips/s, {gigabytes:.2} GB/s");
        // A delayed acknowledgement would cost 40 ms a trip.
        assert!(size > 64 || rate > 100.0);
    }
}
