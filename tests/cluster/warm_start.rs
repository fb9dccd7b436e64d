//! A job that begins from an earlier model, or from a file of weights.

use serde_json::json;

use crate::harness::*;

fn predictions(folder: &Folder, model: &str, file: &str) -> Vec<f64> {
    let table = folder
        .gradwell(&format!("predict --model_dir {model} {file}"))
        .exits(0)
        .stdout();
    let column = table
        .lines()
        .next()
        .unwrap()
        .split(',')
        .position(|name| name.starts_with("probability"))
        .unwrap();
    table
        .lines()
        .skip(1)
        .map(|row| row.split(',').nth(column).unwrap().parse().unwrap())
        .collect()
}

/// The mean and the largest difference between two models' predictions.
fn gap(folder: &Folder, models: [&str; 2], file: &str) -> [f64; 2] {
    let [a, b] = models.map(|model| predictions(folder, model, file));
    assert!(a.len() == b.len() && a.iter().any(|&value| value != a[0]));
    let gaps = || a.iter().zip(&b).map(|(a, b)| (a - b).abs());
    [
        gaps().sum::<f64>() / a.len() as f64,
        gaps().fold(0.0, f64::max),
    ]
}

#[track_caller]
fn train(folder: &Folder, model: &str, sets: &str) -> Process {
    folder
        .gradwell(&format!("--config job.json --model_dir {model}"))
        .set(sets)
        .exits(0)
}

/// `old.csv`, and `new.csv` with other numbers and with values that sort among the old ones.
fn two_days() -> Folder {
    let folder = Folder::new();
    for (name, step, shift) in [("old.csv", 2, 0), ("new.csv", 1, 5)] {
        let line = |row: u64| {
            let (x, shop, user) = (row % 13 + shift, row % 5 * step, row % 37 * step);
            format!(
                "{x},{},s{shop},u{user},t{},{},{}\n",
                row % 3,
                row % 97,
                u8::from(x + shop > 9),
                row % 3
            )
        };
        folder.write(
            name,
            format!(
                "x,y,shop,user,tag,label,kind\n{}",
                String::from_iter((0..200).map(line))
            ),
        );
    }
    let job = json!({
        "data": {"train": "old.csv", "label": {"column": "label", "type": "class"}},
        "features": [
            {"name": "x", "type": "numeric"}, {"name": "shop", "type": "vocabulary"},
            {"name": "user", "type": "vocabulary"}, {"name": "tag", "type": "hashed"},
        ],
        "model": {"preset": "wide_and_deep", "hidden": [8], "embeddings": {"user": 4, "tag": 4}},
        "optimizer": {"type": "adagrad"},
        "train": {"batch_size": 50, "epochs": 5, "shuffle": false},
    });
    folder.write("job.json", job.to_string());
    folder
}

#[test]
fn the_two_day_example_goes_on_from_yesterday() {
    let folder = Folder::new();
    let run = |words: &str, sets: &str| {
        folder
            .gradwell(&format!("{words} --config configs/daily.json"))
            .set(sets)
            .exits(0)
    };
    let (file, today) = (
        "data/adult.data.gz",
        "data.train=data/adult.data.gz warm_start.from=day1",
    );
    run("launch --ps 2 --workers 1 --model_dir day1", "");
    run("--model_dir zero", &format!("{today} train.max_steps=0"));
    assert!(gap(&folder, ["day1", "zero"], file)[1] < 1e-6);
    run("--model_dir one", &format!("{today} train.max_steps=1"));
    let [mean, _] = gap(&folder, ["day1", "one"], file);
    assert!(0.0 < mean && mean < 0.02, "{mean}");
    run("launch --ps 3 --workers 2 --model_dir day2", today).said("taking");
    let loss = |model| {
        folder
            .gradwell(&format!("eval --model_dir {model} {file}"))
            .exits(0)
            .json()["loss"]
            .as_f64()
            .unwrap()
    };
    assert!(loss("day2") < loss("day1"));

    std::fs::remove_dir_all(folder.path("day1")).unwrap();
    run("--model_dir one", &format!("{today} train.max_steps=2")).said("at step 1");
}

#[test]
fn two_warm_starts_give_the_bits_of_one_long_job() {
    for optimizer in [
        "adam",
        "adagrad",
        "rowwise_adagrad",
        "momentum",
        "rmsprop",
        "ftrl",
    ] {
        let folder = two_days();
        let sets = format!("optimizer.type={optimizer} tables.admit_after=5");
        train(&folder, "whole", &format!("{sets} train.epochs=4"));
        train(&folder, "a", &format!("{sets} train.epochs=1"));
        train(
            &folder,
            "b",
            &format!("{sets} train.epochs=1 warm_start.from=a"),
        );
        train(
            &folder,
            "c",
            &format!("{sets} train.epochs=1 warm_start.from=b"),
        );
        train(&folder, "c", &format!("{sets} train.epochs=2"));
        if optimizer == "ftrl" {
            // Its linear term is computed again, with other rounding.
            assert!(gap(&folder, ["whole", "c"], "old.csv")[1] < 1e-3);
            continue;
        }
        let digest = |model: &str| {
            folder.read_json(&format!("{model}/summary.json"))["weights_sha256"].clone()
        };
        assert_eq!(digest("whole"), digest("c"), "{optimizer}");
        train(
            &folder,
            "d",
            &format!("{sets} train.epochs=2 warm_start.from=b warm_start.optimizer_state=false"),
        );
        assert_ne!(digest("whole"), digest("d"), "{optimizer}");
    }
}

#[test]
fn new_values_and_features_change_no_prediction_until_they_are_trained() {
    let folder = two_days();
    train(&folder, "old", "");
    let today = "data.train=new.csv warm_start.from=old";
    train(&folder, "zero", &format!("{today} train.max_steps=0"));
    assert!(gap(&folder, ["old", "zero"], "new.csv")[1] < 1e-6);

    let deep = r#"model.deep=["x","shop","user"] model.wide=["shop"] model.embeddings={"user":4}"#;
    let mut job = folder.read_json("job.json");
    job["features"][3] = json!({"name": "y", "type": "numeric"});
    folder.write("job.json", job.to_string());
    train(
        &folder,
        "narrow",
        &format!(r#"{deep} model.wide=["shop","y"]"#),
    );
    let wider = format!(r#"{deep} model.wide=["shop","y"] model.deep=["y","user","shop","x"]"#);
    train(
        &folder,
        "wider",
        &format!("{wider} data.train=new.csv warm_start.from=narrow train.max_steps=0"),
    );
    assert!(gap(&folder, ["narrow", "wider"], "new.csv")[1] < 1e-6);
}

#[test]
fn ftrl_keeps_weights_that_another_optimizer_trained() {
    let folder = two_days();
    train(&folder, "old", "optimizer.learning_rate=0.3");
    let ftrl = "optimizer.type=ftrl optimizer.learning_rate=0.001 optimizer.l1=0.5 optimizer.l2=1 optimizer.beta=0.5";
    train(
        &folder,
        "new",
        &format!("{ftrl} warm_start.from=old train.max_steps=1"),
    );
    let [mean, largest] = gap(&folder, ["old", "new"], "old.csv");
    assert!(mean > 0.0 && largest < 0.01, "{largest}");
}

#[test]
fn chosen_variables_are_taken_and_a_head_for_other_classes_starts_fresh() {
    let folder = two_days();
    train(&folder, "old", "");
    let values = |model: &str, name: &str| {
        folder
            .gradwell(&format!("inspect --model_dir {model} --tensor {name}"))
            .exits(0)
            .json()["values"]
            .clone()
    };
    let sets = "warm_start.from=old data.label.column=kind warm_start.exclude=*/bias freeze.variables=deep/hidden_1/kernel";
    train(&folder, "new", sets)
        .said("starting fresh (it had 1 outputs and has 3)")
        .said("starting fresh (not chosen): ");
    assert_eq!(
        values("old", "deep/hidden_1/kernel"),
        values("new", "deep/hidden_1/kernel")
    );
    assert_ne!(
        values("old", "deep/hidden_1/bias"),
        values("new", "deep/hidden_1/bias")
    );
}

#[test]
fn an_input_or_a_head_of_another_meaning_is_refused_by_its_key() {
    let folder = two_days();
    train(&folder, "old", "");
    let number = "data.label.type=number";
    train(&folder, "number", number);
    let normalized = r#"features.3={"name":"y","type":"numeric"} model={"layers":[{"name":"all","type":"concat","inputs":["x","y"]},{"name":"norm","type":"batch_norm"},{"name":"out","type":"dense","units":1}]}"#;
    train(&folder, "normalized", normalized);
    for (from, base, sets, words) in [
        (
            "old",
            "",
            "features.x.standardize=false",
            "features.x.standardize is false here but true there",
        ),
        ("old", "", "features.x.log=true", "features.x.log"),
        ("old", "", "features.x.default=-1", "features.x.default"),
        ("old", "", "features.x.column=y", "features.x.column"),
        (
            "old",
            "",
            "features.user.column=shop",
            "features.user.column",
        ),
        ("old", "", "features.tag.column=shop", "features.tag.column"),
        ("old", "", "features.user.type=hashed", "features.user.type"),
        ("old", "", "data.label.classes=[1,0]", "data.label.classes"),
        ("number", number, "data.label.column=y", "data.label.column"),
        (
            "number",
            number,
            r#"model.heads=[{"mean":3}]"#,
            "model.heads[0].mean",
        ),
        (
            "number",
            number,
            r#"model.heads=[{"deviation":3}]"#,
            "model.heads[0].deviation",
        ),
        (
            "number",
            number,
            r#"model.heads=[{"log":true}]"#,
            "model.heads[0].log",
        ),
        (
            "normalized",
            normalized,
            r#"model.layers.0.inputs=["y","x"]"#,
            "is y here but x there",
        ),
    ] {
        folder
            .gradwell("--config job.json --model_dir new")
            .set(&format!("warm_start.from={from} {base} {sets}"))
            .exits(2)
            .said(words);
        assert!(!folder.path("new").exists(), "{sets}");
    }

    let spelled_out = "features.x.standardize=true features.x.log=false features.x.column=x";
    train(
        &folder,
        "same",
        &format!("warm_start.from=old train.max_steps=0 {spelled_out}"),
    );
    assert!(gap(&folder, ["old", "same"], "new.csv")[1] < 1e-6);
    let excluded = r#"warm_start.exclude=["deep/hidden_1/kernel"]"#;
    train(
        &folder,
        "new",
        &format!("warm_start.from=old features.x.log=true {excluded}"),
    );
}

#[test]
fn a_feature_does_not_take_over_the_weights_of_one_that_it_replaces() {
    let folder = two_days();
    let only = |name| {
        format!(r#"features=[{{"name":"{name}","type":"numeric"}}] model={{"preset":"mlp"}}"#)
    };
    train(&folder, "old", &only("x"));
    folder
        .gradwell("--config job.json --model_dir new")
        .set(&format!("warm_start.from=old {}", only("y")))
        .exits(2)
        .said("is y here but x there");
}

#[test]
fn an_export_serves_as_pretrained_weights() {
    let folder = two_days();
    train(&folder, "old", "");
    folder
        .gradwell("export --model_dir old --format safetensors --output old.safetensors")
        .exits(0);
    train(
        &folder,
        "new",
        "warm_start.pretrained=old.safetensors train.max_steps=0",
    );
    assert_eq!(gap(&folder, ["old", "new"], "new.csv"), [0.0; 2]);
}

#[test]
fn mistakes_are_reported_before_anything_is_written() {
    let folder = two_days();
    train(&folder, "old", "");
    folder
        .gradwell("export --model_dir old --format safetensors --output old.safetensors")
        .exits(0);
    let whole = std::fs::read(folder.path("old.safetensors")).unwrap();
    folder.write("cut.safetensors", &whole[..whole.len() - 1]);
    folder.write(
        "lfs.safetensors",
        "version https://git-lfs.github.com/spec/v1\n",
    );
    for (sets, words) in [
        ("train.max_steps=0", "train.max_steps is 0"),
        ("warm_start.exclude=x", "names no source"),
        ("warm_start.from=nowhere", "holds no job"),
        (
            "warm_start.from=old warm_start.variables=depe/*",
            "matches no variable",
        ),
        (
            "warm_start.from=old warm_start.exclude=*",
            "nothing in it fits",
        ),
        (
            "warm_start.from=old model.hidden=[9]",
            "deep/hidden_1/kernel does not fit",
        ),
        (
            "warm_start.from=old features.tag.size=50",
            "features.tag.size is 50 here",
        ),
        (
            r#"warm_start.from=old features.shop.values=["s2","s0"]"#,
            r#"features.shop.values[0] is "s2" here but "s0" there"#,
        ),
        (
            "warm_start.pretrained=../weights.pt",
            "ends in .safetensors",
        ),
        ("warm_start.pretrained=cut.safetensors", "bytes instead of"),
        ("warm_start.pretrained=lfs.safetensors", "git lfs pull"),
        (
            "warm_start.pretrained=old.safetensors model.hidden=[8,8]",
            "nothing for deep/hidden_2/kernel",
        ),
    ] {
        for command in ["", "check"] {
            folder
                .gradwell(&format!("{command} --config job.json --model_dir new"))
                .set(sets)
                .exits(2)
                .said(words);
        }
        assert!(!folder.path("new").exists(), "{sets}");
    }
}
