use std::io::ErrorKind;

use super::{Local, Memory, Storage};

fn on_both(check: impl Fn(&dyn Storage)) {
    let folder = tempfile::tempdir().unwrap();
    check(&Local::new(folder.path().join("new/model")));
    check(&Memory::default());
}

fn names(storage: &dyn Storage, prefix: &str) -> Vec<String> {
    let entries = storage.list(prefix).unwrap();
    entries.into_iter().map(|entry| entry.name).collect()
}

#[test]
fn files_are_replaced_listed_and_deleted() {
    on_both(|storage| {
        for name in ["b/2/x", "b/1/y", "a", "bb"] {
            storage.put(name, b"old").unwrap();
        }
        storage.put("a", b"newer").unwrap();
        assert_eq!(storage.read("a").unwrap(), "newer");
        assert_eq!(storage.list("a").unwrap()[0].size, 5);
        assert_eq!(names(storage, ""), ["a", "b/1/y", "b/2/x", "bb"]);
        assert_eq!(names(storage, "b/"), ["b/1/y", "b/2/x"]);
        assert_eq!(names(storage, "b/2"), ["b/2/x"]);

        storage.delete("b/1/y").unwrap();
        storage.delete("b/1/y").unwrap();
        assert_eq!(names(storage, "b"), ["b/2/x", "bb"]);
        assert_eq!(
            storage.read("b/1/y").unwrap_err().kind(),
            ErrorKind::NotFound
        );
    });
}

#[test]
fn one_of_many_creators_wins() {
    on_both(|storage| {
        let winners: Vec<u8> = std::thread::scope(|scope| {
            let attempt =
                |n| scope.spawn(move || storage.create("c/x", &[n]).unwrap().then_some(n));
            let attempts: Vec<_> = (0..8).map(attempt).collect();
            attempts
                .into_iter()
                .filter_map(|attempt| attempt.join().unwrap())
                .collect()
        });
        assert_eq!(storage.read("c/x").unwrap(), winners);
        assert_eq!(names(storage, ""), ["c/x"]);
    });
}

#[test]
fn a_lock_lasts_until_its_guard_is_dropped() {
    on_both(|storage| {
        assert!(!storage.is_locked("lock").unwrap());
        let guard = storage.lock("lock").unwrap();
        assert!(storage.is_locked("lock").unwrap());
        let failure = storage.lock("lock").err().unwrap();
        assert_eq!(failure.kind(), ErrorKind::WouldBlock);
        drop(guard);
        assert!(!storage.is_locked("lock").unwrap());
    });
}

#[test]
fn reading_creates_nothing_and_names_stay_inside() {
    let folder = tempfile::tempdir().unwrap();
    let storage = Local::new(folder.path().join("model"));
    assert!(names(&storage, "").is_empty());
    assert!(!storage.is_locked("a/lock").unwrap());
    let outside = folder.path().join("x");
    for name in ["../x", outside.to_str().unwrap()] {
        assert_eq!(
            storage.put(name, b"").unwrap_err().kind(),
            ErrorKind::InvalidInput
        );
    }
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
}

#[test]
fn remote_paths_are_absolute_and_normalized() {
    let joined = |base: &str, path| super::join(base.as_ref(), path).display().to_string();
    assert_eq!(joined("/jobs", "s3://b/x/*.csv"), "s3://b/x/*.csv");
    assert_eq!(joined("s3://b/jobs/", "./../data//x"), "s3://b/data/x");
    assert_eq!(joined("s3://b/jobs", "/data/x"), "/data/x");
    assert_eq!(joined("jobs", "../x"), "jobs/../x");
    assert_eq!(
        super::absolute("s3://b/run/".as_ref()).unwrap().to_str(),
        Some("s3://b/run")
    );
}

#[test]
fn an_input_is_read_by_range_and_as_a_stream() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "0123456789").unwrap();
    let input = super::Input::open(file.path()).unwrap();
    assert_eq!(input.read(2..5).unwrap(), "234");
    assert_eq!(
        input.read(2..11).unwrap_err().kind(),
        ErrorKind::UnexpectedEof
    );
    assert_eq!(std::io::read_to_string(input.stream(7)).unwrap(), "789");
}
