//! A memory fence that one thread executes on behalf of all others, so that they can leave theirs out.

use std::sync::OnceLock;

const PRIVATE_EXPEDITED: libc::c_int = 8;
const REGISTER_PRIVATE_EXPEDITED: libc::c_int = 16;

fn membarrier(command: libc::c_int) -> bool {
    // SAFETY: the call takes no pointers.
    unsafe { libc::syscall(libc::SYS_membarrier, command, 0, 0) == 0 }
}

/// The first call is instant while the process has one thread, and takes milliseconds later.
pub fn is_available() -> bool {
    static REGISTERED: OnceLock<bool> = OnceLock::new();
    *REGISTERED.get_or_init(|| membarrier(REGISTER_PRIVATE_EXPEDITED))
}

pub fn fence_all_threads() {
    // Some kernels do not pass the registration on to the child of a `fork`.
    let fenced =
        membarrier(PRIVATE_EXPEDITED) || membarrier(REGISTER_PRIVATE_EXPEDITED) && membarrier(PRIVATE_EXPEDITED);
    assert!(fenced, "membarrier has stopped working");
}
