//! The `declare` directive of a C function.
//!
//! One entry point serves both ends of the function, and only the kinds tell which this is. GCC makes no call at the end
//! for `copyin` and `device_resident`, so such a variable is unmapped at the first construct after its frame has gone.

use std::cell::RefCell;
use std::mem::ManuallyDrop;

use ferry_model::{ConstructKind, HostAddr, HostRange, Item, MapFlags};
use ferry_sys::stack;

use super::openacc::form;
use crate::clauses::Entries;
use crate::construct::{self, Device};

const ENDING: [u8; 4] = [0x02, 0x07, 0x17, 0x82];
/// `deviceptr` and `link`, which map nothing, and `present`, which has no end either.
const UNCOUNTED: [u8; 3] = [0x08, 0x0a, 0x06];
/// More than ferry's own frames, and the caller's.
const FRAMES: usize = 32;

struct Local {
    device: Device,
    range: HostRange,
    /// Where its function's return address is kept, and that address.
    frame: (HostAddr, HostAddr),
}

thread_local! {
    /// A destructor may offload, so this has none.
    static LOCALS: ManuallyDrop<RefCell<Vec<Local>>> = const { ManuallyDrop::new(RefCell::new(Vec::new())) };
}

fn take(mut is_wanted: impl FnMut(&Local) -> bool) -> Vec<Local> {
    LOCALS.with(|locals| locals.borrow_mut().extract_if(.., |local| is_wanted(local)).collect())
}

fn unmap(locals: Vec<Local>) {
    for Local { device, range, .. } in locals {
        let mut clauses = construct::empty(form(ConstructKind::Exit, true));
        clauses.push(Item::new(range, MapFlags::HOLD));
        // SAFETY: nothing is copied.
        unsafe { construct::run_items(device, clauses) };
    }
}

pub fn unmap_dead_locals() {
    let here = 0_u8;
    let is_dead = |&Local { frame: (slot, value), .. }: &Local| {
        // SAFETY: what lies above this function's frame is the live part of the thread's stack.
        slot < HostAddr::of(&here) || unsafe { slot.read_pointer() } != value
    };
    unmap(take(is_dead));
}

fn callers_frame() -> Option<(HostAddr, HostAddr)> {
    let (call, mut callers) = (ferry_process::caller::caller().0, Vec::new());
    stack::callers(&mut callers, FRAMES);
    let outer = callers.iter().skip_while(|frame| frame.return_address != call).nth(1)?;
    Some((HostAddr(outer.stack_pointer - size_of::<HostAddr>()), HostAddr(outer.return_address)))
}

/// # Safety
/// The entries must be those of a call of `GOACC_declare`.
pub unsafe fn run(device: Device, Entries { count, addresses, sizes, kinds }: Entries) {
    for index in 0..count {
        // SAFETY: each array has `count` elements, and an entry is one of a data region's.
        unsafe {
            let entry =
                Entries { count: 1, addresses: addresses.add(index), sizes: sizes.add(index), kinds: kinds.add(index) };
            let (range, kind) = (HostRange::new(*entry.addresses, *entry.sizes), *entry.kinds as u8);
            if UNCOUNTED.contains(&kind) {
                continue;
            }
            let earlier = take(|local| !local.range.clipped(range).is_empty());
            if ENDING.contains(&kind) {
                construct::run(device, form(ConstructKind::Exit, true), entry, None);
                continue;
            }
            unmap(earlier);
            construct::run(device, form(ConstructKind::Enter, true), entry, None);
            let local = callers_frame().map(|frame| Local { device, range, frame });
            LOCALS.with(|locals| locals.borrow_mut().extend(local));
        }
    }
}
