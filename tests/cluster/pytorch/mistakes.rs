//! Mistakes in the user's file and in the job, and changes between two starts.

use super::*;

const SOUND: &str = r#"
import torch
def model(args):
    return torch.nn.Linear(2, 1)
def dataset(split, args):
    return torch.arange(40.0).view(20, 2)
def loss(model, batch):
    return model(batch).square().mean()
"#;

fn job(folder: &Folder, more: &str) -> String {
    write_job(
        folder,
        &format!("{SOUND}{more}\n"),
        json!({"train": {"batch_size": 4}}),
    )
}

#[test]
fn keys_that_do_not_fit_a_python_model_are_refused_without_python() {
    let folder = Folder::new();
    folder.write("job.json", r#"{"model": {"python": "model.py"}}"#);
    for (sets, message) in [
        (
            "model.hidden=[4]",
            "model.hidden does not apply to a Python model",
        ),
        (
            r#"model.watch=["a"]"#,
            "model.watch does not apply to a Python model",
        ),
        ("model.device=gpu", "use auto, cpu, cuda or cuda:N"),
        ("model.loaders=0", "model.loaders is 0"),
        ("model.embeddings.user=4", "the job has none"),
        ("train.precision=bf16", "use torch.autocast"),
        ("model.python=python3", "The interpreter is --python"),
        (
            "evaluate.metric=margin evaluate.keep_best=true",
            "set evaluate.higher_is_better",
        ),
        (
            "train.local_steps=2 optimizer.type=ftrl",
            "which has no ftrl",
        ),
        (
            "train.local_steps=2 optimizer.type=rmsprop optimizer.initial_accumulator=1",
            "whose rmsprop starts at 0",
        ),
        ("", "cannot read"),
    ] {
        folder
            .gradwell("--config job.json --model_dir model")
            .set(sets)
            .exits(2)
            .said(message);
    }
    folder.write("model.py", SOUND);
    for (program, message) in [
        ("./none", "cannot run"),
        ("true", "must name Python 3.9 or later"),
    ] {
        folder
            .gradwell(&format!(
                "--config job.json --model_dir model --python {program}"
            ))
            .exits(2)
            .said(message);
    }
    folder
        .gradwell("--config configs/toy.json")
        .set("model.threads=1")
        .exits(2)
        .said("model.threads does not apply");
}

#[test]
#[ignore = "needs PyTorch"]
fn mistakes_in_the_file_are_named() {
    let folder = Folder::new();
    for (more, message) in [
        (
            "import not_installed",
            "No module named 'not_installed'; install it",
        ),
        ("del loss", "model.py has no function loss(model, batch)"),
        (
            "def loss(model, batch): return model(batch)",
            "loss() gave a tensor of shape [4, 1]",
        ),
        (
            "def loss(model, batch): return torch.ones(2**45)",
            "lower train.batch_size",
        ),
        (
            "def metrics(model, batch): return {'acc': batch}",
            "metrics() gave a tensor of shape [4, 2] for acc",
        ),
        (
            "def dataset(split, args): return iter([])",
            "return something with a length",
        ),
        (
            "def loss(model, batch): model.bias.data += 1; return model(batch).sum()",
            "changed the parameter bias in place",
        ),
        (
            "def model(args): m = torch.nn.Linear(2, 1); m.bias.requires_grad_(False); return m\n\
             def loss(model, batch): return model.requires_grad_()(batch).sum()",
            "loss() unfroze bias",
        ),
        (
            "def model(args): m = torch.nn.Linear(2, 1); m.register_buffer('low', torch.ones(1)); return m\n\
             def loss(model, batch): model.low.resize_(2); return model(batch).sum()",
            "changed the shape or type of the buffer low",
        ),
        (
            "import os\ndef collate(rows): return torch.stack(rows) + hash(os.urandom(8)) % 1000 / 7",
            "differs from one read to the next",
        ),
    ] {
        folder
            .gradwell(&format!("check {}", job(&folder, more)))
            .exits(2)
            .said(message);
    }
    let mut bare = folder.gradwell(&format!("check {}", job(&folder, "")));
    folder.write("shadow/torch.py", "raise ImportError('none here')");
    bare.env("PYTHONPATH", folder.path("shadow"))
        .exits(2)
        .said("cannot import PyTorch (none here); install");
}

#[test]
#[ignore = "needs PyTorch"]
fn eval_scores_the_rows_that_training_did_or_refuses() {
    let folder = Folder::new();
    let fitted = "scale = 1\ndef dataset(split, args):\n  global scale\n  \
                  if split == 'train': scale = float(open('scale').read())\n  \
                  return torch.arange(40.0).view(20, 2) / scale";
    let flags = job(&folder, fitted);
    folder.write("scale", "40");
    let summary = folder.gradwell(&flags).exits(0).json();
    let mut eval = folder.gradwell(&format!("eval {flags}"));
    assert_eq!(eval.exits(0).json(), summary["eval"]);
    fs::remove_file(folder.path("scale")).unwrap();
    (eval.exits(2).said(r#"without dataset("train")"#))
        .said("is not the one that the job began with");
}

#[test]
#[ignore = "needs PyTorch"]
fn metrics_that_leave_the_module_in_training_mode_do_not_change_the_loss() {
    let eval = |more: &str| {
        let folder = Folder::new();
        let dropout = "def model(args): return torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(2, 1))";
        let flags = job(&folder, &format!("{dropout}\n{more}"));
        folder.gradwell(&flags).exits(0).json()["eval"].take()
    };
    assert_eq!(
        eval("def metrics(model, batch): model.train(); return {}"),
        eval("")
    );
}

#[test]
#[ignore = "needs PyTorch"]
fn batches_may_be_sparse_or_jagged() {
    let folder = Folder::new();
    let more = "def collate(rows): return (torch.nested.nested_tensor(rows, layout=torch.jagged), \
                torch.sparse_coo_tensor([[0], [0]], [1.0], (2**21, 2**21)))\n\
                def loss(model, batch): return model(batch[0].to_padded_tensor(0.0)).square().mean()";
    let summary = folder.gradwell(&job(&folder, more)).exits(0).json();
    assert_eq!(summary["rows_trained"], 20);
}

#[test]
#[ignore = "needs PyTorch"]
fn an_exception_comes_with_its_traceback_and_its_row() {
    let folder = Folder::new();
    let rows = "class Rows(list):\n  def __getitem__(self, i): return torch.ones(2) * (1 / (i - 13))\n\
                def dataset(split, args): return Rows(range(20)) if split == 'train' else None";
    folder
        .gradwell(&job(&folder, rows))
        .exits(2)
        .said("model.py\", line 10, in __getitem__\n")
        .said(r#"row 13 of dataset("train") raised ZeroDivisionError at model.py, line 10"#)
        .never_said("<gradwell");
}

#[test]
#[ignore = "needs PyTorch"]
fn edited_code_resumes_only_with_the_same_variables_and_rows() {
    let folder = Folder::new();
    let flags = job(
        &folder,
        "def dataset(split, args): return torch.ones(20, 2) * int(open('scale').read())",
    );
    folder.write("scale", "1");
    folder.gradwell(&flags).exits(0).never_said("resuming");
    let resume = |flags: &str, code| folder.gradwell(flags).set("train.epochs=2").exits(code);
    folder.write("scale", "2");
    resume(&flags, 2).said("is not the one that the job began with");
    resume(
        &job(&folder, "def model(args): return torch.nn.Linear(2, 3)"),
        2,
    )
    .said("weight is [3, 2] here, but [1, 2] in the job");
    resume(
        &job(
            &folder,
            "def dataset(split, args): return torch.ones(21, 2)",
        ),
        2,
    )
    .said(r#"dataset("train") has 21 rows here, but had 20"#);
    let edited = job(
        &folder,
        "def metrics(model, batch): print('\\x1b[2J'); return {'margin': 1.5}",
    );
    let resumed = resume(&edited, 0);
    resumed
        .said("model.py was edited")
        .said("python: \\u001b[2J")
        .said("margin 1.5000");
    assert_eq!(
        (
            &resumed.json()["rows_trained"],
            &resumed.json()["eval"]["margin"]
        ),
        (&json!(40), &json!(1.5))
    );

    let mut record = folder.read_json("model/job.json");
    record["model"]["python"]["torch"] = json!("1.0");
    folder.write("model/job.json", record.to_string());
    let mut other = folder.gradwell(&edited);
    other
        .set("train.epochs=3")
        .exits(2)
        .said("the job began with PyTorch 1.0 on");
    other.set("model.deterministic=false").exits(0);
}

#[test]
#[ignore = "needs PyTorch"]
fn a_models_own_metric_decides_and_one_that_it_lacks_is_refused_at_the_start() {
    let folder = Folder::new();
    let flags = job(
        &folder,
        "def metrics(model, batch): return {'hit_rate': loss(model, batch)}",
    );
    let decide = |metric: &str, code| {
        let sets =
            format!("train.epochs=50 evaluate.early_stopping.patience=2 evaluate.metric={metric}");
        folder.gradwell(&flags).set(&sets).exits(code)
    };
    decide("accuracy", 2)
        .said("choose one of loss, hit_rate")
        .never_said("examples/s");
    // It is named like a score, and falls.
    assert_eq!(decide("hit_rate", 0).json()["global_step"], 15);
    assert!(
        fs::read_to_string(folder.path("model/metrics.jsonl"))
            .unwrap()
            .contains("hit_rate")
    );
}
