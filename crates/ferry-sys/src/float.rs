//! The floating-point flags are the program's. Fortran prints those that are set when it stops.

/// Runs `body`, and takes back the exception flags that it raises. Only SSE's: nothing here uses `long double`.
pub fn keeping_flags<T>(body: impl FnOnce() -> T) -> T {
    let mut status = 0_u32;
    // SAFETY: the instruction writes four bytes to `status`.
    unsafe { std::arch::asm!("stmxcsr [{}]", in(reg) &raw mut status, options(nostack)) };
    let result = body();
    // SAFETY: this is the value that the register had, so the controls that Rust relies on stay as they were.
    unsafe { std::arch::asm!("ldmxcsr [{}]", in(reg) &raw const status, options(nostack)) };
    result
}
