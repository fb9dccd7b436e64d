//! Zip archives, and the codecs beside gzip and zstd.

use std::io::Cursor;

use super::*;

const CLEAN: &str = "x,city,y\n1,Oslo,no\n2.5,Bern,yes\n";

fn zip(files: &[(&str, &str)]) -> Vec<u8> {
    let mut archive = zip::ZipWriter::new(Cursor::new(Vec::new()));
    for (name, text) in files {
        let options = zip::write::SimpleFileOptions::default();
        archive.start_file(*name, options).unwrap();
        archive.write_all(text.as_bytes()).unwrap();
    }
    archive.finish().unwrap().into_inner()
}

fn bzip2(text: &str) -> Vec<u8> {
    let mut encoder = bzip2::write::BzEncoder::new(Vec::new(), bzip2::Compression::fast());
    encoder.write_all(text.as_bytes()).unwrap();
    encoder.finish().unwrap()
}

/// `CLEAN`, from Python's `lzma.compress`.
fn xz() -> Vec<u8> {
    hex::decode(concat!(
        "fd377a585a000004e6d6b4460200210116000000742fe5a301001f782c636974792c790a312c4f73",
        "6c6f2c6e6f0a322e352c4265726e2c7965730a004785e6696b335df5000138201829770c1fb6f37d",
        "010000000004595a"
    ))
    .unwrap()
}

#[test]
fn a_packed_table_gives_the_clean_rows() {
    let from_a_mac = [("t/", ""), ("__MACOSX/t/._a.csv", "?"), ("t/a.csv", CLEAN)];
    let in_two_streams = [bzip2(&CLEAN[..12]), bzip2(&CLEAN[12..])].concat();
    for bytes in [
        zip(&[("a.csv", CLEAN)]),
        zip(&from_a_mac),
        in_two_streams,
        xz(),
    ] {
        assert_eq!(one_file(bytes).rows(), one_file(CLEAN).rows());
    }
}

#[test]
fn text_may_start_like_zlib() {
    let fixture = Fixture::new(&["features.x.column=x^2"]);
    let fixture = fixture.file("train", CLEAN.replace("x,", "x^2,"));
    assert_eq!(fixture.rows(), one_file(CLEAN).rows());
}

#[test]
fn a_damaged_or_crowded_archive_is_refused() {
    let two = zip(&[("a.csv", CLEAN), ("b.csv", CLEAN)]);
    assert_fails(
        one_file(two).survey(),
        r#"2 files, such as ["a.csv", "b.csv"]"#,
    );
    for whole in [zip(&[("a.csv", CLEAN)]), bzip2(CLEAN), xz()] {
        assert_fails(one_file(&whole[..whole.len() - 30]).survey(), "cut short");
        let mut flipped = whole.clone();
        flipped[45] ^= 4;
        assert_fails(one_file(flipped).survey(), "damaged");
    }
}
