//! gradwell's own files, features and tables behind a Python model.

use super::*;

/// The label tells whether the item is even, which only the table can learn.
pub fn history_job(folder: &Folder) -> String {
    let line = |row: u32| {
        let (item, history) = (
            row * 7 % 20,
            Vec::from_iter((0..row % 4).map(|at| ((row + at) % 23).to_string())),
        );
        format!(
            "{},{item},{},s{},{}\n",
            row % 5,
            history.join("|"),
            row % 3,
            ["even", "odd"][item as usize % 2]
        )
    };
    folder.write(
        "rows.csv",
        format!(
            "x,item,history,shop,label\n{}",
            String::from_iter((0..400).map(line))
        ),
    );
    let job = json!({
        "data": {"train": "rows.csv", "holdout": 0.2, "label": {"type": "class"}},
        "features": [
            {"name": "x", "type": "numeric"},
            {"name": "item", "type": "hashed"},
            {"name": "history", "type": "hashed", "separator": "|"},
            {"name": "shop", "type": "vocabulary"},
        ],
        "model": {"embeddings": {"item": 4, "history": 4}, "shared_tables": {"items": ["item", "history"]}},
        "optimizer": {"learning_rate": 0.03, "clip_norm": 0.1, "groups": [{"variables": "items", "type": "rowwise_adagrad", "learning_rate": 1}]},
        "tables": {"admit_after": 2, "expire_after_steps": 50},
        "train": {"batch_size": 16, "batches_per_step": 2, "epochs": 8},
        "evaluate": {"metric": "auc", "keep_best": true},
    });
    write_job(folder, &model_file("history"), job)
}

#[test]
#[ignore = "needs PyTorch"]
fn attention_over_a_shared_table_learns_predicts_and_exports() {
    let folder = Folder::new();
    let flags = history_job(&folder);
    let report = folder.gradwell(&format!("check {flags}")).exits(0).stdout();
    assert!(
        report.contains("one batch of 16 rows gave the loss 0."),
        "{report}"
    );
    let mut launch = folder.gradwell(&format!("launch --ps 2 --workers 2 --evaluator {flags}"));
    let launched = launch.exits(0);
    launched.said("sizes: {'x': 1, 'item': 4, 'history': 4, 'shop': 4}");
    assert!(
        launched.stdout().contains(r#""checkpoint""#),
        "the evaluator's scores"
    );
    let summary = folder.summary();
    assert_eq!(summary["eval"]["auc"], 1.0);
    let alone = folder
        .gradwell(&format!("{flags} --model_dir alone"))
        .exits(0)
        .json();
    assert_eq!(alone["weights_sha256"], summary["weights_sha256"]);
    assert_eq!(
        folder.gradwell(&format!("eval {flags}")).exits(0).json(),
        summary["eval"]
    );

    folder.write(
        "new.csv",
        "x,item,history,shop\n1,4,1|2|3,s1\n2,7,,\n3,8,99,s2\n",
    );
    let predicted = folder
        .gradwell(&format!("predict {flags} new.csv"))
        .exits(0);
    predicted
        .said("'x': ([3, 1], 'float32'), 'item': ([3, 4], 'float32'), 'item_mask': ([3], 'bool'), 'history': ([3, 3, 4], 'float32')")
        .said("'shop': ([3], 'int64')")
        .said("masks: [[1, 1, 1], [0, 0, 0], [1, 0, 0]] [1, 0, 1]");
    let classes = Vec::from_iter(
        predicted
            .stdout()
            .lines()
            .map(|line| line.split(',').next().unwrap().to_owned()),
    );
    assert_eq!(classes, ["prediction", "even", "odd", "even"]);

    let export = "export --model_dir model --output m.safetensors --format";
    folder.gradwell(&format!("{export} safetensors")).exits(0);
    for (file, names) in [
        ("m", ["bias", "weight"]),
        ("m.tables", ["items", "items:ids"]),
    ] {
        let bytes = fs::read(folder.path(&format!("{file}.safetensors"))).unwrap();
        let tensors = safetensors::SafeTensors::deserialize(&bytes).unwrap();
        let mut found = tensors.names();
        found.sort_unstable();
        assert_eq!(found, names);
    }
    folder
        .gradwell(&format!("{export} onnx"))
        .exits(2)
        .said("torch.onnx.export");

    let mut changed = folder.gradwell(&format!("{flags} --model_dir next"));
    changed
        .set("warm_start.from=model features.0.log=true")
        .exits(2)
        .said("features.x.log is true here but false there");
}

#[test]
#[ignore = "needs PyTorch"]
fn windows_over_a_table_give_the_same_bits_on_any_number_of_ps() {
    let folder = Folder::new();
    let flags = history_job(&folder);
    let sets = r#"train.local_steps=3 train.window=change optimizer={"clip_norm":0.1} train.local_optimizer.learning_rate=0.05"#;
    folder
        .gradwell(&format!("launch --ps 3 --workers 1 {flags}"))
        .set(sets)
        .exits(0);
    let alone = folder
        .gradwell(&format!("{flags} --model_dir alone"))
        .set(sets)
        .exits(0)
        .json();
    assert_eq!(alone["weights_sha256"], folder.summary()["weights_sha256"]);
    assert_eq!(alone["eval"]["auc"], 1.0);
}

#[test]
#[ignore = "needs PyTorch"]
fn pictures_need_no_label_and_come_channels_first_on_each_workers_own_gpu() {
    let folder = Folder::new();
    for at in 0..4 {
        fs::create_dir_all(folder.path("photos")).unwrap();
        let red = image::RgbImage::from_pixel(5, 4, image::Rgb([255, 0, 0]));
        red.save(folder.path(&format!("photos/{at}.png"))).unwrap();
    }
    let source = r#"
import os, torch
def model(args):
    print("sees", os.environ.get("CUDA_VISIBLE_DEVICES"), args["features"])
    return torch.nn.Conv2d(3, 3, 1)
def loss(model, batch):
    return (model(batch["image"]) - batch["image"]).square().mean()
def predict(model, batch):
    return batch["image"].mean((2, 3))
"#;
    let job = json!({
        "data": {"train": "photos"},
        "features": [{"name": "image", "type": "image", "shape": [4, 5, 3]}],
        "model": {"device": "cpu"},
        "train": {"batch_size": 1, "max_steps": 100_000},
    });
    let flags = write_job(&folder, source, job);
    let mut launch = folder.gradwell(&format!("launch --workers 2 {flags}"));
    let mut launch = launch.env("CUDA_VISIBLE_DEVICES", "5,3").start();
    launch.wait_for("workers: 2");
    launch.signal(libc::SIGTERM);
    launch
        .exits(143)
        .said("[worker 0] python: sees 5 {'image': [3, 4, 5]}")
        .said("[worker 1] python: sees 3");
    // The same photos in another place.
    fs::create_dir(folder.path("copy")).unwrap();
    fs::rename(folder.path("photos"), folder.path("copy/photos")).unwrap();
    let mut resumed = folder
        .gradwell(&format!("{flags} --data_root copy"))
        .start();
    resumed.wait_for("workers: 1");
    resumed.signal(libc::SIGTERM);
    resumed.exits(143);
    fs::rename(folder.path("copy/photos"), folder.path("photos")).unwrap();
    let predicted = folder
        .gradwell(&format!("predict {flags} photos"))
        .exits(0)
        .stdout();
    assert!(
        predicted.starts_with("path,prediction,prediction_1,prediction_2\nphotos/0.png,1,0,0\n"),
        "{predicted}"
    );
}

#[test]
#[ignore = "needs PyTorch"]
fn a_python_model_follows_its_files_and_replays_to_the_same_bits() {
    let folder = Folder::new();
    let flags = history_job(&folder)
        + " --set data.follow=true --set data.train=in --set data.settle_secs=0.1 \
           --set data.idle_secs=0 --set train.epochs=1 --set evaluate.keep_best=false";
    let rows = std::fs::read_to_string(folder.path("rows.csv")).unwrap();
    folder.write("in/a.csv", &rows);
    let first = folder.gradwell(&flags).exits(0).json()["rows_trained"].as_u64();
    folder.write("in/b.csv", rows.replace("s1", "s9"));
    let launch = format!("launch --ps 1 --workers 2 {flags}");
    let second = folder.gradwell(&launch).exits(0).json();
    assert_eq!(second["rows_trained"], first.unwrap() + 400);
    let curves = std::fs::read_to_string(folder.path("model/metrics.jsonl")).unwrap();
    assert!(curves.contains("progressive_loss") && curves.contains("auc"));
    let replay = format!("{flags} --model_dir again --set data.replay=model");
    let again = folder.gradwell(&replay).exits(0).json();
    assert_eq!(again["weights_sha256"], second["weights_sha256"]);
}

#[test]
#[ignore = "needs PyTorch"]
fn probabilities_or_classes_in_place_of_logits_are_refused() {
    for wrong in [
        "torch.stack([z * 0, z], 1).softmax(1)",
        "(z > z.median()).long()",
    ] {
        let folder = Folder::new();
        let flags = history_job(&folder);
        let source = format!(
            "{}\nlogits = predict\ndef loss(model, batch):\n    return logits(model, batch).mean()\n\
             def predict(model, batch):\n    z = logits(model, batch).reshape(len(batch['label']), -1)[:, -1]\n    return {wrong}\n",
            model_file("history")
        );
        folder.write("model.py", source);
        folder
            .gradwell(&format!("check {flags}"))
            .exits(2)
            .said("return the logits");
    }
}
