use std::fs;
use std::path::Path;

use super::*;
use crate::distributed::checkpoint::Claim;

/// A leader that has claimed `folder` and goes on from `step`.
fn leader(folder: &Path, step: u64) -> Writer {
    let claimed = ModelDir::at(folder).claim(&Claim::default());
    let (model_dir, generation) = (folder.display().to_string(), claimed.unwrap().0);
    let mut writer = Writer::new(Arc::default());
    send(
        &mut writer,
        TrainingEvent::Claimed {
            model_dir,
            generation,
        },
    );
    send(&mut writer, TrainingEvent::Resumed(step));
    writer
}

fn send(writer: &mut Writer, event: TrainingEvent) {
    writer.write(Entry::TrainingEvent(event), 1.0).unwrap();
}

fn end(writer: &mut Writer) {
    let (status, has_summary) = (Box::default(), true);
    send(
        writer,
        TrainingEvent::Ended {
            status,
            has_summary,
        },
    );
}

fn train(writer: &mut Writer, steps: &[u64]) {
    for &step in steps {
        let values = vec![("loss".into(), 0.5)];
        send(writer, TrainingEvent::Trained { step, values });
    }
}

fn evaluate(writer: &mut Writer, step: u64) {
    writer
        .write(
            Entry::Evaluated(step, serde_json::json!({"rows": 0, "loss": 0.0})),
            1.0,
        )
        .unwrap();
}

fn steps(folder: &Path, kind: Kind) -> Vec<u64> {
    let text = fs::read_to_string(folder.join("metrics.jsonl")).unwrap();
    let lines = text
        .lines()
        .map(|line| serde_json::from_str::<MetricRecord>(line).unwrap());
    lines
        .filter(|line| line.kind == kind)
        .map(|line| line.step)
        .collect()
}

#[test]
fn a_rollback_removes_later_numbers_and_keeps_events() {
    let folder = tempfile::tempdir().unwrap();
    let mut writer = leader(folder.path(), 0);
    train(&mut writer, &[10, 20, 30]);
    evaluate(&mut writer, 30);
    let (step, text) = (31, "lost ps 0".into());
    send(&mut writer, TrainingEvent::Happened { step, text });
    send(&mut writer, TrainingEvent::Resumed(20));
    train(&mut writer, &[25]);
    assert_eq!(steps(folder.path(), Kind::Train), [10, 20, 25]);
    assert!(steps(folder.path(), Kind::Eval).is_empty());
    assert_eq!(steps(folder.path(), Kind::Event), [31]);
    let shown = serde_json::to_value(&*writer.live.history.lock()).unwrap();
    let points = serde_json::json!([[10, 0.5], [20, 0.5], [25, 0.5]]);
    assert_eq!(shown["curves"]["train/loss"]["points"], points);
}

#[test]
fn a_deposed_leader_cannot_spoil_its_successors_files() {
    let folder = tempfile::tempdir().unwrap();
    let mut old = leader(folder.path(), 0);
    train(&mut old, &[10]);
    evaluate(&mut old, 10);
    let path = folder.path().join("metrics.jsonl");
    fs::write(
        &path,
        fs::read_to_string(&path).unwrap() + "{\"kind\":\"tra",
    )
    .unwrap();
    let mut new = leader(folder.path(), 10);
    evaluate(&mut new, 10);
    train(&mut new, &[20]);
    train(&mut old, &[11]);
    end(&mut old);
    send(&mut old, TrainingEvent::Resumed(0));
    assert_eq!(steps(folder.path(), Kind::Train), [10, 20]);
    assert_eq!(steps(folder.path(), Kind::Eval), [10]);
    assert!(!folder.path().join(REPORT).exists());
    end(&mut new);
    assert!(folder.path().join(REPORT).exists());
    leader(folder.path(), 20);
    assert!(!folder.path().join(REPORT).exists());
}

#[test]
fn the_evaluators_scores_are_shown_but_not_those_of_undone_steps() {
    let folder = tempfile::tempdir().unwrap();
    let score = |name: &str, step: u64| {
        let score = serde_json::json!({"global_step": step, "eval": {"rows": 9, "loss": 0.25}});
        let (storage, name) = (storage::open(folder.path()), format!("scores/{name}.json"));
        storage.put(&name, score.to_string().as_bytes()).unwrap();
    };
    score("000001-000001", 10);
    score("000001-000002", 30);
    fs::write(folder.path().join("scores/000001-000003.json"), "{").unwrap();
    let mut writer = leader(folder.path(), 10);
    score("000002-000001", 20);
    end(&mut writer);
    let shown = serde_json::to_value(&*writer.live.history.lock()).unwrap();
    let curve = serde_json::json!({"points": [[10, 0.25], [20, 0.25]], "latest": 0.25});
    assert_eq!(
        shown["curves"],
        serde_json::json!({"evaluator/loss": curve})
    );
}
