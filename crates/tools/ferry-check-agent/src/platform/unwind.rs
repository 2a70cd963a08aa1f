//! The calling thread's stack, across signal frames.

use std::ffi::c_int;

use ferry_check_wire::{Frame, Span};
use ferry_sys::stack;

use super::memory::{address_of, pointer};
use super::stack::{SWITCH_LEN, switch};

pub const CALLERS: usize = 4;
const DEEPEST: usize = 32;
/// What the innermost call may use below the stack pointer.
const RED_ZONE: usize = 128;
const DWARF_RBX: c_int = 3;
const DWARF_RBP: c_int = 6;

unsafe extern "C" {
    fn _Unwind_Find_FDE(code: usize, bases: &mut [usize; 3]) -> *const u32;
}

/// Calls `visit` with each frame beyond the agent's own, and an address inside its current instruction, while it
/// returns true.
fn walk(mut visit: impl FnMut(&stack::Frame, usize) -> bool) {
    let mut is_beyond = false;
    stack::walk(&mut |frame| {
        let (code, is_interrupted) = frame.resume_address();
        is_beyond |= is_interrupted;
        let is_last = code == 0 || is_beyond && !visit(frame, code - usize::from(!is_interrupted));
        is_beyond |= Span::new(switch as *const () as usize, SWITCH_LEN).holds(code);
        is_last
    });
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

/// The call that returns to `caller`, and those around it. It ends with zeroes if there are fewer.
pub fn callers_from(caller: usize) -> [usize; CALLERS] {
    let (mut calls, mut count) = ([0; CALLERS], 0);
    stack::walk(&mut |frame| {
        let (code, _) = frame.resume_address();
        if count != 0 || code == caller {
            calls[count] = code.saturating_sub(1);
            count += 1;
        }
        count == CALLERS
    });
    calls
}

/// As [`call_stack`], through copies of code that have no unwind tables. `original` gives the instruction that an
/// address in a copy stands for. Return addresses lead there for as long as this takes.
pub fn call_stack_through(original: impl Fn(usize) -> Option<usize>) -> Vec<usize> {
    let mut changed = Vec::new();
    loop {
        let (mut stack, mut stuck) = (Vec::new(), None);
        walk(|frame, code| {
            // The callee's frame has ended with the return address.
            let slot = || pointer::<usize>(frame.stack_pointer() - size_of::<usize>());
            stuck = original(code).map(|original| (slot(), code + 1, original + 1));
            stack.push(code);
            stuck.is_none() && stack.len() < DEEPEST
        });
        // SAFETY: the slots are on this thread's stack, in calls that are still under way.
        unsafe {
            let Some((slot, old, new)) = stuck.filter(|&(slot, old, _)| slot.read_volatile() == old) else {
                changed.into_iter().for_each(|(slot, old): (*mut usize, _)| slot.write_volatile(old));
                return stack;
            };
            slot.write_volatile(new);
            changed.push((slot, old));
        }
    }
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
        // SAFETY: the unwinder has a place for each register that a call preserves.
        let (top, rbp, rbx) = unsafe { (frame.stack_pointer(), frame.register(DWARF_RBP), frame.register(DWARF_RBX)) };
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
