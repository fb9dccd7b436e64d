//! Refuses the folders of Delta, Iceberg and Hudi tables, which keep the files of deleted and
//! replaced rows beside the live ones.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Result, bail};

use super::file::DataFile;
use super::pattern::fixed_part;
use crate::storage::{Entry, is_remote, list_remote};

struct TableFormat {
    name: &'static str,
    /// Below the table's folder.
    log_folder: &'static str,
    /// Whether a name in that folder proves the format.
    is_log: fn(&str) -> bool,
    cure: &'static str,
}

const FORMATS: [TableFormat; 3] = [
    TableFormat {
        name: "a Delta",
        log_folder: "_delta_log",
        is_log: |_| true,
        cure: "DeltaTable(PATH).to_pandas().to_parquet(FILE)",
    },
    TableFormat {
        name: "an Iceberg",
        log_folder: "metadata",
        is_log: |name| {
            let version = name.trim_start_matches('v');
            version.starts_with(|first: char| first.is_ascii_digit())
                && version.contains(".metadata.json")
        },
        cure: "table.scan().to_pandas().to_parquet(FILE)",
    },
    TableFormat {
        name: "a Hudi",
        log_folder: ".hoodie",
        is_log: |_| true,
        cure: r#"spark.read.format("hudi").load(PATH).write.parquet(FOLDER)"#,
    },
];

/// Looks at every folder above the files that were `found` at `place`. A file that is named by
/// itself is the user's choice.
pub fn refuse_versioned_table(place: &Path, found: &[DataFile]) -> Result<()> {
    let files = found
        .iter()
        .filter(|file| file.path != place && may_be_of_table(&file.path));
    let parents = BTreeSet::from_iter(files.filter_map(|file| file.path.parent()));
    // A link or a relative path hides the folders above.
    let parents = Vec::from_iter(parents.iter().map(|folder| match is_remote(folder) {
        true => folder.to_path_buf(),
        false => folder.canonicalize().unwrap_or(folder.to_path_buf()),
    }));
    let folders = BTreeSet::from_iter(parents.iter().flat_map(|folder| folder.ancestors()));
    let listing = (is_remote(place) && !folders.is_empty()).then(|| RemoteListing::of(place));
    for folder in folders {
        for format in &FORMATS {
            let log = folder.join(format.log_folder);
            let names = (listing.as_ref()).map_or_else(|| local_names(&log), |all| all.names(&log));
            if names.iter().any(|name| (format.is_log)(name)) {
                bail!(
                    "{} is {} table, whose files hold deleted and replaced rows too; save its live rows as plain Parquet in another folder, as {} does",
                    folder.display(),
                    format.name,
                    format.cure
                );
            }
        }
    }
    Ok(())
}

/// Trino gives its files no extension.
fn may_be_of_table(path: &Path) -> bool {
    path.extension()
        .is_none_or(|end| ["parquet", "orc", "avro"].iter().any(|own| end == *own))
}

fn local_names(folder: &Path) -> Vec<String> {
    let entries = folder.read_dir().into_iter().flatten().flatten();
    Vec::from_iter(entries.map(|entry| entry.file_name().to_string_lossy().into_owned()))
}

/// One listing answers for all of a table's partitions.
struct RemoteListing {
    base: PathBuf,
    entries: Option<Vec<(Entry, SystemTime)>>,
}

impl RemoteListing {
    fn of(place: &Path) -> Self {
        let base = fixed_part(place);
        let entries = list_remote(&base).ok();
        Self { base, entries }
    }

    fn names(&self, folder: &Path) -> Vec<String> {
        if let (Ok(below), Some(entries)) = (folder.strip_prefix(&self.base), &self.entries) {
            let prefix = format!("{}/", below.display());
            let from = &entries[entries.partition_point(|(entry, _)| entry.name < prefix)..];
            let inside = from
                .iter()
                .map_while(|(entry, _)| entry.name.strip_prefix(&prefix));
            return Vec::from_iter(inside.map(str::to_owned));
        }
        // The user may have no right to list the folders above the data. Above a bucket there are none.
        let entries = is_remote(folder).then(|| list_remote(folder).ok());
        Vec::from_iter(
            entries
                .flatten()
                .into_iter()
                .flatten()
                .map(|(entry, _)| entry.name),
        )
    }
}
