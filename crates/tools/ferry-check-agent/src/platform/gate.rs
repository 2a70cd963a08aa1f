//! The only code whose system calls go straight to the kernel. All others raise `SIGSYS` in an adopted thread.

use std::ffi::c_long;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use ferry_check_wire::Span;

const DETOURS: usize = 32;
const DETOUR_LEN: usize = 16;

/// Where each detour leads back to. The second half is for threads.
static RETURNS: [AtomicUsize; DETOURS] = [const { AtomicUsize::new(0) }; DETOURS];

std::arch::global_asm!(
    ".pushsection .text",
    ".irp name, ferry_gate_call, ferry_gate_restore, ferry_gate_detours",
    ".globl \\name",
    ".hidden \\name",
    ".endr",
    "ferry_gate_call:",
    ".cfi_startproc",
    "mov rax, rdi",
    "mov r11, rsi",
    "mov rdi, [r11]",
    "mov rsi, [r11 + 8]",
    "mov rdx, [r11 + 16]",
    "mov r10, [r11 + 24]",
    "mov r8, [r11 + 32]",
    "mov r9, [r11 + 40]",
    "syscall",
    "ret",
    ".cfi_endproc",
    "nop",
    // Unwinders know a signal frame by these very bytes: `mov rax, 15`, then `syscall`.
    "ferry_gate_restore:",
    ".byte 0x48, 0xc7, 0xc0, 0x0f, 0, 0, 0, 0x0f, 0x05",
    ".balign {len}",
    "ferry_gate_detours:",
    ".set ferry_gate_slot, 0",
    ".rept {count}",
    "syscall",
    ".if ferry_gate_slot < 4 * {count}",
    "test rax, rax",
    "jz 2f",
    ".endif",
    "int3",
    "2:",
    "jmp qword ptr [rip + {returns} + ferry_gate_slot]",
    ".balign {len}",
    ".set ferry_gate_slot, ferry_gate_slot + 8",
    ".endr",
    ".popsection",
    len = const DETOUR_LEN,
    count = const DETOURS,
    returns = sym RETURNS,
);

unsafe extern "C" {
    fn ferry_gate_call(number: c_long, arguments: &[usize; 6]) -> isize;
    fn ferry_gate_restore();
    fn ferry_gate_detours();
}

pub fn span() -> Span {
    Span { begin: ferry_gate_call as *const () as usize, end: detours().end }
}

pub fn detours() -> Span {
    Span::new(ferry_gate_detours as *const () as usize, DETOURS * DETOUR_LEN)
}

/// Code that returns from a signal handler.
pub fn restorer() -> usize {
    ferry_gate_restore as *const () as usize
}

/// Code that makes a `clone` call with the program's own registers and stack, and goes on at `back`. The parent
/// raises `SIGTRAP` on the way, and so does a child that is a thread.
pub fn detour(back: usize, makes_thread: bool) -> usize {
    let leads_back =
        |slot: &AtomicUsize| slot.compare_exchange(0, back, SeqCst, SeqCst).err().is_none_or(|taken| taken == back);
    let first = if makes_thread { DETOURS / 2 } else { 0 };
    let slot = RETURNS[first..][..DETOURS / 2].iter().position(leads_back);
    let slot = first + slot.expect("a process clones itself from only a few places");
    detours().begin + slot * DETOUR_LEN
}

/// Returns the kernel's result, in which an error is negative. It does not touch `errno`.
///
/// # Safety
/// As for the system call.
pub unsafe fn call(number: c_long, arguments: &[usize]) -> isize {
    let arguments = std::array::from_fn(|index| arguments.get(index).copied().unwrap_or(0));
    // SAFETY: the gate reads six words, and the call's own contract is this function's.
    unsafe { ferry_gate_call(number, &arguments) }
}
