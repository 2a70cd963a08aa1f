//! Looks at the bytes that are copied. All of the profiler's `unsafe` is here, and no lock is held while it reads.

use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};

use ferry_core::{Job, Motion, Timing, Work};
use ferry_device::{DeviceAddr, DeviceNum, cores};
use ferry_model::HostRange;
use xxhash_rust::xxh3::xxh3_64;

use crate::Profiler;
use crate::record::{Doubt, Evidence, Fingerprint};

/// Data is hashed in pieces, so that threads can share the work and a device can be read through a small buffer.
const PIECE: usize = 1 << 20;
/// Less than this is not worth waking another thread for.
const BYTES_PER_THREAD: usize = 8 << 20;

/// Pieces are summed, in any order, so each one's hash must depend on its place.
fn hash_piece(number: usize, bytes: &[u8]) -> u64 {
    xxh3_64([xxh3_64(bytes), number as u64].map(u64::to_le_bytes).as_flattened())
}

fn fingerprint(bytes: &[u8]) -> Fingerprint {
    let (next, sum, blank) = (AtomicUsize::new(0), AtomicU64::new(0), AtomicBool::new(true));
    let work = || {
        while let number = next.fetch_add(1, Relaxed)
            && let Some(piece) = bytes.chunks(PIECE).nth(number)
        {
            sum.fetch_add(hash_piece(number, piece), Relaxed);
            if blank.load(Relaxed) && piece.chunks(4096).any(|page| page.iter().fold(0, |any, byte| any | byte) != 0) {
                blank.store(false, Relaxed);
            }
        }
    };
    match bytes.len() / BYTES_PER_THREAD {
        ..2 => work(),
        most => cores::share(cores::for_copy().min(most), work),
    }
    Fingerprint { hash: sum.into_inner(), blank: blank.into_inner() }
}

/// # Safety
/// The range must be readable.
unsafe fn on_host(range: HostRange) -> Fingerprint {
    // SAFETY: the range is one that the running work copies.
    fingerprint(unsafe { std::slice::from_raw_parts(range.begin.as_ptr(), range.len()) })
}

/// # Safety
/// As for [`Work::read`].
unsafe fn device_holds(work: &Work<'_>, address: DeviceAddr, len: usize, expected: Fingerprint) -> bool {
    let mut buffer = vec![0; len.min(PIECE)];
    let hash = (0..len.div_ceil(PIECE)).try_fold(0_u64, |sum, number| {
        let piece = &mut buffer[..PIECE.min(len - number * PIECE)];
        // SAFETY: the piece lies in storage that the running work uses.
        unsafe { work.read(address + number * PIECE, piece) }.ok()?;
        Some(sum.wrapping_add(hash_piece(number, piece)))
    });
    hash == Some(expected.hash)
}

/// Settles whether a copy's destination still holds what it was last known to, where that is in doubt.
pub fn before(profiler: &Profiler, device: DeviceNum, work: &Work<'_>) {
    let doubts = profiler.recorder().start(device, work.queue, work.job);
    if doubts.is_empty() {
        return;
    }
    let look = |Doubt { step, transfer, expected }| {
        // SAFETY: the queue is about to copy between these ranges.
        let host = unsafe { on_host(transfer.host) };
        let evidence = match transfer.motion {
            Motion::FromDevice => Evidence { content: None, intact: Some(host == expected) },
            Motion::ToDevice if host != expected => Evidence { content: Some(host), intact: None },
            Motion::ToDevice => {
                // SAFETY: as above.
                let intact = unsafe { device_holds(work, transfer.device, transfer.host.len(), expected) };
                Evidence { content: Some(host), intact: Some(intact) }
            }
        };
        (step, evidence)
    };
    let evidence = doubts.into_iter().map(look).collect();
    profiler.recorder().keep_evidence(evidence);
}

/// Records finished work, with the fingerprints of what it copied or the audits that its kernel made due.
pub fn after(profiler: &Profiler, device: DeviceNum, work: &Work<'_>, timing: Timing) {
    let mut recorder = profiler.recorder();
    let started = recorder.stop();
    if let Job::Kernel(_) = work.job {
        for audit in recorder.finish_kernel(device, work.queue, timing) {
            drop(recorder);
            // SAFETY: the construct that ran the kernel still holds the mapping.
            let intact = unsafe { device_holds(work, audit.device, audit.len, audit.expected) };
            recorder = profiler.recorder();
            recorder.waste.audited(audit, intact);
        }
    } else {
        let unseen = recorder.unseen(work.job);
        if !unseen.is_empty() {
            drop(recorder);
            // SAFETY: the queue has just copied to or from these ranges.
            let look = |(step, range)| (step, Evidence { content: Some(unsafe { on_host(range) }), intact: None });
            let evidence = unseen.into_iter().map(look).collect();
            recorder = profiler.recorder();
            recorder.keep_evidence(evidence);
        }
        recorder.finish_copy(device, work.queue, work.job, timing);
    }
    recorder.charge_profiler(timing.began - started.unwrap_or(timing.began) + timing.ended.elapsed());
}

#[test]
fn a_fingerprint_sees_one_byte_and_swapped_pieces() {
    let mut bytes = vec![0; 2 * PIECE + 5];
    let blank = fingerprint(&bytes);
    let mut seen = vec![blank.hash];
    for place in [0, PIECE, 2 * PIECE + 4] {
        bytes[place] = 1;
        let print = fingerprint(&bytes);
        assert!(blank.blank && !print.blank && !seen.contains(&print.hash));
        seen.push(print.hash);
        bytes[place] = 0;
    }
}
