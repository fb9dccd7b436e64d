use std::fs;
use std::path::Path;

use super::*;
use crate::checkpoint::Claim;

/// A leader that has claimed `folder` and goes on from `step`.
fn leader(folder: &Path, step: u64) -> Writer {
    let claim = Claim {
        leader: "a test".into(),
        cluster: "one".into(),
        nonce: "n".into(),
    };
    let claimed = ModelDir::new(storage::open(folder)).claim(&claim);
    let (model_dir, generation) = (folder.display().to_string(), claimed.unwrap().0);
    let mut writer = Writer::new(Arc::default());
    tell(
        &mut writer,
        Chronicle::Claimed {
            model_dir,
            generation,
        },
    );
    tell(&mut writer, Chronicle::Resumed(step));
    writer
}

fn tell(writer: &mut Writer, entry: Chronicle) {
    writer.write(Entry::Chronicle(entry), 1.0).unwrap();
}

fn train(writer: &mut Writer, steps: &[u64]) {
    for &step in steps {
        let values = vec![("loss".into(), 0.5)];
        tell(writer, Chronicle::Trained { step, values });
    }
}

fn evaluate(writer: &mut Writer, step: u64) {
    writer
        .write(Entry::Evaluated(step, Box::default()), 1.0)
        .unwrap();
}

fn steps(folder: &Path, kind: Kind) -> Vec<u64> {
    let text = fs::read_to_string(folder.join("metrics.jsonl")).unwrap();
    let lines = text
        .lines()
        .map(|line| serde_json::from_str::<Line>(line).unwrap());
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
    tell(&mut writer, Chronicle::Happened { step, text });
    tell(&mut writer, Chronicle::Resumed(20));
    train(&mut writer, &[25]);
    assert_eq!(steps(folder.path(), Kind::Train), [10, 20, 25]);
    assert!(steps(folder.path(), Kind::Eval).is_empty());
    assert_eq!(steps(folder.path(), Kind::Event), [31]);
    let shown = serde_json::to_value(&*writer.board.history.lock()).unwrap();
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
    tell(&mut old, Chronicle::Ended(Box::default()));
    tell(&mut old, Chronicle::Resumed(0));
    assert_eq!(steps(folder.path(), Kind::Train), [10, 20]);
    assert_eq!(steps(folder.path(), Kind::Eval), [10]);
    assert!(!folder.path().join(REPORT).exists());
    tell(&mut new, Chronicle::Ended(Box::default()));
    assert!(folder.path().join(REPORT).exists());
}
