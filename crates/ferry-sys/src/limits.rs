//! How much memory the process is allowed, by `ulimit` and by its job or container.

use std::path::Path;
use std::sync::OnceLock;

/// The least of `ulimit -v` and `-d`, or `usize::MAX`.
pub fn addresses() -> usize {
    let limit = |resource| {
        let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: 0 };
        // SAFETY: the call only fills the structure.
        unsafe { libc::getrlimit(resource, &mut limit) };
        limit.rlim_cur as usize
    };
    limit(libc::RLIMIT_AS).min(limit(libc::RLIMIT_DATA))
}

/// As [`addresses`], within the limits of the process's control group.
pub fn memory() -> usize {
    static OF_GROUP: OnceLock<Option<usize>> = OnceLock::new();
    let read = || of_group(Path::new("/sys/fs/cgroup"), &std::fs::read_to_string("/proc/self/cgroup").ok()?);
    // A `fork` must not find another thread in here.
    let of_group = OF_GROUP.get().copied().unwrap_or_else(|| {
        let limit = read();
        *OF_GROUP.get_or_init(|| limit)
    });
    addresses().min(of_group.unwrap_or(usize::MAX))
}

/// Each line of `membership` is `NUMBER:CONTROLLERS:PATH`. That of version 2 names no controller.
fn of_group(root: &Path, membership: &str) -> Option<usize> {
    let limit = |line: &str| {
        let (controllers, path) = line.split_once(':')?.1.split_once(":/")?;
        let file = match controllers {
            "" => "memory.max",
            "memory" => "memory.limit_in_bytes",
            _ => return None,
        };
        let read =
            |group| std::fs::read_to_string(root.join(controllers).join(group).join(file)).ok()?.trim().parse().ok();
        Path::new(path).ancestors().filter_map(read).min()
    };
    membership.lines().filter_map(limit).min()
}

#[test]
fn a_group_is_held_to_the_limits_of_those_around_it() {
    let root = tempfile::tempdir().unwrap();
    for (group, file, limit) in [
        ("job", "memory.max", "4096\n"),
        ("job/step", "memory.max", "max\n"),
        ("memory/job", "memory.limit_in_bytes", "8192\n"),
    ] {
        std::fs::create_dir_all(root.path().join(group)).unwrap();
        std::fs::write(root.path().join(group).join(file), limit).unwrap();
    }
    let limits = ["0::/job/step\n", "5:cpu:/job\n4:memory:/job\n", "0::/\n"].map(|text| of_group(root.path(), text));
    assert_eq!(limits, [Some(4096), Some(8192), None]);
}
