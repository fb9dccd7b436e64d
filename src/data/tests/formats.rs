//! LIBSVM, Criteo and TFRecord.

use super::*;

const SPARSE: &str =
    r#"[{"name": "features", "type": "identity", "list": true, "weights": "values"}]"#;

fn labelled(features: &str) -> Fixture {
    Fixture::new(&[
        &format!("features={features}"),
        r#"data.label={"type": "number"}"#,
    ])
}

#[test]
fn libsvm_gives_weighted_lists() {
    let clean = "+1 3:0.5 10:-2\n-1\n2 7:1\n";
    let untidy =
        "# made by a tool\r\n+1 qid:4\t3:.5  10:-2e0 # doc 9:9\r\n\r\n-1 qid:4 \r\n2 qid:5 7:1";
    for text in [clean.into(), untidy.into(), gzip(clean)] {
        let rows = labelled(SPARSE).file("train", text).rows();
        assert_eq!(
            bags(&rows, 0),
            (vec![&[3, 10][..], &[], &[7]], &[0.5, -2.0, 1.0][..])
        );
        assert_eq!(rows.labels, [1.0, -1.0, 2.0]);
    }
    let fixture = labelled(SPARSE).file("train", clean);
    assert_eq!(
        bags(&fixture.stream("1:1 2:1\n4:1\n", false).unwrap()[0], 0).0,
        [&[1, 2][..], &[4]]
    );
    assert_fails(
        fixture.stream(format!("{clean}1 5 6:1\n"), true),
        "line 4: \"5\" is not index:value",
    );
    assert_fails(
        fixture.stream(format!("{clean}1 6:x\n"), true),
        "\"x\" is not a number",
    );
}

#[test]
fn criteo_needs_no_column_names() {
    let row = |first: &str, last: &str| {
        format!(
            "{first}{}\t{last}\n",
            "\t".repeat(12) + &"\t68fd1e64".repeat(25)
        )
    };
    let rows = [row("-1", "0000000a"), row("", ""), row("12", "0000000b")];
    let features = r#"[{"name": "I1", "type": "numeric", "standardize": false}, {"name": "C26", "type": "vocabulary"}]"#;
    let fixture = labelled(features).file(
        "train",
        format!("1\t{}0\t{}0\t{}", rows[0], rows[1], rows[2]),
    );
    let batch = fixture.rows();
    assert_eq!(
        (dense(&batch, 0), &batch.labels[..]),
        (&[-1.0, 0.0, 12.0][..], &[1.0, 0.0, 0.0][..])
    );
    assert_eq!(ids(&batch, 1), [Some(1), None, Some(2)]);
    assert_eq!(
        fixture.stream(rows.concat(), false).unwrap()[0].inputs,
        batch.inputs
    );
}

/// A record whose Example has the integers `ids` and the float `label`, spelled out byte by byte.
fn example(ids: &[u8], label: f32) -> Vec<u8> {
    let field = |tag: u8, bytes: &[u8]| [&[tag << 3 | 2, bytes.len() as u8], bytes].concat();
    let entry = |key: &str, kind, values: &[u8]| {
        field(
            1,
            &[
                field(1, key.as_bytes()),
                field(2, &field(kind, &field(1, values))),
            ]
            .concat(),
        )
    };
    let data = field(
        1,
        &[
            entry("label", 2, &label.to_le_bytes()),
            entry("ids", 3, ids),
        ]
        .concat(),
    );
    let checked = |bytes: &[u8]| {
        let sum = crc32c::crc32c(bytes)
            .rotate_right(15)
            .wrapping_add(0xa282_ead8);
        [bytes, &sum.to_le_bytes()].concat()
    };
    [checked(&(data.len() as u64).to_le_bytes()), checked(&data)].concat()
}

#[test]
fn tfrecord_is_read_from_any_block_and_checks_both_sums() {
    let bytes = Vec::from_iter(
        (0..100).flat_map(|row| example(&[row; 2][..usize::from(row % 3)], row.into())),
    );
    let with = |bytes: &[u8]| {
        labelled(r#"[{"name": "ids", "type": "identity", "list": true}]"#).file("train", bytes)
    };
    let fixture = with(&bytes);
    let (rows, survey) = (fixture.rows(), fixture.survey().unwrap());
    assert_eq!(bags(&rows, 0).0[96..99], [&[][..], &[97], &[98, 98]]);
    assert!(rows.labels.iter().copied().eq((0..100u8).map(f32::from)));
    assert_eq!(with(&gzip(&bytes)).rows(), rows);
    let mut zlib = flate2::write::ZlibEncoder::new(Vec::new(), Compression::new(3));
    zlib.write_all(&bytes).unwrap();
    assert_eq!(with(&zlib.finish().unwrap()).rows(), rows);
    assert_eq!(fixture.read(&survey, NO_CACHE).unwrap(), rows);

    let second = example(&[], 0.0).len();
    for (at, expected) in [
        (1, "the length of record 2 fails its checksum"),
        (20, "record 2: it fails its checksum"),
    ] {
        let mut damaged = bytes.clone();
        damaged[second + at] ^= 1;
        assert_fails(with(&damaged).survey(), expected);
    }
    assert_fails(
        with(&bytes[..bytes.len() - 1]).survey(),
        "cut short in record 100",
    );
}
