//! What must hold for any job file, tried on damaged copies of a real one.

use proptest::prelude::*;
use serde_json::json;

use super::*;

const CENSUS: &str = include_str!("../../configs/census.json");

fn any_value() -> impl Strategy<Value = Value> {
    let leaf = prop_oneof![
        Just(Value::Null),
        any::<bool>().prop_map(Value::from),
        (-2..5i64).prop_map(Value::from),
        any::<u64>().prop_map(Value::from),
        any::<f64>().prop_map(Value::from),
        "age|sync|class|hashed|adam|\\PC{0,4}".prop_map(Value::from),
    ];
    leaf.prop_recursive(2, 6, 3, |inner| {
        prop_oneof![
            prop::collection::vec(inner.clone(), 0..3).prop_map(Value::from),
            ("name|type|of", inner).prop_map(|(key, value)| json!({key: value})),
        ]
    })
}

/// The JSON pointer of everything below `value`.
fn pointers(value: &Value, here: &str) -> Vec<String> {
    let children: Vec<(String, &Value)> = match value {
        Value::Object(map) => map.iter().map(|(key, v)| (key.clone(), v)).collect(),
        Value::Array(items) => (0..2)
            .zip(items)
            .map(|(at, v)| (at.to_string(), v))
            .collect(),
        _ => Vec::new(),
    };
    let below = |(step, child)| {
        let pointer = format!("{here}/{step}");
        [pointers(child, &pointer), vec![pointer]].concat()
    };
    children.into_iter().flat_map(below).collect()
}

fn whole_census() -> Value {
    json!(Job::from_json(CENSUS).unwrap())
}

#[test]
fn the_schema_has_every_key_and_refuses_others() {
    let schema = Job::json_schema();
    assert_eq!(schema["additionalProperties"], false);
    for (section, keys) in whole_census().as_object().unwrap() {
        let described = &schema["properties"][section];
        assert!(described.is_object(), "{section}");
        let reference = described
            .get("anyOf")
            .map_or(described, |choices| &choices[0]);
        for key in keys.as_object().into_iter().flat_map(|keys| keys.keys()) {
            let definition = schema
                .pointer(&reference["$ref"].as_str().unwrap()[1..])
                .unwrap();
            assert!(
                definition["properties"].get(key).is_some(),
                "{section}.{key}"
            );
        }
    }
}

#[test]
fn deep_nesting_is_refused() {
    let error = Job::from_json(&"{\"a\":[".repeat(100_000)).unwrap_err();
    assert!(error.to_string().contains("recursion limit"), "{error}");
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 300,
        rng_seed: prop::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn loading_and_the_audit_agree_and_a_loaded_job_can_be_stored(
        changes in prop::collection::vec((any::<prop::sample::Index>(), any_value()), 1..3),
    ) {
        let mut value = whole_census();
        for (place, new) in changes {
            let pointer = place.get(&pointers(&value, "")).clone();
            *value.pointer_mut(&pointer).unwrap() = new;
        }
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, value.to_string()).unwrap();
        let (loaded, problems) = (load(file.path(), &[]), audit(file.path(), &[]).problems);
        prop_assert_eq!(loaded.is_ok(), problems.is_empty(), "{:?}", problems);
        if let Ok(LoadedJob { job, .. }) = loaded {
            prop_assert_eq!(job.with_sets(&[]).unwrap(), job);
        }
    }

    #[test]
    fn a_file_cut_short_is_never_a_job(length in 0..CENSUS.trim_end().len()) {
        prop_assert!(Job::from_json(&CENSUS[..length]).is_err());
    }
}
