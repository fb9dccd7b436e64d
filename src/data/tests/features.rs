//! What each type of feature and label becomes.

use super::*;

#[test]
fn numbers_are_standardised_over_all_training_files() {
    // 2, 4, 4, 4, 5, 5, 7, 9 has the mean 5 and the deviation 2. The offset would ruin an `f32`.
    let lines = |values: &[u64]| {
        let rows = values
            .iter()
            .map(|value| format!("{},8,1\n", 1_700_000_000 + value));
        format!("t,same,y\n{}", rows.collect::<String>())
    };
    let fixture = with_features(r#"[{"name": "v", "type": "numeric", "columns": ["t", "same"]}]"#)
        .paths(&["train"], &["eval"])
        .file("train/a", lines(&[2, 4, 4]))
        .file("train/b", lines(&[4, 5, 5, 7, 9]) + "?,,1\n")
        .file("eval", lines(&[1000]));
    let expected = [-1.5, -0.5, -0.5, -0.5, 0.0, 0.0, 1.0, 2.0, 0.0];
    let rows = fixture.rows();
    assert_eq!(dense(&rows, 0).len(), 2 * expected.len());
    for (row, expected) in dense(&rows, 0).chunks(2).zip(expected) {
        assert!((row[0] - expected).abs() < 1e-6 && row[1] == 0.0, "{row:?}");
    }
}

#[test]
fn categorical_features_give_their_ids() {
    let fixture = with_features(
        r#"[{"name": "bucket", "type": "bucketized", "column": "n", "boundaries": [1, 5]},
            {"name": "n", "type": "identity", "size": 10},
            {"name": "given", "type": "vocabulary", "column": "word", "values": ["hello", "b"]},
            {"name": "word", "type": "hashed", "size": 1000},
            {"name": "cross", "type": "crossed", "of": ["bucket", "given"], "size": 500},
            {"name": "raw", "type": "numeric", "column": "n", "standardize": false, "default": -1}]"#,
    )
    .file("train", "n,word,y\n0,hello,1\n1,b,2\n5.0,c,3\n?,,4\n4,b,5\n");
    let rows = fixture.rows();
    assert_eq!(ids(&rows, 0), [Some(0), Some(1), Some(2), None, Some(1)]);
    assert_eq!(ids(&rows, 1), [Some(0), Some(1), Some(5), None, Some(4)]);
    assert_eq!(ids(&rows, 2), [Some(1), Some(2), Some(0), None, Some(2)]);
    assert_eq!(ids(&rows, 3)[0], Some(0x248b_fa47_bb4a_bcad % 1000));
    let crosses = ids(&rows, 4);
    assert!(crosses[1] == crosses[4] && crosses[1] != crosses[0] && crosses[3].is_none());
    assert_eq!(dense(&rows, 5), [0.0, 1.0, 5.0, -1.0, 4.0]);
    assert_eq!(rows.labels, [1.0, 2.0, 3.0, 4.0, 5.0]);

    let schema = fixture.schema();
    for (input, size) in schema.inputs.iter().zip([3, 10, 3, 1000, 500]) {
        assert_eq!(input.kind, InputKind::Categorical { size: Some(size) });
    }
    for id in ["10", "-2", "1.5"] {
        let result = fixture.stream(format!("n,word\n{id},a\n"), false);
        assert_fails(result, "is not a whole number from 0 to 9");
    }
}

#[test]
fn classes_that_are_numbers_sort_as_numbers() {
    let fixture = one_file("x,city,y\n1,a,10\n1,a,-1\n1,a,9\n");
    let label = fixture.schema().label;
    assert_eq!(
        label,
        Some(LabelSchema::Classes(
            ["-1", "9", "10"].map(String::from).into()
        ))
    );
    assert_eq!(fixture.rows().labels, [2.0, 0.0, 1.0]);
    assert_fails(
        fixture.stream("x,city,y\n1,a,8\n", true),
        "\"8\" is not one of the classes",
    );
}

#[test]
fn a_class_that_only_the_evaluation_has_is_refused() {
    let fixture = Fixture::new(&[])
        .paths(&["train"], &["eval"])
        .file("train", "x,city,y\n1,a,no\n1,a,yes\n")
        .file("eval", "x,city,y\n1,a,no\n1,a,yes!\n");
    assert_fails(
        fixture.survey(),
        "eval, line 3: the label \"yes!\" is in no training file",
    );
}

#[test]
fn a_survey_does_not_collect_values_without_bound() {
    let lines = |line: fn(u32) -> String| {
        format!("x,city,y\n{}", (0..=100_000).map(line).collect::<String>())
    };
    let cities = one_file(lines(|row| format!("1,{row},no\n")));
    assert_fails(cities.survey(), "give it the type \"hashed\"");
    let classes = one_file(lines(|row| format!("1,a,{row}\n")));
    assert_fails(classes.survey(), "set data.label.type to \"number\"");
}
