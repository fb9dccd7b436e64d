//! Who a process is, how it finds the others, and that all of them exit.

use crate::harness::*;

#[test]
fn workers_need_no_job_file_and_all_exit_by_themselves() {
    let folder = Folder::new();
    let job = folder.counting_job(300);
    let cluster = Cluster::new(&folder, &[("chief", 1), ("ps", 2), ("worker", 2)]);
    let (mut ps, mut workers) = (cluster.start("ps", ""), cluster.start("worker", ""));
    let mut chief = cluster.node("chief", 0, &job);
    chief.set("train.step_delay_ms=2").exits(0);
    all_exit(0, ps.iter_mut().chain(&mut workers));
    folder.assert_each_row_counted(3);
}

#[test]
fn whoami_reads_tf_config_a_cluster_file_and_flags() {
    let folder = Folder::new();
    let cluster = Cluster::new(&folder, &[("chief", 1), ("ps", 1), ("worker", 2)]);
    folder.write("cluster.json", serde_json::json!(cluster.hosts).to_string());
    let mut flags = folder.gradwell("whoami");
    flags.args(cluster.node("worker", 1, "").get_args());
    for mut command in [
        flags,
        cluster.tf_node("worker", 1, "whoami"),
        folder.gradwell("whoami --cluster cluster.json --job-name worker --task_index 1"),
    ] {
        let me = command.exits(0).json();
        assert_eq!(me["address"], cluster.address("worker", 1));
        assert_eq!(me["is_chief"], false);
    }
}

#[test]
fn any_role_may_start_first_and_says_for_whom_it_waits() {
    let roles = ["coordinator", "ps", "worker"];
    let clusters = roles.map(|first| {
        std::thread::spawn(move || {
            let folder = Folder::new();
            let flags = "--config configs/toy.json --model_dir model --set train.max_steps=20";
            let cluster = Cluster::new(&folder, &roles.map(|role| (role, 1)));
            let mut early = cluster.node(first, 0, flags).start();
            early.wait_for(&format!("this is {first} 0"));
            for _ in 0..2 {
                assert!(
                    early
                        .wait_for("waiting for")
                        .contains(cluster.address("ps", 0))
                );
            }
            let others = roles.iter().filter(|&&role| role != first);
            let mut all: Vec<_> = others
                .map(|role| cluster.node(role, 0, flags).start())
                .collect();
            all.push(early);
            all_exit(0, &mut all);
            let reason = "mode: async, because the cluster has a ps";
            assert!(all.iter().any(|process| process.log().contains(reason)));
        })
    });
    assert!(clusters.into_iter().all(|cluster| cluster.join().is_ok()));
}

#[test]
fn a_process_left_alone_exits_138() {
    let folder = Folder::new();
    for role in ["chief", "ps", "worker"] {
        let cluster = Cluster::new(&folder, &[("chief", 1), ("ps", 1), ("worker", 1)]);
        let mut alone = cluster.node(role, 0, "--config configs/toy.json --model_dir model");
        alone
            .set("timeouts.peer_secs=0.2")
            .exits(138)
            .said("timeouts.peer_secs");
    }
}

#[test]
fn a_leader_with_no_job_prints_a_command_that_works() {
    let folder = Folder::new();
    let log = folder.gradwell("").exits(2).log();
    let (_, advice) = log.split_once("try: gradwell ").unwrap();
    folder.gradwell(advice).exits(0);
}

#[test]
fn proxy_variables_have_no_effect_and_debug_shows_each_lease_and_push() {
    let folder = Folder::new();
    let flags = folder.counting_job(10);
    let mut launch = folder.gradwell(&format!("launch {flags} --log_level debug"));
    let dead_end = format!("http://{}", free_address());
    for name in ["http_proxy", "https_proxy", "all_proxy", "grpc_proxy"] {
        launch
            .env(name, &dead_end)
            .env(name.to_uppercase(), &dead_end);
    }
    let launch = launch.exits(0);
    launch.said("leased steps 0 to");
    for step in 0..30 {
        launch.said(&format!("pushing step {step},"));
    }
}

#[test]
fn no_message_size_caps_a_model() {
    let folder = Folder::new();
    let mut launch =
        folder.gradwell("launch --workers 1 --config configs/toy.json --model_dir model");
    launch.set("model.layers.a.shape=[9000000] model.layers.b.shape=[9000000] model.watch=[]");
    launch.set("train.max_steps=2 train.batch_size=1").exits(0);
    assert_eq!(folder.summary()["global_step"], 2);
}

#[test]
fn uneven_files_and_more_workers_than_rows_count_each_row_once() {
    let folder = Folder::new();
    let flags = folder.counting_job(70);
    for (name, ids) in [("a", 0..1), ("b", 1..1), ("c", 1..68), ("d", 68..70)] {
        let rows: String = ids.map(|id| format!("{id},1000000\n")).collect();
        folder.write(&format!("parts/{name}.csv"), format!("id,target\n{rows}"));
    }
    let mut launch = folder.gradwell(&format!("launch --ps 2 --workers 3 {flags}"));
    launch.set("data.train=parts/*.csv").exits(0);
    folder.assert_each_row_counted(3);

    for mode in ["async", "sync"] {
        let folder = Folder::new();
        let mut launch = folder.gradwell(&format!("launch --workers 4 {}", folder.counting_job(1)));
        launch.set(&format!("train.mode={mode}")).exits(0);
        folder.assert_each_row_counted(3);
    }
}
