//! How much of this machine is ours.

use std::fs;
use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use super::{Env, slurm};

const LIMIT_FILES: [&str; 2] = ["memory.max", "memory.limit_in_bytes"];

/// The cores to compute on. std counts the affinity mask and a container's CPU limit, rounded down.
/// Slurm sets neither unless the site enables it, so its variables count too.
pub fn cores(env: Env) -> usize {
    let usable = std::thread::available_parallelism().map_or(1, NonZero::get);
    slurm::cpus_of_task(env).map_or(usable, |granted| granted.clamp(1, usable))
}

/// The machine's memory, or the limit of our container or Slurm step if that is lower.
pub fn memory_bytes() -> u64 {
    static BYTES: LazyLock<u64> = LazyLock::new(|| {
        let groups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
        let limit = group_limit(&groups, Path::new("/sys/fs/cgroup"));
        limit.unwrap_or(u64::MAX).min(physical_bytes())
    });
    *BYTES
}

/// What the process could still get: the least that the machine and our control groups have left,
/// with the file cache, which gives way. `None` where the system does not say.
pub fn available_bytes() -> Option<u64> {
    let machine = fs::read_to_string("/proc/meminfo").ok()?;
    let groups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let in_groups = group_room(&groups, Path::new("/sys/fs/cgroup"));
    Some((field(&machine, "MemAvailable:")? * 1024).min(in_groups.unwrap_or(u64::MAX)))
}

fn field(text: &str, name: &str) -> Option<u64> {
    let mut words = text.split_whitespace().skip_while(|word| *word != name);
    words.nth(1)?.parse().ok()
}

fn physical_bytes() -> u64 {
    // SAFETY: sysconf takes a number and touches no memory.
    let ask = |name| u64::try_from(unsafe { libc::sysconf(name) }).unwrap_or(u64::MAX);
    ask(libc::_SC_PHYS_PAGES).saturating_mul(ask(libc::_SC_PAGESIZE))
}

/// The folders of our control group and those above it, in either version of cgroups.
fn group_folders<'a>(groups: &'a str, root: &'a Path) -> impl Iterator<Item = PathBuf> + 'a {
    let ours = groups
        .lines()
        .filter_map(|line| line.split_once(':')?.1.split_once(":/"));
    ours.filter(|(controllers, _)| matches!(*controllers, "" | "memory"))
        .flat_map(move |(controllers, group)| {
            Path::new(group)
                .ancestors()
                .map(move |group| root.join(controllers).join(group))
        })
}

/// From whichever version's file is there.
fn number_in(folder: &Path, files: [&str; 2]) -> Option<u64> {
    files.iter().find_map(|file| {
        fs::read_to_string(folder.join(file))
            .ok()?
            .trim()
            .parse()
            .ok()
    })
}

fn group_limit(groups: &str, root: &Path) -> Option<u64> {
    group_folders(groups, root)
        .filter_map(|folder| number_in(&folder, LIMIT_FILES))
        .min()
}

fn group_room(groups: &str, root: &Path) -> Option<u64> {
    let room =
        |folder: PathBuf| {
            let limit = number_in(&folder, LIMIT_FILES)?;
            let used = number_in(&folder, ["memory.current", "memory.usage_in_bytes"])?;
            let counts = fs::read_to_string(folder.join("memory.stat")).ok()?;
            let cache =
                |name| field(&counts, &format!("total_{name}")).or_else(|| field(&counts, name));
            Some(limit.saturating_sub(
                used.saturating_sub(cache("active_file")? + cache("inactive_file")?),
            ))
        };
    group_folders(groups, root).filter_map(room).min()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lowest_memory_limit_above_us_counts() {
        let root = tempfile::tempdir().unwrap();
        for (file, text) in [
            ("job/memory.max", "500\n"),
            ("job/memory.current", "450\n"),
            (
                "job/memory.stat",
                "anon 300\ninactive_file 100\nactive_file 20\n",
            ),
            ("job/step/memory.max", "max\n"),
            ("memory/memory.limit_in_bytes", "700\n"),
        ] {
            let path = root.path().join(file);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        let limit = |groups| group_limit(groups, root.path());
        assert_eq!(limit("0::/job/step\n"), Some(500));
        assert_eq!(limit("4:memory:/not/mounted\n1:cpu:/\n0::/\n"), Some(700));
        assert_eq!(limit("0::/\n"), None);
        assert_eq!(group_room("0::/job/step\n", root.path()), Some(170));
    }
}
