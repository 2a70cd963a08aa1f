//! A memory protection key: pages that carry it are closed or open for each thread on its own, at no system call.

use std::arch::asm;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use super::gate;

/// Zero is every page's default, and stands for none.
static KEY: AtomicU32 = AtomicU32::new(0);

/// Leaves the key open for this thread, and so for those that it starts.
pub fn allocate() {
    let setting = std::env::var("FERRY_CHECK_KEYS").unwrap_or_default().trim().to_lowercase();
    if key().is_none() && !matches!(&*setting, "off" | "0" | "false" | "no") {
        // SAFETY: the call has no pointer arguments.
        KEY.store(u32::try_from(unsafe { gate::call(libc::SYS_pkey_alloc, &[]) }).unwrap_or(0), Relaxed);
    }
}

pub fn key() -> Option<u32> {
    Some(KEY.load(Relaxed)).filter(|&key| key != 0)
}

/// A value of the PKRU register, with our key opened or closed.
pub fn with_access(register: u32, key: u32, open: bool) -> u32 {
    register & !(0b11 << (2 * key)) | u32::from(!open) << (2 * key)
}

/// Says whether it was open.
pub fn set_open(open: bool) -> bool {
    let Some(key) = key() else { return false };
    // SAFETY: the processor has keys, and only ours changes.
    unsafe {
        let register: u32;
        asm!("rdpkru", out("eax") register, in("ecx") 0, out("edx") _, options(nostack));
        asm!("wrpkru", in("eax") with_access(register, key, open), in("ecx") 0, in("edx") 0, options(nostack));
        register == with_access(register, key, true)
    }
}
