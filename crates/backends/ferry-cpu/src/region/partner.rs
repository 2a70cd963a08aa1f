//! Threads that run the kernels of `nowait` regions.
//!
//! libomp runs such regions on hidden helper threads, and finds those threads' task queues through the team that one
//! of them is in at the moment. A helper that opened a team for a kernel would crash whoever starts the next `nowait`
//! construct. So it hands the kernel to a partner, which libomp takes for an initial thread, and waits.
//!
//! Partners never end, because libomp stops its helpers when any initial thread does.

use std::ffi::c_int;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::{global_thread, replacements};

pub fn replacement(name: &[u8]) -> Option<usize> {
    replacements! { name; b"exit" => exit, }
}

/// A closure on the stack of the thread that waits for it.
struct Job(*mut dyn FnMut());

// SAFETY: the owner of the closure does nothing until the partner has finished with it.
unsafe impl Send for Job {}

struct Partner {
    jobs: SyncSender<Job>,
    finished: Receiver<()>,
    /// After `fork`, the thread exists only in the parent.
    process: u32,
}

static IDLE: Mutex<Vec<Partner>> = Mutex::new(Vec::new());
static WORKING: AtomicUsize = AtomicUsize::new(0);

/// libomp's default for its own threads.
const LEAST_STACK: usize = 8 << 20;

fn idle() -> MutexGuard<'static, Vec<Partner>> {
    IDLE.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Partner {
    /// The most recent one comes first, since its threads are warm.
    fn take() -> std::io::Result<Self> {
        while let Some(partner) = idle().pop() {
            if partner.process == std::process::id() {
                return Ok(partner);
            }
            std::mem::forget(partner);
        }
        let ((jobs, inbox), (report, finished)) = (sync_channel(1), sync_channel(1));
        let stack = ferry_libomp::kmp_get_stacksize_s().map_or(0, |get| get()).max(LEAST_STACK);
        std::thread::Builder::new().name("ferry-region".into()).stack_size(stack).spawn(move || {
            ferry_device::cores::unbind_thread();
            for Job(job) in inbox {
                // SAFETY: the closure lives until its owner hears that it has run.
                unsafe { (*job)() };
                _ = report.send(());
            }
        })?;
        Ok(Self { jobs, finished, process: std::process::id() })
    }
}

/// Runs `kernel` on a partner and waits for it.
///
/// # Safety
/// `kernel` moves to another thread.
pub unsafe fn run(mut kernel: impl FnMut()) -> std::io::Result<()> {
    // The `thread_limit` of a `target` construct is set on the task that encloses it.
    let limit = ferry_libomp::__kmpc_set_thread_limit().zip(ferry_libomp::omp_get_thread_limit().map(|get| get()));
    let job: &mut dyn FnMut() = &mut || {
        // SAFETY: the location is static, and the thread is the calling one.
        limit.inspect(|&(set, limit)| unsafe { set(ferry_libomp::here(), global_thread(), limit) });
        kernel();
    };
    // SAFETY: only the lifetime changes, and this function outlasts the partner's use of the closure.
    let job = Job(unsafe { std::mem::transmute::<*mut (dyn FnMut() + '_), *mut (dyn FnMut() + 'static)>(job) });
    let partner = Partner::take()?;
    WORKING.fetch_add(1, Relaxed);
    partner.jobs.send(job).expect("a partner waits for work");
    partner.finished.recv().expect("a partner finishes its work");
    WORKING.fetch_sub(1, Relaxed);
    idle().push(partner);
    Ok(())
}

/// libomp's destructor waits for its helpers, so for a kernel that one of them waits for, no destructor may run.
extern "C" fn exit(status: c_int) -> ! {
    // SAFETY: neither way of ending has preconditions, and null stands for every stream.
    unsafe {
        if WORKING.load(Relaxed) == 0 {
            libc::exit(status);
        }
        libc::fflush(std::ptr::null_mut());
        libc::_exit(status)
    }
}
