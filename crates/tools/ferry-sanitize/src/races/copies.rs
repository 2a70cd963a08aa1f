//! Tells ThreadSanitizer what each copy reads and writes.
//!
//! The copy at a mapping's start or end is atomic. On the host it races with what the program does meanwhile and with the
//! copies of other mappings, but not with another of its own mapping's. On the device, [`sharing`](super::sharing) decides.

use ferry_core::MappingView;
use ferry_device::Place;
use ferry_model::{ConstructKind, HostAddr, HostRange};
use ferry_sys::sanitizer;

use super::blocks::{self, Block};
use crate::construct;
use crate::queue::Side;

const WORD: usize = size_of::<u64>();
const RELAXED: i32 = 0;
/// Each atomic word takes an entry of a fiber's history, and a race is dropped once its entry has gone.
const MOST_ATOMIC_BYTES: usize = 64 << 10;

/// The sanitizer's own call stack ends at the function around the directive.
pub fn called_from(caller: HostAddr, body: impl FnOnce()) {
    sanitizer!(__tsan_func_entry(caller.0));
    body();
    sanitizer!(__tsan_func_exit());
}

pub fn record(sides: [Option<Side>; 2]) {
    let [host, device] = match sides {
        [Some(host @ Side { first: Place::Host(first), .. }), Some(device)]
        | [Some(device), Some(host @ Side { first: Place::Host(first), .. })]
            if construct::is_copied_atomically(first) =>
        {
            [host, device]
        }
        _ => return sides.into_iter().flatten().for_each(|side| record_plainly(side.address(), side.len, side.writes)),
    };
    let block = blocks::at(device.address());
    let mapped = block.as_ref().and_then(|it| it.purpose).map_or(HostRange::new(HostAddr::NULL, 0), |it| it.host);
    if mapped.len() > MOST_ATOMIC_BYTES && super::drops_reports_cheaply() {
        record_as_range(host);
    } else {
        record_atomically(host);
    }
    let Some(block) = block else { return };
    record_tokens(&block, host, device);
    if host.writes && construct::kind() == Some(ConstructKind::Exit) {
        block.sharing.exit(true, || record_plainly(device.address(), device.len, false));
    }
}

/// The running construct has made the mapping, or found it and left it in place.
pub fn note_use(view: &MappingView, is_new: bool, caller: fn() -> HostAddr) {
    let block = blocks::at(view.device.0 as usize).filter(|it| it.purpose.is_some_and(|it| it.host == view.host));
    let Some((block, request)) = block.zip(construct::request(view.host)) else { return };
    let record = |part: HostRange, writes| {
        let address = view.device.0 as usize + part.begin.since(view.host.begin);
        called_from(caller(), || record_plainly(address, part.len(), writes));
    };
    match request.kind {
        ConstructKind::Target | ConstructKind::Enter => block.sharing.enter(&request, is_new, |it| record(it, true)),
        ConstructKind::Exit if !request.from.is_empty() => {
            block.sharing.exit(false, || request.from.iter().for_each(|&part| record(part, false)))
        }
        _ => {}
    }
}

fn record_plainly(address: usize, len: usize, writes: bool) {
    // SAFETY: the range lies in the program's memory, and is not touched.
    unsafe {
        match writes {
            true => sanitizer!(__tsan_write_range(address, len)),
            false => sanitizer!(__tsan_read_range(address, len)),
        }
    }
    // A report tells a copy by this frame, which a tail call would drop.
    std::hint::black_box(());
}

/// The place in the code that a report gives for [`record_as_range`]. Such a copy counts as atomic, so its race with another is
/// dropped.
pub fn range_mark() -> usize {
    (record_as_range as *const ()).addr() + 1
}

#[inline(never)]
fn record_as_range(side: Side) {
    // SAFETY: the range is about to be copied, and is not touched.
    unsafe {
        match side.writes {
            true => sanitizer!(__tsan_write_range_pc(side.address(), side.len, range_mark())),
            false => sanitizer!(__tsan_read_range_pc(side.address(), side.len, range_mark())),
        }
    }
}

/// Relaxed atomic accesses race with plain ones only, and order nothing. There is none for a range.
fn record_atomically(side: Side) {
    let (begin, end) = (side.address(), side.address() + side.len);
    let first_word = begin.next_multiple_of(WORD).min(end);
    let words = (first_word..first_word + (end - first_word) / WORD * WORD).step_by(WORD);
    let bytes = (begin..first_word).chain(first_word + words.len() * WORD..end);
    // The sanitizer remembers only the latest accesses, and programs mostly look at an array's two ends.
    // SAFETY: the range is about to be copied, so what is stored in it makes no difference.
    unsafe {
        for word in words.clone().rev().chain(words.rev().take(1)).map(|word| HostAddr(word).as_ptr::<u64>()) {
            match side.writes {
                true => sanitizer!(__tsan_atomic64_store(word, word.read_volatile(), RELAXED)),
                false => _ = sanitizer!(__tsan_atomic64_load(word, RELAXED)),
            }
        }
        for byte in bytes.map(|byte| HostAddr(byte).as_ptr::<u8>()) {
            match side.writes {
                true => sanitizer!(__tsan_atomic8_store(byte, byte.read_volatile(), RELAXED)),
                false => _ = sanitizer!(__tsan_atomic8_load(byte, RELAXED)),
            }
        }
    }
}

/// A mapping's copies store to its tokens atomically, and its rivals' read them plainly, so only these two kinds race.
fn record_tokens(block: &Block, host: Side, device: Side) {
    let Some((purpose, own)) = block.purpose.zip(block.tokens.as_ref()) else { return };
    let bytes = HostRange::new(HostAddr(host.address()), host.len);
    // SAFETY: both ranges are about to be copied, so they are readable.
    let content = |side: Side| unsafe { std::slice::from_raw_parts(HostAddr(side.address()).as_ptr::<u8>(), side.len) };
    // A table that kernels only read is often mapped `tofrom` on several devices at once, which does no harm.
    let changes = host.writes && content(host) != content(device);
    for rival in blocks::rivals(purpose, bytes) {
        let tokens = [&rival.written].into_iter().chain(changes.then_some(&rival.read));
        tokens.for_each(|token| record_plainly(token.as_ptr().addr(), WORD, false));
    }
    if bytes == purpose.host {
        let token = if changes { &own.written } else { &own.read };
        // SAFETY: the token is a live atomic word, whose value nothing uses.
        unsafe { sanitizer!(__tsan_atomic64_store(token.as_ptr(), 0, RELAXED)) };
        // As in `record_plainly`.
        std::hint::black_box(());
    }
}
