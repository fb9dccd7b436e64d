//! Image models in real clusters.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::ops::Range;
use std::time::Duration;

use serde_json::Value;

use crate::harness::*;

const VOLUMES: u64 = 60;

/// Three times as long as a worker keeps news to itself.
const STANDSTILL: Duration = Duration::from_millis(600);

/// Noisy balls, rods and plates, in volumes of several sizes, off the centre and along any axis.
fn write_shapes(folder: &Folder, name: &str, numbers: Range<u64>) {
    for number in numbers {
        let draw = |key: u64| {
            (xxhash_rust::xxh3::xxh3_64_with_seed(&key.to_le_bytes(), number) >> 40) as f32
                / (1 << 24) as f32
        };
        let (class, mut radii) = [
            ("ball", [0.25; 3]),
            ("rod", [0.42, 0.12, 0.12]),
            ("plate", [0.08, 0.4, 0.4]),
        ][number as usize % 3];
        radii.rotate_left((draw(0) * 3.0) as usize);
        let side = 14 + (draw(1) * 5.0) as u64;
        let mut file = b"\x93NUMPY\x01\x00\x76\x00".to_vec();
        writeln!(
            file,
            "{:<117}",
            format!(
                "{{'descr': '<f4', 'fortran_order': False, 'shape': ({side}, {side}, {side})}}"
            )
        )
        .unwrap();
        for voxel in 0..side.pow(3) {
            let offset = |axis: u32| {
                (voxel / side.pow(axis) % side) as f32 / side as f32
                    - 0.4
                    - 0.15 * draw(2 + u64::from(axis))
            };
            let distance: f32 = (0..3)
                .map(|axis| (offset(axis) / radii[axis as usize]).powi(2))
                .sum();
            file.extend((f32::from(distance < 1.0) + 0.3 * draw(5 + voxel) - 0.15).to_le_bytes());
        }
        folder.write(&format!("{name}/{class}/{number}.npy"), file);
    }
}

fn metric(http: &str, name: &str) -> u64 {
    let (mut stream, mut page) = (TcpStream::connect(http).unwrap(), String::new());
    write!(stream, "GET /metrics HTTP/1.0\r\nhost: {http}\r\n\r\n").unwrap();
    stream.read_to_string(&mut page).unwrap();
    let line = page
        .lines()
        .find(|line| line.starts_with(name))
        .expect(name);
    line.rsplit(' ').next().unwrap().parse().unwrap()
}

/// A worker counts its rows only when it reports, so training is held up until each has.
fn rows_computed(ps: &mut Process, pages: &[String; 3]) -> [u64; 3] {
    ps.signal(libc::SIGSTOP);
    std::thread::sleep(STANDSTILL);
    let rows = pages
        .each_ref()
        .map(|page| metric(page, "gradwell_worker_rows_total"));
    ps.signal(libc::SIGCONT);
    rows
}

/// Trains until unseen shapes are told apart. Then watches who computes six epochs.
fn learn_shapes(sets: &str) {
    let folder = Folder::new();
    write_shapes(&folder, "train", 0..VOLUMES);
    write_shapes(&folder, "unseen", VOLUMES..VOLUMES + 30);
    let cluster = Cluster::new(&folder, &[("ps", 1), ("worker", 3)]);
    let (mut ps, pages) = (
        cluster.node("ps", 0, "").start(),
        [(); 3].map(|()| free_address()),
    );
    let [mut leader, _second, _third] = [0, 1, 2].map(|index| {
        let words = format!("--config configs/volumes.json --model_dir model --log_format json --threads 1 --http {}", pages[index]);
        let mut worker = cluster.node("worker", index, &words);
        worker.set("data.train=train data.eval=unseen train.epochs=100000 evaluate.every_epochs=1 train.step_delay_ms=15").set(sets).start()
    });
    let accuracy = |line: &str| serde_json::from_str::<Value>(line).ok()?["accuracy"].as_f64();
    assert!((0..60).any(|_| leader.wait_until("an evaluation", accuracy) >= 0.95));
    let totals = [(); 7].map(|()| {
        leader.skip_log();
        leader.wait_until("an evaluation", accuracy);
        rows_computed(&mut ps, &pages)
    });
    let shares = Vec::from_iter(
        totals
            .windows(2)
            .map(|pair| [0, 1, 2].map(|worker| pair[1][worker] - pair[0][worker])),
    );
    // A worker that the machine holds up for a moment rightly loses its part of an async epoch.
    let is_even = |rows: &&[u64; 3]| {
        rows.iter()
            .all(|own| 4 * own >= VOLUMES.max(rows.iter().sum()))
    };
    assert!(
        2 * shares.iter().filter(is_even).count() >= shares.len(),
        "{shares:?}"
    );
}

#[test]
fn three_sync_workers_each_do_a_third_of_every_epoch() {
    learn_shapes("train.mode=sync");
}

#[test]
fn three_async_workers_each_do_about_a_third_of_every_epoch() {
    learn_shapes("optimizer.learning_rate=0.003");
}

#[test]
#[ignore = "needs PyTorch, timm and a download"]
fn pretrained_weights_predict_as_in_timm_and_thaw_in_stages() {
    let (folder, python) = (
        Folder::new(),
        std::env::var("GRADWELL_TORCH_PYTHON").unwrap(),
    );
    let mut check = folder.command(&python, "-B");
    check
        .envs(std::env::vars())
        .arg(repository("tests/python/check_pretrained.py"))
        .arg(BINARY)
        .exits(0);
}

#[test]
fn files_that_are_passed_over_are_counted_once_by_each_command() {
    let folder = Folder::new();
    write_shapes(&folder, "train", 0..6);
    let counted = ["ball/a.HEIC", "cube/a.heic", "rod/deep/notes.txt"];
    let litter = [
        "ball/.DS_Store",
        "ball/._0.npy",
        "rod/Thumbs.db",
        "rod/Desktop.ini",
        "__MACOSX/0.npy",
        "_temporary/part-0",
    ];
    let hidden = ["_other/a.png", "_other/b.png"];
    for name in counted.iter().chain(&litter).chain(&hidden) {
        folder.write(&format!("train/{name}"), "no image");
    }
    let run = |words: &str| {
        let process = folder.gradwell(words).exits(0);
        let log = process.log();
        let words = "passing over 3 file(s) that are not read as images (2 .heic, 1 .txt)";
        for words in [words, "whose name starts with _", "passing over 2 image(s)"] {
            assert_eq!(log.matches(words).count(), 1, "{log}");
        }
        (process.stdout(), log.contains(r#"no class, in "cube""#))
    };
    let (job, names_the_lost_class) = run("init train");
    assert!(names_the_lost_class);
    folder.write("job.json", job);
    assert!(run("--config job.json --model_dir model --set train.max_steps=1").1);
    assert_eq!(run("predict --model_dir model train").0.lines().count(), 7);
}
