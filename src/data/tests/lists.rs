//! Lists, 64-bit ids, further labels, and what a warm start inherits.

use super::*;

const LISTS: &str = r#"[{"name": "tags", "type": "vocabulary", "list": true},
    {"name": "items", "type": "identity", "list": true, "weights": "counts"},
    {"name": "point", "type": "numeric", "shape": [2, 1], "standardize": false}]"#;

#[test]
fn lists_read_the_same_however_they_are_written() {
    let json = r#"{"tags": ["a b", "c"], "items": [7, null, -2], "counts": [0.5, 9, 2], "point": [[1], [2]], "y": 1}
        {"tags": [], "items": null, "y": 2}
        {"tags": ["c"], "items": [18446744073709551614], "counts": [1], "point": [null, 4], "y": 3}"#;
    let expected = with_features(LISTS).file("train", json).rows();
    assert_eq!(bags(&expected, 0), (vec![&[1, 2][..], &[], &[2]], &[][..]));
    let large = u64::MAX - 1;
    assert_eq!(
        bags(&expected, 1),
        (vec![&[7, large][..], &[], &[large]], &[0.5, 2.0, 1.0][..])
    );
    assert_eq!(dense(&expected, 2), [1.0, 2.0, 0.0, 0.0, 0.0, 4.0]);

    let header = "tags,items,counts,point,y\n";
    let python = "\"['a b', \"\"c\"\"]\",\"[7, None, -2]\",\"[0.5, 9, 2]\",\"[[1], [2]]\",1\n[],,?,,2\n['c'],[-2],[1],\"[None, 4]\",3\n";
    let numpy =
        "['a b' 'c'],[ 7 -1 -2],[0.5 9.  2. ],\"[[1]\n [2]]\",1\n[],[],[],[],2\nc,-2,1,[? 4],3\n";
    for rows in [python, numpy] {
        assert_eq!(
            with_features(LISTS)
                .file("train", format!("{header}{rows}"))
                .rows(),
            expected
        );
    }
    let joined = format!("{header}a b | c,7||-2,.5|9|2,1|2,1\n,,,,2\nc|,-2,1,|4,3\n");
    let features = LISTS.replace("\"type\"", "\"separator\": \"|\", \"type\"");
    assert_eq!(
        with_features(&features).file("train", joined).rows(),
        expected
    );
}

#[test]
fn lists_that_do_not_fit_name_their_fault() {
    for (row, expected) in [
        (
            "a,[1 2],[1],[1 2],1",
            "has 1 weight(s) for the 2 item(s) of items",
        ),
        ("a,[1 2],[1 None],[1 2],1", "lacks the weight"),
        (
            "a,1,1,[1 2 3],1",
            "has 3 item(s), but the feature's shape holds 2",
        ),
        ("a,[1 ... 9],1,[1 2],1", "NumPy cut short"),
        ("['a],1,1,[1 2],1", "never closes"),
        ("a,[x],1,[1 2],1", "\"x\" is not a whole number"),
    ] {
        let text = format!("tags,items,counts,point,y\n{row}\n");
        assert_fails(with_features(LISTS).file("train", text).survey(), expected);
    }
    let scalar = one_file(r#"{"x": 1, "city": ["a", "b"], "y": 1}"#);
    assert_fails(scalar.survey(), "\"a|b\" is a list");
    let cross = r#"features=[{"name": "a", "type": "hashed", "list": true}, {"name": "b", "type": "hashed"},
        {"name": "c", "type": "crossed", "of": ["a", "b"]}]"#;
    assert_fails(scalar.job.with_sets(&[cross.into()]), "which is a list");
}

#[test]
fn rows_of_any_length_are_found_in_the_cache_the_scratch_and_the_file() {
    let row = |row: u64| format!("{},{row}\n", format!("{row} ").repeat(row as usize % 5));
    let text = |rows: std::ops::Range<u64>| format!("ids,y\n{}", rows.map(row).collect::<String>());
    let fixture =
        with_features(r#"[{"name": "ids", "type": "identity", "list": true, "separator": " "}]"#)
            .file("train/a", text(0..50))
            .file("train/b", gzip(text(50..100)));
    let survey = fixture.survey().unwrap();
    assert_eq!(survey.row_bytes(&fixture.job), 8 + 4 + 2 * 8);
    let spans = [(3, 1..3), (1, 6..7)].map(|(block, rows)| Span { block, rows });
    for budget in [PLENTY, NO_CACHE] {
        let dataset = fixture.open(&survey, budget).unwrap();
        let batches = dataset
            .batches(Split::Train, &spans, &[2, 1, 0], 3)
            .unwrap();
        assert_eq!(bags(&batches[0], 0).0, [&[38; 3][..], &[84; 4], &[83; 3]]);
    }
}

#[test]
fn further_labels_and_groups_reach_the_batch() {
    let extra = r#"data.extra_labels=[{"column": "sold", "type": "class"}, {"column": "price", "type": "number"}]"#;
    let fixture = Fixture::new(&[extra, "data.group=user", "data.weight=w"]).file(
        "train",
        "x,city,y,sold,price,user,w\n1,a,0,yes,2.5,u,3\n1,a,1,no,4,v,2\n1,a,1,no,5,u,1\n",
    );
    let rows = fixture.rows();
    assert_eq!(
        (&rows.labels, &rows.weights),
        (&vec![0.0, 1.0, 1.0], &vec![3.0, 2.0, 1.0])
    );
    assert_eq!(rows.extra_labels, [[1.0, 0.0, 0.0], [2.5, 4.0, 5.0]]);
    assert!(rows.groups[0] == rows.groups[2] && rows.groups[0] != rows.groups[1]);
    let schema = fixture.schema();
    assert_eq!(
        schema.extra_labels[1],
        ("price".into(), LabelSchema::Number)
    );
    let bare = fixture.stream("x,city\n1,a\n", false).unwrap().remove(0);
    assert!(bare.extra_labels.is_empty() && bare.groups.is_empty());
}

#[test]
fn a_warm_start_keeps_ids_scaling_and_classes() {
    let day = |rows: &str| {
        Fixture::new(&["features.x.standardize=true"]).file("train", format!("x,city,y\n{rows}"))
    };
    let (monday, tuesday) = (day("1,m,a\n3,z,b\n2,z,c\n"), day("10,z,c\n20,a,b\n"));
    let (earlier, mut survey) = (monday.survey().unwrap(), tuesday.survey().unwrap());
    survey.inherit(&tuesday.job, &monday.job, &earlier).unwrap();
    let path = tuesday.write("new", "x,city,y\n2,m,a\n2,z,b\n2,a,c\n2,other,c\n");
    let mut batches = stream(&tuesday.job, &survey, &path, Purpose::Score, 9).unwrap();
    let batch = batches.next().unwrap().unwrap();
    assert_eq!(dense(&batch, 0), [0.0; 4]);
    assert_eq!(ids(&batch, 1), [1, 2, 3, 0].map(Some));
    assert_eq!(batch.labels, [0.0, 1.0, 2.0, 2.0]);

    let mut third = monday.survey().unwrap();
    third.inherit(&monday.job, &tuesday.job, &survey).unwrap();
    let city = &third.schema(&monday.job).unwrap().inputs[1];
    assert_eq!(
        (&city.kind, city.first_size),
        (&InputKind::Categorical { size: Some(4) }, Some(3))
    );
}
