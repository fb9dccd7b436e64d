use std::fs;

use super::*;

const JOB: &str = r#"{
    "data": {"train": "a/train.csv", "label": {"column": "y", "type": "class", "classes": [0, 1]}},
    "features": [
        {"name": "x", "type": "numeric"},
        {"name": "city", "type": "hashed", "size": 1e3},
        {"name": "range", "type": "bucketized", "column": "x", "boundaries": [1, 2]},
        {"name": "both", "type": "crossed", "of": ["city", "range"]}
    ],
    "train": {"epochs": 2}
}"#;

fn with(sets: &[&str]) -> Result<Job> {
    let sets: Vec<String> = sets.iter().map(|set| set.to_string()).collect();
    Job::from_json(JOB)?.with_sets(&sets)
}

#[test]
fn a_job_survives_being_stored() {
    let job = Job::from_json(JOB).unwrap();
    assert_eq!(job.features[1].size, Some(1000));
    assert_eq!(
        Job::from_json(&serde_json::to_string(&job).unwrap()).unwrap(),
        job
    );
}

#[test]
fn files_in_any_unicode_encoding_give_one_job() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("job.json");
    let marked = format!("\u{feff}{JOB}");
    let encodings = [
        marked.clone().into_bytes(),
        marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        marked.encode_utf16().flat_map(u16::to_be_bytes).collect(),
    ];
    for bytes in encodings {
        fs::write(&path, bytes).unwrap();
        let loaded = load(&path, &[]).unwrap();
        assert_eq!(loaded.job, Job::from_json(JOB).unwrap());
        assert_eq!(loaded.data_root, folder.path());
    }
}

#[test]
fn bad_json_is_reported_with_its_line() {
    for (text, expected) in [
        (
            "{\"train\": {\"epochs\": 1,\n\"epochs\": 2}}",
            "\"epochs\" appears twice; remove the duplicate at line 2",
        ),
        ("{\n\n\"seed\": 1,}", "line 3"),
        ("[]", "JSON object"),
        ("{}", "set train.max_steps"),
    ] {
        let message = format!("{:#}", Job::from_json(text).unwrap_err());
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn mistakes_name_their_key() {
    for (set, expected) in [
        (
            "train.epoch=3",
            "unknown key train.epoch; did you mean \"epochs\"?",
        ),
        ("train.epoch=null", "unknown key train.epoch"),
        (
            "epochs=3",
            "unknown key epochs; did you mean \"train.epochs\"?",
        ),
        (
            "features.x.colum=z",
            "features[0].colum; did you mean \"column\"?",
        ),
        (
            "train.mode=synch",
            "train.mode cannot be \"synch\"; did you mean \"sync\"?",
        ),
        ("train.epochs=-1", "train.epochs: invalid value"),
        ("train.epochs=1.5", "expected a whole number"),
        ("train.batch_size=0", "train.batch_size is 0; use 1 to"),
        ("checkpoint.every_secs=-1", "checkpoint.every_secs is -1"),
        ("timeouts.peer_secs=1e300", "timeouts.peer_secs is"),
        ("train.epochs", "KEY=VALUE"),
        ("train..epochs=1", "incomplete"),
        ("train.epochs.x=1", "train.epochs is 2, which has no key"),
        ("features.9.size=1", "features has no entry \"9\""),
        ("data.train=[]", "data.train is empty"),
        ("data.train=", "is not a path"),
        ("data.label=y", "data.label: invalid type"),
        ("data.label.type=null", "data.label.type is missing"),
        ("data.label.type=number", "data.label.classes is given"),
        (
            "data.columns=[\"x\",\"cty\",\"y\"]",
            "did you mean \"cty\"?",
        ),
        ("data.comment=,", "separates fields"),
        (
            "features.x.size=3",
            "features.x.size does not apply to type \"numeric\"",
        ),
        ("features.x.column=y", "which is the label"),
        ("features.city.size=0", "features.city.size is 0"),
        ("features.city.name=x", "two features are named \"x\""),
        ("features.range.boundaries=[2,2]", "has 2 before 2"),
        ("features.both.of=[\"x\",\"city\"]", "not categorical"),
        (
            "features.both.of=[\"city\",\"both\"]",
            "not a feature listed before it",
        ),
        ("data.format=idx", "IDX files"),
    ] {
        let message = format!("{:#}", with(&[set]).unwrap_err());
        assert!(message.contains(expected), "{set}: {message}");
    }
}

#[test]
fn sets_take_json_or_text_and_the_last_wins() {
    let job = with(&[
        "train.mode=sync",
        "seed=1",
        "seed=7",
        "train.epochs=null",
        "features[1].size=5",
    ])
    .unwrap();
    assert_eq!(
        (job.train.mode, job.seed, job.train.epochs),
        (Some(Mode::Sync), 7, None)
    );
    assert_eq!(job.features[1].size, Some(5));
}

#[test]
fn only_paths_in_sets_start_at_the_working_directory() {
    let here = |name| {
        std::env::current_dir()
            .unwrap()
            .join(name)
            .display()
            .to_string()
    };
    let data = with(&["data.eval=[\"a=b.csv\", \"/b.csv\"]"])
        .unwrap()
        .data
        .unwrap();
    assert_eq!(data.train, ["a/train.csv"]);
    assert_eq!(data.eval, [here("a=b.csv"), "/b.csv".into()]);
    assert_eq!(
        with(&["data.train=2024"]).unwrap().data.unwrap().train,
        [here("2024")]
    );
    let replaying = with(&["data.follow=true", "data.replay=run"]).unwrap();
    assert_eq!(replaying.replay(), Some(&*here("run")));
}

#[test]
fn a_difference_names_its_key_and_both_values() {
    let job = with(&[]).unwrap();
    let differing = |set| {
        with(&[set])
            .unwrap()
            .first_difference(&job)
            .map(|d| d.to_string())
    };
    assert_eq!(
        differing("features.city.size=9").unwrap(),
        "features.city.size is 9 here but 1000 there"
    );
    assert_eq!(
        differing("train.max_steps=4").unwrap(),
        "train.max_steps is 4 here but left out there"
    );
    assert!(differing("data.train=/b/other.csv").is_some());
    assert_eq!(differing("data.train=/b/train.csv"), None);
}

#[test]
fn a_resumed_job_may_change_only_what_its_checkpoints_allow() {
    let stored = with(&["train.mode=sync", "train.batches_per_step=4"]).unwrap();
    let conflict = |set| {
        with(&[set])
            .unwrap()
            .resume_conflict(&stored)
            .map(|d| d.key)
    };
    for set in [
        "train.epochs=9",
        "optimizer.learning_rate=0.5",
        "data.train=/moved/*.csv",
        "checkpoint.keep=1",
    ] {
        assert_eq!(conflict(set), None, "{set}");
    }
    for set in [
        "seed=1",
        "train.mode=async",
        "train.batches_per_step=2",
        "train.batch_size=1",
        "train.shuffle=false",
        "optimizer.type=sgd",
        "model.hidden=[3]",
        "features.x.standardize=false",
    ] {
        assert_eq!(conflict(set).as_deref(), set.split('=').next());
    }
}

#[test]
fn timeouts_are_read_from_sets_alone() {
    let sets = [
        "train.epochs=3",
        "features.x.size=1",
        "timeouts.peer_secs=2",
    ]
    .map(String::from);
    assert_eq!(timeouts(&sets).unwrap().peer_secs, 2.0);
    assert!(timeouts(&["timeouts.peer=2".into()]).is_err());
    assert!(timeouts(&["timeouts.peer_secs=0".into()]).is_err());
}

#[test]
fn every_shipped_job_is_valid() {
    let jobs = glob::glob(concat!(env!("CARGO_MANIFEST_DIR"), "/configs/*.json")).unwrap();
    let loaded = jobs.map(|path| load(&path.unwrap(), &[]).unwrap());
    assert!(loaded.count() >= 4);
}
