//! How a thread waits: it spins, then yields its core between looks, then sleeps.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicPtr, AtomicU32, fence};
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use crate::config::{Config, WaitPolicy};

/// About how many ticks of [`now`] make a microsecond. Only heuristics read the clock, so its true rate is not needed.
pub const MICROSECOND: u64 = 2500;

/// Long enough for the gap between two kernels.
const SPIN: u64 = 8 * MICROSECOND;
/// Many times the cost of waking a thread, so that a program never loses much to that.
const YIELD: u64 = 1000 * MICROSECOND;
const CROWDED_YIELDS: u32 = 4;

#[inline]
pub fn now() -> u64 {
    // SAFETY: every x86-64 processor has this instruction.
    unsafe { std::arch::x86_64::_rdtsc() }
}

/// Whether the threads that wait for each other have a core each.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Cores {
    Enough,
    Crowded,
}

/// Waits for a short while without sleeping, and says whether `done` came true.
pub fn spin_until(cores: Cores, done: &mut impl FnMut() -> bool) -> bool {
    let policy = Config::get().wait_policy;
    if cores == Cores::Crowded || policy == WaitPolicy::Passive {
        return (0..CROWDED_YIELDS).any(|_| done() || (std::thread::yield_now(), false).1);
    }
    let start = now();
    while !done() {
        match now().wrapping_sub(start) {
            ..SPIN => std::hint::spin_loop(),
            YIELD.. if policy != WaitPolicy::Active => return false,
            _ => std::thread::yield_now(),
        }
    }
    true
}

/// Wakes the threads that wait for a condition. The low bit says that one may be asleep.
#[derive(Default)]
pub struct Signal(AtomicU32);

impl Signal {
    pub const fn new() -> Self {
        Self(AtomicU32::new(0))
    }

    /// The signal for whatever lies at `address`. It outlives that, so a notifier need not keep it alive.
    #[inline]
    pub fn of<T>(address: *const T) -> &'static Self {
        const COUNT: usize = 256;
        static SIGNALS: [Signal; COUNT] = [const { Signal::new() }; COUNT];
        &SIGNALS[hash(address.addr(), COUNT)]
    }

    /// Follows a change to the condition.
    #[inline]
    pub fn notify(&self) {
        fence(SeqCst);
        if self.0.load(Relaxed) & 1 != 0 {
            self.wake();
        }
    }

    #[cold]
    fn wake(&self) {
        if self.0.fetch_update(Release, Relaxed, |word| (word & 1 != 0).then_some(word.wrapping_add(1))).is_ok() {
            self.futex(libc::FUTEX_WAKE, i32::MAX as u32, None);
        }
    }

    #[inline]
    pub fn wait_until(&self, cores: Cores, mut done: impl FnMut() -> bool) {
        if !done() {
            self.keep_waiting(cores, &mut done);
        }
    }

    #[inline(never)]
    fn keep_waiting(&self, cores: Cores, mut done: &mut dyn FnMut() -> bool) {
        while !spin_until(cores, &mut done) && !self.sleep_unless(&mut done, None) {}
    }

    /// Returns what `done` said. It may wake early.
    pub fn sleep_unless(&self, done: &mut impl FnMut() -> bool, timeout: Option<Duration>) -> bool {
        let word = self.0.fetch_or(1, SeqCst) | 1;
        let is_done = done();
        if !is_done {
            self.futex(libc::FUTEX_WAIT, word, timeout);
        }
        is_done
    }

    fn futex(&self, operation: i32, value: u32, timeout: Option<Duration>) {
        let timeout = timeout.map(|it| libc::timespec { tv_sec: it.as_secs() as _, tv_nsec: it.subsec_nanos().into() });
        let timeout = timeout.as_ref().map_or(std::ptr::null(), std::ptr::from_ref);
        // SAFETY: the word and the timeout outlive the call, and `errno` is this thread's own.
        unsafe {
            // The program may be about to read the `errno` of a call of its own.
            let errno = *libc::__errno_location();
            libc::syscall(libc::SYS_futex, self.0.as_ptr(), operation | libc::FUTEX_PRIVATE_FLAG, value, timeout);
            *libc::__errno_location() = errno;
        }
    }
}

/// The place of `address` in a table of `len` entries, which is a power of two.
#[inline]
pub fn hash(address: usize, len: usize) -> usize {
    address.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (usize::BITS - len.ilog2())
}

/// A lock that one call takes and another releases, as compiled code needs. Zero bytes are an open lock.
#[derive(Default)]
#[repr(transparent)]
pub struct Lock(AtomicU32);

impl Lock {
    pub const fn new() -> Self {
        Self(AtomicU32::new(0))
    }

    #[inline]
    pub fn acquire(&self) {
        if self.0.swap(1, Acquire) != 0 {
            Signal::of(self).wait_until(Cores::Enough, || self.0.load(Relaxed) == 0 && self.0.swap(1, Acquire) == 0);
        }
    }

    #[inline]
    pub fn release(&self) {
        let signal = Signal::of(self);
        self.0.store(0, Release);
        signal.notify();
    }
}

/// No code here panics while it holds a lock.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

/// A static mutex that the child of a `fork` replaces, since there it may be locked for good.
pub struct Replaceable<T>(AtomicPtr<Mutex<T>>);

impl<T: Default + Send> Replaceable<T> {
    pub const fn new() -> Self {
        Self(AtomicPtr::new(std::ptr::null_mut()))
    }

    pub fn lock(&self) -> MutexGuard<'_, T> {
        if self.0.load(Acquire).is_null() {
            _ = self.0.compare_exchange(std::ptr::null_mut(), Box::into_raw(Box::default()), AcqRel, Acquire);
        }
        // SAFETY: the pointer is a leaked box.
        lock(unsafe { &*self.0.load(Acquire) })
    }

    pub fn replace(&self) {
        self.0.store(std::ptr::null_mut(), Release);
    }
}
