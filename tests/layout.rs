//! The folders of `src/` import only those below them, as `docs/architecture.md` says.

use std::fs;

const TOP_TO_BOTTOM: [&str; 17] = [
    "cli",
    "init",
    "serve",
    "runtime",
    "export",
    "report",
    "worker",
    "warm_start",
    "engine",
    "model",
    "data",
    "distributed",
    "optim",
    "job",
    "cluster",
    "storage",
    "kernels",
];

#[test]
fn no_folder_imports_one_above_it() {
    let rank = |folder: &str| TOP_TO_BOTTOM.iter().position(|known| *known == folder);
    let mut imports = 0;
    for path in glob::glob("src/*/**/*.rs").unwrap().map(Result::unwrap) {
        let parts: Vec<_> = path.iter().map(|part| part.to_str().unwrap()).collect();
        let own = rank(parts[1]).expect("a new folder needs a place in the list");
        let text = fs::read_to_string(&path).unwrap();
        for rest in text.split("crate::").skip(1) {
            let folder = rest
                .split(|c: char| !c.is_alphanumeric() && c != '_')
                .next()
                .unwrap();
            assert!(
                rank(folder) >= Some(own),
                "{path:?} imports crate::{rest:.30}"
            );
            imports += 1;
        }
        // The other way out of a folder.
        let depth = parts.len() - 1 - usize::from(path.ends_with("mod.rs"));
        let outside = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
        assert!(
            !outside.contains(&"super::".repeat(depth)),
            "{path:?} leaves its folder"
        );
    }
    assert!(imports > 100);
}
