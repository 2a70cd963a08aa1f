//! A thread's state, which handlers must reach without a call into the loader, and its stack for handlers.

use std::cell::Cell;
use std::mem::offset_of;
use std::sync::Mutex;

use ferry_check_wire::{PAGE, Span};

use super::gate;
use super::memory::{self, address_of, pointer};

/// The program's own handlers run on it too.
const STACK_LEN: usize = 8 << 20;
const SYSCALL_USER_DISPATCH: usize = 59;

/// All zeroes is its initial value.
#[repr(C)]
pub struct Thread {
    pub is_adopted: Cell<bool>,
    /// The thread holds the engine's lock, or waits for it.
    pub in_engine: Cell<bool>,
    /// The thread holds all the locks of the heap's table.
    pub is_forking: Cell<bool>,
    /// The thread is inside a construct, so what it allocates is the runtime's own.
    pub is_in_runtime: Cell<bool>,
    /// The kernel reads this at each system call of an adopted thread.
    pub diverts_system_calls: Cell<bool>,
    /// The hull of the guarded pages that the engine has faulted on itself, and opened.
    pub opened_by_engine: Cell<Span>,
    pub handler_stack: Cell<Span>,
    /// What the program believes to be its stack for handlers.
    pub program_stack: Cell<Span>,
    /// The number of the target task that the thread runs, or zero.
    pub task: Cell<u64>,
    /// On a device: the thread's own stack.
    pub stack: Cell<Span>,
    /// On a device: the marks of the instruction that has made the latest call.
    pub caller: Cell<[u8; 4]>,
    /// On a device: where checks keep registers.
    spills: Cell<[usize; 4]>,
}

std::arch::global_asm!(
    ".pushsection .tbss, \"awT\", @nobits",
    ".globl ferry_check_thread",
    ".hidden ferry_check_thread",
    ".balign 8",
    "ferry_check_thread: .zero {}",
    ".popsection",
    const size_of::<Thread>(),
);

/// The base of the `fs` segment.
pub fn control_block() -> usize {
    let address;
    // SAFETY: a thread's control block starts with its own address.
    unsafe { std::arch::asm!("mov {}, fs:[0]", out(reg) address, options(nostack, readonly, preserves_flags)) };
    address
}

fn offset() -> usize {
    let offset;
    // SAFETY: this reads what the loader has put in the table of addresses.
    unsafe {
        std::arch::asm!("mov {}, qword ptr [rip + ferry_check_thread@GOTTPOFF]", out(reg) offset, options(nostack))
    };
    offset
}

/// Where generated code finds a thread's variables, from the base of `fs`.
pub struct Offsets {
    pub spills: usize,
    pub is_adopted: usize,
    pub caller: usize,
}

pub fn offsets() -> Offsets {
    let fields = [offset_of!(Thread, spills), offset_of!(Thread, is_adopted), offset_of!(Thread, caller)];
    let [spills, is_adopted, caller] = fields.map(|field| offset().wrapping_add(field));
    Offsets { spills, is_adopted, caller }
}

/// Puts `errno` back when it is dropped.
pub struct KeptErrno(i32);

impl KeptErrno {
    pub fn new() -> Self {
        // SAFETY: `errno` is this thread's, and its page is never guarded.
        Self(unsafe { *libc::__errno_location() })
    }
}

impl Drop for KeptErrno {
    fn drop(&mut self) {
        // SAFETY: `errno` is this thread's, and its page is never guarded.
        unsafe { *libc::__errno_location() = self.0 };
    }
}

impl Thread {
    pub fn current() -> &'static Self {
        // SAFETY: the loader has put the variable at this offset in every thread, and `Thread` is not `Sync`.
        unsafe { &*pointer(control_block().wrapping_add(offset())) }
    }

    pub fn id(&self) -> usize {
        address_of(self)
    }

    /// What the kernel, the C library and the handlers use behind the thread's back.
    pub fn exempt_memory(&self) -> [Span; 3] {
        // SAFETY: the call has no preconditions.
        let errno = address_of(unsafe { libc::__errno_location() });
        [Span::new(control_block(), PAGE), Span::new(errno, 4), Span::new(self.id(), size_of::<Self>())]
    }
}

/// Gives the calling thread a stack for handlers, since its own may be guarded. That of an ended thread is reused.
pub fn install_handler_stack() -> libc::stack_t {
    static STACKS: Mutex<Vec<(usize, usize)>> = Mutex::new(Vec::new());
    // SAFETY: signal zero only asks whether a thread exists, and the stack is this thread's alone.
    unsafe {
        let [process, me] = [libc::SYS_getpid, libc::SYS_gettid].map(|number| gate::call(number, &[]) as usize);
        let has_ended = |thread| thread == me || gate::call(libc::SYS_tgkill, &[process, thread, 0]) != 0;
        let reused = STACKS.try_lock().ok().and_then(|mut stacks| {
            let index = stacks.iter().position(|&(thread, _)| has_ended(thread))?;
            Some(stacks.swap_remove(index).1)
        });
        let base = reused.or_else(|| memory::map_anonymous(STACK_LEN)).expect("there is room for a signal stack");
        if let Ok(mut stacks) = STACKS.try_lock() {
            stacks.push((me, base));
        }
        let stack = libc::stack_t { ss_sp: pointer(base), ss_flags: 0, ss_size: STACK_LEN };
        gate::call(libc::SYS_sigaltstack, &[address_of(&raw const stack)]);
        Thread::current().handler_stack.set(Span::new(base, STACK_LEN));
        stack
    }
}

/// The calling thread's stack. The C library allocates to find it.
pub fn own_stack() -> Span {
    let (mut base, mut len) = (std::ptr::null_mut(), 0);
    // SAFETY: the attributes are used only if they have been initialised.
    unsafe {
        let mut attributes = std::mem::zeroed();
        if libc::pthread_getattr_np(libc::pthread_self(), &mut attributes) == 0 {
            libc::pthread_attr_getstack(&attributes, &mut base, &mut len);
            libc::pthread_attr_destroy(&mut attributes);
        }
    }
    Span::new(address_of(base), len)
}

/// From now on this thread's system calls raise `SIGSYS`, except those of the gate. Linux 5.11 can do that.
pub fn divert_system_calls() -> bool {
    let (gate, selector) = (gate::span(), &Thread::current().diverts_system_calls);
    selector.set(true);
    let arguments = [SYSCALL_USER_DISPATCH, 1, gate.begin, gate.len(), address_of(selector)];
    // SAFETY: the handler is installed, and the selector lives as long as the thread.
    unsafe { gate::call(libc::SYS_prctl, &arguments) == 0 }
}
