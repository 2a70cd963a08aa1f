//! The part of `ferry check` that runs inside the program, and inside each of its devices.
//!
//! It is preloaded into every process that the command starts, and only keeps track of the heap until ferry's probe
//! calls it. From then on it guards the pages on which a defect could happen, and judges the accesses that fault.
//! [`host`] and [`device`] hold the rules of each side, and [`arena`] what both know of every byte.

mod arena;
mod blocks;
mod budget;
mod decode;
mod device;
mod engine;
mod guards;
mod heap;
mod host;
mod platform;
mod reporter;
mod signals;
mod spawn;
mod system_calls;
mod usage;
mod wording;

use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use engine::Side;
use ferry_check_wire::{Call, Reply, Sink, Span, encode};
use heap::Storage;
use platform::allocator::Allocator;
use platform::thread::{self, Thread};
use platform::{context, keys, memory, unwind};
use signals::IS_UNCHECKED;

const FORKED: &str = "the checker cannot follow a process that was forked after its parent had used a device";

#[global_allocator]
static ALLOCATOR: Allocator = Allocator::new();
static STARTED: AtomicBool = AtomicBool::new(false);
static IS_PROGRAM: AtomicBool = AtomicBool::new(false);

#[used]
#[unsafe(link_section = ".init_array")]
static LOAD: extern "C" fn() = load;

extern "C" fn load() {
    unsafe extern "C" {
        fn __cxa_atexit(function: extern "C" fn(*mut c_void), argument: *mut c_void, library: *mut c_void) -> c_int;
    }
    keys::allocate();
    // SAFETY: the library is never unloaded. An exit handler that is registered this early, and for no library, runs
    // after every destructor.
    unsafe {
        libc::pthread_atfork(Some(heap::before_fork), Some(heap::after_fork), Some(after_fork_in_child));
        __cxa_atexit(finish, std::ptr::null_mut(), std::ptr::null_mut());
    }
}

fn is_active() -> bool {
    STARTED.load(Relaxed) && !IS_UNCHECKED.load(Relaxed)
}

extern "C" fn after_fork_in_child() {
    heap::after_fork();
    if is_active() && engine::can_start_afresh() {
        Thread::current().adopted.set(false);
        adopt();
        signals::in_engine(|engine| engine.tools.guards.close_windows());
    } else if is_active() {
        IS_UNCHECKED.store(true, Relaxed);
    }
}

/// Runs `body` on the host's side, if there is one yet.
fn with_host(body: impl FnOnce(&mut host::Host, &mut engine::Tools)) {
    if is_active() && IS_PROGRAM.load(Relaxed) && engine::is_in_use() {
        adopt();
        signals::in_engine(|engine| engine.host().map(|(host, tools)| body(host, tools)));
    }
}

extern "C" fn finish(_: *mut c_void) {
    with_host(host::Host::finish);
}

fn freeing(block: Span) {
    with_host(|host, tools| host.freeing(tools, block));
}

fn start(side: Side) {
    if STARTED.load(Relaxed) {
        return;
    }
    std::panic::set_hook(Box::new(|panic| eprintln!("ferry: the checker has failed: {panic}")));
    context::prepare();
    unwind::call_stack();
    IS_PROGRAM.store(matches!(side, Side::Host { .. }), Relaxed);
    engine::create(side);
    signals::install();
    STARTED.store(true, Relaxed);
    // A device's first thread must be able to end the process whoever holds the engine, so it is left alone.
    if IS_PROGRAM.load(Relaxed) { adopt() } else { keys::set_open(false) }
}

/// From now on the calling thread faults on guarded pages, and its system calls are diverted.
fn adopt() {
    if !Thread::current().adopted.replace(true) {
        thread::install_handler_stack();
        signals::block(libc::SIG_UNBLOCK, signals::NEVER_BLOCKED);
        let is_diverted = thread::divert_system_calls();
        signals::in_engine(|engine| engine.adopt(is_diverted));
        keys::set_open(false);
    }
}

fn answer(call: Call) -> Reply {
    match call {
        Call::Start { devices } => start(Side::Host { devices, exempt: Vec::new(), diverts: false, host: None }),
        Call::Serve { stop } => {
            // SAFETY: the probe has passed such a function.
            let stop = unsafe { std::mem::transmute::<*const (), extern "C" fn()>(memory::pointer(stop)) };
            start(Side::Device { stop, device: None });
        }
        _ if !is_active() => return Reply::Refused(FORKED.into()),
        Call::Enter | Call::Leave => {
            adopt();
            keys::set_open(matches!(call, Call::Enter));
        }
        call => {
            adopt();
            let storage = match &call {
                Call::Mapped { host, .. } | Call::Rejected { host, .. } => heap::note_mapped(*host),
                Call::Transfer { steps, .. } => {
                    let host = steps.last().and_then(|step| step.host_bytes());
                    host.and_then(|host| heap::block_holding(host.begin, |_| {})).map_or(Storage::Other, Storage::Heap)
                }
                _ => Storage::Other,
            };
            return signals::in_engine(|engine| engine.answer(call, storage));
        }
    }
    Reply::Done
}

/// See [`ferry_check_wire::Entry`].
#[unsafe(no_mangle)]
unsafe extern "C" fn ferry_check_call(call: *const u8, len: usize, sink: Sink, context: *mut ()) {
    // SAFETY: the probe has passed `len` bytes.
    let call = ferry_check_wire::decode(unsafe { std::slice::from_raw_parts(call, len) });
    let reply =
        encode(&call.map_or_else(|| Reply::Refused("the checker is from another build of ferry".into()), answer));
    // SAFETY: the sink is called as the probe expects.
    unsafe { sink(context, reply.as_ptr(), reply.len()) };
}
