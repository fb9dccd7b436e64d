//! Text that is not UTF-8.

use encoding_rs::{EUC_KR, Encoding, GBK, SHIFT_JIS, WINDOWS_1250, WINDOWS_1251, WINDOWS_1252};

use super::*;
use crate::data::format::text_key;

const CITIES: [(&Encoding, [&str; 3]); 6] = [
    (WINDOWS_1252, ["Malmö", "Zürich", "São Paulo"]),
    (WINDOWS_1250, ["Łódź", "Gdańsk", "Częstochowa"]),
    (WINDOWS_1251, ["Москва", "Казань", "Новосибирск"]),
    (SHIFT_JIS, ["東京都", "さいたま市", "ソウル"]),
    (GBK, ["北京市", "上海市", "广州市"]),
    (EUC_KR, ["서울", "부산", "인천"]),
];

fn table(cities: &[&str]) -> String {
    let row = |(row, city): (usize, &&str)| format!("{row},{city},{}\n", row % 2);
    "x,city,y\n".to_owned() + &String::from_iter(cities.iter().enumerate().map(row))
}

fn hashed(sets: &[&str], bytes: impl AsRef<[u8]>) -> Fixture {
    Fixture::new(&[&["features.city.type=hashed"], sets].concat()).file("train", bytes)
}

fn keys(cities: &[&str]) -> Vec<Option<u64>> {
    Vec::from_iter(cities.iter().map(|city| Some(text_key(city.as_bytes()))))
}

#[test]
fn a_file_is_read_in_its_own_encoding_and_new_rows_in_that_or_utf_8() {
    for (encoding, cities) in CITIES {
        let cities = cities.repeat(10);
        let fixture = hashed(&[], encoding.encode(&table(&cities)).0);
        assert_eq!(ids(&fixture.rows(), 1), keys(&cities), "{encoding:?}");
        let one_row = table(&cities[..1]);
        for bytes in [encoding.encode(&one_row).0, one_row.as_bytes().into()] {
            let new = fixture.stream(bytes, false).unwrap();
            assert_eq!(ids(&new[0], 1), keys(&cities[..1]), "{encoding:?}");
        }
    }
}

#[test]
fn a_few_letters_beyond_ascii_are_taken_for_western_ones() {
    for cities in [["Tromsø", "Bodø"], ["£5", "£10"], ["Forlì", "Cantù"]] {
        let fixture = hashed(&[], WINDOWS_1252.encode(&table(&cities)).0);
        assert_eq!(ids(&fixture.rows(), 1), keys(&cities));
    }
}

#[test]
fn a_jobs_files_keep_their_own_encodings_in_predict() {
    let fixture = Fixture::new(&["features.city.type=hashed"]);
    for (encoding, cities) in &CITIES[2..4] {
        let name = format!("train/{}", encoding.name());
        fixture.write(&name, encoding.encode(&table(&cities.repeat(10))).0);
    }
    let new = fixture
        .stream_train(false)
        .unwrap()
        .next()
        .unwrap()
        .unwrap();
    assert_eq!(ids(&new, 1), ids(&fixture.rows(), 1));
}

#[test]
fn the_first_letter_beyond_ascii_may_come_late() {
    let long_name = "a".repeat(20_000);
    let cities = [vec![&*long_name; 100], CITIES[2].1.repeat(10)].concat();
    let fixture = hashed(&[], WINDOWS_1251.encode(&table(&cities)).0);
    let rows = fixture.read(&fixture.survey().unwrap(), NO_CACHE).unwrap();
    assert_eq!(ids(&rows, 1), keys(&cities));
}

#[test]
fn a_stated_encoding_overrides_the_guess() {
    let cities = ["é", "Bern"];
    let utf_16 = Vec::from_iter(table(&cities).encode_utf16().flat_map(u16::to_be_bytes));
    let on_a_mac = encoding_rs::MACINTOSH
        .encode(&table(&cities))
        .0
        .into_owned();
    for (set, bytes) in [
        ("data.encoding=utf-16be", utf_16),
        ("data.encoding=macintosh", on_a_mac),
    ] {
        assert_eq!(ids(&hashed(&[set], bytes).rows(), 1), keys(&cities));
    }
    let job = Fixture::new(&[]).job;
    assert_fails(
        job.with_sets(&["data.encoding=ebcdic".into()]),
        "is no text encoding",
    );
}

#[test]
fn a_stray_byte_makes_one_bad_row_and_garbles_no_other() {
    let cities = CITIES[0].1;
    let mixed = [table(&cities).as_bytes(), b"3,Le\xf3n,1\n"].concat();
    assert_fails(
        hashed(&[], &mixed).survey(),
        "line 5: \"Le\u{fffd}n\" is not UTF-8",
    );
    let lenient = hashed(&["data.max_bad_rows=1"], &mixed);
    assert_eq!(ids(&lenient.rows(), 1), keys(&cities));
    let japanese = [&SHIFT_JIS.encode(&table(&CITIES[3].1)).0[..], b"3,\xff,1\n"].concat();
    assert_fails(
        hashed(&["data.encoding=sjis"], japanese).survey(),
        "line 5: \"\u{fffd}\" is not in",
    );
    let released = hashed(&["data.values=text"], &mixed);
    assert_eq!(ids(&released.rows(), 1)[2..], keys(&["São Paulo", "León"]));
}
