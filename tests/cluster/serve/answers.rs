//! What an instance means, and what is said of a bad one.

use std::fs;

use base64::prelude::{BASE64_STANDARD, Engine};

use super::*;

const RELEASED: &str = "tests/released/format-1";

fn released(case: &str) -> String {
    let model = repository(RELEASED).join(case).join("model");
    format!("--model_dir {}", model.display())
}

fn released_data(name: &str) -> String {
    let path = repository(RELEASED).join("data").join(name);
    path.to_str().unwrap().into()
}

fn base64(bytes: impl AsRef<[u8]>) -> Value {
    json!({"b64": BASE64_STANDARD.encode(bytes)})
}

/// Sends the lines of a file as they are, together and one by one.
#[track_caller]
fn assert_agrees(folder: &Folder, model: &str, file: &str) {
    let (server, expected) = (
        Server::ready(folder, model),
        predicted(folder, &format!("{model} {file}")),
    );
    let text = fs::read_to_string(folder.path(file)).unwrap();
    let (lines, mut client) = (Vec::from_iter(text.lines()), server.connect());
    let mut ask = |lines: &[&str]| {
        let body = format!(r#"{{"instances": [{}]}}"#, lines.join(",\n"));
        client.call(PREDICT, body).predictions()
    };
    assert_eq!(ask(&lines), expected);
    assert_eq!(Vec::from_iter(lines.chunks(1).flat_map(ask)), expected);
}

/// A model with a feature of most kinds, and two heads.
fn shop(folder: &Folder) {
    let line = |row: u64| {
        let row = json!({
            "age": 20 + row % 41,
            "city": (["Malmö", "Oslo", "7", "true"][row as usize % 4]),
            "user": {"id": (u64::MAX - 1 - row % 5), "tags": [format!("t{}", row % 3), "all"]},
            "seen": [{"item": row % 7, "weight": 0.5}, {"item": row % 4, "weight": 2}],
            "day": format!("2031-01-{:02}", 1 + row % 28),
            "note": format!("word{} and more", row % 6),
            "kind": (["a", "b", "c"][row as usize % 3]),
            "spent": row % 9,
        });
        format!("{row}\n")
    };
    folder.write("rows.jsonl", String::from_iter((0..200).map(line)));
    let job = json!({
        "data": {
            "train": "rows.jsonl",
            "label": {"column": "kind", "type": "class"},
            "extra_labels": [{"column": "spent", "type": "number"}],
        },
        "features": [
            {"name": "age", "type": "numeric"},
            {"name": "city", "type": "vocabulary"},
            {"name": "id", "column": "user.id", "type": "hashed"},
            {"name": "tags", "column": "user.tags", "type": "hashed", "list": true},
            {"name": "seen", "column": "seen.item", "type": "identity", "size": 9, "weights": "seen.weight"},
            {"name": "day", "type": "identity", "size": 7, "date": "%Y-%m-%d", "part": "weekday"},
            {"name": "note", "type": "text"},
            {"name": "both", "type": "crossed", "of": ["city", "day"]},
        ],
        "model": {"preset": "mlp", "hidden": [16]},
        "train": {"batch_size": 8, "epochs": 2},
    });
    folder.write("job.json", job.to_string());
    folder
        .gradwell(&format!("--config job.json {MODEL}"))
        .exits(0);
}

#[test]
fn an_instance_means_what_a_line_of_json_does() {
    let folder = Folder::new();
    shop(&folder);
    let odd = [
        r#"{}"#,
        r#"{"age": NaN, "city": 7.0, "user": null, "seen": [], "kind": "unheard of"}"#,
        r#"{"age": "41", "city": "True", "user": {"id": "18446744073709551613", "tags": "['t1']"}}"#,
        r#"{"age": -Infinity, "city": " Malmo\u0308 ", "user.id": 123456789012345678901234567890}"#,
        r#"{"age": [3], "city": "oslo", "day": "2031-01-05T23:00:00-05:00", "note": "WORD1 🙂"}"#,
        r#"{"age": "NA", "city": "Paris", "seen": {"item": [1, null], "weight": [1, 2]}}"#,
    ];
    let rows = fs::read_to_string(folder.path("rows.jsonl")).unwrap();
    folder.write("new.jsonl", format!("{rows}{}\n", odd.join("\n")));
    assert_agrees(&folder, MODEL, "new.jsonl");
    // It reads values as text, as the first release did.
    let (old, file) = (
        released("growing-tables"),
        released_data("clicks-odd.jsonl"),
    );
    assert_agrees(&folder, &old, &file);

    let server = Server::ready(&folder, MODEL);
    let ask = |instance: Value| server.predict(json!([instance])).predictions();
    let expected = ask(json!({"age": 30, "city": "Oslo", "user": {"tags": ["t1"]}}));
    for instance in [
        json!({"AGE": 30, "City ": "Oslo", "User": {"Tags": ["t1"]}}),
        json!({"age": 30, "Age": 99, "city": base64("Oslo"), "user": {"tags": [base64("t1")]}}),
    ] {
        assert_eq!(ask(instance), expected);
    }
    assert_ne!(
        ask(json!({"age": 30, "city": "Paris", "user": {"tags": ["t1"]}})),
        expected
    );
    assert_eq!(server.metric(r#"unseen_values_total{feature="city"}"#), 1.0);
    assert!(server.predict(json!([])).predictions().is_empty());
}

#[test]
fn a_bad_instance_is_named_with_its_column_and_value() {
    let folder = Folder::new();
    shop(&folder);
    let server = Server::ready(&folder, MODEL);
    let mut client = server.connect();
    let wide = Vec::from_iter((0..20_000).map(|key| json!({key.to_string(): 1})));
    for (instance, error) in [
        (
            json!({"age": "old"}),
            r#"column age: "old" is not a number"#,
        ),
        (json!({"age": 1e300}), r#"column age: "1e300" is too large"#),
        (json!({"age": [1, 2]}), r#"column age: "1|2" is a list"#),
        (
            json!({"city": {"name": "Oslo"}}),
            r#"the model reads no column "city.name", which holds "Oslo""#,
        ),
        (
            json!({"city": {"b64": "%"}}),
            r#"column city: "%" is not base64"#,
        ),
        (
            json!({"day": "soon"}),
            r#"column day: "soon" is not a date"#,
        ),
        (
            json!({"seen": [{"item": 9, "weight": 1}]}),
            r#"column seen.item: "9" is not a whole number from 0 to 8"#,
        ),
        (
            json!({"row": 1, "agee": 30}),
            r#"the model reads no column "agee", which holds 30"#,
        ),
        (json!({"years": 30}), r#"the model reads no column "years""#),
        (
            json!({"user": {"tag": "t1"}}),
            r#"the model reads no column "user.tag""#,
        ),
        (json!({"user": 5}), r#"the model reads no column "user""#),
        (json!([30, "Oslo"]), r#"[30,"Oslo"] is not an object"#),
        (json!({"seen": wide}), "its nested keys are too long"),
    ] {
        let answer = client.predict(json!([{}, {}, instance]));
        answer.is_error(400, &format!("instance 2: {error}"));
    }
    (client.predict(json!([{"agee": 30}]))).is_error(400, r#"did you mean "age"?"#);
    let rows = fs::read_to_string(folder.path("rows.jsonl")).unwrap();
    let mut whole: Value = rows.lines().next().unwrap().parse().unwrap();
    let expected = client.predict(json!([whole])).predictions();
    whole["request"] = json!("a column beside all that the model reads");
    assert_eq!(client.predict(json!([whole])).predictions(), expected);

    let deep = format!(r#"{{"instances": {}"#, "[".repeat(100_000));
    for (body, error) in [
        (&b""[..], "is not JSON"),
        (
            b"{\"instances\": [{}]} {}",
            "trailing characters at line 1 column 21",
        ),
        (
            b"{\"instances\": [{\"city\": \"Malm\xf6\"}]}",
            "is not UTF-8",
        ),
        (b"[{}]", r#"no list under "instances""#),
        (
            br#"{"inputs": {"age": [1]}}"#,
            r#"no list under "instances""#,
        ),
        (
            br#"{"instances": [], "signature_name": "other"}"#,
            "serving_default",
        ),
        (deep.as_bytes(), "recursion limit"),
    ] {
        client.call(PREDICT, body).is_error(400, error);
    }
    let marked = "\u{feff}{\"signature_name\": \"serving_default\", \"instances\": [{}]}";
    assert_eq!(client.call(PREDICT, marked).predictions().len(), 1);
}

#[test]
fn images_come_as_bytes_and_never_from_a_path() {
    let folder = Folder::new();
    for (case, data, column) in [
        ("batch-norm", "pictures", "picture"),
        ("scans", "scans", "scan"),
    ] {
        let (model, data) = (released(case), released_data(data));
        let (server, mut expected) = (
            Server::ready(&folder, &model),
            predicted(&folder, &format!("{model} {data}")),
        );
        let paths = Vec::from_iter(expected.iter_mut().map(|row| {
            let path = row.as_object_mut().unwrap().shift_remove("path").unwrap();
            std::path::Path::new(&data).join(path.as_str().unwrap())
        }));
        let files = || paths.iter().map(|path| base64(fs::read(path).unwrap()));
        let named = files().map(|file| json!({column: file}));
        assert_eq!(server.predict(named.collect()).predictions(), expected);
        assert_eq!(server.predict(files().collect()).predictions(), expected);
        let half = fs::read(&paths[0]).map(|bytes| base64(&bytes[..bytes.len() / 2]));
        for (value, error) in [
            (json!(paths[0]), "no path or URL is read"),
            (
                json!(format!("http://{}/health", server.address)),
                "no path or URL is read",
            ),
            (json!(null), "null is not an image"),
            (json!([1, 2]), "it holds a list"),
            (base64(paths[0].to_str().unwrap()), "it is not JPEG, PNG"),
            (half.unwrap(), &format!("instance 0: column {column}: ")),
        ] {
            server
                .predict(json!([{column: value}]))
                .is_error(400, error);
        }
    }
}

#[test]
fn a_model_of_idx_files_takes_pixels_or_a_picture() {
    let (folder, model) = (Folder::new(), released("stopped-early"));
    let file = released_data("test-images-idx3-ubyte");
    let (server, bytes) = (Server::ready(&folder, &model), fs::read(&file).unwrap());
    let expected = predicted(&folder, &format!("{model} {file}"));
    let (height, width) = (usize::from(bytes[11]), usize::from(bytes[15]));
    let images = || bytes[16..].chunks(height * width);
    let nested = images().map(|pixels| json!({"image": Vec::from_iter(pixels.chunks(width))}));
    assert_eq!(server.predict(nested.collect()).predictions(), expected);
    let png = |pixels: &[u8]| {
        let image = image::GrayImage::from_raw(width as u32, height as u32, pixels.into());
        let mut file = std::io::Cursor::new(Vec::new());
        (image.unwrap().write_to(&mut file, image::ImageFormat::Png)).unwrap();
        base64(file.into_inner())
    };
    assert_eq!(
        server.predict(images().map(png).collect()).predictions(),
        expected
    );
    (server.predict(json!([[0.5]]))).is_error(400, "0.5 is not a whole number from 0 to 255");
    (server.predict(json!([[1, 2]]))).is_error(400, "it has 2 bytes of pixels");
}

#[test]
fn the_routes_are_those_of_tensorflow_serving() {
    let folder = Folder::new();
    let server = small_server(&folder, "--model_name clicks");
    let status = json!({"version": "3", "state": "AVAILABLE", "status": {"error_code": "OK", "error_message": ""}});
    for path in ["/v1/models/clicks", "/v1/models/clicks/versions/3"] {
        assert_eq!(
            server.get(path).json(),
            json!({"model_version_status": [status]})
        );
    }
    let post = |path| {
        (server.connect()).call(
            &format!("POST /v1/models/{path}"),
            r#"{"instances": [0, 1]}"#,
        )
    };
    for path in ["clicks:predict", "clicks/versions/3:predict"] {
        let expected = json!({"predictions": [{"prediction": 3.0}, {"prediction": 0.0}]});
        assert_eq!(post(path).json(), expected);
    }
    post("clicks/versions/2:predict").is_error(404, "step 3 is served");
    for path in ["model:predict", "clicks2:predict", "clicks:classify"] {
        post(path).is_error(404, "POST /v1/models/clicks:predict");
    }
    let wrong = server.get("/v1/models/clicks:predict");
    wrong.is_error(405, "only POST");
    assert_eq!(wrong.headers["allow"], "POST");
    assert_eq!(server.metric(r#"requests_total{code="404"}"#), 4.0);
    assert_eq!(server.metric("instances_total"), 4.0);
}

#[test]
#[ignore = "needs prometheus-client"]
fn prometheus_reads_the_metrics() {
    let folder = Folder::new();
    let server = small_server(&folder, "");
    served_step(&mut server.connect());
    folder.write("metrics.txt", server.get("/metrics").body);
    let script = "import json, prometheus_client.parser as p; \
        families = p.text_string_to_metric_families(open('metrics.txt').read()); \
        print(json.dumps({s.name + s.labels.get('le', ''): [f.type, s.value] for f in families for s in f.samples}))";
    let python = std::env::var("GRADWELL_PYTHON").unwrap_or("python3".into());
    let read = folder.command(&python, "-c").arg(script).exits(0).json();
    for (name, kind, value) in [
        ("step", "gauge", 3.0),
        ("instances_total", "counter", 20.0),
        ("request_seconds_bucket+Inf", "histogram", 1.0),
        ("request_seconds_count", "histogram", 1.0),
    ] {
        let found = &read[format!("gradwell_serve_{name}")];
        assert_eq!(
            (found[0].as_str(), found[1].as_f64()),
            (Some(kind), Some(value))
        );
    }
}

#[test]
fn a_mistake_that_shows_at_the_start_exits_2() {
    let folder = Folder::new();
    folder.write("file", "");
    for (words, error) in [
        (released("toy"), "trained without data"),
        ("--model_dir file".into(), "must name a folder"),
        (format!("{MODEL} --config absent.json"), "check --config"),
        (
            format!("{MODEL} --model_name a/b"),
            "cannot be part of a URL",
        ),
    ] {
        serve(&folder, &words).exits(2).said(error);
    }
}
