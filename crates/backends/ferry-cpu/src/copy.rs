//! Copies between host and CPU device. A large one is shared with threads that run on otherwise idle cores.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use ferry_device::cores;
use ferry_model::HostAddr;

/// The least work that pays for starting a thread.
const BYTES_PER_THREAD: usize = 4 << 20;
const CHUNK: usize = 1 << 20;

/// Intel's prefetcher follows one stream in each page, so reading four side by side is faster there. On AMD's cores it is
/// up to four times slower than reading one, if both ranges start at about the same offset in a page.
static IS_INTEL: LazyLock<bool> = LazyLock::new(|| std::arch::x86_64::__cpuid(0).ebx.to_le_bytes() == *b"Genu");

/// # Safety
/// Both ranges must be valid.
#[inline]
pub(crate) unsafe fn bytes(to: *mut u8, from: *const u8, len: usize, threads: Option<usize>) {
    // SAFETY: both ranges are valid for `len` bytes.
    unsafe {
        if !scalar(to, from, len) {
            if len < 2 * BYTES_PER_THREAD { to.copy_from(from, len) } else { large(to, from, len, threads) }
        }
    }
}

/// Copies without a call if `len` is the size of a common scalar, and says whether it is.
///
/// # Safety
/// Both ranges must be valid.
#[inline(always)]
pub(crate) unsafe fn scalar(to: *mut u8, from: *const u8, len: usize) -> bool {
    // SAFETY: both ranges are valid for `len` bytes.
    unsafe {
        match len {
            8 => to.cast::<u64>().write_unaligned(from.cast::<u64>().read_unaligned()),
            4 => to.cast::<u32>().write_unaligned(from.cast::<u32>().read_unaligned()),
            _ => return false,
        }
    }
    true
}

#[inline(never)]
unsafe fn large(to: *mut u8, from: *const u8, len: usize, threads: Option<usize>) {
    if threads == Some(1) || to.addr().abs_diff(from.addr()) < len {
        // SAFETY: both ranges are valid for `len` bytes.
        return unsafe { to.copy_from(from, len) };
    }
    let (to, from, next) = (HostAddr::of(to), HostAddr::of(from), AtomicUsize::new(0));
    let stream = if *IS_INTEL { stream::<4> } else { stream::<1> };
    let copy_chunk = || {
        let done = next.fetch_add(CHUNK, Relaxed);
        // SAFETY: each chunk lies in the two ranges, which do not overlap, and goes to one thread.
        (done < len).then(|| unsafe { stream((to + done).as_ptr(), (from + done).as_ptr(), CHUNK.min(len - done)) })
    };
    // A core that is busy now may be so for only a moment, so the question is asked again at growing intervals.
    for chunks in (0..).map(|round| 1_usize << round) {
        let left = len.saturating_sub(next.load(Relaxed));
        let threads = threads.unwrap_or_else(cores::for_copy).min(left / BYTES_PER_THREAD);
        if threads > 1 || left < 2 * BYTES_PER_THREAD {
            return cores::share(threads, || while copy_chunk().is_some() {});
        }
        (0..chunks).for_each(|_| _ = copy_chunk());
    }
}

/// Copies past the caches, `PAGES` pages side by side. `memcpy` does that for large ranges too, but would take a chunk for
/// a small one.
unsafe fn stream<const PAGES: usize>(to: *mut u8, from: *const u8, len: usize) {
    use std::arch::x86_64::{__m128i, _mm_loadu_si128, _mm_sfence, _mm_stream_si128};
    const LINE: usize = 64;
    const PAGE: usize = 4096;
    const STEP: usize = 2 * LINE;
    let block_len = PAGES * PAGE;
    let head = to.align_offset(LINE).min(len);
    let tail = head + (len - head) / block_len * block_len;
    // SAFETY: every access lies in the ranges, streamed stores are aligned, and the fence publishes them.
    unsafe {
        to.copy_from_nonoverlapping(from, head);
        for block in (head..tail).step_by(block_len) {
            for offset in (0..PAGE).step_by(STEP) {
                for at in (0..PAGES).map(|page| block + page * PAGE + offset) {
                    [2 * STEP, 2 * STEP + LINE]
                        .into_iter()
                        .for_each(|ahead| (HostAddr::of(from) + (at + ahead)).prefetch());
                    let (to, from) = (to.add(at).cast::<__m128i>(), from.add(at).cast::<__m128i>());
                    let parts: [_; STEP / 16] = std::array::from_fn(|part| _mm_loadu_si128(from.add(part)));
                    parts.into_iter().enumerate().for_each(|(part, value)| _mm_stream_si128(to.add(part), value));
                }
            }
        }
        to.add(tail).copy_from_nonoverlapping(from.add(tail), len - tail);
        _mm_sfence();
    }
}

#[test]
fn a_large_copy_moves_its_bytes_and_no_others() {
    let source: Vec<u8> = (0..(9 << 20) + 777_u32).map(|index| (index % 251) as u8 + 1).collect();
    for (offset, threads) in [(1, None), (64, Some(3))] {
        let mut target = vec![0; source.len() + 100];
        // SAFETY: both vectors hold the range.
        unsafe { bytes(target.as_mut_ptr().add(offset), source.as_ptr(), source.len(), threads) };
        assert!(target == [&vec![0; offset][..], &source, &vec![0; 100 - offset]].concat());
    }
}

#[test]
fn every_processors_way_of_streaming_copies_the_same() {
    let source: Vec<u8> = (0..70_001_u32).map(|index| (index % 251) as u8 + 1).collect();
    for stream in [stream::<1>, stream::<4>] {
        let mut target = vec![0; source.len() + 6];
        // SAFETY: both vectors hold the range.
        unsafe { stream(target.as_mut_ptr().add(3), source.as_ptr(), source.len()) };
        assert!(target == [&[0; 3][..], &source, &[0; 3]].concat());
    }
}
