//! Who may call, and where the server may listen.

use std::fs;

use super::*;

const ROUTES: [&str; 4] = [
    PREDICT,
    "GET /v1/models/model",
    "GET /metrics",
    "GET /other",
];
const BODY: &str = r#"{"instances": [0]}"#;

fn statuses(server: &Server, headers: &str) -> [u64; 4] {
    ROUTES.map(|route| {
        let mut client = server.connect();
        client.headers = headers.into();
        client.call(route, BODY).status
    })
}

fn bearer(token: &str) -> String {
    format!("authorization: Bearer {token}\r\n")
}

const ADMITTED: [u64; 4] = [200, 200, 200, 404];

#[test]
fn only_health_needs_no_token() {
    let folder = Folder::new();
    let server = small_server(&folder, "");
    let (longer, basic) = (
        format!("{TOKEN}x"),
        bearer(TOKEN).replace("Bearer", "Basic"),
    );
    for headers in [
        "".into(),
        bearer(""),
        bearer(&TOKEN[1..]),
        bearer(&longer),
        basic,
    ] {
        assert_eq!(statuses(&server, &headers), [401; 4], "{headers}");
    }
    assert_eq!(statuses(&server, &bearer(TOKEN).to_lowercase()), ADMITTED);
    let rebound = bearer(TOKEN) + "host: site.example\r\n";
    assert_eq!(statuses(&server, &rebound), [403; 4]);
    let mut stranger = server.connect();
    stranger.headers.clear();
    assert_eq!(
        stranger.call("GET /health", "").json(),
        json!({"status": "serving"})
    );
    stranger.is_closed();
    server.process.never_said(TOKEN);
}

#[test]
fn without_a_token_it_admits_only_its_user() {
    let folder = Folder::new();
    train_to(&folder, 3);
    let mut command = serve(&folder, MODEL);
    let mut server = Server::start(command.env_remove("GRADWELL_TOKEN"));
    let line = server.process.wait_for("Authorization: Bearer ");
    server.next_step();
    let state = command
        .get_envs()
        .find(|(name, _)| *name == "XDG_STATE_HOME");
    let file = std::path::Path::new(state.unwrap().1.unwrap()).join("gradwell/token");
    let secret = fs::read_to_string(file).unwrap();
    server.process.never_said(&secret);
    assert_eq!(statuses(&server, ""), [401; 4]);
    for token in [line.rsplit(' ').next().unwrap(), &secret] {
        assert_eq!(statuses(&server, &bearer(token)), ADMITTED);
    }

    let mut command = serve(&folder, &format!("{MODEL} --insecure"));
    let mut open = Server::start(command.env_remove("GRADWELL_TOKEN"));
    open.next_step();
    assert_eq!(statuses(&open, ""), ADMITTED);
    assert_eq!(statuses(&open, "host: site.example\r\n"), [403; 4]);
    let guarded = Server::ready(&folder, &format!("{MODEL} --insecure"));
    assert_eq!(statuses(&guarded, ""), [401; 4]);
}

#[test]
fn beyond_loopback_it_needs_a_token_and_tls() {
    let folder = Folder::new();
    train_to(&folder, 3);
    let script = repository("scripts/make-certs");
    (folder.command(script.to_str().unwrap(), "certs 127.0.0.1")).exits(0);
    let public = format!("{MODEL} --http 0.0.0.0:0");
    let tls = format!("{public} --tls_cert certs/tls.crt --tls_key certs/tls.key");
    serve(&folder, &public).exits(2).said("or pass --insecure");
    let mut without_token = serve(&folder, &tls);
    (without_token.env_remove("GRADWELL_TOKEN").exits(2)).said("needs a token");

    let curl = |server: &Server, words: &str| {
        let url = format!("https://{}/v1/models/model:predict", server.address);
        let mut curl = folder.command("curl", &format!("-s --cacert certs/ca.crt {url} {words}"));
        curl.args(["-d", BODY, "-H", bearer(TOKEN).trim(), "-H", "host: node7"]);
        let mut curl = curl.start();
        curl.wait();
        curl.stdout()
    };
    let answer = r#"{"predictions":[{"prediction":3.0}]}"#;
    let server = Server::ready(&folder, &tls);
    assert_eq!(curl(&server, ""), answer);
    assert_eq!(statuses(&server, &bearer(TOKEN)), [403; 4]);
    assert_eq!(server.get("/health").status, 200);
    let mutual = format!("{tls} --tls_ca certs/ca.crt --tls_name gradwell --tls_mutual");
    let server = Server::ready(&folder, &mutual);
    assert_eq!(curl(&server, ""), "");
    assert_eq!(
        curl(&server, "--cert certs/tls.crt --key certs/tls.key"),
        answer
    );
}
