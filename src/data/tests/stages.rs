//! Who may import whom, read from the sources.

use std::collections::{BTreeMap, BTreeSet};

use super::*;

/// Each may import only those before it. The files beside the stages come last.
const ORDER: [&str; 8] = [
    "batch", "schema", "guard", "source", "images", "format", "survey", "encode",
];

/// Each module below `data`, as a path, with those that it names. A parent counts as naming its
/// children, so that no re-export can hide a cycle.
fn imports() -> BTreeMap<PathBuf, BTreeSet<PathBuf>> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src/data");
    let mut sources = BTreeMap::new();
    for file in glob::glob(&format!("{}/**/*.rs", root.display()))
        .unwrap()
        .flatten()
    {
        let name = file.strip_prefix(&root).unwrap().with_extension("");
        let module = PathBuf::from_iter(name.iter().filter(|&part| part != "mod"));
        sources.insert(module, fs::read_to_string(file).unwrap());
    }
    sources.retain(|module, _| !module.iter().any(|part| part == "tests"));
    let named_by = |module: &Path, text: &str| {
        let lines = text.lines().take_while(|line| *line != "mod tests {");
        let code = String::from_iter(lines.map(|line| line.split("//").next().unwrap()));
        let children = sources
            .keys()
            .filter(|child| child.parent() == Some(module));
        let mut named = BTreeSet::from_iter(children.cloned());
        for statement in code.split(';').filter(|_| module != "") {
            let parent = module.parent().unwrap();
            for (prefix, base) in [("super::", parent), ("crate::data::", Path::new(""))] {
                for path in statement.split(prefix).skip(1) {
                    let (path, list) = path.split_once('{').unwrap_or((path, ""));
                    for item in list.trim_end_matches([',', '}']).split(',') {
                        let path = base.join(format!("{path}{}", item.trim()).replace("::", "/"));
                        let found = path.ancestors().find(|path| sources.contains_key(*path));
                        named.extend(found.map(Path::to_owned));
                    }
                }
            }
        }
        named
    };
    let each = sources.iter();
    each.map(|(module, text)| (module.clone(), named_by(module, text)))
        .collect()
}

#[test]
fn a_stage_imports_only_earlier_ones_and_no_files_form_a_cycle() {
    let mut imports = imports();
    assert!(imports[Path::new("open_file")].contains(Path::new("encode")));
    let rank = |module: &Path| {
        ORDER
            .iter()
            .take_while(|stage| !module.starts_with(stage))
            .count()
    };
    for (module, named) in &imports {
        for other in named {
            assert!(rank(other) <= rank(module), "{module:?} imports {other:?}");
        }
    }
    while !imports.is_empty() {
        let left = BTreeSet::from_iter(imports.keys().cloned());
        imports.retain(|_, named| !named.is_disjoint(&left));
        assert!(
            imports.len() < left.len(),
            "there is a cycle among {left:?}"
        );
    }
}
