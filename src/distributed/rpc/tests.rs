use std::time::Duration;

use bytes::Bytes;
use proptest::prelude::*;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinHandle;
use tokio::time::timeout;
use tokio_stream::StreamExt;

use super::chunks::{Assembly, CHUNK_BYTES, Outgoing};
use super::link::{FLUSH_TIMEOUT, MAX_GREETING_BYTES, MAX_QUEUED_MESSAGES};
use super::socket::Socket;
use super::*;
use crate::distributed::protocol::{
    Answer, Blob, Chunk, LinkKind, Pull, Reply, Request, ShardWeights, TableIds,
};

const PATIENCE: Duration = Duration::from_secs(30);
const DIALLED: u64 = 2;
const ROOMY: u64 = 1 << 40;

/// No two blobs, and no two chunks of one, look alike.
fn blobs(sizes: &[usize]) -> Vec<Blob> {
    let bytes = |(blob, &size)| Bytes::from_iter((0..size).map(|at| ((at + blob) % 251) as u8));
    sizes
        .iter()
        .enumerate()
        .map(bytes)
        .map(Blob::from)
        .collect()
}

fn request(lanes: Vec<Blob>) -> Message {
    let ids = lanes
        .into_iter()
        .map(|ids| TableIds { ids, ends: vec![] })
        .collect();
    let pull = Some(Pull {
        ids,
        ..Pull::default()
    });
    Message::Request(Request {
        pull,
        ..Request::default()
    })
}

fn reply(rows: Vec<Blob>) -> Message {
    let answer = Some(Answer::Done(ShardWeights {
        rows,
        ..ShardWeights::default()
    }));
    Message::Reply(Reply {
        answer,
        ..Reply::default()
    })
}

fn blobs_of(message: Message) -> Vec<Blob> {
    match message {
        Message::Request(request) => {
            Vec::from_iter(request.pull.unwrap().ids.into_iter().map(|it| it.ids))
        }
        Message::Reply(Reply {
            answer: Some(Answer::Done(weights)),
            ..
        }) => weights.rows,
        other => panic!("{other:?} was not sent"),
    }
}

struct End {
    network: Network,
    events: mpsc::Receiver<LinkEvent>,
    link: u64,
}

impl End {
    /// Without a secret it is `--insecure`.
    fn new(secret: &str) -> Self {
        let given = Secret::new(secret, true);
        let secret_or_own = given.unwrap_or_else(|| Secret::random().unwrap());
        let (network, events) = Network::new(secret_or_own, secret.is_empty());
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
        end.network.dial(DIALLED, Service::PushPull, address);
        end
    }

    async fn event(&mut self) -> LinkEvent {
        timeout(PATIENCE, self.events.recv())
            .await
            .unwrap()
            .unwrap()
    }

    async fn news(&mut self) -> LinkEvent {
        loop {
            match self.event().await {
                LinkEvent::Heard(_) => {}
                event => return event,
            }
        }
    }

    async fn opened(mut self) -> Self {
        match self.news().await {
            LinkEvent::Opened(link) | LinkEvent::Accepted(link, Service::PushPull) => {
                self.link = link
            }
            other => panic!("expected Opened, got {other:?}"),
        }
        self
    }

    async fn receive(&mut self) -> Vec<Blob> {
        match self.news().await {
            LinkEvent::Message(link, message) if link == self.link => blobs_of(message),
            other => panic!("expected a message, got {other:?}"),
        }
    }

    async fn closed(&mut self) -> String {
        match self.news().await {
            LinkEvent::Closed(link, reason) if link == self.link => reason,
            other => panic!("expected Closed, got {other:?}"),
        }
    }

    fn send(&self, blobs: &[Blob]) {
        let message = if self.link == DIALLED { request } else { reply };
        self.network.send(self.link, message(blobs.to_vec()));
    }
}

async fn pair() -> (End, End) {
    let (server, address) = End::listening("s").await;
    let client = End::dialling("s", &address).opened().await;
    greeted(client, server).await
}

async fn encrypted_pair() -> (End, End) {
    let (server, address) = End::listening("s").await;
    let mut client = End::new("s");
    client.network = client.network.with_tcp_only(true);
    client.network.dial(DIALLED, Service::PushPull, &address);
    greeted(client.opened().await, server).await
}

/// Only an answered caller may send large messages.
async fn greeted(mut client: End, server: End) -> (End, End) {
    let server = server.opened().await;
    server.send(&blobs(&[1]));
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
        let mut far = socket::connect(&address, &End::new("").network)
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

fn on_the_wire(message: &Message) -> Vec<Message> {
    let (queue, messages) = mpsc::channel(1);
    queue.try_send(message.clone()).unwrap();
    drop(queue);
    let runtime = tokio::runtime::Builder::new_current_thread().build();
    runtime.unwrap().block_on(Outgoing::new(messages).collect())
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 64,
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_message_takes_the_fewest_chunks_and_appears_with_the_last(
        sizes in prop::collection::vec(
            prop_oneof![Just(0), 1..40_usize, Just(CHUNK_BYTES), 0..3 * CHUNK_BYTES], 1..6),
    ) {
        let (sent, bytes) = (request(blobs(&sizes)), sizes.iter().sum::<usize>());
        let mut wire = on_the_wire(&sent);
        let chunks = if bytes > CHUNK_BYTES { bytes.div_ceil(CHUNK_BYTES) } else { 0 };
        prop_assert_eq!(wire.len(), 1 + chunks);
        let last = wire.pop().unwrap();
        let mut assembly = Assembly::default();
        for message in wire {
            prop_assert!(assembly.add(message, || ROOMY).unwrap().is_none());
        }
        prop_assert!(assembly.add(last, || ROOMY).unwrap() == Some(sent));
    }
}

#[test]
fn a_size_far_beyond_memory_reserves_little_and_admits_no_other_message() {
    let size = Some(1 << 36);
    let announced = request(vec![Blob {
        size,
        ..Blob::default()
    }]);
    let chunk = LinkKind::Chunk(Chunk {
        pieces: vec!["a".into()],
    });
    let mut assembly = Assembly::default();
    for message in [announced.clone(), chunk.into()] {
        assert!(assembly.add(message, || ROOMY).unwrap().is_none());
    }
    assert!(assembly.add(announced, || ROOMY).is_err());
}

#[tokio::test]
async fn messages_of_any_size_arrive_whole_and_in_order_both_ways() {
    let (mut client, mut server) = pair().await;
    assert_eq!((client.link, server.link % 2), (DIALLED, 1));
    let messages = [&[0][..], &[3, 0, 8], &[3, 40 << 20, 12], &[5 << 20]].map(blobs);
    messages.iter().for_each(|one| client.send(one));
    for sent in &messages {
        let received = server.receive().await;
        assert!(received == *sent);
        for blob in &received {
            assert_eq!(blob.values::<f32>().len(), blob.data.len() / 4);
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
        client.network.dial(DIALLED, Service::PushPull, &address);
        let (client, mut server) = greeted(client.opened().await, server).await;
        let sent = blobs(&[3, 4 * CHUNK_BYTES, 0, 8]);
        client.send(&sent);
        assert!(server.receive().await == sent);
        client.send(&sent);
        let came_in_pieces = match server.event().await {
            LinkEvent::Message(_, message) => blobs_of(message) != sent,
            _ => true,
        };
        assert_eq!(came_in_pieces, tcp_only);
    }
}

#[tokio::test]
async fn either_side_can_shut_down_without_losing_what_it_sent() {
    let (large, last) = (blobs(&[1, 24 << 20]), blobs(&[9]));
    let swap = |(client, server)| (server, client);
    for (mut leaving, mut staying) in [
        pair().await,
        swap(pair().await),
        encrypted_pair().await,
        swap(encrypted_pair().await),
    ] {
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
async fn a_message_sent_and_closed_during_the_dial_still_arrives() {
    let (server, address) = End::listening("").await;
    let client = End::dialling("", &address);
    client.send(&blobs(&[4]));
    client.network.close(DIALLED);
    assert_eq!(server.opened().await.receive().await, blobs(&[4]));
}

#[tokio::test]
async fn a_death_closes_the_link_and_half_a_message_is_never_delivered() {
    let (mut client, mut server, sockets) = pair_with_fault(1 << 20).await;
    client.send(&blobs(&[1, 4 << 20]));
    let link = server.link;
    assert_eq!(server.event().await, LinkEvent::Heard(link));
    drop(sockets.await);
    server.closed().await;
    client.closed().await;
}

#[tokio::test]
async fn closing_a_link_to_a_frozen_peer_frees_its_socket_in_bounded_time() {
    let (client, _server, sockets) = pair_with_fault(1 << 20).await;
    let size = 64 << 20;
    client.send(&blobs(&[1, size]));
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
    let one = blobs(&[1, 64 << 10]);
    let mut sent = 0;
    while client.events.is_empty() {
        client.send(&one);
        sent += 1;
        assert!(
            sent < 2 * MAX_QUEUED_MESSAGES,
            "the receiver buffers without bound"
        );
        tokio::task::yield_now().await;
    }
    assert!(client.closed().await.contains("messages unread"));
    assert!(sent > MAX_QUEUED_MESSAGES);
    assert_eq!(server.events.len(), MAX_WAITING_EVENTS);
}

#[tokio::test]
async fn a_caller_that_has_had_no_answer_may_send_only_small_messages() {
    let (server, address) = End::listening("").await;
    let mut client = End::dialling("", &address).opened().await;
    client.send(&blobs(&[MAX_GREETING_BYTES as usize, CHUNK_BYTES]));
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
        client.send(&blobs(&[1]));
        assert!(matches!(client.news().await, LinkEvent::Denied(DIALLED, _)));
    }
    assert!(server.events.is_empty());
    End::dialling("sésame", &address).opened().await;
}

/// The values are those of Python's hashlib and hmac, by the recipe in docs/security.md.
#[test]
fn each_use_of_a_secret_has_its_own_value_and_a_short_secret_is_stretched() {
    for (length, page, tls) in [
        (31, "22655660ca091db948a55c8295ca12fd", "153c5891"),
        (32, "34bc2daeca5e13d52a84dd9a355ca529", "79f7a157"),
        (128, "d830fa0b02cd87655462c65332365057", "19fc4c3b"),
    ] {
        let secret = Secret::new(&"x".repeat(length), true).unwrap();
        assert_eq!(secret.page_key(), page);
        assert_eq!(hex::encode(&secret.tls_seed()[..4]), tls);
    }
}

#[test]
fn a_token_file_must_hold_a_secret_which_debug_hides() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let empty = Secret::given(Some(file.path())).unwrap_err();
    assert!(empty.to_string().contains("is empty"));
    std::fs::write(&file, "hunter2\n").unwrap();
    let secret = Secret::given(Some(file.path())).unwrap().unwrap();
    assert_eq!(secret.reveal(), "hunter2");
    assert!(!format!("{secret:?}").contains("hunter2"));
}

#[tokio::test]
async fn listening_beyond_loopback_needs_a_given_secret_but_no_name() {
    let (with_own_secret, _) = Network::new(Secret::random().unwrap(), false);
    let refused = with_own_secret.listen("0.0.0.0:0").await.unwrap_err();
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
    client.network.dial(DIALLED, Service::PushPull, &address);
    client.opened().await;
}

#[tokio::test]
async fn whoever_else_holds_the_port_is_sent_only_the_start_of_a_handshake() {
    let holder = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let client = End::dialling("s", &holder.local_addr().unwrap().to_string());
    client.send(&blobs(&[1]));
    let (mut stream, _) = holder.accept().await.unwrap();
    stream.shutdown().await.unwrap();
    let mut sent = Vec::new();
    stream.read_to_end(&mut sent).await.unwrap();
    let record_bytes = 5 + usize::from(u16::from_be_bytes([sent[3], sent[4]]));
    assert_eq!((sent[0], sent.len()), (22, record_bytes));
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
    for secret in ["", "s"] {
        let mut client = End::dialling(secret, &address);
        let (mut stream, _) = web_server.accept().await.unwrap();
        let answer = b"HTTP/1.1 400 Bad Request\r\n\r\n";
        stream.write_all(answer).await.unwrap();
        drop(stream);
        assert!(client.closed().await.contains("but no gradwell"));
    }
}
