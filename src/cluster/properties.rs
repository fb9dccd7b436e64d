//! What must hold for any cluster spec.

use proptest::prelude::*;
use serde_json::json;

use super::*;

fn from_tf_config(config: &str) -> anyhow::Result<Cluster> {
    let env = |name: &str| (name == "TF_CONFIG").then(|| config.to_owned());
    resolve(&ClusterArgs::default(), &env)
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: prop::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn all_members_see_one_cluster_with_one_leader(ps in 0..4usize, workers in 1..5usize, chiefs in 0..2usize) {
        let counts = [("ps", ps), ("worker", workers), ("chief", chiefs)];
        let mut hosts = json!({});
        for (role, count) in counts.into_iter().filter(|(_, count)| *count > 0) {
            hosts[role] = (0..count).map(|index| format!("{role}-{index}:2222")).collect();
        }
        let mut views = Vec::new();
        for (role, count) in counts {
            for index in 0..count {
                let config = json!({"cluster": hosts, "task": {"type": role, "index": index}});
                let view = from_tf_config(&config.to_string()).unwrap();
                prop_assert_eq!(view.address.clone(), Some(format!("{role}-{index}:2222")));
                views.push(view);
            }
        }
        prop_assert_eq!(views.iter().filter(|view| view.is_chief()).count(), 1);
        prop_assert!(views.iter().all(|view| view.members == views[0].members));
        prop_assert_eq!(views[0].shards().len(), if ps > 0 { ps } else { workers });
    }

    #[test]
    fn any_spec_is_refused_or_gives_distinct_addresses(
        hosts in prop::collection::btree_map(
            "ps|worker|chief|master|evaluator|x",
            prop::collection::vec("(a|b|\\[::1\\]|::|é| |)(:1|:2|:0|:65536|:x|)", 0..3),
            1..3,
        ),
        role in "ps|worker|chief|",
        index in -1..3i64,
    ) {
        let config = json!({"cluster": hosts, "task": {"type": role, "index": index}});
        if let Ok(cluster) = from_tf_config(&config.to_string()) {
            let addresses: std::collections::BTreeSet<_> = cluster.members.values().collect();
            prop_assert_eq!(addresses.len(), cluster.members.len());
            prop_assert!(addresses.iter().all(|address| split_address(address).is_ok()));
        }
    }
}
