//! The calling thread's stack: its frames, its limit, and the stack of its signal handlers.

use std::cell::Cell;
use std::ffi::{CStr, c_int, c_void};

unsafe extern "C" {
    fn _Unwind_Backtrace(visit: unsafe extern "C" fn(*mut c_void, *mut c_void) -> c_int, data: *mut c_void) -> c_int;
    fn _Unwind_GetIPInfo(frame: *mut c_void, interrupted: &mut c_int) -> usize;
    fn _Unwind_GetRegionStart(frame: *mut c_void) -> usize;
    fn _Unwind_GetCFA(frame: *mut c_void) -> usize;
    fn _Unwind_GetGR(frame: *mut c_void, register: c_int) -> usize;
}

/// One call, as the unwinder sees it. It exists only during a [`walk`].
pub struct Frame(*mut c_void);

impl Frame {
    /// Where the call goes on, and whether a signal has interrupted it there. If not, this is a return address.
    pub fn resume_address(&self) -> (usize, bool) {
        let mut interrupted = 0;
        // SAFETY: the unwinder's context lives as long as the frame.
        (unsafe { _Unwind_GetIPInfo(self.0, &mut interrupted) }, interrupted != 0)
    }

    /// The start of the function.
    pub fn function(&self) -> usize {
        // SAFETY: the unwinder's context lives as long as the frame.
        unsafe { _Unwind_GetRegionStart(self.0) }
    }

    pub fn stack_pointer(&self) -> usize {
        // SAFETY: the unwinder's context lives as long as the frame.
        unsafe { _Unwind_GetCFA(self.0) }
    }

    /// # Safety
    /// The register with this DWARF number must have been saved, as all have beyond a signal handler.
    pub unsafe fn register(&self, number: c_int) -> usize {
        // SAFETY: the context is live, and has a place for the register.
        unsafe { _Unwind_GetGR(self.0, number) }
    }
}

/// Shows `is_last` the frames of this thread, innermost first, until it says yes. It allocates nothing.
pub fn walk(mut is_last: &mut dyn FnMut(&Frame) -> bool) {
    unsafe extern "C" fn visit(frame: *mut c_void, is_last: *mut c_void) -> c_int {
        // SAFETY: the unwinder passes the argument that it was given.
        unsafe { (*is_last.cast::<&mut dyn FnMut(&Frame) -> bool>())(&Frame(frame)).into() }
    }
    // SAFETY: the unwinder only reads the stack.
    unsafe { _Unwind_Backtrace(visit, (&raw mut is_last).cast()) };
}

/// Whether the running constructor is that of a library which the program opens, and not one from before `main`.
pub fn called_from_dlopen() -> bool {
    innermost_caller([c"dlopen", c"dlmopen"]).is_some()
}

/// Which of these functions of the C library is nearest on the stack.
pub fn innermost_caller(names: [&'static CStr; 2]) -> Option<&'static CStr> {
    // SAFETY: the names are C strings.
    let functions = unsafe {
        // The C library's own functions: an executable or a tool may define others of these names.
        let c_library = libc::dlopen(c"libc.so.6".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        names.map(|name| libc::dlsym(c_library, name.as_ptr()).addr())
    };
    let mut found = None;
    walk(&mut |frame| {
        found = functions.iter().position(|&function| function == frame.function());
        found.is_some()
    });
    found.map(|index| names[index])
}

/// What a frame holds during a call that it has made.
#[derive(Debug, Clone, Copy, Default)]
pub struct Caller {
    pub return_address: usize,
    pub stack_pointer: usize,
    preserved: [usize; PRESERVED.len()],
}

/// The DWARF numbers of the registers that a call preserves, and of the stack pointer.
const PRESERVED: [u16; 6] = [3, 6, 12, 13, 14, 15];
const STACK_POINTER: u16 = 7;

impl Caller {
    pub fn register(&self, number: u16) -> Option<usize> {
        let preserved = PRESERVED.iter().position(|&known| known == number).map(|index| self.preserved[index]);
        preserved.or((number == STACK_POINTER).then_some(self.stack_pointer))
    }
}

/// Adds up to `most` frames of this thread to `callers`, innermost first.
pub fn callers(callers: &mut Vec<Caller>, most: usize) {
    walk(&mut |frame| {
        // SAFETY: the unwinder saves all preserved registers when it starts, so each has a place in every frame.
        let preserved = PRESERVED.map(|number| unsafe { frame.register(number.into()) });
        let (return_address, stack_pointer) = (frame.resume_address().0, frame.stack_pointer());
        callers.push(Caller { return_address, stack_pointer, preserved });
        callers.len() >= most
    });
}

/// Up to a word of this process's memory, or `None` where that cannot be read.
pub fn peek(address: usize, len: usize) -> Option<usize> {
    let (mut word, iov_len) = (0_usize, len.min(size_of::<usize>()));
    let local = libc::iovec { iov_base: (&raw mut word).cast(), iov_len };
    let remote = libc::iovec { iov_base: std::ptr::without_provenance_mut(address), iov_len };
    // SAFETY: the kernel checks the source, and writes at most a word.
    let read = unsafe { libc::process_vm_readv(libc::gettid(), &local, 1, &remote, 1, 0) };
    (read == iov_len as isize).then_some(word)
}

thread_local! {
    /// Zero until it is asked for.
    static FLOOR: Cell<usize> = const { Cell::new(0) };
}

/// The stack that this thread was started on. Without a limit on its size, a gibibyte is allowed.
pub fn of_thread() -> std::ops::Range<usize> {
    // SAFETY: the attributes are read only once they have been filled.
    unsafe {
        let (mut attributes, mut floor, mut len) = (std::mem::zeroed(), std::ptr::null_mut(), 0);
        if libc::pthread_getattr_np(libc::pthread_self(), &mut attributes) == 0 {
            libc::pthread_attr_getstack(&attributes, &mut floor, &mut len);
            libc::pthread_attr_destroy(&mut attributes);
        }
        floor.addr() + len.saturating_sub(1 << 30)..floor.addr() + len
    }
}

/// The lowest address of the stack that this thread runs on.
#[cold]
pub fn floor() -> usize {
    if FLOOR.get() == 0 {
        FLOOR.set(of_thread().start);
    }
    FLOOR.get()
}

/// A stack that belongs to no thread, with a guard below it.
pub struct Stack {
    start: *mut c_void,
    len: usize,
}

impl Stack {
    const GUARD: usize = 64 << 10;

    pub fn new(len: usize) -> std::io::Result<Self> {
        let len = len.next_multiple_of(Self::GUARD) + Self::GUARD;
        let kind = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE | libc::MAP_STACK;
        // SAFETY: the mapping is new, and the guard is its first part.
        unsafe {
            let start = libc::mmap(std::ptr::null_mut(), len, libc::PROT_READ | libc::PROT_WRITE, kind, -1, 0);
            if start == libc::MAP_FAILED || libc::mprotect(start, Self::GUARD, libc::PROT_NONE) != 0 {
                return Err(std::io::Error::last_os_error());
            }
            Ok(Self { start, len })
        }
    }

    pub fn extent(&self) -> std::ops::Range<usize> {
        self.start.addr()..self.start.addr() + self.len
    }

    /// Calls `body` on this stack. Backtraces go on into the caller's.
    pub fn run(&mut self, mut body: &mut dyn FnMut()) {
        extern "C" fn call(body: &mut &mut dyn FnMut()) {
            body();
        }
        #[unsafe(naked)]
        unsafe extern "C" fn switch(body: &mut &mut dyn FnMut(), top: *mut c_void) {
            std::arch::naked_asm!(
                ".cfi_startproc",
                // Debuggers let the frames above such a one lie anywhere.
                ".cfi_signal_frame",
                "push rbp",
                ".cfi_def_cfa_offset 16",
                ".cfi_offset rbp, -16",
                "mov rbp, rsp",
                ".cfi_def_cfa_register rbp",
                "mov rsp, rsi",
                "call {call}",
                "leave",
                ".cfi_def_cfa rsp, 8",
                "ret",
                ".cfi_endproc",
                call = sym call,
            )
        }
        let outer = FLOOR.replace(self.start.addr() + Self::GUARD);
        // SAFETY: the top is aligned, and the exclusive borrow keeps any other call off this stack.
        unsafe { switch(&mut body, self.start.add(self.len)) };
        FLOOR.set(outer);
    }
}

impl Drop for Stack {
    fn drop(&mut self) {
        // SAFETY: the mapping is this value's own, and nothing runs on it.
        unsafe { libc::munmap(self.start, self.len) };
    }
}

/// Lets handlers run after this thread has overflowed its stack. A stack that the program has set stays.
pub fn provide_signal_stack() {
    const LEN: usize = 256 << 10;
    // SAFETY: all zeros is a valid description of a stack, and the new stack is never freed.
    unsafe {
        let mut stack: libc::stack_t = std::mem::zeroed();
        if libc::sigaltstack(std::ptr::null(), &mut stack) == 0 && stack.ss_flags & libc::SS_DISABLE != 0 {
            let ss_sp = Box::leak(Box::<[u8]>::new_uninit_slice(LEN)).as_mut_ptr().cast();
            libc::sigaltstack(&libc::stack_t { ss_sp, ss_flags: 0, ss_size: LEN }, std::ptr::null_mut());
        }
    }
}
