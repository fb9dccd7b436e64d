//! A folder for a run that was given no `model_dir`.

use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::{Context, Result};

const RUNS: &str = "runs";
/// Each failed attempt means that another run took the number at the same moment.
const MAX_ATTEMPTS: u64 = 1000;

/// Creates `runs/0001`, or the number after the highest one there.
pub fn new_run_dir() -> Result<PathBuf> {
    create_next(Path::new(RUNS)).with_context(|| {
        format!("cannot create a folder under {RUNS}/; choose a place with --model_dir")
    })
}

fn create_next(runs: &Path) -> io::Result<PathBuf> {
    fs::create_dir_all(runs)?;
    let numbers = fs::read_dir(runs)?.filter_map(|e| e.ok()?.file_name().to_str()?.parse().ok());
    let highest: u32 = numbers.max().unwrap_or(0);
    for ahead in 1..=MAX_ATTEMPTS {
        let folder = runs.join(format!("{:04}", u64::from(highest) + ahead));
        match fs::create_dir(&folder) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
            outcome => return outcome.map(|()| folder),
        }
    }
    Err(io::ErrorKind::AlreadyExists.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_run_comes_after_every_earlier_one() {
        let scratch = tempfile::tempdir().unwrap();
        let runs = scratch.path().join("runs");
        assert_eq!(create_next(&runs).unwrap(), runs.join("0001"));
        fs::create_dir(runs.join("0041")).unwrap();
        fs::create_dir(runs.join("best")).unwrap();
        assert_eq!(create_next(&runs).unwrap(), runs.join("0042"));
        assert!(runs.join("0042").is_dir());
    }
}
