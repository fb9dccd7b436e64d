//! How much of this machine is ours.

use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::{fmt, fs};

use super::{process_env, slurm};

/// Beyond `memory.high` a process lives on, but crawls.
const LIMIT_FILES: &[&str] = &["memory.max", "memory.high", "memory.limit_in_bytes"];

/// The cores to compute on. std counts the affinity mask and a container's CPU limit, rounded down.
/// Slurm sets neither unless the site enables it, so its variables count too.
pub fn cores() -> usize {
    let usable = std::thread::available_parallelism().map_or(1, NonZero::get);
    slurm::cpus_of_task(&process_env).map_or(usable, |granted| granted.clamp(1, usable))
}

/// A limit on this process's address space, used or not.
#[derive(Clone, Copy)]
pub struct Ulimit {
    flag: char,
    pub bytes: u64,
    /// What counts against it, in `/proc/self/status`.
    counter: &'static str,
}

impl fmt::Display for Ulimit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ulimit -{} {}", self.flag, self.bytes / 1024)
    }
}

fn ulimits() -> impl Iterator<Item = Ulimit> {
    let kinds = [
        (libc::RLIMIT_AS, 'v', "VmSize:"),
        (libc::RLIMIT_DATA, 'd', "VmData:"),
    ];
    kinds.into_iter().filter_map(|(resource, flag, counter)| {
        let mut limit = libc::rlimit {
            rlim_cur: libc::RLIM_INFINITY,
            rlim_max: libc::RLIM_INFINITY,
        };
        // SAFETY: the call only fills in `limit`.
        unsafe { libc::getrlimit(resource, &mut limit) };
        (limit.rlim_cur != libc::RLIM_INFINITY).then_some(Ulimit {
            flag,
            bytes: limit.rlim_cur,
            counter,
        })
    })
}

/// The lowest. It allocates nothing.
pub fn ulimit() -> Option<Ulimit> {
    ulimits().min_by_key(|limit| limit.bytes)
}

/// The address space that `ulimit` still allows, if it sets a limit.
pub fn mappable_bytes() -> Option<u64> {
    let left = |limit: Ulimit| {
        let status = fs::read_to_string("/proc/self/status").ok()?;
        let used = field(&status, limit.counter)? * 1024;
        Some(limit.bytes.saturating_sub(used))
    };
    ulimits().filter_map(left).min()
}

/// The machine's memory, or the limit of our container, Slurm step or `ulimit` if that is lower.
pub fn memory_bytes() -> u64 {
    static BYTES: LazyLock<u64> = LazyLock::new(|| {
        let groups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
        let of_groups = cgroup_limit(&groups, Path::new("/sys/fs/cgroup"));
        let limits = ulimits().map(|limit| limit.bytes).chain(of_groups);
        limits.fold(physical_bytes(), u64::min)
    });
    *BYTES
}

/// What the process could still get: the least that the machine, our control groups and `ulimit`
/// have left, with the file cache, which gives way. `None` where the system does not say.
pub fn available_bytes() -> Option<u64> {
    let read = |path| fs::read_to_string(path).unwrap_or_default();
    let is_strict = read("/proc/sys/vm/overcommit_memory").trim() == "2";
    let on_machine = machine_available(&read("/proc/meminfo"), is_strict);
    let in_groups = cgroup_available(&read("/proc/self/cgroup"), Path::new("/sys/fs/cgroup"));
    let left = [on_machine, in_groups, mappable_bytes()];
    left.into_iter().flatten().min()
}

/// A kernel that never overcommits refuses memory once it has promised enough, used or not.
fn machine_available(meminfo: &str, is_strict: bool) -> Option<u64> {
    let mut kilobytes = field(meminfo, "MemAvailable:")?;
    if is_strict {
        let promised = field(meminfo, "Committed_AS:")?;
        kilobytes = kilobytes.min(field(meminfo, "CommitLimit:")?.saturating_sub(promised));
    }
    Some(kilobytes * 1024)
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
fn cgroup_folders<'a>(groups: &'a str, root: &'a Path) -> impl Iterator<Item = PathBuf> + 'a {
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

/// The lowest, from whichever version's files are there.
fn number_in(folder: &Path, files: &[&str]) -> Option<u64> {
    let read = |file| fs::read_to_string(folder.join(file)).ok();
    let number = |file| read(file)?.trim().parse().ok();
    files.iter().filter_map(number).min()
}

fn cgroup_limit(groups: &str, root: &Path) -> Option<u64> {
    cgroup_folders(groups, root)
        .filter_map(|folder| number_in(&folder, LIMIT_FILES))
        .min()
}

fn cgroup_available(groups: &str, root: &Path) -> Option<u64> {
    let available = |folder: PathBuf| {
        let limit = number_in(&folder, LIMIT_FILES)?;
        let used = number_in(&folder, &["memory.current", "memory.usage_in_bytes"])?;
        let counts = fs::read_to_string(folder.join("memory.stat")).ok()?;
        let cache =
            |name| field(&counts, &format!("total_{name}")).or_else(|| field(&counts, name));
        let cached = cache("active_file")? + cache("inactive_file")?;
        Some(limit.saturating_sub(used.saturating_sub(cached)))
    };
    cgroup_folders(groups, root).filter_map(available).min()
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
            ("service/memory.max", "900\n"),
            ("service/memory.high", "600\n"),
            ("memory/memory.limit_in_bytes", "700\n"),
        ] {
            let path = root.path().join(file);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        let limit = |groups| cgroup_limit(groups, root.path());
        assert_eq!(limit("0::/job/step\n"), Some(500));
        assert_eq!(limit("4:memory:/not/mounted\n1:cpu:/\n0::/\n"), Some(700));
        assert_eq!(limit("0::/service\n"), Some(600));
        assert_eq!(limit("0::/\n"), None);
        assert_eq!(cgroup_available("0::/job/step\n", root.path()), Some(170));
    }

    #[test]
    fn promises_count_only_where_the_kernel_keeps_them() {
        let meminfo = "MemAvailable: 8 kB\nCommitLimit: 5 kB\nCommitted_AS: 3 kB\n";
        assert_eq!(machine_available(meminfo, false), Some(8192));
        assert_eq!(machine_available(meminfo, true), Some(2048));
    }
}
