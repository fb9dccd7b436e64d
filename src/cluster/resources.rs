//! How much of this machine is ours.

use std::fs;
use std::num::NonZero;
use std::path::Path;
use std::sync::LazyLock;

use super::{Env, slurm};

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

fn physical_bytes() -> u64 {
    // SAFETY: sysconf takes a number and touches no memory.
    let ask = |name| u64::try_from(unsafe { libc::sysconf(name) }).unwrap_or(u64::MAX);
    ask(libc::_SC_PHYS_PAGES).saturating_mul(ask(libc::_SC_PAGESIZE))
}

/// The lowest limit of our control group and those above it, in either version of cgroups.
fn group_limit(groups: &str, root: &Path) -> Option<u64> {
    let limits = groups.lines().filter_map(|line| {
        let (controllers, group) = line.split_once(':')?.1.split_once(":/")?;
        let file = match controllers {
            "" => "memory.max",
            "memory" => "memory.limit_in_bytes",
            _ => return None,
        };
        let read = |group| fs::read_to_string(root.join(controllers).join(group).join(file)).ok();
        let texts = Path::new(group).ancestors().filter_map(read);
        texts.filter_map(|text| text.trim().parse().ok()).min()
    });
    limits.min()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lowest_memory_limit_above_us_counts() {
        let root = tempfile::tempdir().unwrap();
        for (file, text) in [
            ("job/memory.max", "500\n"),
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
    }
}
