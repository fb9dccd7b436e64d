use super::*;

const TWO_WORKERS: &str = r#"{"cluster": {"ps": ["p:1"], "worker": ["a:1", "b:1"]},
                              "task": {"type": "worker", "index": 1}}"#;

fn try_resolve(flags: &str, env: &[(&str, &str)]) -> anyhow::Result<Cluster> {
    #[derive(clap::Parser)]
    struct Flags {
        #[command(flatten)]
        args: ClusterArgs,
    }
    let words = ["gradwell"].into_iter().chain(flags.split_whitespace());
    let parsed = <Flags as clap::Parser>::try_parse_from(words)?;
    let lookup = |name: &str| Some(env.iter().find(|(key, _)| *key == name)?.1.to_owned());
    resolve(&parsed.args, &lookup)
}

fn cluster(flags: &str, env: &[(&str, &str)]) -> Cluster {
    try_resolve(flags, env).unwrap()
}

fn shard_addresses(cluster: &Cluster) -> Vec<String> {
    cluster.shards().into_iter().map(|(_, at)| at).collect()
}

#[test]
fn nothing_set_is_one_local_leader() {
    for config in ["", "{}", r#"{"task": {"type": "master", "index": 0}}"#] {
        let local = cluster("", &[("TF_CONFIG", config), ("SLURM_PROCID", "3")]);
        assert!(local.is_local() && local.is_chief() && local.shards().is_empty());
    }
}

#[test]
fn a_job_name_alone_means_the_two_terminal_cluster() {
    let worker = cluster("--job-name worker", &[]);
    assert_eq!(worker.address.as_deref(), Some("localhost:2223"));
    assert_eq!(shard_addresses(&worker), ["localhost:2222"]);
    assert!(worker.is_chief() && !cluster("--job-name ps", &[]).is_chief());
}

#[test]
fn the_coordinator_leads_before_the_chief_and_worker_0() {
    let leader = |hosts| {
        cluster(
            &format!("--job-name worker --worker-hosts w:1 {hosts}"),
            &[],
        )
    };
    assert_eq!(leader("").leader().role, Role::Worker);
    assert_eq!(leader("--chief-hosts c:1").leader().role, Role::Chief);
    let both = leader("--chief-hosts c:1 --coordinator-hosts c:2");
    assert_eq!(both.leader().role, Role::Coordinator);
}

#[test]
fn shards_fall_back_to_the_workers_then_the_chief() {
    let shards = |hosts| {
        let flags = format!("--job-name chief --chief-hosts c:1 {hosts}");
        shard_addresses(&cluster(&flags, &[]))
    };
    assert_eq!(
        shards("--ps-hosts z:1,p:1 --worker-hosts w:1"),
        ["z:1", "p:1"]
    );
    assert_eq!(shards("--worker-hosts w:1,,w:2,"), ["w:1", "w:2"]);
    assert_eq!(shards(""), ["c:1"]);
}

#[test]
fn flags_replace_one_field_each_and_tf_config_beats_cluster_spec() {
    let env = [("TF_CONFIG", TWO_WORKERS), ("CLUSTER_SPEC", "not read")];
    let changed = cluster("--ps-hosts GRPC://Q:7,[0:0::1]:8", &env);
    assert_eq!(changed.address.as_deref(), Some("b:1"));
    assert_eq!(shard_addresses(&changed), ["q:7", "[::1]:8"]);
    assert!(cluster("--task-index 0", &env).is_chief());
}

#[test]
fn a_cluster_file_may_be_a_bare_map_and_takes_its_task_from_elsewhere() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let flag = format!("--cluster {}", file.path().display());
    std::fs::write(&file, TWO_WORKERS).unwrap();
    assert_eq!(cluster(&flag, &[]).address.as_deref(), Some("b:1"));
    std::fs::write(&file, r#"{"worker": ["x:1", "y:1"]}"#).unwrap();
    let inherited = cluster(&flag, &[("TF_CONFIG", TWO_WORKERS)]);
    assert_eq!(inherited.address.as_deref(), Some("y:1"));
    assert_eq!(inherited.members.len(), 2);
}

#[test]
fn a_dynamic_ps_owns_the_only_entry_at_any_index() {
    let config = r#"{"sparseCluster": {"worker": {}, "ps": ["p2:1"]},
                     "task": {"type": "ps", "index": 2}}"#;
    let ps = cluster("", &[("TF_CONFIG", config)]);
    assert_eq!(ps.shards(), [(ps.me, "p2:1".to_owned())]);
    assert_eq!(ps.me.index, 2);
}

#[test]
fn a_joining_worker_never_leads_and_knows_only_one_address() {
    let joining = cluster("--join grpc://p:1", &[("TF_CONFIG", TWO_WORKERS)]);
    assert_eq!(joining.join.as_deref(), Some("p:1"));
    assert!(joining.me.index > 1_000_000 && joining.members.is_empty() && !joining.is_local());
    let numbered = cluster("--join p:1 --task-index 0", &[]);
    assert!(numbered.me.index == 0 && !numbered.is_chief());
}

#[test]
fn slurm_tasks_agree_on_the_cluster_and_each_take_their_own_place() {
    let task = |rank: &str, node: &str| {
        let env = [
            ("SLURM_JOB_ID", "77"),
            ("SLURM_STEP_NODELIST", "n[9-10]"),
            ("SLURM_STEP_TASKS_PER_NODE", "2,1"),
            ("SLURM_PROCID", rank),
            ("SLURM_NODEID", node),
        ];
        try_resolve("--slurm-jobs worker=2,ps=1", &env)
    };
    let tasks = [("0", "0"), ("1", "0"), ("2", "1")].map(|(rank, node)| task(rank, node).unwrap());
    assert!(tasks.iter().all(|one| one.members == tasks[0].members));
    let places = tasks.map(|one| {
        let address = one.address.unwrap();
        format!("{} on {}", one.me, split_address(&address).unwrap().0)
    });
    assert_eq!(places, ["worker 0 on n9", "worker 1 on n9", "ps 0 on n10"]);
    let cyclic = task("1", "1").unwrap_err();
    assert!(format!("{cyclic:#}").contains("--distribution=block"));
}

#[test]
fn mistakes_name_the_value_at_fault() {
    let dynamic_chief = r#"{"cluster": {"worker": {}, "ps": []}, "task": {"type": "chief"}}"#;
    let two_names = r#"{"cluster": {"chief": ["a:1"], "master": ["b:1"]}}"#;
    let no_index = r#"{"cluster": {"worker": ["a:1", "b:1"]}, "task": {"type": "worker"}}"#;
    for (flags, config, expected) in [
        ("--task-index 2", TWO_WORKERS, "lists 2 hosts; use 0 to 1"),
        ("--task-index -1", TWO_WORKERS, "index is \"-1\""),
        ("--job-name wroker", TWO_WORKERS, "no job \"wroker\""),
        ("--job-name chief", TWO_WORKERS, "has no chief"),
        (
            "--ps-hosts grpc://A:1",
            TWO_WORKERS,
            "duplicate address a:1",
        ),
        ("--ps-hosts [::1]", TWO_WORKERS, "has no port"),
        ("--ps-hosts p:70000", TWO_WORKERS, "port \"70000\""),
        ("--ps-hosts p:0", TWO_WORKERS, "port 0"),
        ("--ps-hosts ::1:22", TWO_WORKERS, "[IPv6]:port"),
        ("--task-index 3", "", "there is no cluster"),
        ("--join p:1 --job-name ps", "", "only a worker"),
        ("--slurm-jobs ps=1", "", "start gradwell with srun"),
        ("--cluster absent.json", "", "--cluster absent.json"),
        ("", "{'a': 1}", "double quotes"),
        ("", r#"{"cluster": {"ps": "p:1"}}"#, "cluster.ps"),
        ("", dynamic_chief, "enableDynamicWorker"),
        ("", two_names, "both mean chief"),
        ("", no_index, "no index"),
    ] {
        let error = try_resolve(flags, &[("TF_CONFIG", config)]).unwrap_err();
        assert!(
            format!("{error:#}").contains(expected),
            "{flags}: {error:#}"
        );
    }
}

#[test]
fn the_example_clusters_resolve() {
    let pattern = concat!(env!("CARGO_MANIFEST_DIR"), "/configs/clusters/*.json");
    let files: Vec<_> = glob::glob(pattern).unwrap().map(Result::unwrap).collect();
    assert!(!files.is_empty());
    for file in files {
        let args = ClusterArgs {
            cluster: Some(file),
            job_name: Some("worker".to_owned()),
            ..ClusterArgs::default()
        };
        assert!(resolve(&args, &|_| None).unwrap().address.is_some());
    }
}
