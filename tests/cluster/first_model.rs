//! The unedited job of `init`, on tables whose truth is known.

use serde_json::Value;

use crate::harness::*;

/// From 0 to 1, in no order.
fn noise(row: u64, stream: u64) -> f64 {
    let mixed = (row + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15)
        ^ (stream + 1).wrapping_mul(0xd1b5_4a32_d192_ed03);
    let mixed = (mixed ^ mixed >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    (mixed >> 40) as f64 / f64::from(1 << 24)
}

fn table(header: &str, rows: u64, line: impl Fn(u64) -> String) -> String {
    format!(
        "{header}\n{}",
        String::from_iter((0..rows).map(|row| line(row) + "\n"))
    )
}

/// Gives what `init` said, and the summary.
fn train(folder: &Folder, text: &str, flags: &str) -> (String, Value) {
    folder.write("rows.csv", text);
    let mut init = folder.gradwell(&format!("init rows.csv --label y {flags}"));
    let init = init.exits(0);
    folder.write("job.json", init.stdout());
    folder
        .gradwell("--config job.json --model_dir model")
        .exits(0);
    (init.log(), folder.summary())
}

/// The last column of `predict`.
fn predict(folder: &Folder, text: &str) -> Vec<f64> {
    folder.write("new.csv", text);
    let printed = folder
        .gradwell("predict --model_dir model new.csv")
        .exits(0)
        .stdout();
    let last = |line: &str| line.rsplit(',').next().unwrap().parse().unwrap();
    printed.lines().skip(1).map(last).collect()
}

#[test]
fn outliers_harm_neither_training_nor_a_prediction() {
    let folder = Folder::new();
    let text = table("a,b,y", 1000, |row| {
        let (a, b) = (noise(row, 0), noise(row, 1));
        let written = if row % 400 == 7 { 1e12 } else { a };
        format!("{written},{b},{}", 10.0 * a + 5.0 * f64::from(b > 0.5))
    });
    train(&folder, &text, "");
    let predictions = predict(&folder, "a,b\n0.3,0.2\n0.7,0.8\n1e20,0.8\n0.3,-1e20\n");
    for (prediction, (truth, slack)) in
        predictions
            .iter()
            .zip([(3.0, 0.5), (12.0, 0.5), (15.0, 4.0), (3.0, 2.0)])
    {
        assert!((prediction - truth).abs() < slack, "{predictions:?}");
    }
}

#[test]
fn prose_is_learnt_by_its_words_and_pairs_and_ids_are_left_out() {
    let folder = Folder::new();
    let text = table("ticket,review,y", 1000, |row| {
        let filler = |stream| {
            ["the", "чай", "was", "很", "rather", "today", "here"]
                [(7.0 * noise(row, stream)) as usize]
        };
        let (is_good, is_denied) = (noise(row, 0) > 0.5, noise(row, 1) > 0.5);
        let verdict = [["плохо", "not плохо"], ["Good", "not good"]][usize::from(is_good)]
            [usize::from(is_denied)];
        let [a, b, c, d] = [2, 3, 4, 5].map(filler);
        format!(
            "T-{row:x}-a9,{a} {b} {verdict} {c} {d},{}",
            u8::from(is_good != is_denied)
        )
    });
    let (said, summary) = train(&folder, &text, "");
    assert!(
        said.contains("review: free text") && said.contains("--text): ticket"),
        "{said}"
    );
    assert!(summary["eval"]["auc"].as_f64() > Some(0.99), "{summary}");
    let predictions = predict(&folder, "review\nGOOD\nNot ПЛОХО\nnot good\n");
    assert!(
        predictions[0] > 0.5 && predictions[1] > 0.5 && predictions[2] < 0.5,
        "{predictions:?}"
    );
}

#[test]
fn the_latest_rows_are_scored_unseen_and_then_learnt() {
    let folder = Folder::new();
    let stamp = |row: u64| 1_700_000_000 + 40_000 * row;
    let text = table("sold,shop,y", 1000, |row| {
        let (shop, jump) = if row >= 920 {
            ("new", 50.0)
        } else {
            ("old", 0.0)
        };
        format!(
            "{},{shop},{}",
            stamp(row),
            row as f64 / 100.0 + jump + noise(row, 0)
        )
    });
    let (said, summary) = train(&folder, &text, "");
    assert!(
        said.contains("sold: Unix timestamps") && said.contains("sold: the latest rows"),
        "{said}"
    );
    assert_eq!(summary["refit"]["held_out_rows"], 101);
    assert!(summary["eval"]["rmse"].as_f64() > Some(30.0), "{summary}");
    assert_eq!(
        folder.gradwell("eval --model_dir model").exits(0).json(),
        summary["eval"]
    );
    let predictions = predict(
        &folder,
        &format!("sold,shop\n{},new\n{},new\n", stamp(990), stamp(30_000)),
    );
    assert!(
        predictions.iter().all(|it| (it - 60.0).abs() < 8.0),
        "{predictions:?}"
    );
}

#[test]
fn a_refit_counts_each_row_once_an_epoch_through_a_crash() {
    for mode in ["sync", "async"] {
        let folder = Folder::new();
        let flags = folder.counting_job(100);
        let mut job = folder.read_json("configs/count_rows.json");
        let time = serde_json::json!({"name": "time", "type": "numeric", "column": "id"});
        job["features"].as_array_mut().unwrap().push(time);
        job["model"]["inputs"] = ["id"].into();
        job["data"]["holdout_from"] = serde_json::json!({"feature": "time", "value": 80});
        folder.write("job.json", job.to_string());
        let flags = flags.replace("configs/count_rows.json", "job.json");
        let sets =
            format!("train.mode={mode} train.epochs=2 train.refit_epochs=3 train.step_delay_ms=5");
        let lanes = format!(
            "train.batches_per_step={}",
            if mode == "sync" { "1" } else { "null" }
        );
        let cluster = Cluster::new(&folder, &[("ps", 2), ("worker", 2)]);
        let start = |at| {
            cluster
                .node("worker", at, &flags)
                .set(&sets)
                .set(&lanes)
                .start()
        };
        let (mut servers, mut leader, mut other) = (cluster.start("ps", ""), start(0), start(1));
        leader.wait_for_step(170);
        leader.kill();
        let mut again = start(0);
        all_exit(0, servers.iter_mut().chain([&mut other, &mut again]));
        assert_eq!(
            folder.visits("rows.csv"),
            [[5.0; 80].to_vec(), [3.0; 20].to_vec()].concat()
        );
        let summary = folder.summary();
        assert_eq!(
            (&summary["rows_trained"], &summary["eval"]["rows"]),
            (&460.into(), &20.into())
        );
        assert_eq!(
            summary["eval"]["mae"], 1e6,
            "they were scored before any visit"
        );
        let status = folder
            .gradwell("status --model_dir model")
            .exits(0)
            .stdout();
        let scored = format!("evaluation at step {}", summary["refit"]["scored_at_step"]);
        assert!(status.contains(&scored), "{status}");
    }
}

#[test]
fn importance_follows_columns_through_vectors_and_crosses() {
    let folder = Folder::new();
    // Sorted by `slope`, so a shuffle within batches would hardly move it.
    folder.write(
        "rows.csv",
        table("slope,idle,left,right,y", 6000, |row| {
            let [left, right] = [0, 1].map(|stream| noise(row, stream) > 0.5);
            let slope = row as f64 / 6000.0;
            format!(
                "{slope},{},{left},{right},{}",
                noise(row, 2),
                6.0 * slope + f64::from(left != right)
            )
        }),
    );
    folder.write(
        "job.json",
        r#"{
        "data": {"train": "rows.csv", "label": {"column": "y", "type": "number"}},
        "features": [
            {"name": "numbers", "type": "numeric", "columns": ["idle", "slope"]},
            {"name": "left", "type": "vocabulary"},
            {"name": "right", "type": "vocabulary"},
            {"name": "both", "type": "crossed", "of": ["left", "right"]}
        ],
        "model": {"preset": "linear", "inputs": ["numbers", "both"]},
        "optimizer": {"learning_rate": 0.05, "schedule": {"type": "cosine"}},
        "train": {"epochs": 20}
    }"#,
    );
    folder
        .gradwell("--config job.json --model_dir model")
        .exits(0);
    let result = folder
        .gradwell("eval --model_dir model rows.csv --importance")
        .exits(0)
        .json();
    let ranked = result["importance"].as_array().unwrap();
    assert_eq!(
        (&ranked[0]["column"], &ranked[3]["column"]),
        (&"slope".into(), &"idle".into())
    );
    // A shuffle costs twice the variance of a column's term. The label's variance is 3.25.
    for (entry, cost) in ranked.iter().zip([6.0, 0.5, 0.5, 0.0]) {
        let near = |key: &str, truth: f64| {
            (entry[key].as_f64().unwrap() - truth).abs() < 0.01 + 0.05 * truth
        };
        assert!(
            near("loss_increase", cost) && near("r2_decrease", cost / 3.25),
            "{entry}"
        );
    }
}

#[test]
fn no_threshold_has_a_better_f1_than_the_one_reported() {
    let folder = Folder::new();
    let is_rare = |row| noise(row, 0).powi(8) > 0.2 + noise(row, 1);
    let text = table("x,y", 600, |row| {
        format!("{},{}", noise(row, 0), u8::from(is_rare(row)))
    });
    train(&folder, &text, "");
    let probabilities = predict(&folder, &text);
    let f1 = |threshold: f64| {
        let rows = (0..)
            .zip(&probabilities)
            .map(|(row, &it)| (is_rare(row), it >= threshold));
        let hits = rows
            .clone()
            .filter(|&(label, chosen)| label && chosen)
            .count();
        2.0 * hits as f64
            / rows
                .map(|(label, chosen)| f64::from(label) + f64::from(chosen))
                .sum::<f64>()
    };
    let best = &folder
        .gradwell("eval --model_dir model rows.csv")
        .exits(0)
        .json()["best_f1"];
    let [threshold, reported] = ["threshold", "f1"].map(|key| best[key].as_f64().unwrap());
    assert!((f1(threshold) - reported).abs() < 1e-9, "{best}");
    assert!(
        probabilities
            .iter()
            .all(|&other| f1(other) < reported + 0.02),
        "{best}"
    );
}
