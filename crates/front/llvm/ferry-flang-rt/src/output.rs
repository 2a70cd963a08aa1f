//! Keeps what a region prints in order with what the host prints.
//!
//! An image that does I/O has its own copy of Fortran's runtime, with its own buffer for standard output, which
//! would be written out only at exit.

use core::ffi::{c_char, c_int, c_void};
use core::mem::transmute;
use core::ptr::null;
use core::sync::atomic::AtomicI64;
use core::sync::atomic::Ordering::Relaxed;

use crate::imports::{RTLD_LAZY, dlopen, dlsym};

const OUTPUT_UNIT: c_int = 6;
/// The runtime's code for the specifier `POS=`: a one, and then its letters as digits in base 26.
const POS: u64 = ((26 + 15) * 26 + 14) * 26 + 18;

type Statement = *mut c_void;
type Begin = unsafe extern "C" fn(unit: c_int, file: *const c_char, line: c_int) -> Statement;
type Inquire = unsafe extern "C" fn(Statement, specifier: u64, answer: &mut i64, kind: c_int) -> bool;
type End = unsafe extern "C" fn(Statement) -> c_int;

/// A function of the image's runtime, if the linker had another reason to include it.
macro_rules! linked {
    ($name:literal as $type:ty) => {{
        let address: *const c_void;
        core::arch::asm!(
            concat!(".weak ", $name),
            concat!("mov {}, [rip + ", $name, "@gotpcrel]"),
            out(reg) address,
            options(nostack, readonly, pure),
        );
        transmute::<*const c_void, Option<$type>>(address)
    }};
}

/// If the region has printed, writes out the host's buffer and then the image's. Otherwise the host's is left alone,
/// because the region may be in a function that one of the host's `print` statements is calling.
pub fn deliver() -> Option<()> {
    static DELIVERED: AtomicI64 = AtomicI64::new(1);
    // SAFETY: these are the types of the runtime's functions, and each statement is ended once.
    unsafe {
        let end = linked!("_FortranAioEndIoStatement" as End)?;
        let begin_flush = linked!("_FortranAioBeginFlush" as Begin)?;
        let begin_inquiry = linked!("_FortranAioBeginInquireUnit" as Begin)?;
        let inquire = linked!("_FortranAioInquireInteger64" as Inquire)?;

        let (statement, mut position) = (begin_inquiry(OUTPUT_UNIT, null(), 0), 1);
        inquire(statement, POS, &mut position, size_of::<i64>() as c_int);
        end(statement);
        if DELIVERED.swap(position, Relaxed) != position {
            flush_host();
            end(begin_flush(OUTPUT_UNIT, null(), 0));
        }
    }
    Some(())
}

/// `ferry flags --fortran` makes the program export these two functions, if it has them.
fn flush_host() -> Option<()> {
    // SAFETY: as in `deliver`.
    unsafe {
        let program = dlopen(null(), RTLD_LAZY);
        let begin = transmute::<*mut c_void, Option<Begin>>(dlsym(program, c"_FortranAioBeginFlush".as_ptr()))?;
        let end = transmute::<*mut c_void, Option<End>>(dlsym(program, c"_FortranAioEndIoStatement".as_ptr()))?;
        end(begin(OUTPUT_UNIT, null(), 0));
    }
    Some(())
}
