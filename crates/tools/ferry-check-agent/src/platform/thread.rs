//! A thread's state, which handlers must reach without a call into the loader, and its stack for handlers.

use std::cell::Cell;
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
    pub adopted: Cell<bool>,
    /// The thread holds the engine's lock, or waits for it.
    pub in_engine: Cell<bool>,
    /// The hull of the guarded pages that the engine has faulted on itself, and opened.
    pub opened_by_engine: Cell<Span>,
    /// The number and the value of a register that is to be restored after this step, if `is_redirected`.
    pub saved_register: Cell<(usize, usize)>,
    pub is_redirected: Cell<bool>,
    /// What the program believes to be its stack for handlers.
    pub program_stack: Cell<Span>,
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

impl Thread {
    pub fn current() -> &'static Self {
        let offset: usize;
        // SAFETY: the loader has put the variable at this offset in every thread, and `Thread` is not `Sync`.
        unsafe {
            std::arch::asm!("mov {}, qword ptr [rip + ferry_check_thread@GOTTPOFF]", out(reg) offset, options(nostack));
            &*pointer(control_block().wrapping_add(offset))
        }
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
pub fn install_handler_stack() {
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
    }
}

/// From now on this thread's system calls raise `SIGSYS`, except those of the gate. Linux 5.11 can do that.
pub fn divert_system_calls() -> bool {
    let gate = gate::span();
    // SAFETY: the handler is installed, and there is no selector to keep alive.
    unsafe { gate::call(libc::SYS_prctl, &[SYSCALL_USER_DISPATCH, 1, gate.begin, gate.len()]) == 0 }
}
