//! Shares numbered work items between the calling thread and workers.
//!
//! The caller has seat 0, and each helper is offered the item of its seat. Items beyond the seats go to whoever is free
//! first. At the end the caller may take back the offers that nobody has picked up, so that it never waits for a worker
//! that is asleep or has lost its core.

use std::cell::UnsafeCell;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use ferry_sys::sanitizer::Sanitizer;

use crate::config::host;
use crate::pool::{self, Job, Mailbox};
use crate::stacks;
use crate::wait::{Cores, Signal};

pub trait Work {
    /// It is called on several threads at once.
    fn run(&self, item: u32, seat: u32);
}

/// `next`, while offers are still being made.
const SEATING: u32 = u32::MAX;

#[repr(C, align(64))]
pub struct Fork {
    job: Job,
    /// Written before the first offer.
    setup: UnsafeCell<Option<Setup>>,
    /// The first item that has no seat and has not been taken.
    next: AtomicU32,
    /// The seats that have been given out, and those of them that are done.
    seated: AtomicU32,
    finished: AtomicU32,
    /// How far into the pool offers have gone.
    reach: AtomicU32,
}

#[derive(Clone, Copy)]
struct Setup {
    work: *const (dyn Work + 'static),
    items: u32,
    float_control: FloatControl,
    /// The stack that the items may count on.
    stack_size: usize,
}

/// The workers that a fork may use.
#[derive(Clone, Copy)]
pub struct Helpers<'a> {
    pub wanted: u32,
    /// Only this many places of the pool are asked, which bounds the threads of all forks together.
    pub among: u32,
    /// A thread that helps if it happens to be waiting, and so cannot be counted on.
    pub guest: Option<&'a Mailbox>,
}

impl Fork {
    #[inline]
    pub fn new() -> Self {
        let [next, seated, finished, reach] = [SEATING, 0, 0, 0].map(AtomicU32::new);
        Self { job: Job { run: Self::help }, setup: UnsafeCell::new(None), next, seated, finished, reach }
    }

    /// # Safety
    /// Only once, and `work` must outlive the call of [`join`](Self::join), which must follow.
    #[inline]
    unsafe fn prepare(&self, work: &dyn Work, items: u32) {
        // SAFETY: only the lifetime changes, and no other thread knows of the fork yet.
        unsafe {
            let work = std::mem::transmute::<*const (dyn Work + '_), *const (dyn Work + 'static)>(work);
            *self.setup.get() =
                Some(Setup { work, items, float_control: FloatControl::get(), stack_size: stacks::promised() });
        }
    }

    /// Offers items to helpers, and returns how many have a seat. Item 0 is left to the caller.
    ///
    /// # Safety
    /// Only once, and `work` must outlive the call of [`join`](Self::join), which must follow.
    #[inline]
    pub unsafe fn start(&self, work: &dyn Work, items: u32, helpers: Helpers<'_>) -> u32 {
        // SAFETY: `join` keeps the fork and its work alive until every offer has finished or been taken back.
        let seated = unsafe {
            self.prepare(work, items);
            self.seat(Helpers { wanted: helpers.wanted.min(items - 1), ..helpers })
        };
        self.seated.store(seated, Relaxed);
        seated
    }

    unsafe fn seat(&self, Helpers { wanted, among, guest }: Helpers<'_>) -> u32 {
        if wanted == 0 {
            return 0;
        }
        pool::enlist();
        let job = self.as_job();
        // SAFETY: as in `start`.
        let mut seated = u32::from(guest.is_some_and(|guest| unsafe { guest.offer(job, 1) }));
        let mut reach = 0;
        for worker in pool::workers().take(among as usize) {
            if seated == wanted {
                break;
            }
            reach += 1;
            // SAFETY: as in `start`.
            match unsafe { worker.offer(job, seated + 1) } {
                Ok(free) => seated += u32::from(free),
                // Those that exist do the work.
                Err(_) => break,
            }
        }
        self.reach.store(reach, Relaxed);
        seated
    }

    /// Follows [`start`](Self::start): the items from `first` on are for whoever comes.
    #[inline]
    pub fn release_from(&self, first: u32) {
        self.next.store(first, Release);
    }

    /// The first item that nobody has taken.
    pub fn first_unseated(&self) -> u32 {
        self.next.load(Acquire)
    }

    /// Gives each item that nobody has yet a thread of its own, for items that wait for each other.
    pub fn seat_all(&self) {
        std::iter::from_fn(|| self.take()).for_each(|item| self.assign(item));
    }

    /// Gives an item that nobody else can take a thread of its own.
    pub fn assign(&self, item: u32) {
        self.seated.fetch_add(1, AcqRel);
        // SAFETY: the seat is counted, so `join` waits for it.
        self.reach.fetch_max(unsafe { pool::assign(self.as_job(), item) }, Release);
    }

    /// As [`join`](Self::join), for items that each have a seat and must keep its thread.
    #[inline]
    pub fn await_seats(&self, cores: Cores) {
        Signal::of(self).wait_until(cores, || self.finished.load(Acquire) == self.seated.load(Acquire));
    }

    /// Runs what nobody else has started, and waits for the rest.
    #[inline]
    pub fn join(&self, guest: Option<&Mailbox>, cores: Cores) {
        self.run_unseated(0);
        let mut revoked = 0;
        // A helper that seats more does so before it finishes.
        let is_done = |revoked| self.finished.load(Acquire) + revoked == self.seated.load(Acquire);
        if is_done(0) {
            return;
        }
        let workers = pool::workers().take(self.reach.load(Acquire) as usize).map(|worker| &worker.mailbox);
        for item in guest.into_iter().chain(workers).filter_map(|mailbox| mailbox.revoke(self.as_job())) {
            self.work().run(item, 0);
            revoked += 1;
        }
        Signal::of(self).wait_until(cores, || is_done(revoked));
    }

    /// Runs all items on the host runtime's threads instead, if it has enough that are spinning. `first` is called on
    /// each of those threads, once the seats are known.
    pub fn run_on_host_threads(&self, work: &dyn Work, items: u32, threads: u32, first: &(dyn Fn() + Sync)) -> bool {
        struct Shared<'a>(&'a Fork);
        // SAFETY: `setup` is written before the threads start, and the rest is atomic.
        unsafe impl Sync for Shared<'_> {}
        // The host's own barriers would order the items, and no sanitizer can follow a change of stacks.
        if Sanitizer::active().is_some() {
            return false;
        }
        // SAFETY: nothing has been offered, and the fork is either joined here or left unstarted.
        unsafe { self.prepare(work, items) };
        let shared = &Shared(self);
        let lent = host().lend_threads(threads, &|seat, seats| {
            let fork = shared.0;
            _ = fork.next.compare_exchange(SEATING, seats, AcqRel, Acquire);
            first();
            match seat {
                0 => fork.run_from(0),
                _ if seat < items => fork.run_with_stack(seat),
                _ => {}
            }
        });
        if lent {
            self.join(None, Cores::Enough);
        }
        lent
    }

    unsafe fn help(job: *const Job, seat: u32, mailbox: &Mailbox) {
        // SAFETY: the job is the first field of a fork, which lives until `finished` has counted this seat.
        let fork = unsafe { &*job.cast::<Self>() };
        let own_control = fork.setup().float_control.install();
        fork.run_with_stack(seat);
        own_control.install();
        mailbox.reopen();
        let signal = Signal::of(fork);
        fork.finished.fetch_add(1, Release);
        signal.notify();
    }

    #[inline]
    fn run_with_stack(&self, seat: u32) {
        stacks::with_room(self.setup().stack_size, &mut || self.run_from(seat));
    }

    #[inline]
    fn run_from(&self, seat: u32) {
        self.work().run(seat, seat);
        self.run_unseated(seat);
    }

    #[inline]
    pub fn run_unseated(&self, seat: u32) {
        while let Some(item) = self.take() {
            self.work().run(item, seat);
        }
    }

    #[inline]
    fn take(&self) -> Option<u32> {
        while self.next.load(Acquire) == SEATING {
            std::thread::yield_now();
        }
        let items = self.setup().items;
        self.next.fetch_update(AcqRel, Acquire, |next| (next < items).then_some(next + 1)).ok()
    }

    #[inline]
    fn setup(&self) -> Setup {
        // SAFETY: it is not written once the fork has started.
        unsafe { *self.setup.get() }.expect("the fork has started")
    }

    #[inline]
    fn work(&self) -> &dyn Work {
        // SAFETY: the work outlives `join`.
        unsafe { &*self.setup().work }
    }

    fn as_job(&self) -> *const Job {
        std::ptr::from_ref(self).cast()
    }
}

/// The rounding mode and its kin, which helpers take from the thread that they work for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct FloatControl {
    sse: u32,
    x87: u16,
}

impl FloatControl {
    /// The bits of the SSE register that are not exception flags.
    const SSE_CONTROL: u32 = !0x3f;

    #[inline]
    pub fn get() -> Self {
        let (mut sse, mut x87) = (0_u32, 0_u16);
        // SAFETY: each instruction writes the one variable that it is given.
        unsafe { std::arch::asm!("stmxcsr [{}]", "fnstcw [{}]", in(reg) &mut sse, in(reg) &mut x87, options(nostack)) };
        Self { sse, x87 }
    }

    /// Returns what the calling thread had before.
    #[inline]
    pub fn install(self) -> Self {
        let before = Self::get();
        let sse = self.sse & Self::SSE_CONTROL | before.sse & !Self::SSE_CONTROL;
        if (sse, self.x87) != (before.sse, before.x87) {
            // SAFETY: the values came from these registers, and the engine itself does no floating-point arithmetic.
            unsafe { std::arch::asm!("ldmxcsr [{}]", "fldcw [{}]", in(reg) &sse, in(reg) &self.x87, options(nostack)) };
        }
        before
    }
}
