//! Runs loops the way compiled code does, on real teams and threads, and checks that each iteration runs exactly once.

use std::fmt::Debug;
use std::ptr::null;
use std::sync::Mutex;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use ferry_teams::{DeviceIcvs, ParallelClauses, Region, Site, TeamsClauses};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use super::*;

const GUIDED: c_int = 36;
const AUTO: c_int = 38;

#[derive(Debug, Clone)]
struct Case {
    /// How many steps lie between the value after the loop and the end of the type.
    headroom: u64,
    count: u64,
    step: i64,
    teams: (u32, Option<i64>),
    threads: ParallelClauses,
    schedule: (c_int, i64),
    has_trip_count: bool,
}

fn cases() -> impl Strategy<Value = Case> {
    let chunk = || prop_oneof![Just(1), 1..12_i64, Just(1 << 30)];
    let kinds = [STATIC, STATIC_CHUNKED, STATIC_SIMD, DYNAMIC, GUIDED, RUNTIME, AUTO];
    let ordered = [STATIC, STATIC_CHUNKED, DYNAMIC, GUIDED].map(|kind| kind + ORDERED);
    let bounds = (
        prop_oneof![0..40_u64, 0..1_u64 << 20],
        prop_oneof![4 => 0..150_u64, 1 => 1 << 29..(1_u64 << 31) - (1 << 21)],
        prop_oneof![2 => Just(1_i64), 1 => -5..0_i64, 1 => 2..6_i64],
    );
    let shape = (prop_oneof![0..5_u32, 1..200_u32], proptest::option::of(chunk()), 0..7_u32, any::<bool>());
    (bounds, shape, proptest::sample::select([&kinds[..], &ordered].concat()), chunk(), any::<bool>()).prop_map(
        |((headroom, count, step), (teams, team_chunk, num_threads, strict), mut kind, chunk, has_trip_count)| {
            // A loop of a billion iterations is checked chunk by chunk, so it must have few of those.
            let is_long = count > 1000;
            let scaled = |chunk: i64| if is_long { (chunk << 25).min(1 << 30) } else { chunk };
            kind -= if is_long && kind > STATIC_SIMD { ORDERED } else { 0 };
            Case {
                headroom,
                count,
                step: if is_long { step.signum() } else { step },
                teams: (teams, team_chunk.map(scaled)),
                threads: ParallelClauses { num_threads, strict, ..ParallelClauses::default() },
                schedule: (kind, scaled(chunk)),
                has_trip_count,
            }
        },
    )
}

/// The chunks of a static schedule, as compiled code walks them. It fails where that code's counter would wrap.
fn static_chunks<I: Index + Debug>((kind, chunk): (c_int, i64), range: (I, I), step: i64) -> (Vec<(I, I)>, bool) {
    let ((mut lower, mut upper), mut stride, mut last) = (range, I::Step::MIN, 0);
    let [own_step, own_chunk] = [step, chunk].map(|value| Index::from_bits(value as u64));
    static_init(null(), 0, kind, Some(&mut last), &mut lower, &mut upper, &mut stride, own_step, own_chunk);
    let mut chunks = Vec::new();
    let advance = |value: I| I::from_bits(value.bits().wrapping_add(stride.bits()));
    loop {
        upper = if step > 0 { upper.min(range.1) } else { upper.max(range.1) };
        if lower.steps_to(upper, step).is_none() {
            return (chunks, last != 0);
        }
        // For a chunk of one, code may ignore the upper bound.
        assert!(chunk != 1 || !matches!(kind, STATIC_CHUNKED | STATIC_SIMD) || lower == upper);
        chunks.push((lower, upper));
        assert_eq!(advance(lower).cmp(&lower), step.cmp(&0), "the counter wraps after {lower:?}");
        (lower, upper) = (advance(lower), advance(upper));
    }
}

fn check<I: Index + Debug + Send + Sync>(case: &Case) {
    let Case { headroom, count, step, teams: (num_teams, team_chunk), threads, schedule, has_trip_count } = *case;
    let end = if step > 0 { I::MAX } else { I::MIN };
    let all = Iterations { start: end.bits().wrapping_sub((headroom + count).wrapping_mul(step as u64)), step, count };
    let range = (I::from_bits(all.start), I::from_bits(all.value(count.wrapping_sub(1))));
    let number = |value: I| range.0.steps_to(value, step).unwrap();
    let (ran, lasts) = (Mutex::new(Vec::new()), Mutex::new(Vec::new()));

    let thread_part = |block: (I, I), team_has_last: bool, order: &Mutex<Vec<u64>>| {
        let (chunks, has_last) = if matches!(schedule.0, STATIC | STATIC_CHUNKED | STATIC_SIMD) {
            static_chunks(schedule, block, step)
        } else {
            let [step, chunk] = [step, schedule.1].map(|value| Index::from_bits(value as u64));
            dispatch_init(null(), 0, schedule.0, block.0, block.1, step, chunk);
            let (mut chunks, mut last, (mut lower, mut upper)) = (Vec::new(), 0, block);
            while dispatch_next(null(), 0, Some(&mut last), &mut lower, &mut upper, None) != 0 {
                chunks.push((lower, upper));
                for iteration in (number(lower)..=number(upper)).take_while(|_| schedule.0 > STATIC_SIMD) {
                    if iteration % 3 != 0 {
                        __kmpc_ordered();
                        order.lock().unwrap().push(iteration);
                        __kmpc_end_ordered();
                    }
                    end_iteration();
                }
            }
            (chunks, last != 0)
        };
        lasts.lock().unwrap().extend((team_has_last && has_last).then(|| number(chunks.last().unwrap().1)));
        ran.lock().unwrap().extend(chunks.into_iter().map(|(lower, upper)| number(lower)..number(upper) + 1));
    };
    static SITES: AtomicUsize = AtomicUsize::new(1);
    let site = SITES.fetch_add(2, Relaxed);
    let team_part = |team: &Thread<'_>| {
        let schedule = team_chunk.map_or((DISTRIBUTE, 1), |chunk| (DISTRIBUTE_CHUNKED, chunk));
        let (blocks, has_last) = static_chunks(schedule, range, step);
        for &block in &blocks {
            let (has_last, order) = (has_last && Some(&block) == blocks.last(), Mutex::default());
            team.parallel(Site(site + 1), threads, &|_| thread_part(block, has_last, &order));
            assert!(order.into_inner().unwrap().is_sorted());
        }
    };
    let device = DeviceIcvs::default();
    let region =
        Region { device: &device, trip_count: count * u64::from(has_trip_count), threads: 0, thread_limit: None };
    // The second launch knows the first, and may merge teams.
    for _ in 0..2 {
        region.run(|thread| thread.teams(Site(site), TeamsClauses { num_teams, thread_limit: 0 }, &team_part));
        let mut ran = std::mem::take(&mut *ran.lock().unwrap());
        ran.sort_by_key(|chunk| chunk.start);
        assert_eq!(ran.iter().try_fold(0, |next, chunk| (chunk.start == next).then_some(chunk.end)), Some(count));
        assert_eq!(std::mem::take(&mut *lasts.lock().unwrap()), Vec::from_iter(count.checked_sub(1)));
    }
}

#[test]
fn every_iteration_runs_exactly_once() {
    let config = Config { cases: 400, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() };
    let in_every_type = |case: Case| {
        [check::<i32>, check::<u32>, check::<i64>, check::<u64>].iter().for_each(|check| check(&case));
        Ok(())
    };
    TestRunner::new(config).run(&cases(), in_every_type).unwrap();
}
