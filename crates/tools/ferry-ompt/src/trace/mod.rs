//! Device tracing: records go into buffers that the tool supplies, and a buffer goes back when it is full or flushed.
//!
//! A cursor is the address of its record. Buffers are handed over in order, on the thread that fills or flushes them.

mod entry_points;

use std::cell::Cell;
use std::ffi::{c_int, c_uint};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

pub use entry_points::lookup;

use crate::abi::{BufferComplete, BufferRequest, Id, Record, RecordBody, Time, code};
use crate::lock;

/// The events that can be traced, each in its plain and its EMI form.
const TRACED: [[c_uint; 2]; 3] =
    [[code::TARGET, code::TARGET_EMI], [code::DATA_OP, code::DATA_OP_EMI], [code::SUBMIT, code::SUBMIT_EMI]];
/// A bit for each plain form.
const PLAIN: u64 = 1 << code::TARGET | 1 << code::DATA_OP | 1 << code::SUBMIT;
const RECORD: usize = size_of::<Record>();

#[derive(Default)]
pub struct Trace {
    device: c_int,
    control: Mutex<Control>,
    /// Held across the tool's buffer callbacks, so that a flush waits for a hand-over that is under way.
    buffer: Mutex<Option<Buffer>>,
}

#[derive(Clone, Copy, Default)]
struct Control {
    callbacks: Option<(BufferRequest, BufferComplete)>,
    paused: bool,
    /// A bit for each code. A tool that never chooses gets everything.
    chosen: Option<u64>,
}

struct Buffer {
    begin: usize,
    end: usize,
    /// The addresses of its first record, and of the next one to be written.
    first: usize,
    next: usize,
    complete: BufferComplete,
}

impl Buffer {
    fn request(device: c_int, (request, complete): (BufferRequest, BufferComplete)) -> Option<Self> {
        let (mut begin, mut len) = (0, 0);
        // SAFETY: the tool's own callback.
        unsafe { request(device, &mut begin, &mut len) };
        let first = begin.next_multiple_of(align_of::<Record>());
        (begin != 0).then_some(Self { begin, end: begin + len, first, next: first, complete })
    }

    fn has_room(&self) -> bool {
        self.next + RECORD <= self.end
    }

    fn hand_over(self, device: c_int) {
        let used = if self.next == self.first { 0 } else { self.next - self.begin };
        // SAFETY: the tool's own callback, with its own buffer, which it owns again.
        unsafe { (self.complete)(device, self.begin, used, self.first as u64, 1) };
    }
}

impl Trace {
    pub fn new(device: c_int) -> Self {
        Self { device, ..Self::default() }
    }

    /// `code` is the event's plain form. The record gets the EMI form if the tool has asked for that one.
    pub fn record(&self, code: c_uint, time: Time, target: Id, body: RecordBody) {
        let control = *lock(&self.control);
        let Some(callbacks) = control.callbacks.filter(|_| !control.paused) else { return };
        let forms = TRACED.iter().filter(|forms| forms[0] == code).flatten();
        let Some(&code) = forms.rev().find(|&&form| control.chosen.unwrap_or(PLAIN) & 1 << form != 0) else { return };
        self.with_buffer(|slot| {
            let Some(mut buffer) = slot.take().or_else(|| Buffer::request(self.device, callbacks)) else { return };
            if buffer.has_room() {
                let record = Record { code, time, thread: thread_id(), target, body };
                // SAFETY: the place is aligned, and lies in the buffer that the tool has lent.
                unsafe { std::ptr::with_exposed_provenance_mut::<Record>(buffer.next).write(record) };
                buffer.next += RECORD;
            }
            // Another thread may have stopped the trace meanwhile, and then nobody would flush this buffer.
            if buffer.has_room() && lock(&self.control).callbacks.is_some() {
                *slot = Some(buffer);
            } else {
                buffer.hand_over(self.device);
            }
        });
    }

    pub fn flush(&self) {
        self.with_buffer(|slot| {
            if let Some(buffer) = slot.take() {
                buffer.hand_over(self.device);
            }
        });
    }

    pub fn stop(&self) {
        lock(&self.control).callbacks = None;
        self.flush();
    }

    /// Does nothing inside a buffer callback, which would otherwise wait for itself.
    fn with_buffer(&self, body: impl FnOnce(&mut Option<Buffer>)) {
        thread_local!(static INSIDE: Cell<bool> = const { Cell::new(false) });
        if !INSIDE.replace(true) {
            body(&mut lock(&self.buffer));
            INSIDE.set(false);
        }
    }
}

fn thread_id() -> Id {
    static THREADS: AtomicU64 = AtomicU64::new(1);
    thread_local!(static ID: Id = THREADS.fetch_add(1, Relaxed));
    ID.with(|id| *id)
}
