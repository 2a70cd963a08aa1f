//! Merged batches against a byte-by-byte model of their steps.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

/// Blocks of 128 bytes lie back to back from 128 to 512. Nothing is known about other addresses.
struct Blocks;

const END: usize = 640;
const GARBAGE: u8 = 0xee;

impl Memory for Blocks {
    fn block_of(&self, address: DeviceAddr) -> Option<Range<DeviceAddr>> {
        let start = DeviceAddr(address.0 & !127);
        (128..512).contains(&address.0).then(|| start..start + 128)
    }

    fn needs_own_call(&self, piece: &Piece) -> bool {
        piece.len > 40
    }
}

fn host_byte(address: usize) -> u8 {
    (address % 101) as u8
}

fn device_byte(address: usize) -> u8 {
    101 + (address % 103) as u8
}

fn op() -> impl Strategy<Value = Op> {
    (0..5, 128..END, 0..64_usize, any::<u64>()).prop_map(|(kind, at, len, word)| {
        let (len, slot) = (len.min(128 - at % 128), at & !7);
        let (device, host) = (DeviceAddr(at as u64), HostAddr(at + 1000));
        let held = u64::from_ne_bytes(std::array::from_fn(|byte| device_byte(slot + byte)));
        match kind {
            0 => Op::Upload { to: device, from: host, len },
            1 => Op::Download { to: host, from: device, len },
            2 => Op::Store { to: DeviceAddr(slot as u64), word },
            3 => Op::Holds { at: DeviceAddr(slot as u64), word: held },
            _ => Op::Undefined { at: device, len },
        }
    })
}

fn indices(start: DeviceAddr, len: usize) -> Range<usize> {
    start.0 as usize..start.0 as usize + len
}

fn chunks(run: &Range<DeviceAddr>) -> impl Iterator<Item = Range<DeviceAddr>> {
    assert_eq!(run.start.0 / 128, (run.end.0 - 1) / 128, "a run leaves its block");
    (run.start.0..run.end.0).step_by(13).map(|start| DeviceAddr(start)..DeviceAddr(start + 13).min(run.end))
}

fn check_uploads(mut batch: Vec<Op>) {
    // The core never uploads over a pointer that it says is held.
    let held: Vec<_> =
        batch.iter().filter_map(|op| if let Op::Holds { at, .. } = op { Some(*at) } else { None }).collect();
    batch.retain(
        |op| !matches!(*op, Op::Upload { to, len, .. } if held.iter().any(|&at| at < to + len && to < at + WORD)),
    );
    let mut expected: Vec<_> = (0..END).map(|address| Some(device_byte(address))).collect();
    for pass in 0..3 {
        for &op in &batch {
            match (pass, op) {
                (0, Op::Undefined { at, len }) => expected[indices(at, len)].fill(None),
                (1, Op::Upload { to, len, .. }) => {
                    indices(to, len).for_each(|at| expected[at] = Some(host_byte(at + 1000)))
                }
                (2, Op::Store { to, word }) => {
                    expected[indices(to, WORD)].copy_from_slice(&word.to_ne_bytes().map(Some))
                }
                _ => {}
            }
        }
    }

    let mut device: Vec<_> = (0..END).map(device_byte).collect();
    let copy = |device: &mut [u8], piece: Piece| {
        indices(piece.device, piece.len).zip(piece.host.0..).for_each(|(to, from)| device[to] = host_byte(from));
    };
    let mut merged = Merged::default();
    merged.uploads(&batch, &Blocks);
    for run in &merged.runs {
        match run {
            Run::Direct(piece) => copy(&mut device, *piece),
            Run::Staged(run) => {
                for chunk in chunks(run) {
                    let bytes = indices(chunk.start, chunk.end.since(chunk.start));
                    device[bytes.clone()].fill(GARBAGE);
                    merged.uploads_in(&chunk).for_each(|piece| copy(&mut device, piece));
                    merged.write_words(chunk.start, &mut device[bytes]);
                }
            }
        }
    }
    assert!(expected.iter().zip(&device).all(|(expected, byte)| expected.is_none_or(|it| it == *byte)));
}

fn check_downloads(batch: Vec<Op>) {
    let pairs = |piece: Piece| indices(piece.device, piece.len).zip(piece.host.0..);
    let steps = batch.iter().filter_map(|&op| match op {
        Op::Download { to, from, len } => Some(Piece { device: from, host: to, len }),
        _ => None,
    });
    let mut expected: Vec<_> = steps.flat_map(pairs).collect();
    let (mut merged, mut fetched) = (Merged::default(), Vec::new());
    merged.downloads(&batch, &Blocks);
    for run in &merged.runs {
        match run {
            Run::Direct(piece) => fetched.extend(pairs(*piece)),
            Run::Staged(run) => {
                chunks(run).for_each(|chunk| fetched.extend(merged.downloads_in(run, &chunk).flat_map(pairs)))
            }
        }
    }
    expected.sort_unstable();
    fetched.sort_unstable();
    assert_eq!(expected, fetched);
}

fn config() -> ProptestConfig {
    ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::with_cases(500) }
}

proptest! {
    #![proptest_config(config())]

    #[test]
    fn merged_uploads_write_what_the_steps_would(batch in prop::collection::vec(op(), 0..24)) {
        check_uploads(batch);
    }

    #[test]
    fn merged_downloads_fetch_exactly_the_steps_bytes(batch in prop::collection::vec(op(), 0..24)) {
        check_downloads(batch);
    }
}

#[test]
fn new_mappings_of_one_block_take_one_call() {
    let upload = |to, len| Op::Upload { to: DeviceAddr(to), from: HostAddr(1), len };
    let batch = [upload(192, 32), upload(128, 8), Op::Store { to: DeviceAddr(200), word: 1 }];
    let mut merged = Merged::default();
    merged.uploads(&batch, &Blocks);
    assert_eq!(merged.runs.len(), 2);
    merged.uploads(&[&batch[..], &[Op::Undefined { at: DeviceAddr(128), len: 128 }]].concat(), &Blocks);
    assert_eq!(merged.runs, [Run::Staged(DeviceAddr(128)..DeviceAddr(224))]);
}
