//! `ordered`, in place of libomp's, which knows nothing of the archive's loops.
//!
//! A loop is not told whether it is ordered. But each thread has one run of iterations, so an ordered block only has
//! to wait until all threads of lower numbers have finished the loop.

use core::cell::Cell;
use core::ffi::{CStr, c_int, c_void};
use core::ptr::null_mut;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicPtr, AtomicU64};

use crate::imports::{Location, RTLD_NEXT, dlsym, omp_get_level, sched_yield};

/// The threads of one `parallel` region that have finished a loop, as a list through their stacks. It is read only
/// inside a loop, whose barrier keeps them all in the region.
pub struct Team {
    latest: AtomicPtr<Progress>,
}

struct Progress {
    number: c_int,
    loops_finished: AtomicU64,
    earlier: AtomicPtr<Progress>,
}

#[derive(Clone, Copy, PartialEq)]
enum Turn {
    NoLoop,
    Unknown,
    Mine,
}

struct Member<'a> {
    team: &'a Team,
    level: c_int,
    turn: Cell<Turn>,
    progress: Progress,
}

/// The calling thread's innermost membership. Without `std`, only assembly can declare a thread's own variable.
#[unsafe(naked)]
extern "C" fn innermost() -> *mut *const Member<'static> {
    core::arch::naked_asm!(
        ".pushsection .tbss, \"awT\", @nobits",
        ".balign 8",
        "ferry_innermost: .zero 8",
        ".popsection",
        "push rax",
        "lea rdi, [rip + ferry_innermost@tlsld]",
        "call __tls_get_addr@plt",
        "lea rax, [rax + ferry_innermost@dtpoff]",
        "pop rcx",
        "ret",
    )
}

impl Team {
    pub const fn new() -> Self {
        Self { latest: AtomicPtr::new(null_mut()) }
    }

    /// Runs `body` as the thread `number` of this team.
    #[inline]
    pub fn join(&self, number: c_int, body: impl FnOnce()) {
        let progress = Progress { number, loops_finished: AtomicU64::new(0), earlier: AtomicPtr::new(null_mut()) };
        let member = Member { team: self, level: omp_get_level(), turn: Cell::new(Turn::NoLoop), progress };
        // SAFETY: the variable is this thread's own, and names `member` only while that lives.
        unsafe {
            let outer = innermost().replace((&raw const member).cast());
            body();
            innermost().write(outer);
        }
    }

    /// How many threads below `number` have finished more than `loops` loops.
    fn ahead(&self, number: c_int, loops: u64) -> c_int {
        let (mut count, mut next) = (0, self.latest.load(Acquire));
        // SAFETY: see `Team`.
        while let Some(other) = unsafe { next.as_ref() } {
            count += c_int::from(other.number < number && other.loops_finished.load(Acquire) > loops);
            next = other.earlier.load(Relaxed);
        }
        count
    }
}

impl Member<'_> {
    /// `None` on an initial thread, and in a team that C code has forked.
    #[inline]
    fn current() -> Option<&'static Self> {
        // SAFETY: the pointer is null, or `Team::join` is further up this thread's stack.
        unsafe { innermost().read().as_ref() }.filter(|member| member.level == omp_get_level())
    }
}

pub fn begin_loop() {
    Member::current().inspect(|member| member.turn.set(Turn::Unknown));
}

/// A barrier must follow.
pub fn end_loop() {
    let Some(Member { team, turn, progress, .. }) = Member::current() else { return };
    turn.set(Turn::NoLoop);
    if progress.loops_finished.fetch_add(1, Release) == 0 {
        _ = team.latest.fetch_update(Release, Relaxed, |latest| {
            progress.earlier.store(latest, Relaxed);
            Some(core::ptr::from_ref(progress).cast_mut())
        });
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn __kmpc_ordered(location: Location, thread: c_int) {
    static LIBOMP: AtomicPtr<c_void> = AtomicPtr::new(null_mut());
    match Member::current().filter(|member| member.turn.get() != Turn::NoLoop) {
        Some(Member { team, turn, progress: Progress { number, loops_finished, .. }, .. }) => {
            while turn.get() == Turn::Unknown && team.ahead(*number, loops_finished.load(Relaxed)) < *number {
                sched_yield();
            }
            turn.set(Turn::Mine);
        }
        // SAFETY: the compiler's own arguments.
        None => unsafe { pass_on(&LIBOMP, c"__kmpc_ordered", location, thread) },
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn __kmpc_end_ordered(location: Location, thread: c_int) {
    static LIBOMP: AtomicPtr<c_void> = AtomicPtr::new(null_mut());
    if Member::current().is_none_or(|member| member.turn.get() == Turn::NoLoop) {
        // SAFETY: the compiler's own arguments.
        unsafe { pass_on(&LIBOMP, c"__kmpc_end_ordered", location, thread) }
    }
}

/// C code in the same image has its loops scheduled by libomp, and needs the function that the archive hides.
unsafe fn pass_on(known: &AtomicPtr<c_void>, name: &CStr, location: Location, thread: c_int) {
    // SAFETY: the image links libomp, which defines the name with this type.
    unsafe {
        if known.load(Relaxed).is_null() {
            known.store(dlsym(RTLD_NEXT, name.as_ptr()), Relaxed);
        }
        core::mem::transmute::<*mut c_void, unsafe extern "C" fn(Location, c_int)>(known.load(Relaxed))(
            location, thread,
        )
    }
}
