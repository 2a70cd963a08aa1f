//! Makes the program's system calls for it, so that they succeed on guarded memory and count as accesses.

use std::ffi::{c_int, c_long};

use ferry_check_wire::{Message, Span};
use libc::{REG_RAX, REG_RIP};

use super::actions::{self, NEVER_BLOCKED};
use super::{children, engine};
use crate::host::windows_leak;
use crate::platform::context::Context;
use crate::platform::memory::{self, address_of, pointer};
use crate::platform::signal::{self, Action};
use crate::platform::thread::Thread;
use crate::platform::{gate, keys};
use crate::reporter;
use crate::x86::decode::Access;

/// What is assumed of an argument that may point to a structure or a path.
const STRUCTURE: usize = 512;
const MOST_VECTORS: usize = 1024;
const EFAULT: isize = -libc::EFAULT as isize;
const EINVAL: isize = -libc::EINVAL as isize;

pub fn perform(context: &mut Context) {
    let (number, arguments) = (context.get(REG_RAX) as c_long, context.system_call_arguments());
    // SAFETY: each arm does what the program has asked for, with the pointers that it has passed.
    let result = unsafe {
        match number {
            libc::SYS_rt_sigreturn => return context.set(REG_RIP, gate::restorer()),
            libc::SYS_clone | libc::SYS_clone3 | libc::SYS_fork | libc::SYS_vfork => {
                return clone(context, number, arguments[0]);
            }
            libc::SYS_rt_sigaction => change_action(arguments),
            libc::SYS_rt_sigprocmask => change_blocked(context, arguments),
            libc::SYS_sigaltstack => change_stack(arguments),
            _ if !engine::is_in_use() => ordinary(context, number, arguments),
            libc::SYS_exit_group | libc::SYS_execve | libc::SYS_execveat => {
                engine::in_handler(|_| reporter::tell(&Message::Ended));
                let failure = ordinary(context, number, arguments);
                engine::in_handler(|_| reporter::tell(&Message::Checking));
                failure
            }
            _ if children::waits_for_any(number, arguments) && engine::in_handler(|_| children::are_all_devices()) => {
                -libc::ECHILD as isize
            }
            _ => ordinary(context, number, arguments),
        }
    };
    context.set(REG_RAX, result as usize);
}

/// A new process starts with nothing guarded for it. A new thread is adopted on its way out of the detour.
unsafe fn clone(context: &mut Context, number: c_long, first: usize) {
    let flags = match number {
        libc::SYS_clone => first,
        // SAFETY: the program's own pointer, to a structure that starts with the flags.
        libc::SYS_clone3 => unsafe { pointer::<usize>(first).as_ref() }.copied().unwrap_or(0),
        _ => 0,
    };
    let is_thread = flags as c_int & libc::CLONE_THREAD != 0;
    let needed = if is_thread { Span::new(first, STRUCTURE) } else { Span::EVERYTHING };
    engine::in_handler(|engine| engine.tools.guards.open_window(needed));
    context.set_key_open(true);
    context.set(REG_RIP, gate::detour(context.code(), is_thread && flags as c_int & libc::CLONE_SETTLS != 0));
}

unsafe fn change_action([signal, new, old, ..]: [usize; 6]) -> isize {
    // SAFETY: the program's own pointers.
    unsafe {
        let result = actions::program_action(signal as c_int, pointer::<Action>(new).as_ref().copied());
        result.map(|action| pointer::<Action>(old).as_mut().map(|old| *old = action)).err().unwrap_or(0)
    }
}

/// Handlers keep the agent's stack. The program's is only remembered.
unsafe fn change_stack([new, old, ..]: [usize; 6]) -> isize {
    let stack = &Thread::current().program_stack;
    let before = stack.get();
    // SAFETY: the program's own pointers.
    unsafe {
        if let Some(new) = pointer::<libc::stack_t>(new).as_ref() {
            let is_enabled = new.ss_flags & libc::SS_DISABLE == 0;
            stack.set(if is_enabled { Span::new(address_of(new.ss_sp), new.ss_size) } else { Span::default() });
        }
        if let Some(old) = pointer::<libc::stack_t>(old).as_mut() {
            let ss_flags = if before.is_empty() { libc::SS_DISABLE } else { 0 };
            *old = libc::stack_t { ss_sp: pointer(before.begin), ss_flags, ss_size: before.len() };
        }
    }
    0
}

unsafe fn change_blocked(context: &mut Context, [how, new, old, ..]: [usize; 6]) -> isize {
    let before = *context.blocked();
    // SAFETY: the program's own pointers.
    unsafe {
        let after = match (pointer::<u64>(new).as_ref(), how as c_int) {
            (None, _) => before,
            (Some(set), libc::SIG_BLOCK) => before | set,
            (Some(set), libc::SIG_UNBLOCK) => before & !set,
            (Some(set), libc::SIG_SETMASK) => *set,
            _ => return EINVAL,
        };
        *context.blocked() = after & !NEVER_BLOCKED;
        pointer::<u64>(old).as_mut().into_iter().for_each(|old| *old = before);
    }
    0
}

/// The structure that a call has filled, if it has succeeded. Its values may be those that were there before.
fn filled_structure(number: c_long, arguments: [usize; 6]) -> Option<Access> {
    let (index, len) = match number {
        libc::SYS_stat | libc::SYS_lstat | libc::SYS_fstat => (1, size_of::<libc::stat>()),
        libc::SYS_newfstatat => (2, size_of::<libc::stat>()),
        libc::SYS_statx => (4, size_of::<libc::statx>()),
        libc::SYS_statfs | libc::SYS_fstatfs => (1, size_of::<libc::statfs>()),
        libc::SYS_clock_gettime | libc::SYS_clock_getres => (1, size_of::<libc::timespec>()),
        libc::SYS_gettimeofday => (0, size_of::<libc::timeval>()),
        libc::SYS_getrusage => (1, size_of::<libc::rusage>()),
        libc::SYS_times => (0, size_of::<libc::tms>()),
        libc::SYS_getrlimit => (1, size_of::<libc::rlimit>()),
        libc::SYS_prlimit64 => (3, size_of::<libc::rlimit>()),
        libc::SYS_sysinfo => (0, size_of::<libc::sysinfo>()),
        libc::SYS_uname => (0, size_of::<libc::utsname>()),
        libc::SYS_wait4 => (1, size_of::<c_int>()),
        libc::SYS_pipe | libc::SYS_pipe2 => (0, size_of::<[c_int; 2]>()),
        libc::SYS_socketpair => (3, size_of::<[c_int; 2]>()),
        _ => return None,
    };
    Some(Access { span: Span::new(arguments[index], len), reads: false, writes: true })
}

/// The program's data that a call reads or writes, up to `limit` bytes.
fn buffers(number: c_long, arguments: [usize; 6], limit: usize) -> Vec<Access> {
    let [first, second, third, fourth, ..] = arguments;
    let words = |address, count: usize| {
        let span = Span::new(address, count * size_of::<[usize; 2]>());
        // SAFETY: the span is mapped.
        let read = |address| unsafe { pointer::<[usize; 2]>(address).read_unaligned() };
        if memory::is_mapped(span) {
            span.range().step_by(size_of::<[usize; 2]>()).map(read).collect()
        } else {
            Vec::new()
        }
    };
    let vectors = |address, count: usize| words(address, count.min(MOST_VECTORS));
    let message = || words(second, 2).get(1).map_or_else(Vec::new, |&[address, count]| vectors(address, count));
    let (parts, writes) = match number {
        libc::SYS_read | libc::SYS_pread64 | libc::SYS_recvfrom | libc::SYS_getdents64 => (vec![[second, third]], true),
        libc::SYS_getrandom | libc::SYS_getcwd => (vec![[first, second]], true),
        libc::SYS_readlink => (vec![[second, third]], true),
        libc::SYS_readlinkat => (vec![[third, fourth]], true),
        libc::SYS_readv | libc::SYS_preadv | libc::SYS_preadv2 | libc::SYS_process_vm_readv => {
            (vectors(second, third), true)
        }
        libc::SYS_recvmsg => (message(), true),
        libc::SYS_write | libc::SYS_pwrite64 | libc::SYS_sendto => (vec![[second, third]], false),
        libc::SYS_writev | libc::SYS_pwritev | libc::SYS_pwritev2 | libc::SYS_process_vm_writev => {
            (vectors(second, third), false)
        }
        libc::SYS_sendmsg => (message(), false),
        _ => return Vec::new(),
    };
    let access = |left: &mut usize, [begin, len]: [usize; 2]| {
        let span = Span::new(begin, len.min(*left));
        *left -= span.len();
        Some(Access { span, reads: !writes, writes })
    };
    parts.into_iter().scan(limit, access).collect()
}

/// Tells the engine of a call that is about to change the process's memory map.
fn announce_remapping(number: c_long, [address, len, advice, flags, ..]: [usize; 6]) {
    let pages = Span::new(address, len).whole_pages();
    let frees = match number {
        libc::SYS_munmap | libc::SYS_mremap => true,
        libc::SYS_mprotect | libc::SYS_pkey_mprotect => false,
        libc::SYS_mmap if flags as c_int & libc::MAP_FIXED != 0 => false,
        libc::SYS_madvise if matches!(advice as c_int, libc::MADV_DONTNEED | libc::MADV_FREE) => false,
        _ => return,
    };
    engine::in_handler(|engine| {
        let Some((host, tools)) = engine.host() else { return };
        if frees { host.freeing(tools, pages) } else { host.unwatch(tools, pages, |_, _| {}) }
    });
}

/// Touches the pages that the arguments may point to, so that changes to them are noticed, and opens windows.
fn prepare(number: c_long, arguments: [usize; 6], context: &Context) {
    let has_key = keys::key().is_some();
    if number == libc::SYS_sched_yield || has_key && number == libc::SYS_futex {
        return;
    }
    announce_remapping(number, arguments);
    engine::in_handler(|engine| {
        let structures = arguments.map(|argument| Span::new(argument, STRUCTURE));
        if let Some((host, tools)) = engine.host() {
            for buffer in buffers(number, arguments, usize::MAX).into_iter().filter(|it| !it.span.is_empty()) {
                host.use_device_address(tools, buffer.span.begin, "a system call");
            }
            if number == libc::SYS_futex {
                host.stop_stepping_at(tools, arguments[0]);
            } else if windows_leak() {
                arguments.iter().for_each(|&address| host.stop_stepping_if_stale(tools, address));
            }
            structures
                .iter()
                .for_each(|&span| host.system_call(tools, Access { span, reads: false, writes: false }, context));
        }
        // A wait reads its word only at the start, and a window would blind the checker for all its length.
        if !has_key && number != libc::SYS_futex {
            let buffers = buffers(number, arguments, usize::MAX).into_iter().map(|buffer| buffer.span);
            structures.into_iter().chain(buffers).for_each(|span| engine.tools.guards.open_window(span));
        }
    });
}

unsafe fn ordinary(context: &mut Context, number: c_long, mut arguments: [usize; 6]) -> isize {
    // These calls block a set of signals while they wait.
    let (set, mut indirect);
    let set_argument = match number {
        libc::SYS_rt_sigsuspend => Some(0),
        libc::SYS_ppoll => Some(3),
        libc::SYS_epoll_pwait | libc::SYS_epoll_pwait2 => Some(4),
        libc::SYS_pselect6 => Some(5),
        _ => None,
    };
    if let Some(mut slot) = set_argument.map(|index| &mut arguments[index]).filter(|slot| **slot != 0) {
        if number == libc::SYS_pselect6 {
            // SAFETY: the program's own pointer.
            indirect = unsafe { *pointer::<[usize; 2]>(*slot) };
            *slot = address_of(&raw mut indirect);
            slot = &mut indirect[0];
        }
        if *slot != 0 {
            // SAFETY: the program's own pointer.
            set = unsafe { *pointer::<u64>(*slot) } & !NEVER_BLOCKED;
            *slot = address_of(&raw const set);
        }
    }

    let blocked = *context.blocked();
    let call = || {
        signal::block(libc::SIG_SETMASK, blocked);
        // SAFETY: the program's own call.
        let result = unsafe { gate::call(number, &arguments) };
        signal::block(libc::SIG_SETMASK, !NEVER_BLOCKED);
        result
    };
    if engine::is_in_use() {
        prepare(number, arguments, context);
    }
    let mut result = call();
    let has_windows = engine::is_in_use() && keys::key().is_none();
    if has_windows && result == EFAULT && number == libc::SYS_futex && is_wait(arguments[1]) {
        // The page was closed after it had been prepared. Every waiter copes with a spurious wake-up.
        result = 0;
    } else if has_windows && result == EFAULT {
        engine::in_handler(|engine| engine.tools.guards.open_window(Span::EVERYTHING));
        result = call();
    }
    let mut accesses = Vec::new();
    if let Some(len) = usize::try_from(result).ok().filter(|_| engine::is_in_use()) {
        accesses.extend(buffers(number, arguments, len).into_iter().filter(|access| !access.span.is_empty()));
        accesses.extend(filled_structure(number, arguments));
    }
    if has_windows || !accesses.is_empty() {
        engine::in_handler(|engine| {
            engine.tools.guards.close_windows();
            let Some((host, tools)) = engine.host() else { return };
            accesses.into_iter().for_each(|access| host.system_call(tools, access, context));
        });
    }
    result
}

fn is_wait(operation: usize) -> bool {
    matches!(operation as c_int & libc::FUTEX_CMD_MASK, libc::FUTEX_WAIT | libc::FUTEX_WAIT_BITSET)
}
