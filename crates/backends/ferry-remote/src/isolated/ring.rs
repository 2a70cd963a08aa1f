//! A channel in shared memory: a ring of bytes in each direction.
//!
//! The counters only grow, and wrap. Both sides copy at once, a chunk apart, so a large transfer stays in the caches
//! between its two copies and takes about as long as one.

use std::cell::UnsafeCell;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;

use ferry_device::{DeviceError, Result};

use crate::backoff::Backoff;
use crate::channel::Channel;
use crate::wire::{MAX_FRAME, malformed};

const CAPACITY: usize = 512 << 10;
const CHUNK: usize = 64 << 10;

/// Where one thread sleeps until another process has something for it.
#[repr(C, align(128))]
pub struct Doorbell(AtomicU32);

impl Doorbell {
    /// `ready` must read what it waits for with `SeqCst`.
    pub fn sleep_until(&self, mut ready: impl FnMut() -> bool) {
        loop {
            self.0.store(1, SeqCst);
            if ready() {
                return self.0.store(0, SeqCst);
            }
            // SAFETY: the word is valid, and there is no time limit to read.
            unsafe { libc::syscall(libc::SYS_futex, self.0.as_ptr(), libc::FUTEX_WAIT, 1, 0_usize) };
        }
    }

    /// It makes no system call unless the thread sleeps. A signal handler may call it.
    #[inline]
    pub fn ring(&self) {
        if self.0.load(SeqCst) != 0 && self.0.swap(0, SeqCst) != 0 {
            // SAFETY: the word is valid.
            unsafe { libc::syscall(libc::SYS_futex, self.0.as_ptr(), libc::FUTEX_WAKE, 1) };
        }
    }
}

/// How far one side has come, and the doorbell of the other.
#[repr(C)]
struct Progress {
    bytes: AtomicU32,
    doorbell: Doorbell,
}

impl Progress {
    #[inline]
    fn publish(&self, bytes: u32) {
        self.bytes.store(bytes, SeqCst);
        self.doorbell.ring();
    }
}

#[repr(C)]
struct Ring {
    written: Progress,
    read: Progress,
    bytes: UnsafeCell<[u8; CAPACITY]>,
}

#[repr(C)]
pub struct Rings {
    to_child: Ring,
    to_host: Ring,
}

// SAFETY: the counters give each byte to one side at a time.
unsafe impl Sync for Rings {}

impl Rings {
    /// For when the child has gone.
    pub fn wake_host(&self) {
        self.to_child.read.doorbell.ring();
        self.to_host.written.doorbell.ring();
    }
}

/// The other side of a channel.
pub trait Peer: Send {
    /// Once this is true, the doorbells are rung.
    fn is_gone(&self) -> bool;

    fn why_gone(&self) -> DeviceError;
}

pub struct RingChannel<P> {
    outgoing: &'static Ring,
    incoming: &'static Ring,
    written: u32,
    read: u32,
    /// What was last seen of the other side's counters. Looking costs a cache miss.
    free: usize,
    waiting: usize,
    peer: P,
    backoff: Backoff,
}

// SAFETY: as for `Rings`.
unsafe impl<P: Send> Send for RingChannel<P> {}

impl<P: Peer> RingChannel<P> {
    /// Each end of a pair of rings must have one channel at a time.
    pub fn for_host(rings: &'static Rings, child: P) -> Self {
        Self::new(&rings.to_child, &rings.to_host, child)
    }

    pub fn for_child(rings: &'static Rings, host: P) -> Self {
        Self::new(&rings.to_host, &rings.to_child, host)
    }

    fn new(outgoing: &'static Ring, incoming: &'static Ring, peer: P) -> Self {
        let (written, read) = (outgoing.written.bytes.load(SeqCst), incoming.read.bytes.load(SeqCst));
        Self { outgoing, incoming, written, read, free: 0, waiting: 0, peer, backoff: Backoff::default() }
    }

    /// Waits until the other side's count, less `origin`, is more than zero.
    #[inline]
    fn await_progress(&mut self, progress: &Progress, origin: u32) -> Result<usize> {
        let ahead = || progress.bytes.load(SeqCst).wrapping_sub(origin) as usize;
        if !self.backoff.poll(|| ahead() != 0) {
            progress.doorbell.sleep_until(|| ahead() != 0 || self.peer.is_gone());
        }
        match ahead() {
            0 => Err(self.peer.why_gone()),
            bytes @ ..=CAPACITY => Ok(bytes),
            _ => Err(malformed("a ring's counters are wrong")),
        }
    }

    /// The last part of `bytes` is left for the caller to publish.
    #[inline]
    fn write(&mut self, mut bytes: &[u8]) -> Result<()> {
        while !bytes.is_empty() {
            if self.free == 0 {
                self.outgoing.written.publish(self.written);
                self.free = self.await_progress(&self.outgoing.read, self.written.wrapping_sub(CAPACITY as u32))?;
            }
            let at = self.written as usize % CAPACITY;
            let part;
            (part, bytes) = bytes.split_at(bytes.len().min(self.free).min(CHUNK - at % CHUNK));
            // SAFETY: the part ends within a chunk of the ring, which the reader has left.
            unsafe {
                self.outgoing.bytes.get().cast::<u8>().add(at).copy_from_nonoverlapping(part.as_ptr(), part.len())
            };
            (self.written, self.free) = (self.written.wrapping_add(part.len() as u32), self.free - part.len());
            if !bytes.is_empty() {
                self.outgoing.written.publish(self.written);
            }
        }
        Ok(())
    }

    /// # Safety
    /// `len` bytes must be writable at `to`.
    #[inline]
    unsafe fn read(&mut self, mut to: *mut u8, mut len: usize) -> Result<()> {
        while len != 0 {
            if self.waiting == 0 {
                self.waiting = self.await_progress(&self.incoming.written, self.read)?;
            }
            let at = self.read as usize % CAPACITY;
            let part = len.min(self.waiting).min(CHUNK - at % CHUNK);
            // SAFETY: the room is valid, and the part ends within a chunk of the ring that the writer has published.
            unsafe {
                to.copy_from_nonoverlapping(self.incoming.bytes.get().cast::<u8>().add(at), part);
                to = to.add(part);
            }
            (self.read, self.waiting, len) = (self.read.wrapping_add(part as u32), self.waiting - part, len - part);
            // The writer has all the other chunks to fill, so it never waits for less than a whole one.
            if (at + part).is_multiple_of(CHUNK) {
                self.incoming.read.publish(self.read);
            }
        }
        Ok(())
    }

    fn read_len(&mut self) -> Result<usize> {
        let mut len = [0; 4];
        self.receive_bulk(&mut len)?;
        Some(u32::from_le_bytes(len) as usize)
            .filter(|&len| len <= MAX_FRAME)
            .ok_or_else(|| malformed("it is too long"))
    }

    /// Receives a frame without allocating, and returns how much of it fitted. Another channel can take over then.
    pub fn receive_last(mut self, frame: &mut [u8]) -> Result<usize> {
        let len = self.read_len()?;
        let kept = len.min(frame.len());
        self.receive_bulk(&mut frame[..kept])?;
        (kept..len).try_for_each(|_| self.receive_bulk(&mut [0]))?;
        self.incoming.read.publish(self.read);
        Ok(kept)
    }
}

impl<P: Peer> Channel for RingChannel<P> {
    fn send(&mut self, frame: &[u8]) -> Result<()> {
        self.write(&(frame.len() as u32).to_le_bytes())?;
        self.send_bulk(frame)
    }

    fn receive(&mut self, frame: &mut Vec<u8>) -> Result<()> {
        let len = self.read_len()?;
        frame.clear();
        frame.reserve(len);
        // SAFETY: the vector has room for the bytes, and gets its length when they are there.
        unsafe { self.read(frame.as_mut_ptr(), len).map(|()| frame.set_len(len)) }
    }

    fn send_bulk(&mut self, bytes: &[u8]) -> Result<()> {
        self.write(bytes).map(|()| self.outgoing.written.publish(self.written))
    }

    fn receive_bulk(&mut self, bytes: &mut [u8]) -> Result<()> {
        // SAFETY: the length is the slice's.
        unsafe { self.read(bytes.as_mut_ptr(), bytes.len()) }
    }
}
