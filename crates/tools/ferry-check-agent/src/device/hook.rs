//! The two ways from a kernel into the agent: the hook that checks call, and the handler of faults.

use std::ffi::c_int;
use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use ferry_check_wire::{Ruling, Span};
use libc::{REG_RIP, REG_RSP};

use super::judge::Outcome;
use super::shadow;
use super::state::{self, Device};
use super::translate::{RED_ZONE, Reason, Site};
use crate::marks;
use crate::platform::context::Context;
use crate::platform::thread::{self, Thread};
use crate::platform::{memory, signal};
use crate::protocol::Trouble;
use crate::x86::decode::Access;
use crate::x86::instruction::Code;

/// How many pages kernels may stray into before the program is stopped.
const MOST_STRAY_PAGES: usize = 1 << 14;
/// How far below the stack pointer a fault still counts as one of the stack.
const BELOW_STACK: usize = 64 << 10;
/// The floating-point and vector registers, as parts of an XSAVE area, and room for them.
const SAVED_PARTS: u32 = 0xe7;
const SAVED_LEN: usize = 3 << 10;
const CONTEXT_LEN: usize = size_of::<Context>().next_multiple_of(16);
const REGISTERS: usize = std::mem::offset_of!(libc::ucontext_t, uc_mcontext.gregs);
const VECTORS: usize = std::mem::offset_of!(libc::ucontext_t, uc_mcontext.fpregs);

static EARLIER_HANDLER: OnceLock<signal::Action> = OnceLock::new();

/// Saves the registers as a signal would, and gives them to [`on_hook`]. Above the return address lie the site's number
/// and the red zone. To an unwinder, the number's place holds the address that the hook returns to.
#[unsafe(naked)]
pub extern "C" fn hook() {
    std::arch::naked_asm!(
        ".cfi_startproc",
        ".cfi_signal_frame",
        "pushfq",
        "push rbp",
        "mov rbp, rsp",
        ".cfi_def_cfa rbp, 32 + {red_zone}",
        ".cfi_offset rbp, -32 - {red_zone}",
        ".cfi_offset rip, -8 - {red_zone}",
        "sub rsp, {context} + {saved}",
        "and rsp, -64",
        ".set ferry_slot, {saved} + {registers}",
        ".irp name, r8, r9, r10, r11, r12, r13, r14, r15, rdi, rsi, rbp, rbx, rdx, rax, rcx",
        "mov [rsp + ferry_slot], \\name",
        ".set ferry_slot, ferry_slot + 8",
        ".endr",
        "mov [rsp + {saved} + {vectors}], rsp",
        "xor edx, edx",
        ".irp offset, 512, 520, 528, 536, 544, 552, 560, 568",
        "mov [rsp + \\offset], rdx",
        ".endr",
        "mov eax, {parts}",
        "xsave [rsp]",
        "cld",
        "lea rdi, [rsp + {saved}]",
        "mov rsi, rbp",
        "call {on_hook}",
        "xor edx, edx",
        "mov eax, {parts}",
        "xrstor [rsp]",
        ".set ferry_slot, {saved} + {registers}",
        ".irp name, r8, r9, r10, r11, r12, r13, r14, r15, rdi, rsi, rax, rbx, rdx, rax, rcx",
        "mov \\name, [rsp + ferry_slot]",
        ".set ferry_slot, ferry_slot + 8",
        ".endr",
        "leave",
        "popfq",
        "ret",
        ".cfi_endproc",
        red_zone = const RED_ZONE,
        context = const CONTEXT_LEN,
        saved = const SAVED_LEN,
        parts = const SAVED_PARTS,
        registers = const REGISTERS,
        vectors = const VECTORS,
        on_hook = sym on_hook,
    )
}

/// What [`hook`] has on the stack.
#[repr(C)]
struct HookFrame {
    rbp: usize,
    flags: usize,
    copy: usize,
    site: usize,
}

extern "C" fn on_hook(context: &mut Context, frame: &mut HookFrame) {
    let _errno = thread::KeptErrno::new();
    state::with(|device| {
        let image = device.images.iter().position(|image| image.has_copied(frame.copy));
        let image = image.expect("only a copy calls the hook");
        let site = device.images[image].sites[frame.site];
        // SAFETY: the place is this frame's, and only the unwinder reads it from now on.
        unsafe { (&raw mut frame.site).write_volatile(site.original) };
        context.set(libc::REG_RBP, frame.rbp);
        context.set(libc::REG_EFL, frame.flags);
        context.set(REG_RSP, memory::address_of(frame) + size_of::<HookFrame>() + RED_ZONE);
        context.set(REG_RIP, site.original);
        match site.reason {
            Reason::FirstCall => {
                let arena = device.arena.expect("a device has its memory before it runs a kernel");
                if !device.images[image].translate(site, arena) {
                    device.raise(Span::default(), false, Trouble::Unchecked);
                }
            }
            Reason::NewThread => adopt(),
            Reason::LargeFrame(len) => {
                let (stack, top) = (Thread::current().stack.get(), context.get(REG_RSP));
                if stack.holds(top) && top - stack.begin < len {
                    device.raise(Span::new(top - len, len), true, Trouble::StackOverflow { stack_len: stack.len() });
                }
            }
            Reason::Access(writer) => device.judge_site(site, device.images[image].pristine(), writer, context),
        }
    });
}

/// The fault of a thread whose stack is full needs another stack.
fn adopt() {
    let thread = Thread::current();
    thread.is_adopted.set(true);
    thread.stack.set(thread::own_stack());
    thread::install_handler_stack();
    signal::block(libc::SIG_UNBLOCK, signal::bit(libc::SIGSEGV));
}

pub fn catch_faults() {
    EARLIER_HANDLER.get_or_init(|| signal::install(libc::SIGSEGV, on_fault, 0));
}

extern "C" fn on_fault(number: c_int, info: &mut libc::siginfo_t, context: &mut Context) {
    let _errno = thread::KeptErrno::new();
    let is_handled = info.si_code > 0 && state::try_with(|device| device.fault(signal::address(info), context));
    if !is_handled {
        // The fault happens again on return, and ends the process as it would without the checker.
        _ = signal::kernel_action(number, EARLIER_HANDLER.get().copied());
        signal::send_again_if_sent(number, info);
    }
}

impl Device {
    fn judge_site(&mut self, site: Site, code: Code, writer: Option<[u8; 4]>, context: &Context) {
        // SAFETY: the word is aligned, and lies beside the site for as long as the image is loaded.
        let muted_until = unsafe { AtomicU64::from_ptr(memory::pointer(site.word)) };
        // Another thread may have been here while this one has waited for the lock.
        if muted_until.load(Relaxed) > self.round() {
            return;
        }
        let (fault, mut outcome) = (self.disassembler.whole(code, context, 0), Outcome::Settled);
        for &access in fault.accesses.iter().filter(|access| access.reads || access.writes) {
            outcome = outcome.max(self.judge(access, |device| device.disassembler.usage(&fault, context)));
            if let Some((writer, marks)) = writer.filter(|_| access.writes).zip(shadow::marks(access.span)) {
                marks::fill(marks, access.span.begin, writer);
            }
        }
        muted_until.store(self.pause(site.original, outcome), Relaxed);
    }

    /// Says whether the kernel can go on. `address` is `None` if the processor has not named one.
    fn fault(&mut self, address: Option<usize>, context: &mut Context) -> bool {
        let (faulted, stack) = (context.code(), Thread::current().stack.get());
        if address == Some(faulted) {
            return self.stray_call(context);
        }
        let copied = self.image_of_copy(faulted).and_then(|image| Some((image.placement(faulted)?, image.pristine())));
        context.set(REG_RIP, copied.map_or(faulted, |(placement, _)| placement.original));
        let top = context.get(REG_RSP);
        if address.is_some_and(|it| (top.saturating_sub(BELOW_STACK)..stack.begin + BELOW_STACK).contains(&it)) {
            self.raise(Span::new(top, 0), true, Trouble::StackOverflow { stack_len: stack.len() });
        }
        // A check changes no register of an address, so the instruction can be decoded from there too.
        let check = copied.map(|(placement, _)| placement.check).filter(|check| check.holds(faulted));
        let code = copied.map_or(Code::IN_PLACE, |(_, code)| code);
        let accesses = self.disassembler.whole(code, context, address.unwrap_or(0)).accesses;
        let mut accesses = accesses.into_iter().filter(|access| access.reads || access.writes);
        let stray = match address.filter(|_| check.is_none()) {
            Some(address) => {
                let unknown = Access { span: Span::new(address, 1), reads: true, writes: context.faulted_on_write() };
                Some((accesses.find(|it| it.span.holds(address)).unwrap_or(unknown), address))
            }
            None => {
                accesses.map(|it| (it, it.span.begin)).find(|&(_, at)| shadow::holds(at) || !memory::is_readable(at))
            }
        };
        let can_go_on = match stray {
            Some((_, address)) if check.is_none() && memory::is_readable(address) => memory::is_writable(address),
            Some((access, address)) => {
                let ruling = self.raise(access.span, access.writes, Trouble::Stray(address));
                self.stray_pages += 1;
                ruling == Ruling::Reported
                    && self.stray_pages <= MOST_STRAY_PAGES
                    && shadow::tolerate(Span::page_of(address))
            }
            // The memory is valid, and has no marks.
            None => check.is_some(),
        };
        context.set(REG_RIP, check.map_or(faulted, |check| check.end));
        can_go_on
    }

    /// A call to a host function goes to its device version, if it is `indirect`.
    fn stray_call(&mut self, context: &mut Context) -> bool {
        let target = context.code();
        if let Some(&function) = self.indirect.get(&target) {
            context.set(REG_RIP, function);
            return true;
        }
        // To the unwinder, a function without a frame has just been entered.
        context.set(REG_RIP, no_function as *const () as usize);
        self.raise(Span::new(target, 0), false, Trouble::Call);
        context.set(REG_RIP, target);
        false
    }
}

#[unsafe(naked)]
extern "C" fn no_function() {
    std::arch::naked_asm!(".cfi_startproc", "ret", ".cfi_endproc")
}
