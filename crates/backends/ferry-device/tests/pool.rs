use std::sync::Arc;

use ferry_device::pool::PoolLimits;
use ferry_device::testing::{MemoryDevice, suite};
use ferry_device::{DeviceError, Pool};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

const MIB: usize = 1 << 20;

fn pool(memory: usize, limits: PoolLimits) -> (MemoryDevice, Pool) {
    let device = MemoryDevice::new(memory, true);
    (device.clone(), Pool::new(Arc::new(device), limits))
}

fn cycle(pool: &Pool, len: usize, count: usize) {
    let blocks: Vec<_> = (0..count).map(|_| pool.lock().allocate(len, 16, 1).unwrap().block).collect();
    blocks.into_iter().for_each(|block| pool.lock().release(block));
}

#[test]
fn the_memory_device_passes_the_suite() {
    suite::run(&MemoryDevice::new(64 * MIB, true));
    suite::run(&MemoryDevice::new(64 * MIB, false));
}

#[test]
fn every_size_is_reused() {
    let (device, pool) = pool(1024 * MIB, PoolLimits::default());
    let round = || [1, 100, 5000, 70_000, 3 * MIB, 17 * MIB + 1].map(|len| cycle(&pool, len, 1));
    round();
    let before = device.handed_out();
    round();
    assert_eq!(device.handed_out(), before);
}

#[test]
fn growing_sizes_do_not_pile_up() {
    let (device, pool) = pool(1 << 40, PoolLimits::default());
    for step in 1..60 {
        cycle(&pool, 4096 * step, 20);
        cycle(&pool, step * MIB / 4, 1);
    }
    assert!(device.held() < 64 * MIB, "{} MiB are held", device.held() / MIB);
}

#[test]
fn idle_memory_stays_under_its_limit() {
    let (device, pool) = pool(1 << 40, PoolLimits { largest: None, idle: Some(4 * MIB) });
    cycle(&pool, MIB, 20);
    assert_eq!(device.held(), 4 * MIB);
}

#[test]
fn blocks_above_the_threshold_go_straight_back() {
    let (device, pool) = pool(1 << 40, PoolLimits { largest: Some(0), idle: None });
    [8, 4096, MIB].into_iter().for_each(|len| cycle(&pool, len, 3));
    assert_eq!(device.held(), 0);
}

#[test]
fn the_cache_is_emptied_before_memory_runs_out() {
    let (_, pool) = pool(16 * MIB, PoolLimits { largest: None, idle: Some(16 * MIB) });
    cycle(&pool, 64, 1);
    cycle(&pool, MIB, 10);
    cycle(&pool, 16 * MIB, 1);
    assert_eq!(pool.lock().allocate(17 * MIB, 16, 1).unwrap_err(), DeviceError::OutOfMemory);
    assert_eq!(pool.lock().allocate(usize::MAX, 16, 1).unwrap_err(), DeviceError::OutOfMemory);
}

#[test]
fn a_loan_comes_back_once() {
    let (_, pool) = pool(MIB, PoolLimits::default());
    let address = pool.lock().lend(64, 16).unwrap();
    let answers = [address + 8, address, address].map(|address| pool.lock().take_back(address));
    assert_eq!(answers, [false, true, false]);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 40, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn live_blocks_are_aligned_and_disjoint(
        steps in prop::collection::vec((0..18_u32, 1..9_usize, 4..13_u32, 1..3_u32, any::<prop::sample::Index>(), any::<bool>()), 1..300),
    ) {
        let (device, pool) = pool(1 << 40, PoolLimits::default());
        let mut live = Vec::new();
        for (power, factor, align, owners, victim, frees) in steps {
            let (len, align) = (factor << power, 1 << align);
            let new = pool.lock().allocate(len, align, owners).unwrap();
            prop_assert!(new.len >= len && new.address.0.is_multiple_of(align as u64));
            device.with_bytes(new.address, new.len, |_| ());
            for old in &live {
                let old: &ferry_device::pool::Allocation = old;
                prop_assert!(old.address + old.len <= new.address || new.address + new.len <= old.address);
            }
            live.extend((0..owners).map(|_| new));
            if frees {
                pool.lock().release(live.swap_remove(victim.index(live.len())).block);
            }
        }
        live.into_iter().for_each(|allocation| pool.lock().release(allocation.block));
        pool.lock().trim();
        prop_assert_eq!(device.held(), 0);
    }
}
