//! The calling thread's stack, across signal frames.

use std::ffi::{c_int, c_void};

use ferry_check_wire::{Frame, Span};

use super::memory::{address_of, pointer};

const DEEPEST: usize = 32;
/// What the innermost call may use below the stack pointer.
const RED_ZONE: usize = 128;
const DWARF_RBX: c_int = 3;
const DWARF_RBP: c_int = 6;

unsafe extern "C" {
    fn _Unwind_Backtrace(visit: unsafe extern "C" fn(*mut c_void, *mut c_void) -> c_int, state: *mut c_void) -> c_int;
    fn _Unwind_GetIPInfo(frame: *mut c_void, interrupted: &mut c_int) -> usize;
    fn _Unwind_GetCFA(frame: *mut c_void) -> usize;
    fn _Unwind_GetGR(frame: *mut c_void, register: c_int) -> usize;
    fn _Unwind_Find_FDE(code: usize, bases: &mut [usize; 3]) -> *const u32;
}

type Visitor<'a> = &'a mut dyn FnMut(*mut c_void) -> bool;

/// Calls `visit` with each frame beyond the handler's, and an address inside its current instruction, while it
/// returns true.
fn walk(mut visit: impl FnMut(*mut c_void, usize) -> bool) {
    unsafe extern "C" fn step(frame: *mut c_void, visit: *mut c_void) -> c_int {
        // SAFETY: the state is what `walk` has passed.
        c_int::from(!unsafe { (*visit.cast::<Visitor<'_>>())(frame) })
    }
    let mut beyond_handler = false;
    let mut outer: Visitor<'_> = &mut |frame| {
        let mut interrupted = 0;
        // SAFETY: the frame is the unwinder's.
        let code = unsafe { _Unwind_GetIPInfo(frame, &mut interrupted) };
        beyond_handler |= interrupted != 0;
        code != 0 && (!beyond_handler || visit(frame, code - usize::from(interrupted == 0)))
    };
    // SAFETY: the visitor outlives the call.
    unsafe { _Unwind_Backtrace(step, (&raw mut outer).cast()) };
}

/// The interrupted code's call stack, innermost first.
pub fn call_stack() -> Vec<usize> {
    let mut stack = Vec::new();
    walk(|_, code| {
        stack.push(code);
        stack.len() < DEEPEST
    });
    stack
}

/// Whether the interrupted code runs on behalf of `exit`.
pub fn is_exiting() -> bool {
    let exit = function_extent(libc::exit as *const ());
    call_stack().into_iter().any(|code| exit.holds(code))
}

/// The call whose local variables include `address`.
pub fn frame_holding(address: usize) -> Option<Frame> {
    let (mut inner, mut found) = (None::<Frame>, None);
    walk(|frame, code| {
        // SAFETY: the frame is the unwinder's, and a signal frame has given every register a place.
        let (top, rbp, rbx) =
            unsafe { (_Unwind_GetCFA(frame), _Unwind_GetGR(frame, DWARF_RBP), _Unwind_GetGR(frame, DWARF_RBX)) };
        found = inner.map(|inner| Frame { stack: Span { begin: inner.stack.begin, end: top }, ..inner });
        found = found.filter(|frame| address < frame.stack.end);
        inner = Some(Frame { code, stack: Span::new(top, 0), rbp, rbx });
        found.is_none() && top <= address.saturating_add(RED_ZONE)
    });
    found
}

/// Tells whether a call is still under way, by its return address.
#[derive(Debug, Clone, Copy)]
pub struct Activation {
    slot: usize,
    value: usize,
}

impl Activation {
    pub fn of(frame: &Frame) -> Self {
        let slot = frame.stack.end - size_of::<usize>();
        // SAFETY: the slot is on the calling thread's stack.
        Self { slot, value: unsafe { pointer::<usize>(slot).read_volatile() } }
    }

    /// Slower and surer than [`has_returned`](Self::has_returned), for the variable at `address`: a tail call can
    /// leave the return address where it was.
    pub fn has_ended(self, address: usize) -> bool {
        self.has_returned() || frame_holding(address).is_some_and(|frame| Self::of(&frame).slot != self.slot)
    }

    pub fn has_returned(self) -> bool {
        // SAFETY: the slot is still mapped.
        !super::memory::is_mapped(Span::new(self.slot, 1))
            || self.value != unsafe { pointer::<usize>(self.slot).read_volatile() }
    }
}

/// The code of the function that starts at `entry`.
pub fn function_extent(entry: *const ()) -> Span {
    // SAFETY: the fourth word of a frame description is the length of its code.
    unsafe {
        let description = _Unwind_Find_FDE(address_of(entry), &mut [0; 3]);
        Span::new(
            address_of(entry),
            if description.is_null() { 0 } else { description.add(3).read_unaligned() as usize },
        )
    }
}
