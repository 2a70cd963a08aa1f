//! The process's one pool of workers.
//!
//! Each worker watches a [`Mailbox`]. Whoever has work swaps it into the mailbox of an idle worker, and may take it
//! back for as long as the worker has not. A place in the pool gets its thread when it is first given work. Workers end
//! once every thread of the program that has used them has ended, so they never keep a process alive.

use std::cell::Cell;
use std::ffi::c_void;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::{Duration, Instant};

use ferry_sys::sanitizer::seeks_races;

use crate::config::{Config, host};
use crate::wait::{Cores, Signal, spin_until};
use crate::{signals, stacks};

/// How long workers wait for another thread to come, when the last one that used them has ended.
const GRACE: Duration = Duration::from_millis(100);

/// The start of any structure that can be handed to a worker.
#[repr(C)]
pub struct Job {
    /// It must call [`Mailbox::reopen`] before it tells anyone that it has finished, so that they find the worker idle.
    pub run: unsafe fn(job: *const Job, seat: u32, &Mailbox),
}

// What a mailbox holds. Any other value is the address of a job, with the seat above it.
const VACANT: u64 = 0;
const IDLE: u64 = 1;
const BUSY: u64 = 2;
const END: u64 = 3;
const SEAT_SHIFT: u32 = 48;
pub const MAX_SEATS: u32 = 1 << (u64::BITS - SEAT_SHIFT);

#[repr(align(128))]
pub struct Mailbox {
    content: AtomicU64,
    pub signal: Signal,
}

impl Mailbox {
    /// For a thread of the program that helps while it waits.
    pub fn open() -> Self {
        Self { content: AtomicU64::new(IDLE), signal: Signal::new() }
    }

    /// Says whether the mailbox was free.
    ///
    /// # Safety
    /// The job must stay valid until it has finished or been taken back.
    #[inline]
    pub unsafe fn offer(&self, job: *const Job, seat: u32) -> bool {
        let offered = self.content.compare_exchange(IDLE, pack(job, seat), SeqCst, Relaxed).is_ok();
        if offered {
            self.signal.notify();
        }
        offered
    }

    /// Takes `job` back if it has not been started, and returns its seat.
    #[inline]
    pub fn revoke(&self, job: *const Job) -> Option<u32> {
        let content = self.content.load(Relaxed);
        let (held, seat) = unpack(content);
        (held == job && self.content.compare_exchange(content, IDLE, Relaxed, Relaxed).is_ok()).then_some(seat)
    }

    #[inline]
    pub fn has_job(&self) -> bool {
        self.content.load(Relaxed) > END
    }

    /// Runs the job that is on offer, if there still is one.
    #[inline]
    pub fn serve(&self) {
        let content = self.content.load(Relaxed);
        if content > END && self.content.compare_exchange(content, BUSY, Acquire, Relaxed).is_ok() {
            let (job, seat) = unpack(content);
            // SAFETY: a job that was taken before it could be revoked stays valid until it says that it has finished.
            unsafe { ((*job).run)(job, seat, self) };
        }
    }

    #[inline]
    pub fn reopen(&self) {
        self.content.store(IDLE, Release);
    }
}

#[inline]
fn pack(job: *const Job, seat: u32) -> u64 {
    job.expose_provenance() as u64 | u64::from(seat) << SEAT_SHIFT
}

#[inline]
fn unpack(content: u64) -> (*const Job, u32) {
    (std::ptr::with_exposed_provenance((content % (1 << SEAT_SHIFT)) as usize), (content >> SEAT_SHIFT) as u32)
}

pub struct Worker {
    pub mailbox: Mailbox,
    /// The latest thread in this place, until someone has joined it.
    thread: AtomicU64,
}

struct Block {
    workers: [Worker; 16],
    next: OnceLock<Box<Block>>,
}

impl Block {
    const fn new() -> Self {
        let workers = [const {
            Worker {
                mailbox: Mailbox { content: AtomicU64::new(VACANT), signal: Signal::new() },
                thread: AtomicU64::new(0),
            }
        }; _];
        Self { workers, next: OnceLock::new() }
    }
}

static FIRST: Block = Block::new();
/// The threads of the program that have given work to the pool, and have not ended.
static USERS: AtomicU32 = AtomicU32::new(0);

/// The places of the pool, without end.
#[inline]
pub fn workers() -> impl Iterator<Item = &'static Worker> {
    let (mut block, mut index) = (&FIRST, 0);
    std::iter::from_fn(move || {
        if index == block.workers.len() {
            (block, index) = (block.next.get_or_init(|| Box::new(Block::new())), 0);
        }
        index += 1;
        Some(&block.workers[index - 1])
    })
}

fn existing() -> impl Iterator<Item = &'static Worker> {
    std::iter::successors(Some(&FIRST), |block| block.next.get().map(|next| &**next)).flat_map(|block| &block.workers)
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    Unknown,
    User,
    /// With the place that it is bound to.
    Worker(Option<u32>),
}

thread_local! {
    static ROLE: Cell<Role> = const { Cell::new(Role::Unknown) };
}

pub fn is_worker() -> bool {
    matches!(ROLE.get(), Role::Worker(_))
}

/// For a call by which a kernel would notice a worker's signal mask, or pass it on to a child.
pub fn with_programs_signals<T>(call: impl FnOnce() -> T) -> T {
    if is_worker() { signals::with_programs_mask(call) } else { call() }
}

/// Binds the calling thread to `place` if it is a worker, and returns the place that it is in. The program's own
/// threads are never moved.
pub fn move_to(place: u32) -> u32 {
    let Role::Worker(bound) = ROLE.get() else { return host().place().unwrap_or(place) };
    if bound != Some(place) {
        Config::get().places[place as usize].bind();
        ROLE.set(Role::Worker(Some(place)));
    }
    place
}

/// The place of the calling thread, if it has one.
pub fn own_place() -> Option<u32> {
    if let Role::Worker(bound) = ROLE.get() { bound } else { host().place() }
}

/// Must come before a thread offers work.
#[inline]
pub fn enlist() {
    #[cold]
    fn become_user() {
        static KEY: OnceLock<libc::pthread_key_t> = OnceLock::new();
        extern "C" fn leave(_: *mut c_void) {
            ROLE.set(Role::Unknown);
            if USERS.fetch_sub(1, AcqRel) == 1 {
                existing().for_each(|worker| worker.mailbox.signal.notify());
            }
        }
        ROLE.set(Role::User);
        USERS.fetch_add(1, AcqRel);
        at_thread_exit(&KEY, leave);
    }
    if ROLE.get() == Role::Unknown {
        become_user();
    }
}

/// Has `handler` called when the calling thread ends. Unlike a `thread_local!` destructor, it is not called by `exit`,
/// whose handlers may still offload, and it can be asked for by a thread that is already ending.
pub fn at_thread_exit(key: &OnceLock<libc::pthread_key_t>, handler: extern "C" fn(*mut c_void)) {
    let mut new = libc::pthread_key_t::MAX;
    // SAFETY: the handler is never unloaded, and the C library refuses a key that it has not made.
    unsafe {
        let key = key.get_or_init(|| (libc::pthread_key_create(&mut new, Some(handler)), new).1);
        libc::pthread_setspecific(*key, std::ptr::dangling());
    }
}

/// For the child of a `fork`, in which only the calling thread exists.
pub fn forget_workers() {
    for worker in existing() {
        worker.mailbox.content.store(VACANT, Relaxed);
        worker.thread.store(0, Relaxed);
    }
    USERS.store((ROLE.get() == Role::User).into(), Relaxed);
}

/// Ends the workers that are idle, and waits until their threads are gone. New ones start when there is work.
pub fn end_workers() {
    for worker in existing() {
        if worker.mailbox.content.compare_exchange(IDLE, END, SeqCst, Relaxed).is_ok() {
            worker.mailbox.signal.notify();
            while worker.mailbox.content.load(Acquire) == END {
                std::thread::yield_now();
            }
        }
        if worker.mailbox.content.compare_exchange(VACANT, BUSY, Acquire, Relaxed).is_ok() {
            worker.join();
            worker.mailbox.content.store(VACANT, Release);
        }
    }
}

/// Gives a job to some worker, however many are busy. Returns how far into the pool that worker lies.
///
/// # Safety
/// As for [`Mailbox::offer`].
pub unsafe fn assign(job: *const Job, seat: u32) -> u32 {
    enlist();
    for (worker, position) in workers().zip(1..) {
        // SAFETY: the job stays valid for as long as this function's caller has promised.
        match unsafe { worker.offer(job, seat) } {
            Ok(true) => return position,
            Ok(false) => {}
            Err(error) => {
                eprintln!("ferry: error: cannot start thread {position} for target regions: {error}");
                eprintln!(
                    "  help: ask for fewer threads or a smaller OMP_STACKSIZE, or raise `ulimit -u` or `ulimit -v`"
                );
                std::process::abort();
            }
        }
    }
    unreachable!("the pool has no end")
}

impl Worker {
    /// Says whether the worker was free.
    ///
    /// # Safety
    /// As for [`Mailbox::offer`].
    #[inline]
    pub unsafe fn offer(&'static self, job: *const Job, seat: u32) -> std::io::Result<bool> {
        // SAFETY: the job stays valid for as long as this function's caller has promised.
        if unsafe { self.mailbox.offer(job, seat) } {
            return Ok(true);
        }
        let content = &self.mailbox.content;
        if content.load(Relaxed) != VACANT || content.compare_exchange(VACANT, BUSY, Acquire, Relaxed).is_err() {
            return Ok(false);
        }
        self.start().inspect_err(|_| content.store(VACANT, Release))?;
        content.store(pack(job, seat), SeqCst);
        self.mailbox.signal.notify();
        Ok(true)
    }

    fn has_core(&self) -> bool {
        existing().take(Config::get().cores as usize).any(|other| std::ptr::eq(self, other))
    }

    fn join(&self) {
        if let thread @ 1.. = self.thread.swap(0, AcqRel) {
            // SAFETY: the thread is joinable, and the swap has made it ours alone to join.
            unsafe { libc::pthread_join(thread, std::ptr::null_mut()) };
        }
    }

    #[cold]
    fn start(&'static self) -> std::io::Result<()> {
        extern "C" fn main(worker: *mut c_void) -> *mut c_void {
            // SAFETY: `start` passes a worker, and those are never freed.
            unsafe { &*worker.cast::<Worker>() }.work();
            std::ptr::null_mut()
        }
        self.join();
        let (mut thread, argument) = (0, std::ptr::from_ref(self).cast_mut().cast());
        // SAFETY: the attributes are initialised by the first call that takes them.
        let error = signals::with_workers_signals(|| unsafe {
            let mut attributes = std::mem::zeroed();
            libc::pthread_attr_init(&mut attributes);
            libc::pthread_attr_setstacksize(&mut attributes, stacks::of_worker(self.has_core()));
            let error = libc::pthread_create(&mut thread, &attributes, main, argument);
            libc::pthread_attr_destroy(&mut attributes);
            error
        });
        if error != 0 {
            return Err(std::io::Error::from_raw_os_error(error));
        }
        self.thread.store(thread, Release);
        Ok(())
    }

    fn work(&'static self) {
        let (config, mailbox) = (Config::get(), &self.mailbox);
        // SAFETY: the name is a C string of at most 15 letters.
        unsafe { libc::prctl(libc::PR_SET_NAME, c"ferry-worker".as_ptr()) };
        ROLE.set(Role::Worker(None));
        config.cpus.bind();
        stacks::note_worker();
        let cores = if self.has_core() { Cores::Enough } else { Cores::Crowded };
        let is_called = || mailbox.content.load(Relaxed) >= END;
        let is_unwanted = || USERS.load(Acquire) == 0;
        while mailbox.content.load(Acquire) != END {
            let mut should_look = || is_called() || is_unwanted();
            if !spin_until(cores, &mut should_look) {
                mailbox.signal.sleep_unless(&mut should_look, None);
            }
            if !is_called() && is_unwanted() {
                let since = Instant::now();
                mailbox.signal.sleep_unless(&mut || is_called(), Some(GRACE));
                if is_unwanted() && since.elapsed() >= GRACE {
                    _ = mailbox.content.compare_exchange(IDLE, END, Relaxed, Relaxed);
                }
            }
            mailbox.serve();
        }
        // ThreadSanitizer would report a thread that has ended by itself, and that nobody joins, as a leak.
        if seeks_races() && is_unwanted() && self.thread.swap(0, AcqRel) != 0 {
            // SAFETY: the swap has made this thread nobody's to join.
            unsafe { libc::pthread_detach(libc::pthread_self()) };
        }
        mailbox.content.store(VACANT, Release);
    }
}
