//! Jobs with `data.follow`, whose files arrive while they run.

use std::fs;
use std::io::Write;
use std::ops::Range;
use std::thread;

use serde_json::{Value, json};

use crate::harness::server::Server;
use crate::harness::store::Store;
use crate::harness::*;

const QUICK: &str = "--set data.follow=true --set data.train=in --set data.settle_secs=0.1 \
                     --set data.poll_secs=0.02";

fn counted_rows(ids: Range<u64>) -> String {
    let lines = ids.map(|id| format!("{id},1000000\n"));
    format!("id,target\n{}", String::from_iter(lines))
}

/// The counting job on the folder `in`. `rows.csv` has all these ids, for `predict`.
fn counting_job(folder: &Folder, ids: usize) -> String {
    format!("{} {QUICK} --set train.epochs=1", folder.counting_job(ids))
}

/// It appears whole, so that no pause of the test can make a half of it settle.
fn deliver(folder: &Folder, name: &str, content: impl AsRef<[u8]>) {
    folder.write("in/.writing", content);
    fs::rename(folder.path("in/.writing"), folder.path("in").join(name)).unwrap();
}

fn status(folder: &Folder) -> Value {
    let mut command = folder.gradwell("status --model_dir model --json");
    command.exits(0).json()["follow"].take()
}

fn names(paths: &Value) -> Vec<&str> {
    let paths = paths.as_array().unwrap().iter();
    let paths = paths.map(|it| it.as_str().or(it["file"].as_str()).unwrap());
    paths.map(|path| path.rsplit('/').next().unwrap()).collect()
}

/// Takes what is there, and finishes.
fn catch_up(folder: &Folder, job: &str) -> Process {
    folder.gradwell(job).set("data.idle_secs=0").exits(0)
}

#[test]
fn the_first_files_get_the_epochs_and_each_later_one_is_trained_once() {
    let folder = Folder::new();
    let job = counting_job(&folder, 40) + " --set train.epochs=3 --set checkpoint.every_secs=0.05";
    let mut process = folder.gradwell(&job).set("timeouts.stall_secs=30").start();
    process.wait_for("waiting for a first file");
    deliver(&folder, "z.csv", counted_rows(0..10));
    process.wait_for("saved checkpoint");
    deliver(&folder, "a.csv", counted_rows(10..25));
    process.wait_for("a.csv: 15 rows");
    let lines = (25..40).map(|id| format!("{}\n", json!({"id": id, "target": 1e6})));
    deliver(&folder, "b.jsonl", String::from_iter(lines));
    process.wait_for("b.jsonl: 15 rows");
    process.signal(libc::SIGTERM);
    process.exits(143);

    let summary = catch_up(&folder, &job).json();
    assert_eq!(summary["stop_reason"], "idle");
    assert_eq!(summary["rows_trained"], 60);
    let expected = [[3.0; 10], [1.0; 10], [1.0; 10], [1.0; 10]];
    assert_eq!(folder.visits("rows.csv"), expected.concat());
    catch_up(&folder, &job).said("already finished");
}

#[test]
fn waiting_for_files_is_no_stall_for_any_process() {
    let folder = Folder::new();
    let job = counting_job(&folder, 20)
        + " --set timeouts.stall_secs=3 --set timeouts.peer_secs=3 --set data.idle_secs=5 \
           --set data.settle_secs=4";
    deliver(&folder, "a.csv", counted_rows(0..20));
    let mut launch = folder.gradwell(&format!("launch --ps 1 --workers 2 {job}"));
    assert_eq!(launch.exits(0).json()["stop_reason"], "idle");
    folder.assert_each_row_counted(1);
}

#[test]
fn a_file_is_not_taken_while_it_is_written_or_has_a_temporary_name() {
    let folder = Folder::new();
    let job = counting_job(&folder, 50);
    deliver(&folder, "a.csv", counted_rows(0..10));
    let (rows, mut open) = (
        counted_rows(10..30),
        fs::File::create(folder.path("in/b.csv")).unwrap(),
    );
    let (start, rest) = rows.split_at(counted_rows(10..15).len());
    open.write_all(start.as_bytes()).unwrap();
    deliver(&folder, "c.csv.part", counted_rows(30..35));
    folder.write("in/batch.tmp/d.csv", counted_rows(30..35));
    std::os::unix::fs::symlink("a.csv", folder.path("in/0-latest.csv")).unwrap();
    fs::hard_link(folder.path("in/a.csv"), folder.path("in/twin.csv")).unwrap();
    std::os::unix::fs::symlink("nowhere", folder.path("in/broken.csv")).unwrap();
    assert_eq!(
        catch_up(&folder, &job).said("broken.csv").json()["rows_trained"],
        10
    );
    assert_eq!(status(&folder)["arriving_files"], 1);

    open.write_all(rest.as_bytes()).unwrap();
    drop(open);
    folder.write("in/c.csv.part", counted_rows(30..50));
    fs::rename(folder.path("in/c.csv.part"), folder.path("in/c.csv")).unwrap();
    catch_up(&folder, &job);
    folder.assert_each_row_counted(1);
}

#[test]
fn a_bad_file_is_set_aside_until_it_is_mended() {
    let folder = Folder::new();
    let job = counting_job(&folder, 30);
    deliver(&folder, "a.csv", counted_rows(0..10));
    deliver(&folder, "b.csv", counted_rows(10..20) + "oops,1\n");
    deliver(&folder, "c.csv.gz", b"\x1f\x8b\x08");
    deliver(&folder, "d.csv", "id,target\n");
    let first = catch_up(&folder, &job);
    first.said("b.csv, line 12").said("d.csv has no rows");
    let follow = &first.json()["follow"];
    assert_eq!(names(&follow["set_aside"]), ["b.csv", "c.csv.gz", "d.csv"]);
    assert_eq!(status(&folder)["set_aside"], follow["set_aside"]);

    let job = job + " --set data.max_bad_rows=1";
    assert_eq!(catch_up(&folder, &job).json()["rows_trained"], 20);
    deliver(&folder, "d.csv", counted_rows(20..30));
    let second = catch_up(&folder, &job).json();
    assert_eq!(names(&second["follow"]["set_aside"]), ["c.csv.gz"]);
    assert_eq!(second["bad_rows"], 1);
    folder.assert_each_row_counted(1);
}

#[test]
fn a_job_that_fits_none_of_its_first_files_is_refused() {
    let folder = Folder::new();
    let job = counting_job(&folder, 1);
    deliver(&folder, "a.csv", "id,traget\n1,1\n");
    folder.gradwell(&job).exits(2).said("traget");
    folder
        .gradwell(&format!("check {job}"))
        .exits(2)
        .said("traget");
    let mut empty = folder.gradwell(&job);
    empty.set("data.train=nowhere data.idle_secs=0");
    empty
        .exits(2)
        .said("nowhere does not exist")
        .said("data.idle_secs");
}

#[test]
fn a_file_that_is_changed_touched_or_moved_is_never_trained_again() {
    let folder = Folder::new();
    let job = counting_job(&folder, 40);
    deliver(&folder, "a.csv", counted_rows(0..10));
    catch_up(&folder, &job);
    for (name, ids) in [("b.csv", 10..20), ("c.csv", 20..30), ("d.csv", 30..40)] {
        deliver(&folder, name, counted_rows(ids));
    }
    catch_up(&folder, &job);
    fs::create_dir(folder.path("in/done")).unwrap();
    fs::rename(folder.path("in/a.csv"), folder.path("in/done/a.csv")).unwrap();
    deliver(&folder, "b.csv", counted_rows(10..21));
    deliver(&folder, "c.csv", counted_rows(20..30));
    deliver(&folder, "d.csv", counted_rows(20..30));
    let last = catch_up(&folder, &job);
    last.said("b.csv aside: it has changed");
    assert_eq!(
        names(&last.json()["follow"]["set_aside"]),
        ["b.csv", "d.csv"]
    );
    folder.assert_each_row_counted(1);

    // The same rows under a new name are new rows.
    deliver(&folder, "e.csv", counted_rows(20..30));
    assert_eq!(catch_up(&folder, &job).json()["rows_trained"], 50);
}

#[test]
fn the_files_that_status_calls_deletable_are_not_needed_by_any_kept_checkpoint() {
    ["async", "sync"]
        .into_iter()
        .for_each(delete_what_status_lists);
}

fn delete_what_status_lists(mode: &str) {
    let folder = Folder::new();
    let job = counting_job(&folder, 40) + " --set checkpoint.keep=2 --set train.mode=" + mode;
    for (name, ids) in [("a.csv", 0..10), ("b.csv", 10..20), ("c.csv", 20..30)] {
        deliver(&folder, name, counted_rows(ids));
        catch_up(&folder, &job);
    }
    let follow = status(&folder);
    assert_eq!(names(&follow["deletable"]), ["a.csv", "b.csv"]);
    for path in follow["deletable"].as_array().unwrap() {
        fs::remove_file(path.as_str().unwrap()).unwrap();
    }
    deliver(&folder, "d.csv", counted_rows(30..40));
    let follow = status(&folder);
    assert_eq!(
        (&follow["deletable"], &follow["arriving_files"]),
        (&json!([]), &json!(1))
    );

    fs::write(folder.checkpoints()[1].join("manifest.json"), "damaged").unwrap();
    folder.gradwell(&format!("check {job}")).exits(0);
    catch_up(&folder, &job).said("at step");
    folder.assert_each_row_counted(1);
}

#[test]
fn files_that_are_deleted_too_early_are_named_and_the_job_goes_on() {
    let folder = Folder::new();
    let job = counting_job(&folder, 40) + " --set timeouts.read_secs=1";
    deliver(&folder, "a.csv", counted_rows(0..10));
    catch_up(&folder, &job);
    for (name, ids) in [("b.csv", 10..20), ("c.csv", 20..30), ("d.csv", 30..40)] {
        deliver(&folder, name, counted_rows(ids));
    }
    let mut process = folder.gradwell(&job).start();
    process.wait_for("d.csv: 10 rows");
    process.kill();
    for name in ["in/b.csv", "in/c.csv"] {
        fs::remove_file(folder.path(name)).unwrap();
    }
    let last = catch_up(&folder, &job);
    last.said("b.csv aside: 10 of its rows are not trained, since it was deleted");
    assert_eq!(
        names(&last.json()["follow"]["set_aside"]),
        ["b.csv", "c.csv"]
    );
    assert_eq!(last.json()["rows_trained"], 20);
    let expected = [[1.0; 10], [0.0; 10], [0.0; 10], [1.0; 10]];
    assert_eq!(folder.visits("rows.csv"), expected.concat());
}

#[test]
fn nothing_is_given_up_while_the_folder_is_empty_and_a_first_file_may_move() {
    let folder = Folder::new();
    let job = counting_job(&folder, 30) + " --set timeouts.read_secs=0.5";
    fs::create_dir_all(folder.path("in/leaders")).unwrap();
    deliver(&folder, "leaders/01.csv", counted_rows(0..10));
    catch_up(&folder, &job);
    deliver(&folder, "b.csv", counted_rows(10..30));
    let mut process = folder.gradwell(&job).start();
    process.wait_for("b.csv: 20 rows");
    process.kill();

    // As a volume that is not mounted.
    fs::rename(folder.path("in"), folder.path("away")).unwrap();
    fs::create_dir(folder.path("in")).unwrap();
    let mut stalled = folder.gradwell(&job);
    stalled.set("timeouts.stall_secs=3 timeouts.peer_secs=3");
    stalled.exits(138).said("b.csv").never_said("aside");
    fs::rename(folder.path("away"), folder.path("in")).unwrap();

    fs::rename(folder.path("in/leaders"), folder.path("in/done")).unwrap();
    fs::write(folder.checkpoints()[0].join("manifest.json"), "damaged").unwrap();
    catch_up(&folder, &job).said("initialising the weights");
    folder.assert_each_row_counted(1);
}

#[test]
fn a_file_with_a_ruinous_number_or_a_renamed_key_is_set_aside() {
    let folder = Folder::new();
    let job = format!("{} {QUICK}", folder.learning_job(1));
    deliver(&folder, "a.csv", learnt_rows(0..40));
    catch_up(&folder, &job);
    deliver(&folder, "b.csv", learnt_rows(0..9) + "1e30,u1,1\n");
    deliver(&folder, "c.csv", learnt_rows(0..9) + "5000,u1,1\n");
    deliver(&folder, "d.jsonl", r#"{"x": 1, "us_er": "u1", "label": 0}"#);
    let last = catch_up(&folder, &job);
    last.said("d.jsonl aside");
    assert_eq!(
        last.said("b.csv, line 11: x is 1e30").json()["rows_trained"],
        50
    );

    let job = counting_job(&folder, 1) + " --model_dir counts --set data.train=counted";
    folder.write("counted/a.csv", counted_rows(0..9));
    catch_up(&folder, &job);
    folder.write("counted/b.csv", "id,target\n1,1e30\n");
    catch_up(&folder, &job).said("b.csv, line 2: the label is 1e30");

    let job = job + " --model_dir weighed --set data.train=heavy --set data.weight=w";
    folder.write("heavy/a.csv", "id,target,w\n0,1,1\n");
    catch_up(&folder, &job);
    folder.write("heavy/b.csv", "id,target,w\n0,1,1e30\n");
    catch_up(&folder, &job).said("b.csv, line 2: a weight is 1e30");
}

#[test]
fn a_link_that_moves_on_to_each_new_file_hides_none() {
    for is_hard in [true, false] {
        let folder = Folder::new();
        let (job, link) = (counting_job(&folder, 30), folder.path("in/clicks.csv"));
        for day in 0..3 {
            let name = format!("day{day}/clicks.csv");
            folder.write(&format!("in/{name}"), counted_rows(10 * day..10 * day + 10));
            let _ = fs::remove_file(&link);
            match is_hard {
                true => fs::hard_link(folder.path("in").join(name), &link).unwrap(),
                false => std::os::unix::fs::symlink(name, &link).unwrap(),
            }
            assert_eq!(
                catch_up(&folder, &job).json()["rows_trained"],
                10 * day + 10
            );
        }
        folder.assert_each_row_counted(1);
    }
}

fn learnt_rows(rows: Range<u64>) -> String {
    let line = |row| format!("{},u{},{}\n", row % 13, row / 7, u8::from(row % 13 > 5));
    format!("x,user,label\n{}", String::from_iter(rows.map(line)))
}

/// Files arrive while each kind of process is killed. Returns the job's flags.
fn train_through_kills(folder: &Folder, mode: Mode, rows: fn(Range<u64>) -> String) -> String {
    let mut job = Endless::new(folder, mode, &[("ps", 2), ("chief", 1), ("worker", 1)], "");
    job.flags += &format!(" {QUICK} --set train.epochs=1 --set checkpoint.every_secs=0.2");
    deliver(folder, "0.csv", rows(0..40));
    for name in ["ps 0", "ps 1", "chief 0", "worker 0"] {
        job.start(name);
    }
    job["chief 0"].wait_for("saved checkpoint");
    for (file, victim) in (1..).zip(["worker 0", "ps 1", "ps 0", "chief 0"]) {
        deliver(
            folder,
            &format!("{file}.csv"),
            rows(40 * file..40 * (file + 1)),
        );
        job["chief 0"].wait_for(&format!("{file}.csv: 40 rows"));
        job.kill(victim);
        job.start(victim);
    }
    job["chief 0"].wait_for("leading the job");
    job.signal_all(libc::SIGKILL);
    job.all_exit(137);
    catch_up(folder, &job.flags);
    job.flags
}

#[test]
fn files_count_once_through_kills_and_a_replay_gives_the_same_bits() {
    thread::scope(|scope| {
        scope.spawn(|| {
            let folder = Folder::new();
            train_through_kills(&folder, Mode::Async, counted_rows);
            folder.assert_each_row_counted(1);
        });
        let folder = Folder::new();
        let job = train_through_kills(&folder, Mode::Sync, learnt_rows);
        deliver(&folder, "later.csv", learnt_rows(0..9));
        let replay = format!("{job} --model_dir again --set data.replay=model");
        folder.gradwell(&format!("check {replay}")).exits(0);
        let mut elsewhere = folder.gradwell(&format!("check {replay} --set data.replay=none"));
        elsewhere.exits(2).said("holds no job with data.follow");
        let again = folder.gradwell(&replay).exits(0).json();
        assert_eq!(
            (&again["stop_reason"], &again["rows_trained"]),
            (&json!("replayed"), &json!(200))
        );
        assert_eq!(again["weights_sha256"], folder.summary()["weights_sha256"]);

        deliver(&folder, "3.csv", learnt_rows(0..40));
        let mut changed = folder.gradwell(&format!("{replay} --model_dir third"));
        changed.set("timeouts.read_secs=1").exits(2).said("3.csv");
    });
}

#[test]
fn the_curves_score_each_batch_before_it_is_trained() {
    for window in [1, 3] {
        let folder = Folder::new();
        // Only its id tells a row's label, and each id comes once.
        let rows = |ids: Range<u64>| {
            let lines = ids.map(|id| format!("{id},{}\n", id % 2));
            format!("id,label\n{}", String::from_iter(lines))
        };
        let job = json!({
            "data": {"train": "in", "label": {"type": "class"}},
            "features": [{"name": "id", "type": "identity"}],
            "model": {"preset": "linear", "bias": false},
            "optimizer": {"type": "sgd", "learning_rate": 50},
            "train": {"batch_size": 10, "local_steps": window},
        });
        folder.write("job.json", job.to_string());
        let job = format!("--config job.json --model_dir model {QUICK}");
        let last_point = |name: &str, ids| {
            deliver(&folder, name, rows(ids));
            catch_up(&folder, &job);
            let lines = fs::read_to_string(folder.path("model/metrics.jsonl")).unwrap();
            let points = lines
                .lines()
                .map(|it| serde_json::from_str::<Value>(it).unwrap());
            let last = points.rev().find(|it| it["kind"] == "train").unwrap();
            ["auc", "progressive_loss"].map(|name| last[name].as_f64().unwrap())
        };
        for (name, ids) in [("a.csv", 0..300), ("b.csv", 300..600)] {
            let [auc, loss] = last_point(name, ids);
            assert!(
                auc == 0.5 && (loss - 2f64.ln()).abs() < 1e-6,
                "{auc} {loss}"
            );
        }
        let [auc, loss] = last_point("again.csv", 0..600);
        assert!(auc == 1.0 && loss < 0.5, "{auc} {loss}");
    }
}

#[test]
fn objects_that_arrive_on_s3_are_trained_once() {
    let (folder, store) = (Folder::new(), Store::start());
    let job = counting_job(&folder, 30) + " --set data.train=s3://data/in/";
    let mut process = store.client(folder.gradwell(&job)).start();
    process.wait_for("waiting for a first file");
    store.put("data/in/b.csv", counted_rows(0..10));
    process.wait_for("hosting shard 0");
    store.put("data/in/_SUCCESS", "");
    store.put("data/in/a.csv", counted_rows(10..20));
    process.wait_for("a.csv: 10 rows");
    process.kill();
    store.put("data/in/monday/c.csv", counted_rows(20..30));
    let mut last = store.client(folder.gradwell(&job));
    assert_eq!(
        last.set("data.idle_secs=0").exits(0).json()["rows_trained"],
        30
    );
    folder.assert_each_row_counted(1);
}

#[test]
fn a_new_id_is_served_while_the_job_goes_on() {
    let folder = Folder::new();
    let job = counting_job(&folder, 1) + " --set checkpoint.every_secs=0.05";
    deliver(&folder, "a.csv", counted_rows(0..4));
    let _training = folder.gradwell(&job).start();
    let mut server = Server::ready(&folder, "--model_dir model");
    let visits = |server: &Server| {
        server.predict(json!([{"id": 7}])).predictions()[0]["prediction"].as_f64()
    };
    assert_eq!(visits(&server), Some(0.0));
    deliver(&folder, "b.csv", counted_rows(7..8));
    server.wait_for_step(5);
    assert_eq!(visits(&server), Some(1.0));
}

#[test]
fn what_needs_an_end_is_refused() {
    let folder = Folder::new();
    let job = counting_job(&folder, 1);
    for (set, key) in [
        ("evaluate.keep_best=true", "evaluate.keep_best"),
        (
            "evaluate.early_stopping.patience=2",
            "evaluate.early_stopping",
        ),
        (
            "optimizer.schedule.type=cosine",
            "optimizer.schedule decays",
        ),
        (
            r#"optimizer.groups=[{"variables":"*","schedule":{"type":"exponential","decay_rate":0.9,"decay_steps":9}}]"#,
            "optimizer.groups[0].schedule decays",
        ),
        ("data.follow=false", "data.settle_secs applies only"),
    ] {
        folder.gradwell(&job).set(set).exits(2).said(key);
    }
    deliver(&folder, "a.csv", counted_rows(0..1));
    catch_up(&folder, &job);
    folder
        .gradwell(&job)
        .set("train.epochs=2")
        .exits(2)
        .said("train.epochs");
}

#[test]
fn init_writes_a_job_that_learns_new_categories_with_fixed_classes() {
    let folder = Folder::new();
    let rows = |shops: [&str; 2]| {
        let lines = (0..6000).map(|row| {
            format!(
                "{},{},{}\n",
                shops[row % 2],
                row % 17,
                ["no", "yes"][row % 2]
            )
        });
        format!("shop,size,bought\n{}", String::from_iter(lines))
    };
    deliver(&folder, "a.csv", rows(["north", "south"]));
    folder
        .gradwell("init in/a.csv --label bought --follow")
        .exits(2)
        .said("give its folder");
    let written = folder.gradwell("init in --label bought --follow").exits(0);
    folder.write("job.json", written.stdout());
    let job = "--config job.json --model_dir model --set data.settle_secs=0.1";
    catch_up(&folder, job);
    deliver(&folder, "b.csv", rows(["east", "west"]));
    deliver(&folder, "c.csv", "shop,size,bought\neast,1,maybe\n");
    catch_up(&folder, job).said("c.csv aside").said("maybe");
    let scores = folder
        .gradwell("eval --model_dir model in/b.csv")
        .exits(0)
        .json();
    assert!(scores["accuracy"].as_f64() > Some(0.99), "{scores}");
}
