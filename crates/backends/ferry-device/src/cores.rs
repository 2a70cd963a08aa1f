//! Threads that help with a large copy, on cores that the program is not using.

use std::io::Read;
use std::sync::OnceLock;

/// More threads than this only queue for the memory controllers.
const MAX_COPY_THREADS: usize = 8;

static CORES: OnceLock<Option<libc::cpu_set_t>> = OnceLock::new();

/// Notes the cores that the process was given. It must be called before libomp binds this thread to one of them.
pub fn remember() {
    // SAFETY: all zeros is an empty set, and the call writes no more than the size it is given.
    CORES.get_or_init(|| unsafe {
        let mut cores = std::mem::zeroed();
        (libc::sched_getaffinity(0, size_of_val(&cores), &mut cores) == 0).then_some(cores)
    });
}

/// Lets a helper thread leave the one core that its parent may be bound to.
pub fn unbind_thread() {
    if let Some(Some(cores)) = CORES.get() {
        // SAFETY: the set has the size that is passed.
        unsafe { libc::sched_setaffinity(0, size_of_val(cores), cores) };
    }
}

/// How many cores the process was given.
pub fn count() -> Option<usize> {
    // SAFETY: the set is initialised.
    Some(unsafe { libc::CPU_COUNT(CORES.get()?.as_ref()?) } as usize)
}

/// How many threads a copy can have now, the calling one included.
pub fn for_copy() -> usize {
    (1 + idle().unwrap_or(0)).min(MAX_COPY_THREADS)
}

/// The cores of this process that nothing is running on, at the worst.
fn idle() -> Option<usize> {
    let mut text = [0; 128];
    let len = std::fs::File::open("/proc/loadavg").and_then(|mut file| file.read(&mut text)).ok()?;
    let (running, _) = str::from_utf8(&text[..len]).ok()?.split(' ').nth(3)?.split_once('/')?;
    Some(count()?.saturating_sub(running.parse::<usize>().ok()?.max(1)))
}

/// Runs `work` on up to `threads` threads, the calling one included, and waits for all of them.
pub fn share(threads: usize, work: impl Fn() + Sync) {
    std::thread::scope(|scope| {
        for _ in 1..threads {
            // A helper that cannot be started leaves its share to the others.
            let _ = std::thread::Builder::new().name("ferry-copy".into()).spawn_scoped(scope, || {
                unbind_thread();
                work();
            });
        }
        work();
    });
}
