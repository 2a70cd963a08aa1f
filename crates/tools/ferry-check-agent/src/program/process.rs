//! The agent's life in a process: its start, the probe's calls, forks, and the end.

use std::ffi::{c_int, c_void};
use std::sync::Once;

use ferry_check_wire::{Call, HostCall, Message, PAGE, Reply, Span};
use ferry_sys::sanitizer::Sanitizer;

use super::{actions, engine, signals};
use crate::heap::{self, Storage};
use crate::host::{Host, Tools, windows_leak};
use crate::platform::memory::{MemoryMap, address_of};
use crate::platform::thread::{self, Thread};
use crate::platform::{context, keys, stack, unwind};
use crate::reporter;

/// How much of its stack a thread uses in a construct, as a rule.
const RUNTIME_STACK: usize = 32 << 10;

const FORKED: &str = "a process was forked after its parent had used a device, and cannot offload under the checker";
const ON_HOST: &str = "target regions have run on the host; they must be built for x86_64-pc-linux-gnu, without \
                       unified shared memory, and OMP_TARGET_OFFLOAD must allow them a device";

#[used]
#[unsafe(link_section = ".init_array")]
static LOAD: extern "C" fn() = load;

extern "C" fn load() {
    unsafe extern "C" {
        fn __cxa_atexit(function: extern "C" fn(*mut c_void), argument: *mut c_void, library: *mut c_void) -> c_int;
    }
    extern "C" fn in_child() {
        heap::after_fork();
        engine::after_fork();
    }
    extern "C" fn at_exit(_: *mut c_void) {
        with_host(Host::finish);
    }
    if Sanitizer::active().is_some() {
        return;
    }
    keys::allocate();
    // SAFETY: the library is never unloaded. An exit handler that is registered this early, and for no library, runs
    // after every destructor.
    unsafe {
        libc::pthread_atfork(Some(heap::before_fork), Some(heap::after_fork), Some(in_child));
        __cxa_atexit(at_exit, std::ptr::null_mut(), std::ptr::null_mut());
    }
}

fn with_host(body: impl FnOnce(&mut Host, &mut Tools)) {
    if engine::is_active() && engine::is_in_use() {
        engine::run(|engine| engine.host().map(|(host, tools)| body(host, tools)));
    }
}

pub fn freeing(block: Span) {
    with_host(|host, tools| host.freeing(tools, block));
}

fn start(devices: usize) -> Reply {
    static STARTED: Once = Once::new();
    if let Err(error) = reporter::connect() {
        return Reply::Refused(format!("the checker cannot reach `ferry check`: {error}"));
    }
    STARTED.call_once(|| {
        std::panic::set_hook(Box::new(|panic| eprintln!("ferry: the checker has failed: {panic}")));
        thread::install_handler_stack();
        // The decoder's tables take more stack to build than a small thread has.
        stack::on_handler_stack(|| {
            context::prepare();
            unwind::call_stack();
            let map = MemoryMap::read();
            heap::isolate_blocks_of(map.own_code);
            engine::create(devices, map);
        });
        actions::take_over(signals::handle);
        engine::adopt();
    });
    Reply::Done
}

pub fn answer(call: Call) -> Reply {
    match call {
        Call::Start { devices } => return start(devices),
        Call::RanOnHost if reporter::connect().is_ok() => reporter::tell(&Message::Unchecked(ON_HOST.into())),
        Call::Enter | Call::Leave if engine::is_active() => {
            // The runtime's own system calls need no diversion, if the key lets them through.
            let enters = matches!(call, Call::Enter);
            engine::adopt();
            keys::set_open(enters);
            Thread::current().is_in_runtime.set(enters);
            Thread::current().diverts_system_calls.set(!enters || keys::key().is_none());
            if keys::key().is_none() {
                // Its frames would spend the steps that are meant for the program's variables on the same pages.
                let frames = Span::new(address_of(&raw const enters) - RUNTIME_STACK, RUNTIME_STACK + PAGE);
                engine::run(|engine| engine.tools.guards.hold_open(Some(frames).filter(|_| enters && !windows_leak())));
            }
        }
        Call::Running(task) => Thread::current().task.set(task.unwrap_or(0)),
        Call::Host(call) if engine::is_active() => {
            let storage = storage_of(&call);
            return engine::run(|engine| engine.answer(call, storage));
        }
        Call::Host(HostCall::Allocate { .. } | HostCall::Transfer { .. } | HostCall::Launching { .. }) => {
            reporter::tell(&Message::Unchecked(FORKED.into()));
            return Reply::Refused(FORKED.into());
        }
        _ => {}
    }
    Reply::Done
}

/// That of the call's host bytes. The engine may not look it up itself.
fn storage_of(call: &HostCall) -> Storage {
    match call {
        HostCall::Mapped { host, .. } | HostCall::Rejected { host, .. } => heap::note_mapped(*host),
        HostCall::Transfer { steps, .. } => {
            let host = steps.last().and_then(|(step, _)| step.host_bytes());
            host.and_then(|host| heap::block_holding(host.begin, |_| {})).map_or(Storage::Other, Storage::Heap)
        }
        _ => Storage::Other,
    }
}
