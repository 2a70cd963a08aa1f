//! The part of `ferry check` that runs inside the program, and inside each of its devices.
//!
//! It is preloaded into every process that the command starts, and only keeps track of the heap until ferry's probe
//! calls it. [`program`] then takes over the process's signals and system calls for [`host`], which knows the mappings
//! and writes every finding. [`device`] instruments the kernels. Both work on the [`marks`] in the [`arena`].

mod arena;
mod device;
mod heap;
mod host;
mod marks;
mod platform;
mod program;
mod protocol;
mod reporter;
mod x86;

use ferry_check_wire::{Call, Reply, Sink, encode};
use platform::allocator::Allocator;

#[global_allocator]
static ALLOCATOR: Allocator = Allocator::new();

/// See [`ferry_check_wire::Entry`].
#[unsafe(no_mangle)]
unsafe extern "C" fn ferry_check_call(call: *const u8, len: usize, sink: Sink, context: *mut ()) {
    // SAFETY: the probe has passed `len` bytes.
    let reply = encode(&match ferry_check_wire::decode(unsafe { std::slice::from_raw_parts(call, len) }) {
        Some(Call::Device(call)) => device::answer(call),
        Some(call) => program::answer(call),
        None => Reply::Refused("the checker is from another build of ferry".into()),
    });
    // SAFETY: the sink gets its own context, and bytes that outlive the call.
    unsafe { sink(context, reply.as_ptr(), reply.len()) };
}
