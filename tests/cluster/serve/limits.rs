//! Callers that are too large, too many or too slow, and the end of the server.

use super::*;

const BODY: &str = r#"{"instances": [0]}"#;

#[test]
fn a_request_that_is_too_large_is_told_so() {
    let folder = Folder::new();
    let server = small_server(&folder, "--max_request_mb 1");
    let padded = |length: usize| BODY.to_owned() + &" ".repeat(length - BODY.len());
    assert_eq!(server.connect().call(PREDICT, padded(1 << 20)).status, 200);
    // The second is more than the sockets hold, so the caller is still sending at the answer.
    for length in [(1 << 20) + 1, 30 << 20] {
        let answer = server.connect().call(PREDICT, padded(length));
        answer.is_error(413, "--max_request_mb");
    }
    for (chunks, status) in [(2, 200), (3, 413)] {
        let mut client = server.connect();
        let head = client.head(PREDICT, 0);
        client.send(head.replace("content-length: 0", "transfer-encoding: chunked"));
        client.send(format!("80000\r\n{}\r\n", padded(1 << 19)));
        (1..chunks).for_each(|_| client.send(format!("80000\r\n{}\r\n", " ".repeat(1 << 19))));
        client.send("0\r\n\r\n");
        assert_eq!(client.answer().status, status);
    }
    let many = server.predict(json!(vec![0; 100_001]));
    many.is_error(413, "100001 instances are more than 100000");
    let mut client = server.connect();
    client.headers += &format!("cookie: {}\r\n", "x".repeat(200_000));
    assert_eq!(client.call(PREDICT, BODY).status, 431);
    assert_eq!(served_step(&mut server.connect()), 3);
}

#[test]
fn unused_connections_make_room_and_busy_ones_do_not() {
    let folder = Folder::new();
    let server = small_server(&folder, "--max_connections 3");
    let [mut idle, mut busy] = [server.connect(), server.connect()];
    served_step(&mut idle);
    busy.begin(BODY.len());
    let mut silent = server.connect();
    let mut late = server.connect();
    late.begin(BODY.len());
    silent.is_closed();
    let answer = server.predict(json!([0]));
    assert_eq!(
        (answer.status, &*answer.headers["connection"]),
        (200, "close")
    );
    idle.is_closed();
    for mut client in [busy, late] {
        client.send(BODY);
        assert_eq!(client.answer().status, 200);
    }
}

#[test]
fn slow_callers_are_cut_and_hold_nobody_up() {
    let folder = Folder::new();
    let server = small_server(&folder, "--threads 1");
    let [mut in_head, mut in_body, mut idle] = [(); 3].map(|()| server.connect());
    in_head.send("POST /v1/mod");
    in_body.begin(BODY.len());
    assert_eq!(served_step(&mut idle), 3);
    in_head.is_closed();
    in_body.answer().is_error(408, "within 30 s");
    assert_eq!(served_step(&mut idle), 3);
}

#[test]
fn a_signal_lets_the_requests_under_way_finish() {
    let folder = Folder::new();
    for is_repeated in [false, true] {
        let mut server = small_server(&folder, "");
        let [mut silent, mut idle, mut busy] = [(); 3].map(|()| server.connect());
        served_step(&mut idle);
        busy.begin(BODY.len());
        server.process.signal(libc::SIGTERM);
        server.process.wait_for("stopping");
        idle.is_closed();
        silent.is_closed();
        assert!(std::net::TcpStream::connect(&server.address).is_err());
        if is_repeated {
            server.process.signal(libc::SIGINT);
            server.process.exits(0).said("stopping at once");
        } else {
            busy.send(BODY);
            assert_eq!(busy.answer().predictions(), [json!({"prediction": 3.0})]);
            server.process.exits(0).never_said("warning");
        }
    }
}
