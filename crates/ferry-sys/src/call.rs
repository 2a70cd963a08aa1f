//! Calls a function with any number of word arguments.

use std::ffi::c_void;

/// The arguments that travel in registers.
pub const IN_REGISTERS: usize = 6;

/// # Safety
/// `function` must take `arguments` as integers or pointers, and return nothing.
#[inline]
pub unsafe fn with_words(function: *const c_void, arguments: &[u64]) {
    let (registers, stack) = match (arguments.split_first_chunk(), arguments) {
        (Some((&registers, stack)), _) => (registers, stack),
        (_, &[a]) => ([a, 0, 0, 0, 0, 0], &[][..]),
        _ => (std::array::from_fn(|index| arguments.get(index).copied().unwrap_or(0)), &[][..]),
    };
    // SAFETY: the function takes these words, the first six of them in registers.
    unsafe { split(function, registers, stack) }
}

/// # Safety
/// As for [`with_words`]. A function with fewer than six arguments ignores the other registers.
#[inline]
pub unsafe fn split(function: *const c_void, registers: [u64; IN_REGISTERS], stack: &[u64]) {
    type Direct = unsafe extern "C" fn(u64, u64, u64, u64, u64, u64);
    let [a, b, c, d, e, f] = registers;
    // SAFETY: the function takes these words and returns nothing, and the ABI lets it ignore spare registers.
    unsafe {
        match stack.len() {
            0 => std::mem::transmute::<*const c_void, Direct>(function)(a, b, c, d, e, f),
            count => with_stack(function, &registers, stack.as_ptr(), count),
        }
    }
}

/// `count` must not be zero.
#[unsafe(naked)]
unsafe extern "C" fn with_stack(
    function: *const c_void,
    registers: &[u64; IN_REGISTERS],
    stack: *const u64,
    count: usize,
) {
    std::arch::naked_asm!(
        ".cfi_startproc",
        "push rbp",
        ".cfi_def_cfa_offset 16",
        ".cfi_offset rbp, -16",
        "mov rbp, rsp",
        ".cfi_def_cfa_register rbp",
        // The stack must be 16-aligned at the call.
        "test cl, 1",
        "jz 2f",
        "push rax",
        "2:",
        "push qword ptr [rdx + 8 * rcx - 8]",
        "dec rcx",
        "jnz 2b",
        "mov r11, rdi",
        "mov rax, rsi",
        "mov rdi, [rax]",
        "mov rsi, [rax + 8]",
        "mov rdx, [rax + 16]",
        "mov rcx, [rax + 24]",
        "mov r8, [rax + 32]",
        "mov r9, [rax + 40]",
        "call r11",
        "leave",
        ".cfi_def_cfa rsp, 8",
        "ret",
        ".cfi_endproc",
    )
}
