//! Keeps a child's memory away from every address that the program uses, or will.
//!
//! Randomisation alone would make a collision rare, and a debugger turns it off. Linux gives a program four areas:
//!
//! | The program's           | Where              | In the child                                                   |
//! |-------------------------|--------------------|----------------------------------------------------------------|
//! | executable              | 4 MiB, or 0x55...  | none: the loader maps the library like any other file          |
//! | `brk` heap              | behind that        | blocked, so `malloc` takes mappings                            |
//! | mappings and libraries  | 0x7f..., downwards | from 0x3f..., since they start below the room for the stack    |
//! | stack                   | the top 16 GiB     | drawn again if it is near the program's, and kept from growing |

use std::os::unix::process::CommandExt;

use ferry_device::{DeviceError, Result};

/// The stack limit under which the child is started again. A program whose stack is unlimited has its mappings at
/// 0x15..., which is as far from the result as the usual place.
const STACK_ROOM: u64 = 64 << 40;
/// How deep a program's stack is taken to go, and how much of the child's is kept.
const PROGRAM_STACK: usize = 1 << 30;
const OWN_STACK: usize = 256 << 10;
const MAX_STARTS: u64 = 8;
const PAGE: usize = 4096;
/// Holds the count of starts so far, and the real stack limit.
const RESTARTED: &str = "FERRY_INTERNAL_RESTARTED";

pub fn stack_top() -> usize {
    // SAFETY: `getauxval` has no preconditions. The kernel puts these bytes above the first frame.
    unsafe { libc::getauxval(libc::AT_RANDOM) as usize }
}

fn stack_limit() -> libc::rlimit {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: the pointer is valid.
    unsafe { libc::getrlimit(libc::RLIMIT_STACK, &mut limit) };
    limit
}

fn set_stack_limit(rlim_cur: u64) -> bool {
    // SAFETY: the pointer is valid.
    unsafe { libc::setrlimit(libc::RLIMIT_STACK, &libc::rlimit { rlim_cur, ..stack_limit() }) == 0 }
}

/// As much as the kernel would have had on the program's first thread.
pub fn kernel_stack_size() -> usize {
    stack_limit().rlim_cur.clamp(8 << 20, PROGRAM_STACK as u64) as usize
}

/// For a server, before its first allocation.
pub fn block_heap() {
    // SAFETY: asking for the break does not move it.
    map_guard_page(unsafe { libc::sbrk(0) }.addr().next_multiple_of(PAGE));
}

/// Starts this process again until it lies apart from the program whose stack begins at `program_stack`.
/// `arguments` are this process's own, from the library's path on.
pub fn leave_addresses_of(program_stack: usize, arguments: &[std::ffi::OsString]) -> Result<()> {
    let restarted = std::env::var(RESTARTED).ok().and_then(|text| {
        let (starts, limit) = text.split_once(' ')?;
        Some((starts.parse().ok()?, limit.parse().ok()?))
    });
    let (starts, limit): (u64, u64) = restarted.unwrap_or((0, stack_limit().rlim_cur));
    let is_near = (program_stack - PROGRAM_STACK..program_stack + (8 << 20)).contains(&stack_top());
    if starts == 0 || is_near && starts < MAX_STARTS {
        // Where the limit cannot be raised, the old layout is as good: its mappings start at 0x2a....
        let persona = if set_stack_limit(STACK_ROOM) { 0 } else { libc::ADDR_COMPAT_LAYOUT };
        // SAFETY: this takes effect at the next `exec`. It also turns randomisation back on.
        unsafe { libc::personality(persona as _) };
        let mut again = std::process::Command::new("/proc/self/exe");
        let error = again.arg0("ferry").args(arguments).env(RESTARTED, format!("{} {limit}", starts + 1)).exec();
        return Err(DeviceError::new(format!("cannot start the device's process again: {error}")));
    }
    set_stack_limit(limit);
    set_default_thread_stack();
    map_guard_page((std::ptr::from_ref(&limit).addr() - OWN_STACK) / PAGE * PAGE);
    Ok(())
}

/// The C library took it from the limit that this process was started under.
fn set_default_thread_stack() {
    unsafe extern "C" {
        fn pthread_setattr_default_np(attributes: *const libc::pthread_attr_t) -> libc::c_int;
    }
    // SAFETY: the attributes are initialised before they are used.
    unsafe {
        let mut attributes = std::mem::zeroed();
        libc::pthread_attr_init(&mut attributes);
        libc::pthread_attr_setstacksize(&mut attributes, kernel_stack_size());
        pthread_setattr_default_np(&attributes);
    }
}

/// Neither a heap nor a stack grows past a mapping.
fn map_guard_page(page: usize) {
    let kind = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED_NOREPLACE;
    // SAFETY: the flag keeps this from replacing anything.
    unsafe { libc::mmap(std::ptr::without_provenance_mut(page), PAGE, libc::PROT_NONE, kind, -1, 0) };
}
